"""The softmax, backward: from scores to weights, and from the weights' gradients to the scores'."""

from typing import NamedTuple

import triton
import triton.language as tl

from headlong._backends.triton.arguments import Value, View
from headlong._backends.triton.kernels.dropout import Dropout, kept
from headlong._backends.triton.kernels.softmax import LOG2_E

_LSE_ROUNDING = tl.constexpr(2.0**-22)  # a score this close to the LSE, relatively, cannot be told from it


class Terms(NamedTuple):
    """What the scores of a row share. The first kernel works them out, and the others load them. Each is [ROWS]."""

    origin: Value  # the LSE times `UNIT`, but +inf for a row that sees nothing, so that its weights are 0
    dot: Value  # dout·out - dlse, but 0 for such a row
    first_word: Value  # dropout's
    second_word: Value


@triton.jit
def make_terms(lse: tl.tensor, dots: tl.tensor, words: "tuple[tl.tensor, tl.tensor]", UNIT: tl.constexpr) -> Terms:
    origin = lse * UNIT
    empty = origin == float("-inf")
    return Terms(tl.where(empty, float("inf"), origin), tl.where(empty, 0.0, dots), words[0], words[1])


@triton.jit
def store_terms(view: View, rows: tl.tensor, wanted: tl.tensor, terms: Terms, dropout: Dropout) -> None:
    for column in tl.static_range(2 if dropout.seed is None else 4):
        tl.store(rows + column * view.column_stride, terms[column].to(tl.int32, bitcast=True), wanted)


@triton.jit
def _load_term(view: View, rows: tl.tensor, wanted: "tl.tensor | None", COLUMN: tl.constexpr) -> tl.tensor:
    pointers = rows + COLUMN * view.column_stride
    return tl.load(pointers) if wanted is None else tl.load(pointers, wanted, other=0)


@triton.jit
def load_terms(view: View, rows: tl.tensor, wanted: "tl.tensor | None", dropout: Dropout) -> Terms:
    origin = _load_term(view, rows, wanted, 0).to(tl.float32, bitcast=True)
    dot = _load_term(view, rows, wanted, 1).to(tl.float32, bitcast=True)
    first_word, second_word = tl.zeros(rows.shape, tl.uint32), tl.zeros(rows.shape, tl.uint32)
    if dropout.seed is not None:
        first_word = _load_term(view, rows, wanted, 2).to(tl.uint32, bitcast=True)
        second_word = _load_term(view, rows, wanted, 3).to(tl.uint32, bitcast=True)
    return Terms(origin, dot, first_word, second_word)


@triton.jit
def find_weights(scores: tl.tensor, terms: Terms, UNIT: tl.constexpr, KEY_AXIS: tl.constexpr = 1) -> tl.tensor:
    """The weights before dropout. A key that dominates its row gets 1, however huge its score."""
    origin = tl.expand_dims(terms.origin, KEY_AXIS)
    exponents = scores - origin
    exponents = tl.where(exponents > tl.abs(origin) * -_LSE_ROUNDING, 0.0, exponents)
    return tl.exp2(exponents * (LOG2_E / UNIT))


@triton.jit
def drop(tile: tl.tensor, terms: Terms, dropout: Dropout, keys: tl.tensor, KEY_AXIS: tl.constexpr) -> tl.tensor:
    """With 0 for the weights that the forward pass dropped."""
    if dropout.seed is not None:
        tile = tl.where(kept(dropout, (terms.first_word, terms.second_word), keys, KEY_AXIS), tile, 0.0)
    return tile


@triton.jit
def score_gradients(
    weights: tl.tensor, flows: tl.tensor, terms: Terms, dropout: Dropout, keys: tl.tensor, KEY_AXIS: tl.constexpr = 1
) -> tl.tensor:
    """`flows` are the products dout·v, which are the gradients of the weights after dropout."""
    if dropout.seed is not None:
        flows = drop(flows * dropout.gain, terms, dropout, keys, KEY_AXIS)
    return weights * (flows - tl.expand_dims(terms.dot, KEY_AXIS))
