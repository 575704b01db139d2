"""Long sums, in two levels.

Tensor cores round their fp32 accumulators toward zero, so a chain of MMAs comes out low: by 0.04% for each 2^16 terms
of one sign. A long loop therefore runs in stretches of `STRETCH` steps, each with a fresh accumulator that is then
added to the earlier ones. With a `STRETCH` of 0 all this compiles to nothing.
"""

import torch
import triton
import triton.language as tl


def choose_stretch(terms: int, step: int, dtype: torch.dtype) -> int:
    """For a loop over at most `terms`, `step` at a time, whose inputs have `dtype`. A stretch loses under one ulp."""
    longest = 2**19 if dtype == torch.bfloat16 else 2**16
    # The extra step is for a start that is not aligned. So a short sum has the same bits with stretches as without.
    return longest // step + 1 if terms > longest else 0


@triton.jit
def count_stretches(steps: tl.tensor, STRETCH: tl.constexpr) -> tl.tensor:
    return tl.cdiv(steps, STRETCH) if STRETCH else 1


@triton.jit
def stretch_of(start: tl.tensor, end: tl.tensor, stretch: tl.tensor, STRETCH: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The start and end of one stretch of a loop, which may be empty."""
    if STRETCH:
        start += stretch * STRETCH
        end = tl.minimum(start + STRETCH, end)
    return start, end
