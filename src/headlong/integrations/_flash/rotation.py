"""RoPE as FlashAttention applies it: to any tensors, in their own dtype."""

import torch
from torch import Tensor

import headlong


def rotate_pair(q: Tensor, k: Tensor, rope: headlong.Rope, positions: Tensor | None) -> tuple[Tensor, Tensor]:
    if not torch.is_autocast_enabled(q.device.type):
        return headlong.qk_norm_rope(q, k, positions, rope=rope)
    with torch.autocast(q.device.type, enabled=False):
        return headlong.qk_norm_rope(q, k, positions, rope=rope)


def rotate(x: Tensor, rope: headlong.Rope, positions: Tensor | None) -> Tensor:
    return rotate_pair(x, x.detach()[..., :1, :], rope, positions)[0]  # the kernel wants a k of at least one head
