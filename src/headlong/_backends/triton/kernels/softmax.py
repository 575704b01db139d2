"""The online softmax, and the epilogue that turns its accumulator into the output and LSE.

Each row keeps `row_max`, its running max, and `row_sum`, the sum of exp(score - row_max).
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from headlong._backends.triton.arguments import Value, View
from headlong._backends.triton.devices import INTERPRETED
from headlong._backends.triton.kernels.formats import FP16_P_SCALE, narrow_to_bf16, narrow_to_fp8
from headlong._backends.triton.kernels.mask import Rows
from headlong._backends.triton.kernels.memory import row_pointers, store_rows
from headlong._backends.triton.kernels.sequences import Sequence, load_scale

LOG2_E = tl.constexpr(math.log2(math.e))
P_TOP = tl.constexpr(FP16_P_SCALE)
_INTERPRETED = tl.constexpr(INTERPRETED)


@triton.jit
def _safe_max(row_max: tl.tensor) -> tl.tensor:
    return tl.where(row_max == float("-inf"), 0.0, row_max)


@triton.jit
def rescale_factor(row_max: tl.tensor, new_max: tl.tensor, UNIT: tl.constexpr) -> tl.tensor:
    """Return the factor for sums that were taken under an earlier running max."""
    return tl.exp2((row_max - _safe_max(new_max)) * (LOG2_E / UNIT))


@triton.jit
def add_tile(
    row_max: tl.tensor, row_sum: tl.tensor, scores: tl.tensor, UNIT: tl.constexpr, SHIFT: tl.constexpr = 0
) -> tuple[tl.tensor, ...]:
    """Return the new `row_max` and `row_sum`, the factor for earlier sums, and the tile's P.

    The scores and the running max are times `UNIT`. The running max lies `SHIFT` below the largest score, which scales
    all of P at no cost for each element.
    """
    largest = tl.max(scores, 1)
    if SHIFT > 0:  # a huge score's difference could be rounded up, and its P past fp16's range
        largest = tl.where(tl.abs(largest) < 2.0**22, largest - SHIFT, largest)
    elif SHIFT < 0:
        largest -= SHIFT
    new_max = tl.maximum(row_max, largest)
    factor = rescale_factor(row_max, new_max, UNIT)
    p = tl.exp2((scores - _safe_max(new_max)[:, None]) * (LOG2_E / UNIT))
    return new_max, tl.fma(row_sum, factor, tl.sum(p, 1)), factor, p


@triton.jit
def scale_by_key(p: tl.tensor, scales: tl.tensor, acc_scale: tl.tensor, factor: tl.tensor) -> tuple[tl.tensor, ...]:
    """Fold V's dynamic scales into P. Return P, the factor for the accumulator, and what that now counts in.

    The products may lie far outside the range of P's dtype. So each row keeps their running max, `acc_scale`, and its P
    and accumulator are relative to that, times `P_TOP`.
    """
    p *= scales[None, :]
    earlier = acc_scale * factor
    acc_scale = tl.maximum(tl.maximum(earlier, tl.max(tl.abs(p), 1)), 2.0**-100)
    return p * (1.0 / acc_scale * P_TOP)[:, None], tl.div_rn(earlier, acc_scale), acc_scale


@triton.jit
def add_score(row_max: tl.tensor, row_sum: tl.tensor, score: tl.tensor) -> tuple[tl.tensor, ...]:
    """Do likewise for one score a row, which may be infinite. While `row_max` is -inf, `row_sum` means nothing."""
    new_max = tl.maximum(row_max, score)
    factor = tl.where(row_max == new_max, 1.0, tl.exp(row_max - new_max))
    p = tl.where(score == new_max, 1.0, tl.exp(score - new_max))
    return new_max, tl.fma(row_sum, factor, p), factor, p


@triton.jit
def finish(row_max: tl.tensor, row_sum: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return the factor that normalises each row's accumulator, and the LSE. A row that saw nothing gets -inf."""
    row_sum = tl.where(row_sum == 0, 1.0, row_sum)
    return tl.div_rn(tl.full(row_sum.shape, 1.0, tl.float32), row_sum), row_max + tl.log(row_sum)


class Results(NamedTuple):
    out: View
    lse: View | None
    sinks: View | None
    factor: Value  # multiplies the output, as does V's scale
    v_scale: View | None
    out_factor: Value  # an FP8 output is divided by these two
    out_scale: View | None
    largest: View | None = None  # each row's largest score, which needs a running max with no shift
    bare_lse: View | None = None  # FlashMLA's LSE: without the sink, and +inf for a row that sees nothing
    end: None = None


@triton.jit
def store_results(
    results: Results,
    sequence: Sequence,
    kv_head: tl.tensor,
    rows: Rows,
    columns: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    acc: tl.tensor,
    with_lse: tl.tensor,
    OUT_FP8: tl.constexpr,
) -> None:
    """Add the sinks, normalise and store. `row_max` is in natural units."""
    number, tokens = sequence.number, sequence.first_query + rows.query
    factor = tl.where(sequence.bad, float("nan"), tl.full(row_max.shape, 1.0, tl.float32) * results.factor)
    if results.largest is not None:
        largest = tl.where(sequence.bad | (row_sum != row_sum), float("nan"), row_max)
        tl.store(row_pointers(results.largest, number, tokens, rows.head), largest, rows.live & with_lse)
    if results.bare_lse is not None:
        bare = tl.where(sequence.bad, float("nan"), tl.where(row_sum == 0, float("inf"), finish(row_max, row_sum)[1]))
        tl.store(row_pointers(results.bare_lse, number, tokens, rows.head), bare, rows.live & with_lse)
    if results.sinks is not None:
        sinks = tl.load(row_pointers(results.sinks, number, tokens, rows.head)).to(tl.float32)
        row_max, row_sum, sink_factor, _ = add_score(row_max, row_sum, tl.where(sequence.real, sinks, float("-inf")))
        factor *= sink_factor
    inverse, lse = finish(row_max, row_sum)
    out_rows = row_pointers(results.out, number, tokens, rows.head)
    # One factor at a time, since a product of two could leave the range of fp32.
    out = acc * inverse[:, None] * factor[:, None]
    if results.v_scale is not None:
        out *= load_scale(results.v_scale, sequence, kv_head)
    if OUT_FP8 is not None:
        divisor = tl.full(row_max.shape, 1.0, tl.float32) * results.out_factor
        if results.out_scale is not None:
            divisor *= load_scale(results.out_scale, sequence, rows.head)
        out = narrow_to_fp8(tl.div_rn(out, divisor[:, None]), OUT_FP8)
    elif _INTERPRETED and results.out.pointer.dtype.element_ty == tl.bfloat16:
        out = narrow_to_bf16(out)
    store_rows(results.out, out_rows, columns, rows.live, out)
    if results.lse is not None:
        lse_rows = row_pointers(results.lse, number, tokens, rows.head)
        tl.store(lse_rows, tl.where(sequence.bad, float("nan"), lse), rows.live & with_lse)
