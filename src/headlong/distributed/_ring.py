"""Ring attention (Liu, Zaharia and Abbeel, 2023): queries stay, and each rank's keys and values visit the others.

Keys go straight from their owner to each reader, and their gradients straight back, so nothing passes through a rank
that does not need it.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from headlong import merge_states
from headlong._core.limits import lse_dtype
from headlong._core.spec import Window
from headlong._ops.internal import gradient_of_sinks
from headlong.distributed import _masks
from headlong.distributed._call import Inputs, Settings, as_in_forward, attend, describe, differentiate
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
    alibi_slopes: Tensor | None = None,
    dropout_p: float = 0.0,
    cu_seqlens: Tensor | None = None,
    key_ranges: Tensor | None = None,
    deterministic: bool | None = None,
    check: bool = True,
) -> Tensor:
    """Return this rank's shard of `headlong.attention` over the whole sequence. Every rank of the group calls it, and
    joins its backward pass. The keywords not listed here are those of `attention`.

    Args:
        q: This rank's shard, `[B, Sq / ranks, H, D]`, and likewise `k` and `v`.
        group: The ranks that share the sequence; all by default.
        layout: Which tokens each rank holds; by default, the layout that `shard` has used for this group. If it has
            used none or both, any mask or ALiBi needs this argument.
        sinks: `[H]`, the same on every rank. Each rank gets a partial gradient, to be summed over the group.
        cu_seqlens: `[documents + 1]`, the same on every rank: the offsets, in the whole sequence, of documents that do
            not see each other, as in `varlen_attention`. The batch must be 1. On the CPU, it also spares the transfers
            of keys that a rank does not see.
        key_ranges: `[B, Sq / ranks, R, 2]`, sharded like q. Keys count from the whole sequence's first, even with
            `cu_seqlens`. It too may be on the CPU.
        check: Compare the ranks' arguments first, so that a bad or differing one is an error on all of them. With
            NCCL alone that waits for the GPU. It must be the same on every rank.
    """
    settings, inputs = describe("ring_attention", **locals())
    out: Tensor = _Ring.apply(settings, _geometry(settings, inputs, key_ranges), *inputs)
    return out


def _geometry(settings: Settings, inputs: Inputs, key_ranges: Tensor | None) -> Geometry:
    """`key_ranges` is the caller's. A sender knows what its readers' ranges keep only if the hosts can tell it."""
    peers, lengths = settings.peers, (inputs.q.shape[1], inputs.k.shape[1])
    layout = settings.layout if peers.size > 1 else "contiguous"  # one rank's spans are adjacent
    alibi = inputs.alibi_slopes is not None
    geometry = Geometry(layout, peers.size, *lengths, *settings.window, settings.documents, alibi=alibi)
    if key_ranges is not None and _masks.on_host(key_ranges) and peers.size > 1 and "cpu" in peers.libraries:
        return geometry._replace(hulls=_masks.gather_hulls(key_ranges, geometry, peers))
    return geometry


class _Ring(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, settings: Settings, geometry: Geometry, *tensors: Any) -> Tensor:
        q, k, v, sinks, *_ = inputs = Inputs(*tensors)
        own, steps = schedule(geometry, settings.peers.rank)
        if steps and settings.dropout_seed is not None:  # a pattern follows its block, so cut as the backward pass does
            own = sum(halves(own), ())
        options, state = _block_options(settings, geometry, inputs), None
        for blocks, keys, values in _kv_blocks(settings.peers, own, steps, k, v):
            for block in blocks:
                state = _attend(state, block, q, keys, values, sinks, options(block))
        out, lse = state or _initial_state(q, v, sinks)
        out = settings.poisoned(out.to(q.dtype))
        context.settings, context.geometry = settings, geometry
        context.save_for_backward(out, lse, *inputs)
        return out

    @staticmethod
    def backward(context: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        out, lse, *tensors = context.saved_tensors
        inputs, dsinks = Inputs(*tensors), None
        with as_in_forward(context.settings, out.device):
            dq, dk, dv = _differentiate(context.settings, context.geometry, inputs, dout, out, lse)
            if inputs.sinks is not None and context.needs_input_grad[5]:
                dsinks = gradient_of_sinks(inputs.sinks, dout, out, lse)
        return None, None, dq, dk, dv, dsinks, None, None, None


def _block_options(settings: Settings, geometry: Geometry, inputs: Inputs) -> Callable[[Block], dict[str, Any]]:
    """Return a function that gives a block's keywords, the same in both passes."""
    masks = _masks.BlockMasks(geometry, settings.peers.rank, inputs.cu_seqlens, inputs.key_ranges)

    def options(block: Block) -> dict[str, Any]:
        return {**masks.options(block), "alibi_slopes": inputs.alibi_slopes, **settings.seeded(block.number)}

    return options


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
    options: dict[str, Any],
) -> tuple[Tensor, Tensor]:
    """Merge the block into `state`, the fp32 output and the LSE so far, and return the result."""
    rows, every_row = block.rows, size(block.rows) == q.shape[1]
    if state is None and not every_row:
        state = _initial_state(q, v, sinks)
    part = attend(
        q[:, rows], k[:, block.keys], v[:, block.keys], sinks=sinks if state is None else None,
        out_dtype=lse_dtype(q.dtype), **options,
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
    settings: Settings, geometry: Geometry, inputs: Inputs, dout: Tensor, out: Tensor, lse: Tensor
) -> tuple[Tensor, ...]:
    """Each step's kernels run while the next step's keys arrive and the last step's gradients return."""
    (q, k, v), peers, sums = inputs[:3], settings.peers, lse.dtype
    options = _block_options(settings, geometry, inputs)
    dq, dk, dv = (tensor.new_zeros(tensor.shape, dtype=sums) for tensor in (q, k, v))

    def add(blocks: Sequence[Block], keys: Tensor, values: Tensor, dkeys: Tensor, dvalues: Tensor) -> None:
        for block in blocks:
            rows, columns = block.rows, block.keys
            partials = differentiate(
                dout[:, rows], q[:, rows], keys[:, columns], values[:, columns], out[:, rows], lse[..., rows],
                grad_dtype=sums, **options(block),
            )  # fmt: skip
            for total, part in zip((dq[:, rows], dkeys[:, columns], dvalues[:, columns]), partials, strict=True):
                total += part

    def collect(step: Step, transfer: Transfer) -> None:
        for total, returned in zip((dk, dv), transfer.wait(), strict=True):
            for run, part in zip(step.sent, returned.split([size(run) for run in step.sent], 1), strict=True):
                total[:, run].add_(part)

    # The rank's own work comes in two halves, to cover the first keys' arrival and the last gradients' return.
    own, steps = schedule(geometry, peers.rank)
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
