"""Checks of the arguments that several public functions share."""

from collections.abc import Mapping
from typing import Any, Protocol

import torch
from torch import Tensor

from headlong._core.limits import (
    FLOAT_DTYPES,
    FP8_DTYPES,
    INDEX_DTYPES,
    MAX_DISTANCE,
    MAX_FACTOR,
    MAX_HEAD_DIM,
    MAX_VALUE_DIM,
)
from headlong._core.quantized import Quantized
from headlong._ops import checks, scales

Window = int | tuple[int | None, int | None] | None

_NEVER_CAST = (torch.float64, *FP8_DTYPES)


class Cast(Protocol):
    def __call__(self, value: Tensor | Quantized, dtype: torch.dtype, offsets: Tensor | None = None) -> Tensor: ...


def cast(value: Tensor | Quantized, dtype: torch.dtype, offsets: Tensor | None = None) -> Tensor:
    """`offsets` are those of packed tokens, which may have a scale for each sequence."""
    return (scales.dequantize(value, offsets) if isinstance(value, Quantized) else value).to(dtype)


def autocast_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype in which q, k or v takes part: autocast's where it is on, as in PyTorch's own attention."""
    device_type = "cuda" if tensor.is_cuda else "cpu" if tensor.is_cpu else tensor.device.type  # the last is slow
    if device_type != "meta" and torch.is_autocast_enabled(device_type) and tensor.dtype not in _NEVER_CAST:
        return torch.get_autocast_dtype(device_type)
    return tensor.dtype


def default_out_dtype(queries: torch.dtype) -> torch.dtype:
    return torch.bfloat16 if queries in FP8_DTYPES else queries


def check_heads(heads: int, kv_heads: int, head_dim: int, value_dim: int, k: str, v: str, layout: str) -> None:
    """`k` and `v` are the names of those arguments."""
    if heads < 1 or kv_heads < 1 or heads % kv_heads:
        raise ValueError(
            f"q has {heads} heads and {k} has {kv_heads}; q's must be a positive multiple of {k}'s "
            f"(the layout is {layout})"
        )
    if not 1 <= head_dim <= MAX_HEAD_DIM:
        raise ValueError(f"q and {k} have head dim {head_dim}; it must be from 1 to {MAX_HEAD_DIM}")
    if not 1 <= value_dim <= MAX_VALUE_DIM:
        raise ValueError(f"{v} has head dim {value_dim}; it must be from 1 to {MAX_VALUE_DIM}")


def query_offsets(value: object, device: torch.device) -> Tensor:
    offsets = checks.check_tensor("cu_seqlens_q", value, INDEX_DTYPES, device)
    if offsets.dim() != 1 or offsets.shape[0] < 1:
        raise ValueError(f"cu_seqlens_q has shape {list(offsets.shape)}; it must be [batch + 1]")
    return offsets


def scoring(
    arguments: Mapping[str, Any], batch: int, heads: int, head_dim: int, device: torch.device
) -> tuple[float, int | None, int | None, float | None, Tensor | None, Tensor | None, Tensor | None]:
    """The scale, the window's two sides, the softcap, the sinks, the ALiBi slopes and `key_start`."""
    # Which keys each query sees.
    left, right = (None, None) if arguments["window"] is None else _window(arguments["window"])
    if checks.check_flag("causal", arguments["causal"]):
        right = 0
    if (key_start := arguments["key_start"]) is not None:
        checks.check_per_sequence("key_start", key_start, batch, device)

    # From scores to weights.
    scale = arguments["scale"]
    scale = head_dim**-0.5 if scale is None else checks.check_number("scale", scale, -MAX_FACTOR, MAX_FACTOR)
    if (softcap := arguments["softcap"]) is not None:
        softcap = checks.check_number("softcap", softcap, 1 / MAX_FACTOR, MAX_FACTOR, ", or None for no cap")
    if (sinks := arguments["sinks"]) is not None:
        checks.check_tensor("sinks", sinks, FLOAT_DTYPES, device)
        checks.check_shape("sinks", sinks, "[heads]", (heads,))
    if (slopes := arguments["alibi_slopes"]) is not None:
        checks.check_tensor("alibi_slopes", slopes, FLOAT_DTYPES, device)
        checks.check_shape("alibi_slopes", slopes, "[heads] or [batch, heads]", (heads,), (batch, heads))
    return scale, left, right, softcap, sinks, slopes, key_start


def _window(window: object) -> tuple[int | None, int | None]:
    """How far left and right of its position a query sees."""
    if isinstance(window, (tuple, list)):
        if len(window) != 2:
            raise ValueError(f"window has {len(window)} sides; it must be an integer or a pair (left, right)")
        return _window_side("left", window[0]), _window_side("right", window[1])
    width = checks.check_integer("window", window, "an integer or a pair (left, right)")
    if width < 1:
        raise ValueError(f"window is {width}; it must be at least 1, or None for no window")
    side = min(width - 1, MAX_DISTANCE)
    return side, side


def _window_side(name: str, value: object) -> int | None:
    if value is None:
        return None
    side = checks.check_integer(f"window's {name} side", value, "an integer or None")
    if side < 0:
        raise ValueError(f"window's {name} side is {side}; it must be at least 0, or None for unbounded")
    return min(side, MAX_DISTANCE)


def out_dtypes(dtype: torch.dtype) -> tuple[torch.dtype, ...]:
    # An fp64 output would claim a precision that narrower inputs' arithmetic does not have.
    return FLOAT_DTYPES if dtype == torch.float64 else FLOAT_DTYPES[:-1]


def out_dtype(value: object, inputs: torch.dtype, name: str = "out_dtype", fp8: bool = False) -> torch.dtype:
    """With `fp8`, the function can write FP8."""
    allowed = out_dtypes(inputs) + (FP8_DTYPES if fp8 and inputs != torch.float64 else ())
    if not isinstance(value, torch.dtype) or value not in allowed:
        raise TypeError(f"{name} is {value!r}; for {inputs} inputs it must be {checks.dtype_names(allowed)}")
    return value
