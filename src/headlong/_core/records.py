"""The records that users pass and save: `Quantized`, `LatentCache`, `QKNorm` and `Rope`."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from headlong._core import checks
from headlong._core.latent import LAYOUTS, check_latent
from headlong._core.limits import CACHE_DTYPES, FP8_DTYPES, MAX_FACTOR, MAX_HEAD_DIM, MAX_LENGTH


# Not a tuple, since indexing one would silently drop the scale.
@dataclass(frozen=True, eq=False)
class Quantized:
    """An FP8 tensor that stands for `data * scale`. Pass it wherever a q, k, v or cache goes.

    Attributes:
        data: `[..., heads, head_dim]`, in `torch.float8_e4m3fn` or `torch.float8_e5m2`.
        scale: A number, or an fp32 tensor of one value, of shape `[heads, 1]`, or of shape `[B, 1, heads, 1]`, where
            `B` counts sequences.
        dynamic: For a cache alone. The scale is then fp32 `[pages, page_size, heads, 1]`, and a store sets it for each
            token and head from that row's largest size, so nothing clips.
    """

    data: Tensor
    scale: float | Tensor
    dynamic: bool = False  # which a record that was saved without it reads from the class

    def dequantize(self) -> Tensor:
        """`data * scale`, in fp32. A scale for each sequence needs data of shape `[B, length, heads, head_dim]`."""
        data, scale = self.data, self.scale
        if self.dynamic:
            return data.float() * check_dynamic_scale("scale", scale, data)
        if not isinstance(scale, Tensor):
            return data.float() * scale
        scale = scale.float()
        if scale.numel() == 1:
            return data.float() * scale.reshape(())
        per_head = (*data.shape[-2:-1], 1)
        if scale.shape != per_head and not (data.dim() == 4 and scale.shape == (data.shape[0], 1, *per_head)):
            raise ValueError(
                f"scale has shape {list(scale.shape)} and data has {list(data.shape)}; to dequantize, scale must be "
                "one value, [heads, 1], or [batch, 1, heads, 1] beside data of [batch, length, heads, head_dim]"
            )
        return data.float() * scale


@dataclass(frozen=True, eq=False)
class LatentCache:
    """A pool of latent rows in one of FlashMLA's FP8 layouts, which `store_kv` writes and `sparse_attention` reads.

    A row's last 64 columns are bf16, and the others are E4M3 with a scale for each block. Its first 512 are the values.

    Attributes:
        data: uint8 `[pages, page_size, 1, bytes]`, with each page contiguous. 656 bytes a token are DeepSeek-V3.2's
            rows of 576 columns, and 584 are DeepSeek-V4's rows of 512.
    """

    data: Tensor

    def dequantize(self) -> Tensor:
        """The rows in fp32, `[pages, page_size, 1, 576 or 512]`."""
        layout = LAYOUTS[int(check_latent("data", self.data).shape[3])]
        return layout.decode(*layout.parts(self.data))[:, :, None]


def data_of(value: Tensor | Quantized | LatentCache) -> Tensor:
    return value.data if isinstance(value, (Quantized, LatentCache)) else value


def stored_parts(values: Iterable[Tensor | Quantized | LatentCache | None]) -> list[Tensor]:
    """List the tensors that a store to these would write: their data, and any dynamic scale."""
    parts: list[Any] = []
    for value in values:
        if isinstance(value, Quantized):
            parts += (value.data, value.scale) if value.dynamic else (value.data,)
        elif value is not None:
            parts.append(value.data if type(value) is LatentCache else value)
    return parts


def check_dynamic_scale(name: str, scale: object, data: Tensor) -> Tensor:
    if not isinstance(scale, Tensor):
        raise checks.wrong_type(name, scale, "an fp32 tensor, since it is dynamic")
    checks.check_tensor(name, scale, (torch.float32,), data.device)
    checks.check_shape(name, scale, "one value for each token and head, since it is dynamic", (*data.shape[:-1], 1))
    return scale


def check_data(name: str, value: object, device: torch.device | None = None) -> Tensor:
    """Return the tensor of a q, k, v or cache, which may be FP8."""
    if isinstance(value, Quantized):
        return checks.check_tensor(f"{name}.data", value.data, FP8_DTYPES, device)
    return checks.check_tensor(name, value, CACHE_DTYPES, device)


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
