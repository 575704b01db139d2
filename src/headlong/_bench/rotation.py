"""The QK-norm and RoPE that are measured, and their result in fp64."""

from typing import NamedTuple

import torch
from torch import Tensor

import headlong


class Rotation(NamedTuple):
    """As in Qwen3: weights in the model's dtype, and RoPE on the whole head with pairs half a head apart."""

    norm: headlong.QKNorm
    rope: headlong.Rope

    @classmethod
    def draw(cls, head_dim: int, positions: int, device: torch.device, dtype: torch.dtype) -> "Rotation":
        generator = torch.Generator(device).manual_seed(1)
        q_weight, k_weight = torch.rand(2, head_dim, generator=generator, device=device, dtype=dtype) + 0.5
        return cls(headlong.QKNorm(q_weight, k_weight), headlong.Rope.build(head_dim, positions, 1e6, device=device))

    def expected(self, q: Tensor, k: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """`positions` broadcasts to [B, S]."""
        cos, sin = (table[positions].double()[..., None, :] for table in (self.rope.cos, self.rope.sin))

        def rotate(x: Tensor, weight: Tensor) -> Tensor:
            x = x.double()
            first, second = (x * (x.square().mean(-1, keepdim=True) + self.norm.eps).rsqrt() * weight).chunk(2, -1)
            return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)

        return rotate(q, self.norm.q_weight), rotate(k, self.norm.k_weight)
