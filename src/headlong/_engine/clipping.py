"""Finds the keys and values that an FP8 cache, whose scales stay at 1, has clipped."""

import torch
from torch import Tensor

import headlong as hl

CLIPPED = -2  # what a row gets in place of a token, once one of its keys or values has reached the cache's limit

_LARGEST = {torch.float8_e4m3fn: 0x7E, torch.float8_e5m2: 0x7B}  # the bits of 448 and of 57,344


def any_clipped(cache: hl.PagedKVCache, slots: Tensor) -> Tensor:
    """For each row of `slots`, [B, S], whether any layer holds the largest magnitude there. A slot of -1 has none."""
    pools = [pool.data for pool in (*cache.k, *cache.v)]
    bits = torch.stack([pool.view(torch.uint8).flatten(0, 1)[slots] for pool in pools])  # [pools, B, S, Hkv, D]
    largest = bits.bitwise_and_(0x7F).amax((0, 3, 4))
    return ((largest == _LARGEST[pools[0].dtype]) & (slots >= 0)).any(1)
