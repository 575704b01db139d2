"""The norm and RoPE as PyTorch's elementwise operations."""

import math

import torch
from torch import Tensor

from headlong._core.calls import Plan, RotateCall, Rotation
from headlong._core.limits import lse_dtype

Turn = tuple[Tensor, Tensor]  # each token's cos and sin, [..., 1, rotary_dim / 2]


def decline(call: RotateCall) -> str | None:
    return None


def plan(call: RotateCall) -> Plan:
    return Plan(kernel=f"PyTorch's elementwise operations, in {lse_dtype(call.q.dtype)}", tiles="all of q, then of k")


def run(call: RotateCall, q_out: Tensor, k_out: Tensor) -> None:
    rotation = call.rotation
    turn, stray = token_turns(call)
    for x, weight, out in ((call.q, rotation.q_weight, q_out), (call.k, rotation.k_weight, k_out)):
        out.copy_(transform(x, weight, rotation, turn))
        if stray is not None:
            out.masked_fill_(stray, math.nan)


def token_turns(call: RotateCall) -> tuple[Turn | None, Tensor | None]:
    """With RoPE, each token's turn, and [..., 1, 1], whether its position is not in the tables."""
    if call.rotation.cos is None:
        return None, None
    positions = call.rotation.positions
    if positions is None:
        positions = torch.arange(call.q.shape[-3], device=call.device)
    turn, stray = look_up(call.rotation, positions, call.q.dtype)
    return turn, stray[..., None, None]


def look_up(rotation: Rotation, positions: Tensor, dtype: torch.dtype) -> tuple[Turn, Tensor]:
    """The turns for inputs of `dtype`, and which positions are not in the tables."""
    assert rotation.cos is not None
    assert rotation.sin is not None
    rows = positions.clamp(0, len(rotation.cos) - 1)
    cos, sin = (table[rows][..., None, :].to(lse_dtype(dtype)) for table in (rotation.cos, rotation.sin))
    return (cos, sin), rows != positions


def transform(x: Tensor, weight: Tensor | None, rotation: Rotation, turn: Turn | None) -> Tensor:
    """q or k after the norm and RoPE, before it is rounded."""
    x = widen(x)
    if weight is not None:
        x = x * inverse_root(x, rotation.eps) * (weight.to(x.dtype) + rotation.weight_offset)
    return x if turn is None else rotate(x, *turn, rotation.interleaved)


def widen(x: Tensor) -> Tensor:
    # One layout whatever the input's, since a sum's bits may depend on it.
    return x.to(lse_dtype(x.dtype)).contiguous()


def inverse_root(x: Tensor, eps: float) -> Tensor:
    return ((x * x).mean(-1, keepdim=True) + eps).rsqrt()


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    half = cos.shape[-1]
    first = slice(0, 2 * half, 2) if interleaved else slice(0, half)
    second = slice(1, 2 * half, 2) if interleaved else slice(half, 2 * half)
    rotated = x.clone()
    rotated[..., first] = x[..., first] * cos - x[..., second] * sin
    rotated[..., second] = x[..., second] * cos + x[..., first] * sin
    return rotated
