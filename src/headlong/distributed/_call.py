"""What ring and Ulysses attention have in common: their arguments, and parts of their backward passes."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from headlong import use_backend
from headlong._core import checks
from headlong._core.limits import FLOAT_DTYPES, MAX_DISTANCE, MAX_LENGTH
from headlong._ops import internal
from headlong.distributed._layout import Layout, choose_layout
from headlong.distributed._peers import Peers, check_local


class Settings(NamedTuple):
    peers: Peers
    layout: Layout
    window: tuple[int | None, int | None]  # a causal mask included
    options: dict[str, Any]  # the keywords that every call of `attention` and `attention_backward` takes
    backend: Any


def describe(
    arguments: Mapping[str, Any], layout: Layout | None, peers: Peers, facts: dict[str, object]
) -> tuple[Settings, Tensor, Tensor, Tensor]:
    """Check this rank's arguments, add those that the ranks must share to `facts`, and cast q, k and v for autocast."""
    for name, value in arguments.items():
        check_local(name, value)
    for name in "qkv":
        checks.check_tensor(name, arguments[name], FLOAT_DTYPES)
    call = internal.check_attention(arguments)
    q, k, v = call.q, call.k, call.v
    peers.check_device("q", q)
    if (length := max(q.shape[1], k.shape[1]) * peers.size) > MAX_LENGTH:
        raise ValueError(f"the whole sequence has {length} tokens; the limit is {MAX_LENGTH}")

    left, right = (None if side == MAX_DISTANCE else side for side in (call.mask.left, call.mask.right))
    window = left, right
    layout = choose_layout(layout, peers.group, order_matters=peers.size > 1 and window != (None, None))
    trained = [name for name in ("q", "k", "v", "sinks") if getattr(arguments[name], "requires_grad", False)]
    facts |= {"q's shape": list(q.shape), "k's shape": list(k.shape), "v's shape": list(v.shape)}
    facts |= {"the dtype": q.dtype, "the device": q.device.type, "layout": layout, "causal": arguments["causal"]}
    score = {"scale": call.score.scale, "softcap": call.score.softcap}
    facts |= {"window": window, **score, "having sinks": call.score.sinks is not None}
    facts["what needs a gradient"] = trained if torch.is_grad_enabled() else []  # every rank joins a backward pass
    options = {**score, "deterministic": call.deterministic}
    return Settings(peers, layout, window, options, call.backend), q, k, v


@contextmanager
def as_in_forward(settings: Settings, device: torch.device) -> Iterator[None]:
    """Give a backward pass the forward's back end and dtype, wherever it is started."""
    if torch.is_grad_enabled():
        raise NotImplementedError("headlong's attention has no second derivative, so create_graph must be False")
    backend = nullcontext() if settings.backend is None else use_backend(settings.backend)
    with backend, torch.autocast(device.type, enabled=False):
        yield


def gradient_of_sinks(sinks: Tensor, dout: Tensor, out: Tensor, lse: Tensor) -> Tensor:
    """A sink is a key whose value is 0."""
    p = (sinks.to(lse.dtype)[:, None] - lse).exp().masked_fill(lse == -math.inf, 0)  # [B, H, S]
    delta = (dout.to(lse.dtype) * out).sum(-1).mT
    return -(p * delta).sum((0, 2)).to(sinks.dtype)
