"""The backward pass of sparse attention: from a call to launches of the kernels in `backward.indexed`."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from headlong._backends.triton import devices, launch, sparse
from headlong._backends.triton.arguments import AlignedView, View, alike, lse_view, note_on_loads, row_view, tile_width
from headlong._backends.triton.forward import describe_shape
from headlong._backends.triton.kernels.backward import indexed
from headlong._backends.triton.kernels.gemm import choose_segment
from headlong._backends.triton.kernels.scores import describe_scores, score_unit
from headlong._backends.triton.kernels.sequences import describe_batch
from headlong._backends.triton.launch import Launch
from headlong._core.calls import Plan
from headlong._core.sparse import SparseBackwardCall

MAX_WORKSPACE = 2**28  # bytes, unless one query needs more
_DELTA_HEADS = 4


class Tiles(NamedTuple):
    """They fit 64 KB of shared memory."""

    heads: int
    keys: int
    depth: int
    columns: int

    @classmethod
    def of(cls, q: Tensor, k: Tensor, aligned: bool) -> "Tiles":
        few = q.shape[1] // k.shape[2] <= 16
        if q.itemsize == 4 or not aligned:  # whose operands or addresses take more registers
            return cls(16 if few else 32, 32, 32, min(tile_width(q.shape[2]), 64))
        return cls(16 if few else 64, 64, 64, min(tile_width(q.shape[2]), 128))


def decline(call: SparseBackwardCall) -> str | None:
    return devices.decline_attention(call.forward.q, call.forward.k)


def plan(call: SparseBackwardCall) -> Plan:
    aligned = isinstance(_operands(call)[0], AlignedView)
    tiles = Tiles.of(call.forward.q, call.forward.k, aligned)
    sums = "then sum_entries in a fixed order" if call.deterministic else "with atomic sums"
    kernel = f"sparse_delta, sparse_scores, sparse_dq and sparse_dkdv, {sums}{note_on_loads(aligned)}"
    return Plan(kernel, f"{tiles.heads} heads × {tiles.keys} entries × {tiles.columns} columns")


def run(call: SparseBackwardCall, dq: Tensor, dk: Tensor, dv: Tensor | None, delta: Tensor) -> None:
    for step in prepare(call, dq, dk, dv, delta, devices.describe(call.device)):
        launch.start(step, call.device)


def _operands(call: SparseBackwardCall) -> list[View]:
    return [*alike([row_view(x) for x in (call.forward.q, call.forward.k, call.forward.v, call.dout)])]


def prepare(
    call: SparseBackwardCall, dq: Tensor, dk: Tensor, dv: Tensor | None, delta: Tensor, device: devices.Device
) -> Iterator[Launch]:
    """Each launch must have started before the next is asked for, since PyTorch's operations come between them."""
    forward, spec, (q, k, v, dout) = call.forward, sparse.as_batch(call.forward), _operands(call)
    (tokens, heads, head_dim), kv_heads, entries = dq.shape, dk.shape[2], forward.indices.shape[2]
    group, cache, aligned = heads // kv_heads, sparse.describe_lists(forward, spec), isinstance(q, AlignedView)
    tiles, precision = Tiles.of(forward.q, forward.k, aligned), describe_shape(spec, 1, aligned, device).precision
    head_tiles, key_tiles = -(-group // tiles.heads), -(-entries // tiles.keys)
    counts = dq.new_empty(tokens, kv_heads, dtype=torch.int32)

    def over(
        queries: range, kernel: object, programs: int, arguments: tuple[object, ...], *constants: object
    ) -> Launch:
        own = indexed.Run(queries.start, kv_heads, group, programs, counts)
        return Launch(kernel, len(queries) * kv_heads * programs, (own, *arguments), constants, warps=4, stages=2)

    dlse = None if call.dlse is None else lse_view(call.dlse)
    arguments = describe_batch(spec)._replace(keys=entries), cache, row_view(call.out), dout, dlse, lse_view(delta)
    yield over(
        range(tokens), indexed.sparse_delta, -(-group // _DELTA_HEADS), arguments, _DELTA_HEADS, tile_width(v.columns)
    )

    padded, widest = key_tiles * tiles.keys, max(head_dim, v.columns)
    query_bytes = padded * (2 * heads * dq.itemsize + call.deterministic * kv_heads * 4 * widest)
    room = min(max(MAX_WORKSPACE // query_bytes, 1), tokens)
    p, ds = map(row_view, dq.new_empty(2, room, heads, padded))
    parts = dq.new_empty(room * kv_heads * padded * widest * call.deterministic, dtype=torch.float32)
    # Each gradient's sum in fp32, and the operands of its GEMMs.
    folded = (p, dout) if dv is None else (None, None)
    terms = [(dk, (float(forward.scale), ds, q, *folded)), *([] if dv is None else [(dv, (1.0, p, dout, None, None))])]
    totals = [each.zero_() if each.itemsize == 4 else torch.zeros_like(each, dtype=torch.float32) for each, _ in terms]

    for first in range(0, tokens, room):
        queries = range(first, min(first + room, tokens))
        operands = cache, describe_scores(spec), q, k, v, dout, lse_view(call.lse), lse_view(delta), p, ds
        yield over(
            queries, indexed.sparse_scores, head_tiles * key_tiles, operands, *tiles[:3], score_unit(spec), precision
        )
        sizes, segment = (tiles.heads, tiles.keys, tiles.columns), choose_segment(entries, tiles.keys, dq.dtype)
        programs, factors = (
            head_tiles * -(-head_dim // tiles.columns),
            (cache, float(forward.scale), k, ds, row_view(dq)),
        )
        yield over(queries, indexed.sparse_dq, programs, factors, *sizes, segment, precision)
        for total, (_, term) in zip(totals, terms, strict=True):
            width = total.shape[3]
            programs = key_tiles * -(-width // tiles.columns)
            if not call.deterministic:
                sums = row_view(total.flatten(0, 1))
                yield over(queries, indexed.sparse_dkdv, programs, (cache, *term, sums, None), *sizes, precision)
                continue
            places = dq.new_empty(len(queries), kv_heads, padded, dtype=torch.int64)
            own = row_view(parts[: places.numel() * width].view(*places.shape, width))
            yield over(queries, indexed.sparse_dkdv, programs, (cache, *term, own, row_view(places)), *sizes, precision)
            ordered = parts, *places.flatten().sort(stable=True), places.numel(), width, total
            yield Launch(indexed.sum_entries, places.numel(), ordered, (tile_width(width),), warps=2, stages=1)
    for total, (gradient, _) in zip(totals, terms, strict=True):
        if total is not gradient:
            gradient.copy_(total)
