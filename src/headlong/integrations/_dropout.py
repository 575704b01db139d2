"""Dropout for two passes that are called apart, and share nothing but `rng_state`. The public functions take no seed.

`rng_state` is two 64-bit integers on the device, and the first is the seed.
"""

from typing import Any

import torch
from torch import Tensor

from headlong._core.calls import AttentionCall
from headlong._ops import toolkit


def forward(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any], rng_state: Tensor) -> tuple[Tensor, Tensor]:
    """`options` are keywords of `attention`, or with the offsets of `varlen_attention`."""
    return toolkit.run_forward(_describe(q, k, v, options, rng_state))


def backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, options: dict[str, Any], rng_state: Tensor
) -> tuple[Tensor, ...]:
    """`options` are the forward pass's, and may have `dlse`. In a ring, `out` and `lse` span more keys than k."""
    call = _describe(q, k, v, options, rng_state)
    return toolkit.run_backward(call, dout, out, lse, options.get("dlse"), whole_rows=False)


def _describe(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any], rng_state: Tensor) -> AttentionCall:
    return toolkit.describe_seeded(options | {"q": q, "k": k, "v": v}, rng_state.view(torch.int64)[:1])
