"""The floor's kernel, apart from the rest because it needs Triton."""

import torch
import triton
import triton.language as tl
from torch import Tensor

# A thread has eight 16-byte loads in flight, and a cache of 2 MB still spreads over half the SMs.
_BLOCK_WORDS = 4096
_WARPS = 8


@triton.jit
def _add_block(k: tl.tensor, v: tl.tensor, totals: tl.tensor, words: tl.tensor, block_words: tl.constexpr) -> None:
    block = tl.program_id(0)
    index = block.to(tl.int64) * block_words + tl.arange(0, block_words)
    inside = index < words
    tl.store(totals + block, tl.sum(tl.load(k + index, inside, 0) + tl.load(v + index, inside, 0)))


def add_words(k: Tensor, v: Tensor) -> Tensor:
    """Return each program's sum, modulo 2^32. K and V are contiguous, and of one size."""
    k, v = k.view(torch.int32), v.view(torch.int32)
    totals = k.new_empty(triton.cdiv(k.numel(), _BLOCK_WORDS))
    _add_block[(len(totals),)](k, v, totals, k.numel(), _BLOCK_WORDS, num_warps=_WARPS)
    return totals
