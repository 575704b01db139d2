"""`QKNorm` and `Rope`, and the checks of the arguments that carry them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from headlong._core.limits import FLOAT_DTYPES, INDEX_DTYPES, MAX_FACTOR, MAX_HEAD_DIM, MAX_LENGTH
from headlong._core.step_calls import Rotation
from headlong._ops import checks


@dataclass(frozen=True, eq=False)
class QKNorm:
    """RMSNorm over each head of q and k, before RoPE: `(weight_offset + w) * x / sqrt(mean(x²) + eps)`, in fp32.

    Attributes:
        q_weight: `[head_dim]`, in any floating dtype.
        k_weight: Likewise, in the dtype of `q_weight`.
        eps: At least 0.
        weight_offset: 1 for models that store their weights less 1, as Gemma does.
    """

    q_weight: Tensor
    k_weight: Tensor
    eps: float = 1e-6
    weight_offset: float = 0.0


@dataclass(frozen=True, eq=False)
class Rope:
    """Tables for rotary position embedding. A head's dimensions past `rotary_dim` are not rotated.

    Attributes:
        cos: `[max_positions, rotary_dim / 2]`, in any floating dtype.
        sin: Likewise, in the dtype of `cos`.
        interleaved: Pair dimension `2i` with `2i + 1`, and not `i` with `i + rotary_dim / 2`.
    """

    cos: Tensor
    sin: Tensor
    interleaved: bool = False

    @classmethod
    def build(
        cls,
        rotary_dim: int,
        max_positions: int,
        base: float = 10000.0,
        *,
        interleaved: bool = False,
        device: torch.device | str | int | None = None,
    ) -> "Rope":
        """fp32 tables of the angles `position * base ** (-2i / rotary_dim)`, which are taken in fp64."""
        rotary_dim = checks.check_integer("rotary_dim", rotary_dim, "an integer")
        if rotary_dim % 2 or not 2 <= rotary_dim <= MAX_HEAD_DIM:
            raise ValueError(f"rotary_dim is {rotary_dim}; it must be even, and from 2 to {MAX_HEAD_DIM}")
        max_positions = checks.check_integer("max_positions", max_positions, "an integer")
        if not 1 <= max_positions <= MAX_LENGTH:
            raise ValueError(f"max_positions is {max_positions}; it must be from 1 to {MAX_LENGTH}")
        base = checks.check_number("base", base, 1 / MAX_FACTOR, MAX_FACTOR)
        interleaved = checks.check_flag("interleaved", interleaved)

        shape = max_positions, rotary_dim // 2
        with torch.inference_mode(False):  # so that a backward pass can save tables that were first built for inference
            cos, sin = (torch.empty(shape, dtype=torch.float32, device=device) for _ in range(2))
        # On the CPU, since not every device has fp64, and so that all get the same tables.
        frequencies = base ** (-torch.arange(0, rotary_dim, 2, dtype=torch.float64, device="cpu") / rotary_dim)
        angles = torch.arange(max_positions, dtype=torch.float64, device="cpu")[:, None] * frequencies
        return cls(cos.copy_(angles.cos()), sin.copy_(angles.sin()), interleaved)


def describe_rotation(arguments: Mapping[str, Any], q: Tensor) -> Rotation:
    """Check `norm`, `rope` and `positions` against q, whose own shape has been checked."""
    norm, rope, positions = arguments["norm"], arguments["rope"], arguments["positions"]
    q_weight, k_weight, eps, weight_offset = (None, None, 0.0, 0.0) if norm is None else _check_norm(norm, q)
    cos, sin, interleaved = (None, None, False) if rope is None else _check_rope(rope, q)
    if positions is not None:
        tokens = q.shape[:-2]
        checks.check_tensor("positions", positions, INDEX_DTYPES, q.device)
        checks.check_broadcast("positions", positions, "[batch, length]" if len(tokens) == 2 else "[tokens]", tokens)
        positions = None if rope is None else positions.expand(tokens)
    return Rotation(q_weight, k_weight, eps, weight_offset, cos, sin, interleaved, positions)


def _check_norm(norm: object, q: Tensor) -> tuple[Tensor, Tensor, float, float]:
    if not isinstance(norm, QKNorm):
        raise checks.wrong_type("norm", norm, "a headlong.QKNorm or None")
    q_weight = checks.check_tensor("norm.q_weight", norm.q_weight, FLOAT_DTYPES, q.device)
    k_weight = checks.check_tensor("norm.k_weight", norm.k_weight, (q_weight.dtype,), q.device)
    checks.check_shape("norm.q_weight", q_weight, "[head_dim]", (q.shape[-1],))
    checks.check_shape("norm.k_weight", k_weight, "[head_dim]", (q.shape[-1],))
    eps = checks.check_number("norm.eps", norm.eps, 0, MAX_FACTOR)
    offset = checks.check_number("norm.weight_offset", norm.weight_offset, -MAX_FACTOR, MAX_FACTOR)
    return q_weight, k_weight, eps, offset


def _check_rope(rope: object, q: Tensor) -> tuple[Tensor, Tensor, bool]:
    if not isinstance(rope, Rope):
        raise checks.wrong_type("rope", rope, "a headlong.Rope or None")
    cos = checks.check_tensor("rope.cos", rope.cos, FLOAT_DTYPES, q.device)
    sin = checks.check_tensor("rope.sin", rope.sin, (cos.dtype,), q.device)
    if cos.dim() != 2 or not 1 <= cos.shape[0] <= MAX_LENGTH or not 1 <= cos.shape[1] <= q.shape[-1] // 2:
        raise ValueError(
            f"rope.cos has shape {list(cos.shape)}; it must be [max_positions, rotary_dim / 2], with 1 to {MAX_LENGTH} "
            f"positions and a rotary_dim from 2 to the head dim, here {q.shape[-1]}"
        )
    checks.check_shape("rope.sin", sin, "that of rope.cos", cos.shape)
    return cos, sin, checks.check_flag("rope.interleaved", rope.interleaved)
