"""RoPE as FlashAttention applies it: to any tensors, in their own dtype."""

from torch import Tensor

import headlong
from headlong.integrations._flash.precision import without_autocast


def rotate_pair(q: Tensor, k: Tensor, rope: headlong.Rope, positions: Tensor | None) -> tuple[Tensor, Tensor]:
    with without_autocast(q):
        return headlong.qk_norm_rope(q, k, positions, rope=rope)


def rotate(x: Tensor, rope: headlong.Rope, positions: Tensor | None) -> Tensor:
    return rotate_pair(x, x.detach()[..., :1, :], rope, positions)[0]  # the kernel wants a k of at least one head
