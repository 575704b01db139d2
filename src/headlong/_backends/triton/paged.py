"""Attention over a cache: from a call to one or two sweeps of the forward kernel."""

from collections.abc import Iterator

import torch
from torch import Tensor

from headlong._backends.triton import devices, launch, splits, tiles
from headlong._backends.triton.arguments import AlignedView, alike, row_view, scale_view, slot_view
from headlong._backends.triton.forward import describe_shape
from headlong._backends.triton.kernels.formats import raw_view
from headlong._backends.triton.kernels.pages import Cache
from headlong._backends.triton.kernels.sequences import ANY_LENGTH, describe_batch
from headlong._backends.triton.splits import FEW_QUERIES
from headlong._backends.triton.sweeps import Sweep
from headlong._core.calls import Plan
from headlong._core.spec import Spec


def decline(call: Spec) -> str | None:
    return devices.decline_attention(call.q, call.k)


def plan(call: Spec) -> Plan:
    out = torch.empty((*call.q.shape[:-1], call.v.shape[-1]), dtype=call.out_dtype, device="meta")
    first, *others = (sweep.plan() for sweep in _sweeps(call, out, devices.describe(call.device)))
    if not others:
        return first
    both = f"for sequences of up to {FEW_QUERIES} queries, {{}}; for the others, {{}}"
    return Plan(both.format(first.kernel, others[0].kernel), both.format(first.tiles, others[0].tiles))


def run(call: Spec, out: Tensor, lse: Tensor | None) -> None:
    for step in prepare(call, out, lse, devices.describe(call.device)):
        launch.start(step, call.device)


def prepare(call: Spec, out: Tensor, lse: Tensor | None, device: devices.Device) -> Iterator[launch.Launch]:
    for sweep in _sweeps(call, out, device):
        yield from sweep.launches(lse)


def _sweeps(call: Spec, out: Tensor, device: devices.Device) -> list[Sweep]:
    """One for all sequences; or, if a packed batch may mix decoding with prefill, one for each kind."""
    batch = describe_batch(call)
    k, v = alike([raw_view(call.k), raw_view(call.v)])
    q, out_view, _ = alike([raw_view(call.q), row_view(out), k])  # an unaligned q need not slow the cache's loads
    cache = describe_cache(call)
    longest = call.most_queries

    def sweep(queries: int, fewest: int = 0, most: int = ANY_LENGTH) -> Sweep:
        """With tiles that suit `queries`, for the sequences that have from `fewest` to `most`."""
        few = queries <= FEW_QUERIES
        rows = tiles.row_class(queries * batch.group)
        if call.batch_invariant:  # of a sequence's queries, only whether they are few may matter
            rows = tiles.row_class(batch.group) if few else tiles.TALLEST
        shape = describe_shape(call, queries, isinstance(k, AlignedView), device)._replace(rows=rows)
        chosen = batch._replace(fewest_queries=fewest, most_queries=most) if call.packed else batch
        whole = Sweep(call, (q, k, v, out_view), chosen, shape, tiles.choose(shape, device), cache, device)
        if call.batch_invariant:
            return whole._replace(pieces=splits.invariant(call.kv.capacity) if few else None)
        keys = min(call.kv.capacity, batch.window_left + min(longest, most))
        return whole._replace(pieces=splits.choose(whole.programs(), whole.tiles, keys, device))

    if not call.packed or longest <= FEW_QUERIES:
        return [sweep(longest)]
    return [sweep(1, most=FEW_QUERIES), sweep(longest, fewest=FEW_QUERIES + 1)]


def describe_cache(call: Spec) -> Cache:
    pages, page_size = call.k.shape[:2]
    return Cache(
        table=None if call.kv.block_table is None else slot_view(call.kv.block_table),
        pages=pages,
        page_size=max(min(page_size, call.kv.capacity), 1),  # which fits 32 bits, and divides, even with no capacity
        k_scale=scale_view(call.scales.k),
    )
