"""The norm and RoPE as PyTorch's elementwise operations."""

import math

import torch
from torch import Tensor

from headlong._core.calls import Plan, RotateCall, Rotation
from headlong._core.limits import lse_dtype

CosSin = tuple[Tensor, Tensor]  # of each token, [..., 1, rotary_dim / 2]


def decline(call: RotateCall) -> str | None:
    return None


def plan(call: RotateCall) -> Plan:
    return Plan(kernel=f"PyTorch's elementwise operations, in {lse_dtype(call.q.dtype)}", tiles="all of q, then of k")


def run(call: RotateCall, q_out: Tensor, k_out: Tensor) -> None:
    rotation = call.rotation
    cos_sin, out_of_range = token_cos_sin(call)
    for x, weight, out in ((call.q, rotation.q_weight, q_out), (call.k, rotation.k_weight, k_out)):
        out.copy_(transform(x, weight, rotation, cos_sin))
        if out_of_range is not None:
            out.masked_fill_(out_of_range, math.nan)


def token_cos_sin(call: RotateCall) -> tuple[CosSin | None, Tensor | None]:
    """Return, with RoPE, each token's cos and sin, and whether its position is not in the tables, [..., 1, 1]."""
    if call.rotation.cos is None:
        return None, None
    positions = call.rotation.positions
    if positions is None:
        positions = torch.arange(call.q.shape[-3], device=call.device)
    cos_sin, out_of_range = look_up(call.rotation, positions, call.q.dtype)
    return cos_sin, out_of_range[..., None, None]


def look_up(rotation: Rotation, positions: Tensor, dtype: torch.dtype) -> tuple[CosSin, Tensor]:
    """Return cos and sin for inputs of `dtype`, and which positions are not in the tables."""
    assert rotation.cos is not None
    assert rotation.sin is not None
    rows = positions.clamp(0, len(rotation.cos) - 1)
    cos, sin = (table[rows][..., None, :].to(lse_dtype(dtype)) for table in (rotation.cos, rotation.sin))
    return (cos, sin), rows != positions


def transform(x: Tensor, weight: Tensor | None, rotation: Rotation, cos_sin: CosSin | None) -> Tensor:
    """Return q or k after the norm and RoPE, before it is rounded."""
    x = widen(x)
    if weight is not None:
        x = x * inverse_rms(x, rotation.eps) * (weight.to(x.dtype) + rotation.weight_offset)
    return x if cos_sin is None else rotate(x, *cos_sin, rotation.interleaved)


def widen(x: Tensor) -> Tensor:
    # One layout whatever the input's, since a sum's bits may depend on it.
    return x.to(lse_dtype(x.dtype)).contiguous()


def inverse_rms(x: Tensor, eps: float) -> Tensor:
    return ((x * x).mean(-1, keepdim=True) + eps).rsqrt()


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    half = cos.shape[-1]
    first = slice(0, 2 * half, 2) if interleaved else slice(0, half)
    second = slice(1, 2 * half, 2) if interleaved else slice(half, 2 * half)
    rotated = x.clone()
    rotated[..., first] = x[..., first] * cos - x[..., second] * sin
    rotated[..., second] = x[..., second] * cos + x[..., first] * sin
    return rotated
