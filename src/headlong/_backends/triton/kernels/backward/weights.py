"""The softmax, backward: from scores to weights, and from the weights' gradients to the scores'."""

from typing import NamedTuple

import triton
import triton.language as tl

from headlong._backends.triton.arguments import Value, View
from headlong._backends.triton.kernels.dropout import Dropout, kept
from headlong._backends.triton.kernels.memory import row_pointers
from headlong._backends.triton.kernels.scores import Modifiers, plain_scale
from headlong._backends.triton.kernels.softmax import LOG2_E

TERMS = tl.constexpr(4)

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
    empty = tl.abs(origin) == float("inf")
    return Terms(tl.where(empty, float("inf"), origin), tl.where(empty, 0.0, dots), words[0], words[1])


@triton.jit
def store_terms(rows: tl.tensor, wanted: tl.tensor, terms: Terms) -> None:
    for column in tl.static_range(TERMS):
        tl.store(rows + column, terms[column].to(tl.int32, bitcast=True), wanted)


@triton.jit
def load_terms(rows: tl.tensor, wanted: "tl.tensor | None") -> Terms:
    """As one tile. Triton would have every thread that uses a term copy it, if each were a load of its own."""
    pointers = rows[:, None] + tl.arange(0, TERMS)[None, :]
    tile = tl.load(pointers) if wanted is None else tl.load(pointers, wanted[:, None], other=0)
    even, odd = tl.split(tl.reshape(tile, [rows.shape[0], 2, 2]))
    origin, first_word = tl.split(even)
    dot, second_word = tl.split(odd)
    origin, dot = origin.to(tl.float32, bitcast=True), dot.to(tl.float32, bitcast=True)
    return Terms(origin, dot, first_word.to(tl.uint32), second_word.to(tl.uint32))


@triton.jit
def load_gains(gains: "View | None", number: tl.tensor, queries: tl.tensor, head: tl.tensor) -> tl.tensor:
    """[ROWS]; ones without a bias."""
    found = tl.full(queries.shape, 1.0, tl.float32)
    if gains is not None:
        found = tl.load(row_pointers(gains, number, queries, head))
    return found


@triton.jit
def find_weights(
    scores: tl.tensor,
    products: tl.tensor,
    modifiers: Modifiers,
    terms: Terms,
    gains: tl.tensor,
    UNIT: tl.constexpr,
    KEY_AXIS: tl.constexpr = 1,
) -> tl.tensor:
    """The weights before dropout. A key that dominates its row gets 1, however huge its q·k."""
    origin = tl.expand_dims(terms.origin, KEY_AXIS)
    exponents = scores - origin
    size = tl.abs(origin)
    if modifiers.bias is not None:
        # Only q·k is rounded differently from kernel to kernel, and a bias can make the LSE far larger than that.
        size = tl.minimum(size, tl.abs(products * plain_scale(modifiers)))
    exponents = tl.where(exponents > size * -_LSE_ROUNDING, 0.0, exponents)
    weights = tl.exp2(exponents * (LOG2_E / UNIT))
    if modifiers.bias is not None:
        weights *= tl.expand_dims(gains, KEY_AXIS)
        weights = tl.where(weights > 1.0, 1.0, weights)  # should a score differ from the one that went into the gain
    return weights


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
