"""Ulysses attention (Jacobs and others, 2023): each rank trades its tokens of all heads for all tokens of some."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from headlong._core.spec import Window
from headlong._ops.internal import gradient_of_sinks
from headlong.distributed._call import Inputs, Settings, as_in_forward, attend, describe, differentiate
from headlong.distributed._layout import Layout, assemble, chunks_of
from headlong.distributed._masks import mask_options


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
    alibi_slopes: Tensor | None = None,
    dropout_p: float = 0.0,
    cu_seqlens: Tensor | None = None,
    key_ranges: Tensor | None = None,
    deterministic: bool | None = None,
    check: bool = True,
) -> Tensor:
    """Compute `ring_attention`, from the same arguments, by all-to-all exchanges around one call of the kernel.

    The number of q's heads must be a multiple of the number of ranks. There may be any number of KV heads.
    """
    settings, inputs = describe("ulysses_attention", **locals())
    peers, by_head = settings.peers, (inputs.sinks, inputs.alibi_slopes)
    sinks, alibi_slopes = (None if each is None else each.chunk(peers.size, -1)[peers.rank] for each in by_head)
    if (key_ranges := inputs.key_ranges) is not None:
        key_ranges = assemble(peers.all_gather(key_ranges), 1, settings.layout)
    inputs = inputs._replace(sinks=sinks, alibi_slopes=alibi_slopes, key_ranges=key_ranges)
    out: Tensor = _Ulysses.apply(settings, *inputs)
    return out


class _Ulysses(torch.autograd.Function):
    """Takes the sinks and slopes of the rank's own heads, and the ranges of the whole sequence."""

    @staticmethod
    def forward(context: Any, settings: Settings, q: Tensor, k: Tensor, v: Tensor, *others: Tensor | None) -> Tensor:
        # KV heads are repeated until the ranks can share them equally, which keeps each beside its queries.
        context.copies = settings.peers.size // math.gcd(k.shape[2], settings.peers.size)
        if context.copies > 1:
            k, v = k.repeat_interleave(context.copies, 2), v.repeat_interleave(context.copies, 2)
        q, k, v = _gather_tokens(settings, q, k, v)
        inputs = Inputs(q, k, v, *others)
        out, lse = attend(q, k, v, sinks=inputs.sinks, **_options(settings, inputs))
        out = settings.poisoned(out)
        context.settings = settings
        context.save_for_backward(out, lse, *inputs)
        return _gather_heads(settings, out)[0]

    @staticmethod
    def backward(context: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        out, lse, *tensors = context.saved_tensors
        q, k, v, sinks, *_ = inputs = Inputs(*tensors)
        settings, copies, dsinks = context.settings, context.copies, None
        with as_in_forward(settings, q.device):
            (dout,) = _gather_tokens(settings, dout)
            grad_dtype = lse.dtype if copies > 1 else None
            dq, dk, dv = differentiate(dout, q, k, v, out, lse, grad_dtype=grad_dtype, **_options(settings, inputs))
            if sinks is not None and context.needs_input_grad[4]:
                dsinks = gradient_of_sinks(sinks, dout, out, lse)
            del dout
            dq, dk, dv = _gather_heads(settings, dq.to(q.dtype), dk, dv)
            if copies > 1:
                dk, dv = (gradient.unflatten(2, (-1, copies)).sum(3).to(q.dtype) for gradient in (dk, dv))
        return None, dq, dk, dv, dsinks, None, None, None


def _options(settings: Settings, inputs: Inputs) -> dict[str, Any]:
    masks = mask_options(inputs.cu_seqlens, inputs.cu_seqlens, inputs.key_ranges)
    return {"window": settings.window, **masks, "alibi_slopes": inputs.alibi_slopes, **settings.seeded()}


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
