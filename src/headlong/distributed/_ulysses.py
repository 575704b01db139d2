"""Ulysses attention (Jacobs and others, 2023): each rank trades its tokens of all heads for all tokens of some."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from headlong import attention, attention_backward
from headlong._core.spec import Window
from headlong.distributed._agreement import agreement
from headlong.distributed._call import Settings, as_in_forward, describe, gradient_of_sinks
from headlong.distributed._layout import Layout, assemble, chunks_of
from headlong.distributed._peers import Peers


@torch.compiler.disable
def ulysses_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: ProcessGroup | None = None,
    layout: Layout | None = None,
    causal: bool = False,
    window: Window = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    deterministic: bool | None = None,
    check: bool = True,
) -> Tensor:
    """Compute `ring_attention`, from the same arguments, by all-to-all exchanges around one call of the kernel.

    The number of q's heads must be a multiple of the number of ranks. There may be any number of KV heads.
    """
    peers = Peers(group)
    arguments = {
        "q": q, "k": k, "v": v, "causal": causal, "window": window, "scale": scale, "softcap": softcap, "sinks": sinks,
        "deterministic": deterministic,
    }  # fmt: skip
    infers_layout = layout is None and (causal is not False or window is not None)
    with agreement(peers, "ulysses_attention", check, infers_layout) as facts:
        settings, q, k, v = describe(arguments, layout, peers, facts)
        if q.shape[2] % peers.size:
            raise ValueError(
                f"q has {q.shape[2]} heads, which {peers.size} ranks cannot share equally; it must have a multiple of "
                f"{peers.size}, or use ring_attention"
            )
    own_sinks = None if sinks is None else sinks.chunk(peers.size)[peers.rank]
    out: Tensor = _Ulysses.apply(settings, q, k, v, own_sinks)
    return out


class _Ulysses(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, settings: Settings, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
        # KV heads are repeated until the ranks can share them equally, which keeps each beside its queries.
        context.copies = settings.peers.size // math.gcd(k.shape[2], settings.peers.size)
        if context.copies > 1:
            k, v = k.repeat_interleave(context.copies, 2), v.repeat_interleave(context.copies, 2)
        q, k, v = _gather_tokens(settings, q, k, v)
        out, lse = attention(q, k, v, window=settings.window, sinks=sinks, return_lse=True, **settings.options)
        context.settings = settings
        context.save_for_backward(q, k, v, sinks, out, lse)
        return _gather_heads(settings, out)[0]

    @staticmethod
    def backward(context: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, sinks, out, lse = context.saved_tensors
        settings, copies = context.settings, context.copies
        with as_in_forward(settings, q.device):
            (dout,) = _gather_tokens(settings, dout)
            dq, dk, dv = attention_backward(
                dout, q, k, v, out, lse, window=settings.window, grad_dtype=lse.dtype if copies > 1 else None,
                **settings.options,
            )  # fmt: skip
            dsinks = gradient_of_sinks(sinks, dout, out, lse) if context.needs_input_grad[4] else None
            del dout
            dq, dk, dv = _gather_heads(settings, dq.to(q.dtype), dk, dv)
            if copies > 1:
                dk, dv = (gradient.unflatten(2, (-1, copies)).sum(3).to(q.dtype) for gradient in (dk, dv))
        return None, dq, dk, dv, dsinks


def _gather_tokens(settings: Settings, *tensors: Tensor) -> list[Tensor]:
    """Map from `[B, S / ranks, heads, D]` to `[B, S, heads / ranks, D]`, in the sequence's order."""
    peers = settings.peers
    transfers = [peers.all_to_all(tensor.unflatten(2, (peers.size, -1)).movedim(2, 0)) for tensor in tensors]
    # Each is dropped, with its buffers, as soon as it has been read.
    return [assemble(transfers.pop(0).wait()[0].unbind(), 1, settings.layout) for _ in tensors]


def _gather_heads(settings: Settings, *tensors: Tensor) -> list[Tensor]:
    """Undo `_gather_tokens`."""
    transfers = [settings.peers.all_to_all(_shards(tensor, settings.layout, settings.peers.size)) for tensor in tensors]
    return [torch.cat(transfers.pop(0).wait()[0].transpose(1, 2).unbind(), 2).contiguous() for _ in tensors]


def _shards(whole: Tensor, layout: Layout, ranks: int) -> Tensor:
    """Return `[ranks, S / ranks, B, heads, D]`. With tokens outermost, one `cat` makes it, with no write in place."""
    runs = [run for rank in range(ranks) for run in chunks_of(whole.transpose(0, 1), 0, layout, rank, ranks)]
    return torch.unflatten(torch.cat(runs), 0, (ranks, whole.shape[1] // ranks))
