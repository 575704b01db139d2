"""Ring attention (Liu, Zaharia and Abbeel, 2023): queries stay, and each rank's keys and values visit the others.

Keys go straight from their owner to each reader, and their gradients straight back, so nothing passes through a rank
that does not need it.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from headlong import attention, attention_backward, merge_states
from headlong._core.limits import lse_dtype
from headlong._core.spec import Window
from headlong.distributed._agreement import agreement
from headlong.distributed._call import Settings, as_in_forward, describe, gradient_of_sinks
from headlong.distributed._layout import Layout
from headlong.distributed._peers import Peers, Transfer, may_be_saved
from headlong.distributed._schedule import Block, Geometry, Step, halves, schedule, size


@torch.compiler.disable
def ring_attention(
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
    """Return this rank's shard of `headlong.attention` over the whole sequence. Every rank of the group calls it, and
    joins its backward pass. The keywords not listed here are those of `attention`.

    Args:
        q: This rank's shard, `[B, Sq / ranks, H, D]`, and likewise `k` and `v`.
        group: The ranks that share the sequence; all by default.
        layout: Which tokens each rank holds; by default, the layout that `shard` has used for this group. If it has
            used none or both, a causal mask or a window needs this argument.
        sinks: `[H]`, the same on every rank. Each rank gets a partial gradient, to be summed over the group.
        check: Compare the ranks' arguments first, so that a bad or differing one is an error on all of them. With
            NCCL alone that waits for the GPU. It must be the same on every rank.
    """
    peers = Peers(group)
    arguments = {
        "q": q, "k": k, "v": v, "causal": causal, "window": window, "scale": scale, "softcap": softcap, "sinks": sinks,
        "deterministic": deterministic,
    }  # fmt: skip
    infers_layout = layout is None and (causal is not False or window is not None)
    with agreement(peers, "ring_attention", check, infers_layout) as facts:
        settings, q, k, v = describe(arguments, layout, peers, facts)
    out: Tensor = _Ring.apply(settings, q, k, v, sinks)
    return out


class _Ring(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, settings: Settings, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
        own, steps = _schedule(settings, q, k)
        state = None
        for blocks, keys, values in _kv_blocks(settings.peers, own, steps, k, v):
            for block in blocks:
                state = _attend(state, block, q, keys, values, sinks, settings)
        out, lse = state or _initial_state(q, v, sinks)
        out = out.to(q.dtype)
        context.settings = settings
        context.save_for_backward(q, k, v, sinks, out, lse)
        return out

    @staticmethod
    def backward(context: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, sinks, out, lse = context.saved_tensors
        with as_in_forward(context.settings, q.device):
            dq, dk, dv = _differentiate(context.settings, dout, q, k, v, out, lse)
            dsinks = gradient_of_sinks(sinks, dout, out, lse) if context.needs_input_grad[4] else None
        return None, dq, dk, dv, dsinks


def _schedule(settings: Settings, q: Tensor, k: Tensor) -> tuple[tuple[Block, ...], tuple[Step, ...]]:
    peers = settings.peers
    return schedule(Geometry(settings.layout, peers.size, q.shape[1], k.shape[1], *settings.window), peers.rank)


def _kv_blocks(
    peers: Peers, own: Sequence[Block], steps: Sequence[Step], k: Tensor, v: Tensor
) -> Iterator[tuple[Sequence[Block], Tensor, Tensor]]:
    """Yield blocks with their k and v: `own`, then each step's, while the next step's k and v are in flight."""
    current = own, k, v
    for step in steps:
        sent = [_concatenate(tensor, step.sent) for tensor in (k, v)]
        transfer = peers.exchange(sent, step.reader, _shapes(step.fetched, k, v), step.owner, k.dtype, k.device)
        yield current
        keys, values = transfer.wait()
        current = step.blocks, keys, values
    yield current


def _concatenate(tensor: Tensor, runs: Sequence[slice]) -> Tensor:
    chunks = [tensor[:, run] for run in runs or [slice(0, 0)]]
    return chunks[0] if len(chunks) == 1 else torch.cat(chunks, 1)


def _shapes(runs: Sequence[slice], *tensors: Tensor) -> list[tuple[int, ...]]:
    return [(tensor.shape[0], size(*runs), *tensor.shape[2:]) for tensor in tensors]


def _attend(
    state: tuple[Tensor, Tensor] | None,
    block: Block,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    settings: Settings,
) -> tuple[Tensor, Tensor]:
    """Merge the block into `state`, the fp32 output and the LSE so far, and return the result."""
    rows, every_row = block.rows, size(block.rows) == q.shape[1]
    if state is None and not every_row:
        state = _initial_state(q, v, sinks)
    part: tuple[Tensor, Tensor] = attention(
        q[:, rows], k[:, block.keys], v[:, block.keys], sinks=sinks if state is None else None,
        out_dtype=lse_dtype(q.dtype), return_lse=True, **block.mask(), **settings.options,
    )  # fmt: skip
    if state is None:
        return part
    out, lse = state
    merged = merge_states([out[:, rows], part[0]], [lse[..., rows], part[1]])
    if every_row:
        return merged
    if may_be_saved():  # `state` is the output of an op, and must stay as it is
        return _replace_rows(out, merged[0], rows, 1), _replace_rows(lse, merged[1], rows, 2)
    out[:, rows], lse[..., rows] = merged
    return state


def _replace_rows(whole: Tensor, part: Tensor, rows: slice, dim: int) -> Tensor:
    before, _, after = whole.tensor_split([rows.start, rows.stop], dim)
    return torch.cat([before, part, after], dim)


def _initial_state(q: Tensor, v: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
    batch, length, heads, _ = q.shape
    out = q.new_zeros((batch, length, heads, v.shape[-1]), dtype=lse_dtype(q.dtype))
    if sinks is None:
        return out, out.new_full((batch, heads, length), -math.inf)
    return out, sinks.to(out.dtype)[:, None].repeat(batch, 1, length)


def _differentiate(
    settings: Settings, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor
) -> tuple[Tensor, ...]:
    """Each step's kernels run while the next step's keys arrive and the last step's gradients return."""
    peers, sums = settings.peers, lse.dtype
    dq, dk, dv = (tensor.new_zeros(tensor.shape, dtype=sums) for tensor in (q, k, v))

    def add(blocks: Sequence[Block], keys: Tensor, values: Tensor, dkeys: Tensor, dvalues: Tensor) -> None:
        for block in blocks:
            rows, columns = block.rows, block.keys
            partials = attention_backward(
                dout[:, rows], q[:, rows], keys[:, columns], values[:, columns], out[:, rows], lse[..., rows],
                grad_dtype=sums, **block.mask(), **settings.options,
            )  # fmt: skip
            for total, part in zip((dq[:, rows], dkeys[:, columns], dvalues[:, columns]), partials, strict=True):
                total += part

    def collect(step: Step, transfer: Transfer) -> None:
        for total, returned in zip((dk, dv), transfer.wait(), strict=True):
            for run, part in zip(step.sent, returned.split([size(run) for run in step.sent], 1), strict=True):
                total[:, run].add_(part)

    # The rank's own work comes in two halves, to cover the first keys' arrival and the last gradients' return.
    own, steps = _schedule(settings, q, k)
    opening, closing = halves(own) if steps else (own, ())
    kv_blocks = _kv_blocks(peers, opening, steps, k, v)
    add(*next(kv_blocks), dk, dv)
    returning: list[tuple[Step, Transfer]] = []
    for step, (blocks, keys, values) in zip(steps, kv_blocks, strict=True):
        theirs = [tensor.new_zeros(tensor.shape, dtype=sums) for tensor in (keys, values)]
        add(blocks, keys, values, *theirs)
        if returning:
            collect(*returning.pop())
        shapes = _shapes(step.sent, k, v)
        returning.append((step, peers.exchange(theirs, step.owner, shapes, step.reader, sums, k.device)))
    add(closing, k, v, dk, dv)
    if returning:
        collect(*returning.pop())
    return dq.to(q.dtype), dk.to(q.dtype), dv.to(q.dtype)
