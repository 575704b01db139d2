"""Attention over a cache: the dense forward pass on groups of sequences, with each tile gathered from its pages."""

import itertools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from headlong._backends.torch import forward, invariant
from headlong._backends.torch.invariant import round_up, take
from headlong._backends.torch.online_softmax import Forward, Tiles, slices
from headlong._core.cache_calls import PagedCall
from headlong._core.calls import AttentionCall, Plan, lse_dtype
from headlong._core.headroom import sum_scale

# A group's copy of its queries stays near this many elements.
_GROUP_ELEMENTS = 2**24


def decline(call: PagedCall) -> str | None:
    return None


def plan(call: PagedCall) -> Plan:
    queries = _most_queries(call)
    tiles = _choose_tiles(call, _dense_call(call, call.q.new_empty(()).expand(1, queries, *call.q.shape[-2:])))
    return Plan(
        kernel=f"PyTorch matmuls and an online softmax over gathered pages, in {lse_dtype(call.q.dtype)}",
        tiles=str(tiles),
    )


def run(call: PagedCall, out: Tensor, lse: Tensor | None) -> None:
    q = call.q.flatten(0, -3)  # [T, H, D]
    tokens, heads, _ = q.shape
    if call.cu_seqlens_q is None:
        offsets = torch.arange(call.batch + 1, device=call.device) * call.q.shape[1]
    else:
        offsets = call.cu_seqlens_q.long()
    bad = _bad_sequences(call, offsets)
    counts, lengths = offsets.diff().clamp(min=0) * ~bad, call.seq_lens * ~bad

    # The spare last row takes what the groups' padding gives.
    outs = out.new_zeros(tokens + 1, heads, out.shape[-1])
    lses = q.new_full((tokens + 1, heads), -math.inf, dtype=lse_dtype(q.dtype))
    for group, queries in _groups(call, counts):
        query = torch.arange(queries, device=call.device)
        row = torch.where(query < counts[group, None], offsets[group, None] + query, tokens)  # [sequences, queries]
        slopes, q_scale = call.alibi_slopes, call.q_scale
        dense = _dense_call(call, take(q, (row.clamp(max=tokens - 1),)))
        dense = dense._replace(
            q_factor=call.q_factor,
            q_scale=q_scale[group] if q_scale is not None and q_scale.dim() == 4 and q_scale.numel() > 1 else q_scale,
            alibi_slopes=slopes[group] if slopes is not None and slopes.dim() == 2 else slopes,
            q_offsets=lengths[group] - counts[group],
            key_start=None if call.key_start is None else call.key_start[group],
            key_end=lengths[group].clamp(max=dense.k.shape[1]),
        )
        group_out, group_lse = dense.new_outputs()
        assert group_lse is not None
        with torch._C._DisableAutocast():
            _PagedForward(dense, call, group).fill(group_out, group_lse)
        outs[row], lses[row] = group_out, group_lse.mT

    # Each bad sequence counts 1 from its first row up to its last.
    edges = offsets.clamp(0, tokens)
    steps = edges.new_zeros(tokens + 1).index_add_(0, edges[:-1], bad.long()).index_add_(0, edges[1:], -bad.long())
    spoilt = steps.cumsum(0)[:, None] > 0
    out.copy_(outs.masked_fill_(spoilt[..., None], math.nan)[:-1].view_as(out))
    if lse is not None:
        lse.copy_(lses.masked_fill_(spoilt, math.nan)[:-1].view(out.shape[:-1]).mT)


def _most_queries(call: PagedCall) -> int:
    queries = call.q.shape[-3]
    return queries if call.max_seqlen_q is None else min(queries, call.max_seqlen_q)


