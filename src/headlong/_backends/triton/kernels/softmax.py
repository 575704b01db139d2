"""Softmax a piece at a time. Each row keeps `top`, its largest score so far, and `total`, the sum of exp(s - top)."""

import math

import triton
import triton.language as tl

LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def _origin(top: tl.tensor) -> tl.tensor:
    return tl.where(top == float("-inf"), 0.0, top)


@triton.jit
def decay(top: tl.tensor, new_top: tl.tensor, UNIT: tl.constexpr) -> tl.tensor:
    """The factor for sums that were taken under an earlier top."""
    return tl.exp2((top - _origin(new_top)) * (LOG2_E / UNIT))


@triton.jit
def add_tile(
    top: tl.tensor, total: tl.tensor, scores: tl.tensor, UNIT: tl.constexpr, SHIFT: tl.constexpr = 0
) -> tuple[tl.tensor, ...]:
    """The new top and total, the factor for earlier sums, and the tile's weights. Scores and top are times `UNIT`.

    The top lies `SHIFT` below the largest score, which scales all the weights at no cost for each.
    """
    largest = tl.max(scores, 1)
    if SHIFT > 0:  # a huge score's difference could be rounded up, and its weight past fp16's range
        largest = tl.where(tl.abs(largest) < 2.0**22, largest - SHIFT, largest)
    elif SHIFT < 0:
        largest -= SHIFT
    new_top = tl.maximum(top, largest)
    factor = decay(top, new_top, UNIT)
    weights = tl.exp2((scores - _origin(new_top)[:, None]) * (LOG2_E / UNIT))
    return new_top, tl.fma(total, factor, tl.sum(weights, 1)), factor, weights


@triton.jit
def add_score(top: tl.tensor, total: tl.tensor, score: tl.tensor) -> tuple[tl.tensor, ...]:
    """Likewise for one score a row, which may be infinite. While the top is -inf, the total means nothing."""
    new_top = tl.maximum(top, score)
    factor = tl.where(top == new_top, 1.0, tl.exp(top - new_top))
    weight = tl.where(score == new_top, 1.0, tl.exp(score - new_top))
    return new_top, tl.fma(total, factor, weight), factor, weight


@triton.jit
def finish(top: tl.tensor, total: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The factor that normalises each row's sums, and the LSE. A row that saw nothing gets -inf."""
    total = tl.where(total == 0, 1.0, total)
    return tl.div_rn(tl.full(total.shape, 1.0, tl.float32), total), top + tl.log(total)
