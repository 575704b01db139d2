"""The backward pass of sparse attention, for a run of queries at a time.

Rows of 576 columns are too wide for one program to hold, so `sparse_scores` leaves P and dS in a workspace, and each
tile of columns of a gradient is then a plain GEMM. Each query has its own keys, so their gradients are added to the
rows atomically; or they are stored for each entry, and `sum_entries` adds them in a fixed order.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from headlong._backends.triton.arguments import Value, View
from headlong._backends.triton.kernels.backward.common import make_stats, recompute_p
from headlong._backends.triton.kernels.gemm import count_segments, gemm, segment_range, stream_gemm
from headlong._backends.triton.kernels.indexed import find_slots, has_bad_entry
from headlong._backends.triton.kernels.memory import load_rows, row_pointers, store_rows
from headlong._backends.triton.kernels.scores import Score
from headlong._backends.triton.kernels.sequences import Batch, Cache, load_sequence


class Run(NamedTuple):
    """The queries of a launch. Each has `tiles` programs for each KV head. All views have queries as their tokens."""

    first_query: Value
    kv_heads: Value
    group: Value
    tiles: Value
    counts: Value  # int32 [T, Hkv]: how many entries count, or -1 for a bad list


class Work(NamedTuple):
    query: Value
    own: Value  # the query's index in the run, and so in the workspaces
    kv_head: Value
    tile: Value


@triton.jit
def _find_work(run: Run, first_program: tl.tensor) -> Work:
    program = first_program + tl.program_id(0).to(tl.int64)
    tile, program = (program % run.tiles).to(tl.int32), program // run.tiles
    return Work(run.first_query + program // run.kv_heads, program // run.kv_heads, program % run.kv_heads, tile)


@triton.jit
def _count_pointer(run: Run, work: Work) -> tl.tensor:
    return run.counts + work.query * run.kv_heads + work.kv_head


@triton.jit
def _find_heads(run: Run, work: Work, first: tl.tensor, HEADS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return some heads of the group, and which of them exist."""
    heads = first + tl.arange(0, HEADS)
    return work.kv_head * run.group + heads, heads < run.group


@triton.jit
def _rows(view: View, token: tl.tensor, heads: tl.tensor) -> tl.tensor:
    return row_pointers(view, token * 0, token, heads)