def _bad_sequences(call: PagedCall, offsets: Tensor) -> Tensor:
    outside = (offsets < 0) | (offsets > call.q.shape[:-2].numel())
    bad = outside[:-1] | outside[1:] | (offsets.diff() > _most_queries(call))
    bad |= (call.seq_lens < 0) | (call.seq_lens > call.capacity)
    if call.key_start is not None:
        bad |= call.key_start < 0
    return bad if call.block_table is None else bad | call.stray_pages().any(1)


def _groups(call: PagedCall, counts: Tensor) -> Iterator[tuple[slice, int]]:
    """Runs of sequences, each with the number of queries to which they are padded."""
    if counts.is_cpu:
        runs = [(len(list(equal)), queries) for queries, equal in itertools.groupby(counts.tolist())]
    else:  # reading the counts would wait for the device
        runs = [(call.batch, round_up(_most_queries(call), invariant.TILES.rows if call.batch_invariant else 1))]
    first = 0
    for sequences, queries in runs:
        if queries:
            step = 1 if call.batch_invariant else max(_GROUP_ELEMENTS // (queries * call.q.shape[-2:].numel()), 1)
            yield from ((group, queries) for group in slices(range(first, first + sequences), step))
        first += sequences


def _dense_call(call: PagedCall, q: Tensor) -> AttentionCall:
    """The call on some sequences' queries, less ranges, slopes and scales. Its k and v have a shape but no data."""
    capacity = round_up(call.capacity, invariant.TILES.keys if call.batch_invariant else 1) if call.k.numel() else 0
    k, v = (q.new_empty(()).expand(q.shape[0], capacity, *cache.shape[2:]) for cache in (call.k, call.v))
    return AttentionCall(
        q, k, v, cu_seqlens_q=None, cu_seqlens_k=None, scale=call.scale, window_left=call.window_left,
        window_right=call.window_right, softcap=call.softcap, sinks=call.sinks, alibi_slopes=None, mask=None, bias=None,
        dropout_p=0.0, dropout_seed=None, q_offset=None, q_offsets=None, key_start=None, key_end=None,
        out_dtype=call.out_dtype, return_lse=True, backend=call.backend,
    )  # fmt: skip


def _choose_tiles(call: PagedCall, dense: AttentionCall) -> Tiles:
    return invariant.TILES if call.batch_invariant else forward.choose_tiles(dense)


class _PagedForward(Forward):
    def __init__(self, dense: AttentionCall, paged: PagedCall, group: slice) -> None:
        super().__init__(dense, _choose_tiles(paged, dense))
        self.paged, self.first = paged, group.start
        self.sum_scale = sum_scale(self.dtype)  # the tiles are dequantised, so their values may be of any size

    def load(self, batch: slice, keys: slice) -> tuple[Tensor, Tensor]:
        """Keys that are not live come from some place in the pool, and the forward pass hides them."""
        call = self.paged
        pages, page_size = call.k.shape[:2]
        batch = slice(self.first + batch.start, self.first + batch.stop)
        key = torch.arange(keys.start, keys.stop, device=call.device).clamp_(max=call.capacity - 1)
        if call.block_table is None:
            page = torch.arange(batch.start, batch.stop, device=call.device)[:, None]
        else:
            page = call.block_table[batch, key // page_size].long().clamp_(0, pages - 1)
        place = (page, key % page_size)
        return (
            self._gather(call.k, place, call.k_factor, call.k_scale, batch),
            self._gather(call.v, place, call.v_factor, call.v_scale, batch),
        )

    def _gather(
        self, cache: Tensor, place: tuple[Tensor, Tensor], factor: float, scale: Tensor | None, batch: slice
    ) -> Tensor:
        # One layout whatever the pool's, since a matmul's bits may depend on it.
        tile = take(cache, place).to(self.dtype).contiguous()  # [batch, keys, KV heads, ...]
        if factor != 1:
            tile *= factor
        if scale is not None:
            tile *= scale.reshape(1) if scale.numel() == 1 else scale[batch] if scale.dim() == 4 else scale
        return tile.transpose(1, 2)
