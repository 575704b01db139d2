"""Dropout as a hash of the seed and a weight's place, so it depends on no tiling and never reads the seed back."""

import torch
from torch import Tensor

from headlong._backends.torch.visibility import Block
from headlong._core.calls import AttentionCall

# SplitMix64's constants (Steele, Lea and Flood, with Stafford's mixer), as signed integers. Products wrap.
_STEP = 0x9E3779B97F4A7C15 - 2**64
_ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64))


def dropped(call: AttentionCall, block: Block, keys: slice) -> Tensor:
    """[batch, heads, rows, keys], true with probability `dropout_p`."""
    assert call.dropout_seed is not None
    queries, heads = call.q.shape[-3:-1]
    sequence, head, row, key = (
        torch.arange(part.start, part.stop, device=call.device)
        for part in (block.batch, slice(0, heads), block.rows, keys)
    )
    query = (sequence[:, None, None] * heads + head[:, None]) * queries + row
    bits = _mix(_mix(call.dropout_seed + query * _STEP)[..., None] + key * _STEP)
    # The top 32 bits, which are the best mixed, are uniform from -2^31 up to 2^31.
    return bits >> 32 < round(call.dropout_p * 2**32) - 2**31


def _mix(bits: Tensor) -> Tensor:
    for shift, factor in _ROUNDS:
        bits ^= (bits >> shift) & (2 ** (64 - shift) - 1)
        bits *= factor
    return bits
