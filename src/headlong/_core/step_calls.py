"""Checked, frozen descriptions of the calls that normalise and rotate q and k."""

from typing import NamedTuple

import torch
from torch import Tensor

from headlong._core.cache_calls import PagedCall


class Rotation(NamedTuple):
    """RMSNorm over each head, then RoPE. Either may be absent, or in a step both. Strides are arbitrary.

    The arithmetic is in fp32 (fp64 for fp64 inputs), and the result is rounded once, to q's dtype.
    """

    q_weight: Tensor | None  # [D], in any floating dtype; both weights are given, in one dtype, or neither
    k_weight: Tensor | None
    eps: float
    weight_offset: float
    cos: Tensor | None  # [max_positions, rotary_dim / 2], where 0 < rotary_dim <= D; both tables in one dtype
    sin: Tensor | None
    interleaved: bool
    positions: Tensor | None  # expanded to q's leading shape, [B, S] or [T]; only with the tables

    def tensors(self) -> tuple[Tensor | None, ...]:
        return self.q_weight, self.k_weight, self.cos, self.sin, self.positions


class RotateCall(NamedTuple):
    """Positions default to a token's index along S or T. A token whose position is not in the tables is all NaN."""

    q: Tensor  # [B, S, H, D], or [T, H, D]
    k: Tensor  # likewise with Hkv heads, in q's dtype
    rotation: Rotation
    backend: str | None

    @property
    def device(self) -> torch.device:
        return self.q.device

    def new_outputs(self) -> tuple[Tensor, Tensor]:
        """Contiguous and uninitialised."""
        return self.q.new_empty(*self.q.shape), self.k.new_empty(*self.k.shape)


class RotateBackwardCall(NamedTuple):
    """Its results are the same on every run."""

    forward: RotateCall
    dq: Tensor  # the gradients of the forward call's outputs, in their shapes and dtype
    dk: Tensor

    @property
    def device(self) -> torch.device:
        return self.forward.device

    @property
    def backend(self) -> str | None:
        return self.forward.backend

    def new_outputs(self) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
        """The gradients of q and k and, under a norm, of its two weights; contiguous and uninitialised."""
        q_weight, k_weight = (None if one is None else one.new_empty(one.shape) for one in self.forward.rotation[:2])
        return *self.forward.new_outputs(), q_weight, k_weight


class StepCall(NamedTuple):
    """Rotates `paged.q` and `k`, stores `k` and `v` as a `StoreCall` would, and attends.

    Token i of a sequence with n tokens has the place `seq_lens[b] - n + i` in the cache, which is also its default
    position. A token with a negative place (so any of a padding row) or outside the offsets is not stored, and its
    position, k and v do not matter; with a negative place its query is normalised but not rotated. A scale for each
    sequence goes with the token's sequence.

    - A sequence is also *bad* if the position of a token with a place is not in the tables. Its output and LSE are NaN.
    - A bad sequence's own new slots may or may not be written, with any values. A token whose page is not in the pool,
      or whose place is past the capacity, is skipped. Nothing else in the cache changes.
    """

    paged: PagedCall
    k: Tensor  # q's leading shape, with [Hkv, D]; in q's dtype
    v: Tensor  # likewise with Dv
    rotation: Rotation

    @property
    def device(self) -> torch.device:
        return self.paged.device

    @property
    def backend(self) -> str | None:
        return self.paged.backend

    def places(self) -> tuple[Tensor, Tensor]:
        """Each token's sequence, and its place or a negative number; flat, in int64. There must be a sequence."""
        q, offsets, lengths = self.paged.q, self.paged.cu_seqlens_q, self.paged.seq_lens
        token = torch.arange(q.shape[:-2].numel(), device=self.device)
        if offsets is None:
            offsets = torch.arange(len(lengths) + 1, device=self.device) * q.shape[1]
        offsets = offsets.long().contiguous()
        sequence = torch.searchsorted(offsets[1:-1], token, right=True)
        start, end, length = offsets[sequence], offsets[sequence + 1], lengths[sequence].long()
        return sequence, torch.where((start <= token) & (token < end) & (length > 0), length - (end - token), -1)
