"""Dropout as a hash of the seed and a weight's place, so it depends on no tiling and never reads the seed back.

The pattern is that of `triton/kernels/dropout.py`, since a checkpoint may recompute a call on the other back end.
"""

import torch
from torch import Tensor

from headlong._backends.torch.visibility import Block, Visibility
from headlong._core.spec import Spec

_LOW_WORD = 2**32 - 1


class Dropout:
    """Integer products wrap."""

    def __init__(self, call: Spec, visibility: Visibility) -> None:
        assert call.score.dropout_seed is not None
        queries, heads = call.q.shape[-3:-1]
        sequence = visibility.sequence[:, None]  # [B, 1, 1], or packed [1, 1, Tq]
        query = torch.arange(queries, device=call.device)
        head = torch.arange(heads, device=call.device)[:, None]
        self._first_key = None
        if call.sequences.cu_seqlens_q is not None and call.sequences.cu_seqlens_k is not None:
            query = query - call.sequences.cu_seqlens_q[sequence]
            self._first_key = call.sequences.cu_seqlens_k[sequence][..., None].int()
        words = _philox(call.score.dropout_seed, query & _LOW_WORD, head, sequence)
        self._words = [word.int()[..., None] for word in words]  # [B, H, Sq, 1]
        self._threshold = round(call.score.dropout_p * 2**31)

    def dropped(self, block: Block, keys: slice) -> Tensor:
        """[batch, heads, rows, keys], true with probability `dropout_p`."""
        first, second = (word[block.batch, :, block.rows] for word in self._words)
        key = torch.arange(keys.start, keys.stop, dtype=torch.int32, device=first.device)
        if self._first_key is not None:
            key = key - self._first_key[:, :, block.rows]
        bits = (key ^ first).mul_(0xCC9E2D51 - 2**32)
        bits.bitwise_xor_(_shifted(bits, 16)).bitwise_xor_(second).mul_(0x85EBCA6B - 2**32)
        bits.bitwise_xor_(_shifted(bits, 13)).mul_(0xC2B2AE35 - 2**32)
        return _shifted(bits, 1) <= self._threshold - 1  # the threshold itself may not fit in int32


def _shifted(bits: Tensor, count: int) -> Tensor:
    """To the right, as if unsigned."""
    return (bits >> count).bitwise_and_(_LOW_WORD >> count)


def _philox(seed: Tensor, c0: Tensor, c1: Tensor, c2: Tensor) -> tuple[Tensor, Tensor]:
    """The first two words of Philox4x32-10 (Salmon, Moraes, Dror and Shaw) on the counter (c0, c1, c2, 0).

    A word is the low half of an int64.
    """
    k0, k1, c3 = seed, seed >> 32, torch.zeros_like(c0)
    for _ in range(10):
        p0, p2 = c0 * 0xD2511F53, c2 * 0xCD9E8D57
        c0, c1, c2, c3 = ((p2 >> 32) ^ c1 ^ k0) & _LOW_WORD, p2, ((p0 >> 32) ^ c3 ^ k1) & _LOW_WORD, p0
        k0, k1 = k0 + 0x9E3779B9, k1 + 0xBB67AE85
    return c0, c1