@triton.jit
def sparse_delta(
    run: Run,
    batch: Batch,
    cache: Cache,
    out: View,
    dout: View,
    dlse: "View | None",
    delta: View,
    first_program: tl.tensor,
    HEADS: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    """A program finds delta for a tile of heads. The first of a list's also checks it."""
    work = _find_work(run, first_program)
    heads, live = _find_heads(run, work, work.tile * HEADS, HEADS)
    columns = tl.arange(0, VALUES)
    products = load_rows(out, _rows(out, work.query, heads), columns, live).to(tl.float32)
    dots = tl.sum(products * load_rows(dout, _rows(dout, work.query, heads), columns, live).to(tl.float32), 1)
    if dlse is not None:
        dots -= tl.load(_rows(dlse, work.query, heads), live, other=0)
    tl.store(_rows(delta, work.query, heads), dots, live)
    if work.tile == 0:
        sequence = load_sequence(batch, work.query)
        bad = sequence.bad | has_bad_entry(cache, work.query, work.kv_head, sequence.key_start, sequence.key_end)
        tl.store(_count_pointer(run, work), tl.where(bad, -1, sequence.key_end))


@triton.jit
def sparse_scores(
    run: Run,
    cache: Cache,
    score: Score,
    q: View,
    k: View,
    v: View,
    dout: View,
    lse: View,
    delta: View,
    p_out: View,
    ds_out: View,
    first_program: tl.tensor,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
    DEPTH: tl.constexpr,
    UNIT: tl.constexpr,
    P_SCALE: tl.constexpr,  # multiplies the P that is stored
    PRECISION: tl.constexpr,
) -> None:
    """A program stores one tile of P and of dS, unless all its entries are past the count."""
    work = _find_work(run, first_program)
    head_tiles, count = tl.cdiv(run.group.to(tl.int32), HEADS), tl.load(_count_pointer(run, work))
    first = work.tile // head_tiles * KEYS
    if first >= count:
        return
    heads, live = _find_heads(run, work, work.tile % head_tiles * HEADS, HEADS)
    entries = first + tl.arange(0, KEYS)
    pages, offsets, seen = find_slots(cache, work.query, work.kv_head, entries, entries < count)
    k_rows, v_rows = row_pointers(k, pages, offsets, work.kv_head), row_pointers(v, pages, offsets, work.kv_head)
    qk = stream_gemm(q, _rows(q, work.query, heads), live, k, k_rows, seen, DEPTH, PRECISION)
    dp = stream_gemm(dout, _rows(dout, work.query, heads), live, v, v_rows, seen, DEPTH, PRECISION)

    numbers = (
        tl.load(_rows(lse, work.query, heads), live, other=0),
        tl.load(_rows(delta, work.query, heads), live, other=0),
    )
    stats = make_stats(numbers[0], numbers[1], (heads, heads), UNIT)  # which has no dropout to read those words
    p = tl.where(seen[None, :], recompute_p(qk * (score.scale * UNIT), qk, score, stats, heads, UNIT), 0.0)
    ds = tl.where(seen[None, :], p * (dp - stats.delta[:, None]), 0.0)
    store_rows(p_out, _rows(p_out, work.own, heads), entries, live, p * P_SCALE)
    store_rows(ds_out, _rows(ds_out, work.own, heads), entries, live, ds)


@triton.jit
def sparse_dq(
    run: Run,
    cache: Cache,
    scale: tl.tensor,
    k: View,
    ds: View,
    dq: View,
    first_program: tl.tensor,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SEGMENT: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """A program takes some heads and columns of dq through all the entries."""
    work = _find_work(run, first_program)
    head_tiles, count = tl.cdiv(run.group.to(tl.int32), HEADS), tl.load(_count_pointer(run, work))
    heads, live = _find_heads(run, work, work.tile % head_tiles * HEADS, HEADS)
    columns, steps = work.tile // head_tiles * COLUMNS + tl.arange(0, COLUMNS), tl.cdiv(tl.maximum(count, 0), KEYS)
    total = tl.zeros([HEADS, COLUMNS], tl.float32)
    for segment in range(count_segments(steps, SEGMENT)):
        acc = tl.zeros_like(total)
        first_step, end_step = segment_range(0, steps, segment, SEGMENT)
        for step in range(first_step, end_step):
            entries = step * KEYS + tl.arange(0, KEYS)
            pages, offsets, seen = find_slots(cache, work.query, work.kv_head, entries, entries < count)
            keys = load_rows(k, row_pointers(k, pages, offsets, work.kv_head), columns, seen)
            acc = gemm(acc, load_rows(ds, _rows(ds, work.own, heads), entries, live), keys, PRECISION)
        total = total + acc if SEGMENT else acc
    store_rows(dq, _rows(dq, work.query, heads), columns, live, total * tl.where(count < 0, float("nan"), scale))


@triton.jit
def _add_product(
    acc: tl.tensor,
    run: Run,
    work: Work,
    weights: View,
    rows: View,
    entries: tl.tensor,
    columns: tl.tensor,
    HEADS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """Add `weightsᵀ rows`, summed over the group's heads."""
    for first in range(0, run.group.to(tl.int32), HEADS):
        heads, live = _find_heads(run, work, first, HEADS)
        left = load_rows(weights, _rows(weights, work.own, heads), entries, live)
        acc = gemm(acc, tl.trans(left), load_rows(rows, _rows(rows, work.query, heads), columns, live), PRECISION)
    return acc


@triton.jit
def sparse_dkdv(
    run: Run,
    cache: Cache,
    scale: tl.tensor,
    weights: View,
    rows: View,
    p: "View | None",
    dout: "View | None",
    sums: View,
    places: "View | None",
    first_program: tl.tensor,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
    COLUMNS: tl.constexpr,
    P_SCALE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """A program finds some entries and columns of `scale weightsᵀ rows`, which is dk or dv, plus any `pᵀ dout`.

    Without `places`, it adds them to `sums`, which is [slots, Hkv, columns]. Otherwise `sums` is [queries, Hkv,
    entries, columns], and `places` gets each entry's row among the slots' and KV heads', or -1.
    """
    work = _find_work(run, first_program)
    column_tiles, count = tl.cdiv(rows.columns.to(tl.int32), COLUMNS), tl.load(_count_pointer(run, work))
    first, first_column = work.tile // column_tiles * KEYS, work.tile % column_tiles * COLUMNS
    entries, columns = first + tl.arange(0, KEYS), first_column + tl.arange(0, COLUMNS)
    pages, offsets, seen = find_slots(cache, work.query, work.kv_head, entries, entries < count)
    slots = pages * cache.page_size + offsets
    if places is not None:
        place = tl.where(seen, slots * run.kv_heads + work.kv_head, -1)
        tl.store(_rows(places, work.own, work.kv_head) + entries, place, first_column == 0)
    if first >= count:
        return
    acc = tl.zeros([KEYS, COLUMNS], tl.float32)
    acc = _add_product(acc, run, work, weights, rows, entries, columns, HEADS, PRECISION) * scale
    if dout is not None and first_column < dout.columns:
        acc = _add_product(acc * P_SCALE, run, work, p, dout, entries, columns, HEADS, PRECISION) * (1 / P_SCALE)
    if places is not None:
        store_rows(sums, row_pointers(sums, work.own, work.kv_head, entries), columns, seen, acc)
    else:
        pointers = row_pointers(sums, slots * 0, slots, work.kv_head)[:, None] + columns[None, :]
        tl.atomic_add(pointers, acc, seen[:, None] & (columns < sums.columns)[None, :], sem="relaxed")


@triton.jit
def sum_entries(
    parts: tl.tensor,
    places: tl.tensor,
    order: tl.tensor,
    entries: tl.tensor,
    width: tl.tensor,
    sums: tl.tensor,
    first_program: tl.tensor,
    COLUMNS: tl.constexpr,
) -> None:
    """`places` are sorted, and `order` has their rows of `parts`. The first of several equal ones adds them up."""
    index = first_program + tl.program_id(0).to(tl.int64)
    place = tl.load(places + index)
    if (place < 0) | (place == tl.load(places + index - 1, index > 0, other=-1)):
        return
    columns = tl.arange(0, COLUMNS)
    total = tl.load(sums + place * width + columns, columns < width)
    following = place
    while following == place:
        total += tl.load(parts + tl.load(order + index) * width + columns, columns < width)
        index += 1
        following = tl.load(places + index, index < entries, other=-1)
    tl.store(sums + place * width + columns, total, columns < width)
