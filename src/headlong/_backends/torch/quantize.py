"""Quantising with a reduction and a division, and the rounding to FP8 that stores and outputs share."""

import torch
from torch import Tensor

from headlong._core.calls import Plan, QuantizeCall
from headlong._core.limits import MIN_SCALE, lse_dtype


def decline(call: QuantizeCall) -> str | None:
    return None


def plan(call: QuantizeCall) -> Plan:
    return Plan(kernel="PyTorch's reduction and elementwise operations", tiles="the whole tensor at once")


def run(call: QuantizeCall, data: Tensor, scale: Tensor) -> None:
    x = call.x
    dims = (*range(x.dim() - 2), -1) if call.per_head else tuple(range(x.dim()))
    scale.copy_(find_scale(x, dims, call.dtype, 1).view(scale.shape))
    data.copy_(saturated(x, scale, call.dtype))


def find_scale(x: Tensor, dims: tuple[int, ...], dtype: torch.dtype, of_zeros: float) -> Tensor:
    """Return the fp32 scales that `QuantizeCall` defines, over these dimensions, which are kept."""
    largest = x.abs().nan_to_num_(0, 0, 0).amax(dims, keepdim=True).to(lse_dtype(x.dtype))
    # A tensor, since on a GPU PyTorch turns division by a number into a product, which rounds twice.
    ratio = largest / largest.new_full((), torch.finfo(dtype).max)
    return ratio.clamp_(MIN_SCALE, torch.finfo(torch.float32).max).masked_fill_(largest == 0, of_zeros).float()


def saturated(values: Tensor, divisor: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `values / divisor` within the range of the FP8 `dtype`, but not yet rounded to it. NaN stays NaN."""
    largest = torch.finfo(dtype).max
    return (values.to(lse_dtype(values.dtype)) / divisor).clamp_(-largest, largest)
