"""Checks of a pair of caches and their scales."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from headlong._core.limits import CACHE_DTYPES, FP8_DTYPES, MAX_FACTOR
from headlong._core.quantized import Quantized
from headlong._ops import checks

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
    if abs(factor) < 1 / MAX_FACTOR:
        raise ValueError(f"{name}.scale is {factor}; a store divides by it, so it must not be 0 or nearly 0")


def data_of(cache: Tensor | Quantized) -> Tensor:
    return cache.data if isinstance(cache, Quantized) else cache


def _check_cache(
    name: str, cache: object, batch: int | None, device: torch.device
) -> tuple[Tensor, float, Tensor | None]:
    if isinstance(cache, Quantized):
        data = checks.check_tensor(f"{name}.data", cache.data, FP8_DTYPES, device)
    else:
        data = checks.check_tensor(name, cache, CACHE_DTYPES, device)
    if data.dim() != 4:
        raise ValueError(f"{name} has shape {list(data.shape)}; it must be {LAYOUT}")
    if data.requires_grad:
        checks.refuse_gradient(name)
    if not isinstance(cache, Quantized):
        return data, 1.0, None

    name, scale = f"{name}.scale", cache.scale
    if not isinstance(scale, Tensor):
        return data, checks.check_number(name, scale, -MAX_FACTOR, MAX_FACTOR, ", or an fp32 tensor"), None
    checks.check_tensor(name, scale, (torch.float32,), device)
    if scale.numel() != 1:
        heads = data.shape[2]
        if batch is None:
            checks.check_shape(name, scale, "one value or, for packed tokens, [heads, 1]", (heads, 1))
        else:
            meaning = "one value, [heads, 1] or [batch, 1, heads, 1]"
            checks.check_shape(name, scale, meaning, (heads, 1), (batch, 1, heads, 1))
    return data, 1.0, scale
