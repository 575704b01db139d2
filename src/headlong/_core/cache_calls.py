"""Checked, frozen descriptions of the calls on a KV cache."""

from typing import NamedTuple

import torch
from torch import Tensor

from headlong._core.calls import new_lse, new_out


def scale_strides(scale: Tensor) -> tuple[int, int]:
    """How far a cache's scale moves from one sequence, and from one KV head, to the next."""
    if scale.numel() == 1:
        return 0, 0
    return scale.stride(0) if scale.dim() == 4 else 0, scale.stride(-2)


class PagedCall(NamedTuple):
    """Attention over a cache. The fields are also the arguments of the `torch.library` op.

    Shapes, dtypes and devices have been checked. Strides are arbitrary, and so are the values inside index tensors.
    A sequence's last query sits on its last key. Its *live* keys run from `key_start`, or from its first query's window
    if that is later, to its length; no other key, value or table entry may matter.

    - A sequence is *bad* if its length is negative or past `capacity`, `key_start` is negative, one of its offsets lies
      outside q, or the page of a live key is not in the pool. All its output and LSE are NaN, and no other's.
    - A sequence with more than `max_seqlen_q` queries is either right or bad.
    - Falling offsets give undefined values, but no access outside a tensor.
    """

    q: Tensor  # [B, Sq, H, D], or packed [T, H, D]
    k: Tensor  # [pages, page_size, Hkv, D]; its dtype is v's, and need not be q's
    v: Tensor  # [pages, page_size, Hkv, Dv]
    # An FP8 key stands for k * k_factor * k_scale. Other caches have no scale, and a factor of 1.
    k_factor: float
    k_scale: Tensor | None  # fp32: one value, [Hkv, 1] or [B, 1, Hkv, 1]
    v_factor: float
    v_scale: Tensor | None
    seq_lens: Tensor  # [B]
    block_table: Tensor | None  # [B, max_pages]; without one, page b is sequence b
    cu_seqlens_q: Tensor | None  # [B + 1]
    max_seqlen_q: int | None  # only with `cu_seqlens_q`
    scale: float
    window_left: int | None  # as in AttentionCall
    window_right: int | None
    softcap: float | None
    sinks: Tensor | None  # [H]
    alibi_slopes: Tensor | None  # [H] or [B, H]
    key_start: Tensor | None  # [B]
    batch_invariant: bool
    out_dtype: torch.dtype
    return_lse: bool
    backend: str | None
    q_factor: float = 1.0  # of FP8 queries, as in AttentionCall; they go with a cache of any dtype but fp64
    q_scale: Tensor | None = None

    @property
    def device(self) -> torch.device:
        return self.q.device

    @property
    def packed(self) -> bool:
        return self.cu_seqlens_q is not None

    @property
    def batch(self) -> int:
        return self.seq_lens.shape[0]

    @property
    def capacity(self) -> int:
        """The most keys that a sequence can have; at most `MAX_LENGTH`."""
        return self.k.shape[1] * (1 if self.block_table is None else self.block_table.shape[1])

    def tensors(self) -> tuple[Tensor | None, ...]:
        """The caller's tensors."""
        return (
            self.q, self.k, self.v, self.k_scale, self.v_scale, self.seq_lens, self.block_table, self.cu_seqlens_q,
            self.sinks, self.alibi_slopes, self.key_start, self.q_scale,
        )  # fmt: skip

    def new_outputs(self) -> tuple[Tensor, Tensor | None]:
        """The contiguous, uninitialised output, and the LSE if the caller wants it."""
        return new_out(self.q, self.v, self.out_dtype), new_lse(self.q) if self.return_lse else None

    def live_keys(self) -> tuple[Tensor, Tensor]:
        """[B] each: where each sequence's live keys start and end. The end is 0 if it has none."""
        end = self.seq_lens.long()
        queries = self.q.shape[1] if self.cu_seqlens_q is None else self.cu_seqlens_q.diff()
        start = torch.zeros_like(end) if self.key_start is None else self.key_start
        if self.window_left is not None:
            start = start.maximum(end - queries - self.window_left)
        return start, end * ((start < end) & (queries > 0))

    def stray_pages(self) -> Tensor:
        """[B, max_pages], true for each entry of the table that holds a live key and is not a page of the pool."""
        assert self.block_table is not None
        pages, page_size = self.k.shape[:2]
        start, end = self.live_keys()
        first = torch.arange(self.block_table.shape[1], device=self.device) * page_size
        live = (first < end[:, None]) & (first + page_size > start[:, None])
        return live & ((self.block_table < 0) | (self.block_table >= pages))


class StoreCall(NamedTuple):
    """Token t goes to slot `page * page_size + offset`, unless that is not in the pool. Strides are arbitrary.

    A store to FP8 divides by the factor and the scale, rounds to nearest and saturates. NaN stays NaN.
    """

    k: Tensor  # [B, S, Hkv, D], or [T, Hkv, D]
    v: Tensor  # likewise with Dv; its dtype is k's
    k_cache: Tensor  # [pages, page_size, Hkv, D]; its dtype is v_cache's, and need not be k's
    v_cache: Tensor  # [pages, page_size, Hkv, Dv]
    k_factor: float
    k_scale: Tensor | None  # as in PagedCall; one for each sequence only if k is [B, S, Hkv, D]
    v_factor: float
    v_scale: Tensor | None
    slots: Tensor  # [B, S] or [T]
    backend: str | None

    @property
    def device(self) -> torch.device:
        return self.k.device

    def tensors(self) -> tuple[Tensor | None, ...]:
        """The caller's tensors."""
        return self.k, self.v, self.k_cache, self.v_cache, self.k_scale, self.v_scale, self.slots
