"""The rows' gains, as `BackwardCall` defines them. Only a tile with a coarse LSE takes this pass over its keys."""

import triton
import triton.language as tl

from headlong._backends.triton.arguments import View
from headlong._backends.triton.kernels.backward.weights import Terms, find_weights
from headlong._backends.triton.kernels.backward.work import Operands
from headlong._backends.triton.kernels.memory import row_pointers
from headlong._backends.triton.kernels.products import stream_products
from headlong._backends.triton.kernels.scores import Modifiers, hide_unseen, load_slopes, modify
from headlong._backends.triton.kernels.sequences import Sequence
from headlong._backends.triton.kernels.visibility import Reach, Rows, count_tiles, within
from headlong._core.calls import COARSE_LSE

_COARSE_LSE = tl.constexpr(COARSE_LSE)


@triton.jit
def find_gains(
    operands: Operands,
    modifiers: Modifiers,
    sinks: "View | None",
    least_total: tl.tensor,  # only a sum of weights above this is divided by
    sequence: Sequence,
    kv_head: tl.tensor,
    rows: Rows,
    reach: Reach,
    terms: Terms,
    KEYS: tl.constexpr,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """[ROWS]. A call with a bias is not packed, and its scores are in natural units."""
    number, places = sequence.number, tl.arange(0, KEYS)
    coarse = (tl.abs(terms.origin) > _COARSE_LSE) & (terms.origin != float("inf"))
    ones = tl.full(coarse.shape, 1.0, tl.float32)
    sums = tl.zeros(coarse.shape, tl.float32)
    if sinks is not None:
        sink_scores = tl.load(row_pointers(sinks, number, rows.query, rows.head)).to(tl.float32)
        sums = tl.exp(tl.minimum(sink_scores - terms.origin, 0.0))

    q_rows = row_pointers(operands.q, number, rows.query, rows.head)
    slopes = load_slopes(modifiers, sequence, rows)
    for index in range(count_tiles(reach, KEYS, False)[2] * tl.max(coarse.to(tl.int32), 0)):
        first = reach.first_tile + index * KEYS
        wanted = within(first, places, reach.start, reach.end)
        k_rows = row_pointers(operands.k, number, first + places, kv_head)
        products = stream_products(operands.q, q_rows, None, operands.k, k_rows, wanted, DEPTH, PRECISION)
        scores = modify(products, modifiers, modifiers.scale, slopes, sequence, rows, first + places, 1.0)
        sums += tl.sum(find_weights(hide_unseen(scores, rows, first), products, modifiers, terms, ones, 1.0), 1)
    return tl.div_rn(ones, tl.where(coarse & (sums > least_total), sums, 1.0))
