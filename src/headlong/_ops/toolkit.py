"""All that `integrations` and `distributed` need beyond the public functions, `_core` and `checks`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from headlong._backends.selection import select
from headlong._core.calls import AttentionCall
from headlong._ops.attention import attention
from headlong._ops.backward import backward_of, differentiate
from headlong._ops.caches import LAYOUT as CACHE_LAYOUT
from headlong._ops.describe import describe_attention
from headlong._ops.options import Window
from headlong._ops.paged import describe_paged, paged_attention
from headlong._ops.seeds import draw_seed
from headlong._ops.values import check_paged_values

__all__ = [
    "CACHE_LAYOUT",
    "Window",
    "check_attention",
    "check_paged",
    "describe_seeded",
    "draw_seed",
    "run_backward",
    "run_forward",
]

_ATTENTION_DEFAULTS: dict[str, Any] = {**(attention.__kwdefaults__ or {}), "return_lse": True}
_PAGED_DEFAULTS: dict[str, Any] = paged_attention.__kwdefaults__ or {}


def check_attention(arguments: Mapping[str, Any]) -> AttentionCall:
    """Raises what `attention(**arguments)` would, or describes the call, with q, k and v cast for autocast."""
    call = describe_attention({**_ATTENTION_DEFAULTS, **arguments})
    select("forward", call)  # a forced back end may decline
    return call


def check_paged(arguments: Mapping[str, Any]) -> None:
    """Raises what `paged_attention(**arguments)` would."""
    call = describe_paged({**_PAGED_DEFAULTS, **arguments})
    select("paged", call)
    check_paged_values(call)


def describe_seeded(arguments: Mapping[str, Any], seed: Tensor) -> AttentionCall:
    """A call of `attention` or `varlen_attention` with a seed for dropout, int64 `[1]`, which neither takes."""
    call = describe_attention({**_ATTENTION_DEFAULTS, **arguments})
    # The passes are separate calls, and `use_backend` may hold for only one. Every back end draws the same pattern.
    return call._replace(dropout_seed=seed, backend=None)


def run_forward(call: AttentionCall) -> tuple[Tensor, Tensor]:
    """The output and the LSE."""
    out, lse = torch.ops.headlong.attention.default(*call)
    return out, lse


def run_backward(
    call: AttentionCall, dout: Tensor, out: Tensor, lse: Tensor, dlse: Tensor | None, whole_rows: bool = True
) -> tuple[Tensor, ...]:
    """dq, dk and dv. Without `whole_rows`, `out` and `lse` may span more keys than the call's."""
    return differentiate(backward_of(call, out, lse, dout, dlse, call.q.dtype, False, whole_rows))[:3]
