"""GEMMs with fp32 accumulators, and the two-level summation of long ones.

Tensor cores round their fp32 accumulators toward zero, so a chain of MMAs comes out low: by 0.04% for each 2^16 terms
of one sign. A long loop therefore runs in segments of `SEGMENT` steps, each with a fresh accumulator that is then
added to the earlier ones. With a `SEGMENT` of 0 all this compiles to nothing.
"""

import torch
import triton
import triton.language as tl

from headlong._backends.triton.arguments import View
from headlong._backends.triton.kernels.memory import load_rows


@triton.jit
def gemm(acc: tl.tensor, left: tl.tensor, right: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    if left.dtype == tl.float32:
        # An accumulator of its own for each GEMM keeps the rounding error of a long sum small. Triton would fold a
        # plain `+` back into the GEMM.
        acc = tl.fma(tl.dot(left, right, input_precision=PRECISION), 1.0, acc)
    else:
        acc = tl.dot(left, right, acc)
    return acc


@triton.jit
def stream_gemm(
    left: View,
    left_rows: tl.tensor,
    left_wanted: "tl.tensor | None",
    right: View,
    right_rows: tl.tensor,
    right_wanted: "tl.tensor | None",
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """Return `left rightᵀ` over whole rows, which are loaded `DEPTH` columns at a time."""
    acc = tl.zeros([left_rows.shape[0], right_rows.shape[0]], tl.float32)
    for first in range(0, left.columns.to(tl.int32), DEPTH):
        columns = first + tl.arange(0, DEPTH)
        left_chunk = load_rows(left, left_rows, columns, left_wanted)
        right_chunk = load_rows(right, right_rows, columns, right_wanted)
        acc = gemm(acc, left_chunk, tl.trans(right_chunk), PRECISION)
    return acc


def choose_segment(terms: int, step: int, dtype: torch.dtype) -> int:
    """Choose `SEGMENT` for a loop over at most `terms` of `dtype`, `step` at a time. A segment loses under one ulp."""
    longest = 2**19 if dtype == torch.bfloat16 else 2**16
    # The extra step is for a start that is not aligned. So a short sum has the same bits with segments as without.
    return longest // step + 1 if terms > longest else 0


@triton.jit
def count_segments(steps: tl.tensor, SEGMENT: tl.constexpr) -> tl.tensor:
    return tl.cdiv(steps, SEGMENT) if SEGMENT else 1


@triton.jit
def segment_range(start: tl.tensor, end: tl.tensor, segment: tl.tensor, SEGMENT: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Return the start and end of one segment of a loop, which may be empty."""
    if SEGMENT:
        start += segment * SEGMENT
        end = tl.minimum(start + SEGMENT, end)
    return start, end
