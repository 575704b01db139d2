"""Checks of FP8 arguments, which are bare tensors or `Quantized`, and of their scales."""

from collections.abc import Mapping

import torch
from torch import Tensor

from headlong._core.calls import AttentionCall
from headlong._core.limits import CACHE_DTYPES, FP8_DTYPES, MAX_FACTOR
from headlong._core.quantized import Quantized
from headlong._ops import checks


def data_of(value: Tensor | Quantized) -> Tensor:
    return value.data if isinstance(value, Quantized) else value


def uses_fp8(call: AttentionCall) -> bool:
    """Whether any input, or the output, is FP8."""
    return call.k.dtype in FP8_DTYPES or call.out_dtype in FP8_DTYPES


def check_data(name: str, value: object, device: torch.device | None = None) -> Tensor:
    """The tensor of a q, k, v or cache, which may be FP8."""
    if isinstance(value, Quantized):
        return checks.check_tensor(f"{name}.data", value.data, FP8_DTYPES, device)
    return checks.check_tensor(name, value, CACHE_DTYPES, device)


def scale_of(name: str, value: Tensor | Quantized, batch: int | None) -> tuple[float, Tensor | None]:
    """The factor and scale of an argument whose data has been checked."""
    if not isinstance(value, Quantized):
        return 1.0, None
    return check_scale(f"{name}.scale", value.scale, batch, value.data.shape[-2], value.data.device)


def check_scale(
    name: str, scale: object, batch: int | None, heads: int, device: torch.device
) -> tuple[float, Tensor | None]:
    """The scale as a number and a tensor, whose product it is. `batch` is None if there are no sequences to count."""
    if not isinstance(scale, Tensor):
        return checks.check_number(name, scale, -MAX_FACTOR, MAX_FACTOR, ", or an fp32 tensor"), None
    checks.check_tensor(name, scale, (torch.float32,), device)
    if scale.numel() != 1:
        if batch is None:
            checks.check_shape(name, scale, "one value or, for packed tokens, [heads, 1]", (heads, 1))
        else:
            meaning = "one value, [heads, 1] or [batch, 1, heads, 1]"
            checks.check_shape(name, scale, meaning, (heads, 1), (batch, 1, heads, 1))
    return 1.0, scale


def check_divisor(name: str, factor: float) -> None:
    if abs(factor) < 1 / MAX_FACTOR:
        raise ValueError(f"{name} is {factor}; a store divides by it, so it must not be 0 or nearly 0")


def refuse_gradients(tensors: Mapping[str, Tensor | None]) -> None:
    """For the differentiable arguments of a call that reads or writes FP8."""
    for name, tensor in tensors.items():
        if tensor is not None and tensor.requires_grad:
            checks.refuse_gradient(name, "calls with FP8")


def check_tokens(arguments: Mapping[str, Tensor | Quantized], names: str, batch: int | None) -> None:
    """New tokens, some of them FP8, that are all taken to fp32. Their shapes have been checked."""
    for name in names:
        if data_of(arguments[name]).dtype == torch.float64:
            raise TypeError(f"{name} has dtype torch.float64; beside FP8 it must have 32 bits or fewer")
        scale_of(name, arguments[name], batch)


def dequantize(value: Quantized, offsets: Tensor | None) -> Tensor:
    """In fp32. With `offsets` the data is packed, and a row outside them takes the nearest sequence's scale."""
    data, scale = value.data, value.scale
    if not isinstance(scale, Tensor):
        return data.float() * float(scale)
    scale = scale.detach()
    if scale.numel() == 1:
        scale = scale.reshape(())
    elif scale.dim() == 4 and offsets is not None:
        if scale.numel() == 0:
            return data.float()
        token = torch.arange(data.shape[0], device=data.device)
        scale = scale[torch.searchsorted(offsets[1:-1].long().clone(), token, right=True), 0]
    return data.float() * scale
