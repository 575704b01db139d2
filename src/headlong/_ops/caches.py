"""Checks of a pair of caches and their scales, and the record of writes to them."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from headlong._core.quantized import Quantized
from headlong._ops import checks, scales

LAYOUT = "[pages, page_size, heads, head_dim]"


def check_caches(
    arguments: Mapping[str, Any], batch: int | None, device: torch.device
) -> tuple[Tensor, Tensor, float, Tensor | None, float, Tensor | None]:
    """The two caches, then K's factor and scale, then V's. `batch` is None if the call has no sequences to count."""
    k, k_factor, k_scale = _check_cache("k_cache", arguments["k_cache"], batch, device)
    v, v_factor, v_scale = _check_cache("v_cache", arguments["v_cache"], batch, device)
    if v.dtype is not k.dtype:
        raise TypeError(f"k_cache and v_cache have dtypes {k.dtype} and {v.dtype}; they must have the same one")
    k_shape, v_shape = k.shape, v.shape
    if v_shape[0] != k_shape[0] or v_shape[1] != k_shape[1] or v_shape[2] != k_shape[2]:
        raise ValueError(
            f"v_cache has shape {list(v_shape)}; all but its last size must be k_cache's, which is {list(k_shape)}"
        )
    return k, v, k_factor, k_scale, v_factor, v_scale


def check_storable(name: str, cache: Tensor, factor: float) -> None:
    checks.check_writable(name, cache)
    if not torch.compiler.is_compiling() and cache.is_neg():
        raise ValueError(f"{name} is a negated view, whose memory holds its values' negatives; pass an ordinary tensor")
    if factor != 1:
        scales.check_divisor(f"{name}.scale", factor)


def mark_written(*tensors: Tensor | Quantized | None) -> None:
    """Lets autograd notice that a kernel has changed them. A shortcut does nothing but launch, so this follows it."""
    if not torch.compiler.is_compiling():
        increment_version([scales.data_of(tensor) for tensor in tensors if tensor is not None])


def _check_cache(name: str, cache: Any, batch: int | None, device: torch.device) -> tuple[Tensor, float, Tensor | None]:
    data = scales.check_data(name, cache, device)
    if data.dim() != 4:
        raise ValueError(f"{name} has shape {list(data.shape)}; it must be {LAYOUT}")
    if data.requires_grad:
        checks.refuse_gradient(name)
    return (data, 1.0, None) if data is cache else (data, *scales.scale_of(name, cache, batch))
