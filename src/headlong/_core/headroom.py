"""Room in fp32 for a weighted sum of values that is not yet divided by the sum of its weights."""

import torch


def sum_scale(v: torch.dtype) -> float:
    """A power of two for the weights, which are at most 1, so that a sum of huge values of one sign stays finite.

    With 2^-16, the smallest step of such a sum in fp32 still stands for the smallest step of bf16.
    """
    return 2.0**-16 if v in (torch.bfloat16, torch.float32, torch.float64) else 1.0
