"""Dropout for the ATen operators, whose two passes share nothing but `rng_state`. The public functions take no seed."""

from typing import Any

import torch
from torch import Tensor

from headlong._core.calls import AttentionCall
from headlong._ops import toolkit

Offsets = tuple[Tensor | None, ...]  # the queries' and the keys', or none


def forward(
    q: Tensor, k: Tensor, v: Tensor, offsets: Offsets, options: dict[str, Any], rng_state: Tensor
) -> tuple[Tensor, Tensor]:
    """Fills `rng_state` with a new seed, on the device, so that each replay of a CUDA graph draws its own."""
    call = _describe(q, k, v, offsets, options, rng_state)
    rng_state.view(torch.int64).random_(2**62)
    return toolkit.run_forward(call)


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
    """`options` are keywords of `attention_backward`, and `dropout_p`."""
    call = _describe(q, k, v, offsets, options, rng_state)
    return toolkit.run_backward(call, dout, out, lse, options["dlse"])


def _describe(
    q: Tensor, k: Tensor, v: Tensor, offsets: Offsets, options: dict[str, Any], rng_state: Tensor
) -> AttentionCall:
    packing = dict(zip(("cu_seqlens_q", "cu_seqlens_k"), offsets, strict=False))
    return toolkit.describe_seeded(options | packing | {"q": q, "k": k, "v": v}, rng_state.view(torch.int64)[:1])
