"""What ring and Ulysses attention have in common: their arguments, kernel calls and backward passes."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from headlong import use_backend
from headlong._core import checks
from headlong._core.limits import FLOAT_DTYPES, MAX_DISTANCE, MAX_LENGTH
from headlong._ops import internal
from headlong.distributed import _masks
from headlong.distributed._agreement import agreement
from headlong.distributed._layout import Layout, choose_layout
from headlong.distributed._peers import Peers, check_local

_POSITIONAL = ("window", "cu_seqlens", "key_ranges", "alibi_slopes")  # with these, the order of the tokens matters


class Settings(NamedTuple):
    peers: Peers
    layout: Layout
    window: tuple[int | None, int | None]  # a causal mask included
    options: dict[str, Any]  # the keywords that every kernel call takes, in both passes
    backend: Any
    documents: tuple[int, ...] | None  # `cu_seqlens`, if it is on the host
    # The rest is filled in once the ranks agree. The seed is no saved tensor, which a checkpoint would draw again.
    dropout_seed: Tensor | None = None
    bad: Tensor | None = None  # whether a `cu_seqlens` that no host has read is bad, or differs among the ranks

    def seeded(self, number: int = 0) -> dict[str, Any]:
        """Return the options of this rank's kernel call `number`.

        Each call counts queries, keys and heads from 0, so it needs a key of its own for Philox. Ranks that were seeded
        alike draw the same seed.
        """
        if self.dropout_seed is None:
            return self.options
        return self.options | {"dropout_seed": self.dropout_seed + (number * self.peers.size + self.peers.rank)}

    def poisoned(self, out: Tensor) -> Tensor:
        return out if self.bad is None else out.masked_fill(self.bad, math.nan)


class Inputs(NamedTuple):
    """On q's device, with q, k and v cast for autocast, and the indices in int32."""

    q: Tensor
    k: Tensor
    v: Tensor
    sinks: Tensor | None
    alibi_slopes: Tensor | None
    key_ranges: Tensor | None
    cu_seqlens: Tensor | None


def describe(
    function: str, group: ProcessGroup | None, layout: Layout | None, check: bool, **arguments: Any
) -> tuple[Settings, Inputs]:
    """Check this rank's arguments, and compare them with the other ranks'."""
    peers = Peers(group)
    ordered = arguments["causal"] is not False or any(arguments[name] is not None for name in _POSITIONAL)
    with agreement(peers, function, check, infers_layout=layout is None and ordered) as facts:
        settings, inputs = _checked(arguments, layout, peers, facts)
        q, offsets, length = inputs.q, inputs.cu_seqlens, inputs.q.shape[1] * peers.size
        if function == "ulysses_attention" and q.shape[2] % peers.size:
            raise ValueError(
                f"q has {q.shape[2]} heads, which {peers.size} ranks cannot share equally; it must have a multiple of "
                f"{peers.size}, or use ring_attention"
            )
        compared, values = check and peers.size > 1, settings.documents
        waits = compared and peers.waits_for(q.device)  # so reading a GPU's offsets adds no wait
        if offsets is not None and values is None and (waits or internal.checks_wanted(offsets)):
            values = _masks.read_offsets(offsets, length)
        facts["cu_seqlens"] = values and list(values)

    if offsets is not None and values is not None:
        inputs = inputs._replace(cu_seqlens=_masks.to_device(offsets, q.device))
    elif offsets is not None:
        offsets, bad = _masks.valid_offsets(offsets, length, peers if compared else None)
        settings, inputs = settings._replace(bad=bad), inputs._replace(cu_seqlens=offsets)
    if settings.options["dropout_p"] > 0:  # one draw, however many kernels run, so the ranks' generators stay in step
        settings = settings._replace(dropout_seed=internal.draw_seed(q.device))
    return settings, inputs


