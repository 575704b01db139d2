"""Checked, frozen descriptions of calls: all that a back end is told."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor


def lse_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of the LSE, and of sums, for inputs of `dtype`."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def new_out(q: Tensor, v: Tensor, dtype: torch.dtype) -> Tensor:
    # PyTorch parses separate sizes faster than a tuple of them.
    return q.new_empty(*q.shape[:-1], v.shape[-1], dtype=dtype)


def new_lse(q: Tensor) -> Tensor:
    *batch, length, heads, _ = q.shape
    return q.new_empty(*batch, heads, length, dtype=lse_dtype(q.dtype))


class AttentionCall(NamedTuple):
    """One forward pass, dense or packed. The fields are also the arguments of the `torch.library` op.

    Shapes, dtypes and devices have been checked. Strides are arbitrary, and so are the values inside index tensors:

    - A sequence is *bad* if one of its offsets lies outside its packed tensor, `key_start` is negative, `key_end` is
      negative or past the sequence's keys, or `q_offsets` is beyond `MAX_LENGTH` either way. Its output and LSE are
      NaN, and no other sequence is harmed.
    - Falling offsets give undefined values, but no access outside a tensor.

    Key indices, `key_start`, `key_end` and positions all count from the first key of their own sequence.
    """

    q: Tensor  # [B, Sq, H, D], or packed [Tq, H, D]
    k: Tensor  # [B, Sk, Hkv, D], or packed [Tk, Hkv, D]
    v: Tensor  # [B, Sk, Hkv, Dv], or packed [Tk, Hkv, Dv]
    cu_seqlens_q: Tensor | None  # [B + 1]; both offsets are given, or neither
    cu_seqlens_k: Tensor | None
    scale: float
    window_left: int | None  # 0 to MAX_DISTANCE; None is unbounded
    window_right: int | None  # 0 for causal attention
    softcap: float | None
    sinks: Tensor | None  # [H]
    alibi_slopes: Tensor | None  # [H] or [B, H]
    mask: Tensor | None  # boolean, broadcasts to [B, H, Sq, Sk]
    bias: Tensor | None  # broadcasts to [B, H, Sq, Sk]
    dropout_p: float
    dropout_seed: Tensor | None  # int64 [1] on the device; given when a call with dropout runs
    q_offset: int | None  # at most one of these two is given; with neither, the last query sits on the last key
    q_offsets: Tensor | None  # [B]
    key_start: Tensor | None  # [B]
    key_end: Tensor | None  # [B]
    out_dtype: torch.dtype
    return_lse: bool
    backend: str | None  # set under `use_backend`
    deterministic: bool | None = None  # the caller's wish for the backward pass; every forward kernel repeats its bits
    batch_invariant: bool = False  # a sequence's output and LSE have the same bits whatever the other sequences are
    # FP8 data stands for data * factor * scale; other data has no scale, and a factor of 1. k and v have one dtype.
    # If that is FP8, q may have any but fp64; otherwise q has it too. A scale is fp32: one value, [heads, 1] or
    # [B, 1, heads, 1], where q and the output have H heads, and k and v have Hkv.
    q_factor: float = 1.0
    q_scale: Tensor | None = None
    k_factor: float = 1.0
    k_scale: Tensor | None = None
    v_factor: float = 1.0
    v_scale: Tensor | None = None
    out_factor: float = 1.0  # an FP8 output is divided by these two, rounded to nearest and saturated
    out_scale: Tensor | None = None

    @property
    def device(self) -> torch.device:
        return self.q.device

    @property
    def packed(self) -> bool:
        return self.cu_seqlens_q is not None

    @property
    def batch(self) -> int:
        """The number of sequences."""
        return self.q.shape[0] if self.cu_seqlens_q is None else self.cu_seqlens_q.shape[0] - 1

    def tensors(self) -> tuple[Tensor | None, ...]:
        """The caller's tensors."""
        return (
            self.q, self.k, self.v, self.cu_seqlens_q, self.cu_seqlens_k, self.sinks, self.alibi_slopes, self.mask,
            self.bias, self.q_offsets, self.key_start, self.key_end, self.q_scale, self.k_scale, self.v_scale,
            self.out_scale,
        )  # fmt: skip

    def new_outputs(self) -> tuple[Tensor, Tensor | None]:
        """The contiguous, uninitialised output, and the LSE if the caller wants it."""
        return new_out(self.q, self.v, self.out_dtype), new_lse(self.q) if self.return_lse else None


class MergeCall(NamedTuple):
    """Partial results over disjoint keys. A part whose LSE is -inf or +inf is empty, whatever its output holds."""

    outs: Sequence[Tensor]  # one or more of [B, S, H, Dv], or packed [T, H, Dv]; dtypes may differ
    lses: Sequence[Tensor]  # as many of [B, H, S], or packed [H, T]; all fp32 or all fp64
    backend: str | None

    @property
    def device(self) -> torch.device:
        return self.outs[0].device

    def new_outputs(self) -> tuple[Tensor, Tensor]:
        """The contiguous, uninitialised output, in a dtype that holds every part's, and LSE."""
        out, lse = self.outs[0], self.lses[0]
        dtype = reduce(torch.promote_types, [part.dtype for part in self.outs])
        return out.new_empty(out.shape, dtype=dtype), lse.new_empty(lse.shape)


class QuantizeCall(NamedTuple):
    """Takes `x` to FP8, with the scales that put each head's, or the tensor's, largest finite size at the format's.

    A scale is `largest / finfo(dtype).max` in fp32, but at least `MIN_SCALE`, and 1 where the largest is 0. The data is
    `x / scale` as a store to an FP8 cache gives it: rounded to nearest, infinities saturated, NaN kept.
    """

    x: Tensor  # [..., heads, head_dim] with any strides; of any shape if not `per_head`
    dtype: torch.dtype
    per_head: bool
    backend: str | None

    @property
    def device(self) -> torch.device:
        return self.x.device

    def tensors(self) -> tuple[Tensor | None, ...]:
        """The caller's tensors."""
        return (self.x,)

    def new_outputs(self) -> tuple[Tensor, Tensor]:
        """The contiguous, uninitialised data, and the scale: `[heads, 1]`, or one value with no dimensions."""
        x = self.x
        scale = x.new_empty((x.shape[-2], 1) if self.per_head else (), dtype=torch.float32)
        return x.new_empty(x.shape, dtype=self.dtype), scale


class Repeat(NamedTuple):
    """How a back end would run a call again on other tensors with the same shapes, strides, dtypes and alignment."""

    tensors: Sequence[Tensor]  # that this run used
    launch: Callable[[tuple[int, ...]], None]  # takes the addresses of those that replace them


class Plan(NamedTuple):
    """How a back end would run a call, in words for `explain`."""

    kernel: str
    tiles: str
    copies: tuple[str, ...] = ()
