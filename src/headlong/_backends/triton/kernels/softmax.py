"""Softmax a piece at a time. Each row keeps `top`, its largest score so far, and `total`, the sum of exp(s - top)."""

import math

import triton
import triton.language as tl

LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def add_tile(top: tl.tensor, total: tl.tensor, scores: tl.tensor, UNIT: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The new top and total, the factor for earlier sums, and the tile's weights. Scores and top are times `UNIT`."""
    new_top = tl.maximum(top, tl.max(scores, 1))
    origin = tl.where(new_top == float("-inf"), 0.0, new_top)
    factor = tl.exp2((top - origin) * (LOG2_E / UNIT))
    weights = tl.exp2((scores - origin[:, None]) * (LOG2_E / UNIT))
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