def _checked(
    arguments: Mapping[str, Any], layout: Layout | None, peers: Peers, facts: dict[str, object]
) -> tuple[Settings, Inputs]:
    """Add all that the ranks must share to `facts`, but for the values of `cu_seqlens`, which stays where it is."""
    for name, value in arguments.items():
        check_local(name, value)
    for name in "qkv":
        checks.check_tensor(name, arguments[name], FLOAT_DTYPES)
    peers.check_device("q", arguments["q"])
    device, offsets, ranges = arguments["q"].device, arguments["cu_seqlens"], arguments["key_ranges"]
    if ranges is not None:
        ranges = _masks.to_device(_masks.check_indices("key_ranges", ranges, device), device)
    call = internal.check_attention({**arguments, "key_ranges": ranges})
    q, k, v, slopes = call.q, call.k, call.v, call.score.alibi_slopes
    if (length := max(q.shape[1], k.shape[1]) * peers.size) > MAX_LENGTH:
        raise ValueError(f"the whole sequence has {length} tokens; the limit is {MAX_LENGTH}")
    documents = None
    if offsets is not None:
        if _masks.on_host(_masks.check_documents(offsets, q, k)):
            documents = _masks.read_offsets(offsets, length)
        slopes = None if slopes is None else slopes.flatten()  # those of the one sequence serve all its documents

    left, right = (None if side == MAX_DISTANCE else side for side in (call.mask.left, call.mask.right))
    window = left, right
    ordered = window != (None, None) or any(each is not None for each in (offsets, ranges, slopes))
    layout = choose_layout(layout, peers.group, order_matters=peers.size > 1 and ordered)
    trained = [name for name in ("q", "k", "v", "sinks") if getattr(arguments[name], "requires_grad", False)]
    facts |= {"q's shape": list(q.shape), "k's shape": list(k.shape), "v's shape": list(v.shape)}
    facts |= {"the dtype": q.dtype, "the device": q.device.type, "layout": layout, "causal": arguments["causal"]}
    score = {"scale": call.score.scale, "softcap": call.score.softcap, "dropout_p": call.score.dropout_p}
    facts |= {"window": window, **score, "having sinks": call.score.sinks is not None}
    facts["having alibi_slopes"] = slopes is not None
    for name in ("cu_seqlens", "key_ranges"):
        given = arguments[name]
        facts[f"the shape of {name}"] = None if given is None else list(given.shape)
        facts[f"the device of {name}"] = None if given is None else given.device.type  # which decides what travels
    facts["what needs a gradient"] = trained if torch.is_grad_enabled() else []  # every rank joins a backward pass
    options = {**score, "deterministic": call.deterministic}
    settings = Settings(peers, layout, window, options, call.backend, documents)
    return settings, Inputs(q, k, v, call.score.sinks, slopes, ranges, offsets)


def attend(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
    """Return the output and the LSE of `attention`, or with offsets of `varlen_attention` on a batch of one."""
    packed = "cu_seqlens_q" in options
    tensors = (q[0], k[0], v[0]) if packed else (q, k, v)
    out, lse = internal.attention_with_seed(*tensors, return_lse=True, **options)
    return (out[None], lse[None]) if packed else (out, lse)


def differentiate(*tensors: Tensor, **options: Any) -> list[Tensor]:
    """Return dq, dk and dv of `attend`, from the arguments of `attention_backward`."""
    packed = "cu_seqlens_q" in options
    gradients = internal.attention_backward_with_seed(*(x[0] if packed else x for x in tensors), **options)
    return [gradient[None] if packed else gradient for gradient in gradients]


@contextmanager
def as_in_forward(settings: Settings, device: torch.device) -> Iterator[None]:
    """Give a backward pass the forward's back end and dtype, wherever it is started."""
    if torch.is_grad_enabled():
        raise NotImplementedError("headlong's attention has no second derivative, so create_graph must be False")
    backend = nullcontext() if settings.backend is None else use_backend(settings.backend)
    with backend, torch.autocast(device.type, enabled=False):
        yield
