"""Dropout for the ATen operators, whose two passes share nothing but `rng_state`. The public functions take no seed."""

from typing import Any

import torch
from torch import Tensor

from headlong._core.calls import AttentionCall
from headlong._ops.backward import backward_of, differentiate
from headlong._ops.describe import describe_attention

_UNUSED: dict[str, Any] = dict.fromkeys(
    ("softcap", "sinks", "alibi_slopes", "mask", "bias", "q_offset", "key_start", "key_end", "deterministic",
     "out_dtype", "out_scale")
)  # fmt: skip

Offsets = tuple[Tensor | None, ...]  # the queries' and the keys', or none


def forward(
    q: Tensor, k: Tensor, v: Tensor, offsets: Offsets, options: dict[str, Any], rng_state: Tensor
) -> tuple[Tensor, Tensor]:
    """Fills `rng_state` with a new seed, on the device, so that each replay of a CUDA graph draws its own."""
    call = _describe(q, k, v, offsets, options, rng_state)
    rng_state.view(torch.int64).random_(2**62)
    out, lse = torch.ops.headlong.attention.default(*call)
    return out, lse


def backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    offsets: Offsets,
    options: dict[str, Any],
    rng_state: Tensor,
) -> tuple[Tensor, ...]:
    call = _describe(q, k, v, offsets, options, rng_state)
    return differentiate(backward_of(call, out, lse, dout, None, q.dtype, False))[:3]


def _describe(
    q: Tensor, k: Tensor, v: Tensor, offsets: Offsets, options: dict[str, Any], rng_state: Tensor
) -> AttentionCall:
    packing = dict(zip(("cu_seqlens_q", "cu_seqlens_k"), offsets, strict=False))
    call = describe_attention(_UNUSED | options | packing | {"q": q, "k": k, "v": v, "return_lse": True})
    # Back ends draw different patterns from one seed, and `use_backend` may hold for only one of the passes.
    return call._replace(dropout_seed=rng_state.view(torch.int64)[:1], backend=None)
