"""The kernels that append KV to a cache: that of `store_kv`, and all that `attention_step` does before it attends."""

from typing import NamedTuple

import triton
import triton.language as tl

from headlong._backends.triton.arguments import Value, Vector, View, dynamic_scale_view, scale_view
from headlong._backends.triton.kernels.formats import narrow_to_bf16, narrow_to_fp8
from headlong._backends.triton.kernels.latent import store_latent
from headlong._backends.triton.kernels.memory import (
    Sizes,
    TokenRows,
    find_rows,
    load_rows,
    pointers_to,
    row_pointers,
    store_rows,
)
from headlong._backends.triton.kernels.quantize import finite_magnitudes, scale_for
from headlong._backends.triton.kernels.rotation import Heads, Tables, in_tables, rotate_rows
from headlong._backends.triton.kernels.sequences import Batch, Cache, Sequence, find_keys, load_sequence
from headlong._backends.triton.kernels.tree import DRAFTS, load_ancestors
from headlong._core.spec import Scale

_POSITIONS = tl.constexpr(1024)  # checked at a time


class Move(NamedTuple):
    source: View
    cache: View
    factor: Value
    scale: View | None
    dynamic_scale: View | None
    end: None = None


class Pool(NamedTuple):
    page_size: Value
    slots: Value


class Places(NamedTuple):
    """Where a tile's rows go in the cache. Only the live ones are stored."""

    rows: TokenRows
    page: Value  # these two are [ROWS]
    offset: Value


def describe_move(source: View, cache: View, scale: Scale) -> Move:
    return Move(source, cache, float(scale.factor), scale_view(scale), dynamic_scale_view(scale))


@triton.jit
def _put_rows(move: Move, places: Places, columns: tl.tensor, tile: tl.tensor, FP8: tl.constexpr) -> None:
    """Store a tile in the cache's dtype."""
    rows = places.rows
    if FP8 is not None:
        divisor = tl.full(rows.head.shape, 1.0, tl.float32) * move.factor
        if move.scale is not None:
            divisor *= tl.load(pointers_to(move.scale, rows), rows.live, other=1)
        if move.dynamic_scale is not None:
            divisor = scale_for(tl.max(finite_magnitudes(tile), 1), FP8)
            tl.store(row_pointers(move.dynamic_scale, places.page, places.offset, rows.head), divisor, rows.live)
        tile = narrow_to_fp8(tl.div_rn(tile.to(tl.float32), divisor[:, None]), FP8)
    elif move.cache.pointer.dtype.element_ty == tl.bfloat16 and tile.dtype != tl.bfloat16:
        tile = narrow_to_bf16(tile.to(tl.float32))
    store_rows(move.cache, row_pointers(move.cache, places.page, places.offset, rows.head), columns, rows.live, tile)


@triton.jit
def _move_rows(move: Move, places: Places, COLUMNS: tl.constexpr, FP8: tl.constexpr) -> None:
    columns = tl.arange(0, COLUMNS)
    tile = load_rows(move.source, pointers_to(move.source, places.rows), columns, places.rows.live)
    _put_rows(move, places, columns, tile, FP8)


@triton.jit
def _find_slots(slots: View, sizes: Sizes, pool: Pool, tile: tl.tensor, ROWS: tl.constexpr) -> Places:
    rows = find_rows(sizes, tile, ROWS)
    slot = tl.load(pointers_to(slots, rows), rows.live, other=-1).to(tl.int64)
    kept = (slot >= 0) & (slot < pool.slots)
    return Places(TokenRows(kept, rows.batch, rows.token, rows.head), slot // pool.page_size, slot % pool.page_size)


@triton.jit
def store_tokens(
    k: Move,
    v: Move,
    slots: View,
    sizes: Sizes,
    pool: Pool,
    first_program: tl.tensor,
    ROWS: tl.constexpr,
    DIMS: tl.constexpr,
    VALUES: tl.constexpr,
    FP8: tl.constexpr,
) -> None:
    """Run `store_kv`. A program moves a tile of rows of K, and of V unless `VALUES` is 0."""
    places = _find_slots(slots, sizes, pool, first_program + tl.program_id(0).to(tl.int64), ROWS)
    _move_rows(k, places, DIMS, FP8)
    if VALUES:
        tl.debug_barrier()  # where the V cache is a view of the K cache, V is written last
        _move_rows(v, places, VALUES, FP8)


@triton.jit
def store_latent_tokens(
    source: View,
    fp8: View,
    scales: View,
    rope: View,
    least_exponent: tl.tensor,
    slots: View,
    sizes: Sizes,
    pool: Pool,
    first_program: tl.tensor,
    ROWS: tl.constexpr,
) -> None:
    """Run `store_kv` on a `LatentCache`."""
    places = _find_slots(slots, sizes, pool, first_program + tl.program_id(0).to(tl.int64), ROWS)
    rows = pointers_to(source, places.rows)
    store_latent(source, rows, fp8, scales, rope, places.page, places.offset, places.rows.live, least_exponent)


@triton.jit
def _search(offsets: Vector, sequences: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """Find each token's last offset that is not past it: from -1 to `sequences`, whatever the offsets hold."""
    numbers = tl.full(tokens.shape, -1, tl.int64)
    candidates = sequences + 2
    while candidates > 1:
        half = candidates // 2
        numbers += tl.where(tl.load(offsets.pointer + (numbers + half) * offsets.stride) <= tokens, half, 0)
        candidates -= half
    return numbers


@triton.jit
def _find_places(batch: Batch, rows: TokenRows) -> tuple[Sequence, tl.tensor, tl.tensor]:
    """Return each row's sequence, its token's place there, and whether it has one. No token of a bad sequence has."""
    numbers = rows.batch
    if batch.cu_seqlens_q is not None:
        numbers = _search(batch.cu_seqlens_q, batch.sequences, rows.token)
    sequences = load_sequence(batch, numbers)
    places = rows.token - sequences.first_query + sequences.q_offset
    return sequences, places, rows.live & (places >= 0) & (places < sequences.key_end)


@triton.jit
def _default_positions(batch: Batch, sequences: Sequence, places: tl.tensor, placed: tl.tensor) -> tl.tensor:
    if batch.draft is not None:
        base = sequences.q_offset
        places = base + tl.sum(load_ancestors(batch.draft, sequences, places - base, placed), 1)
    return places


@triton.jit
def _store_tile(
    k: Heads,
    k_move: Move,
    v_move: Move,
    tables: Tables,
    batch: Batch,
    cache: Cache,
    tile: tl.tensor,
    TILE: tl.constexpr,
    VALUES: tl.constexpr,
    FP8: tl.constexpr,
) -> None:
    rows, columns = find_rows(k.sizes, tile, TILE.rows), tl.arange(0, TILE.dims)
    sequences, places, placed = _find_places(batch, rows)
    pages, offsets = sequences.number, places
    if cache.table is not None:
        pages, offsets = find_keys(cache, sequences, places, placed)
    kept = placed & (pages >= 0) & (pages < cache.pages)
    slots = Places(TokenRows(kept, sequences.number, rows.token, rows.head), pages, offsets)
    positions = _default_positions(batch, sequences, places, placed)
    _put_rows(k_move, slots, columns, rotate_rows(k, tables, rows, columns, positions, placed, TILE.interleaved), FP8)
    tl.debug_barrier()  # where the V cache is a view of the K cache, V is written last
    _move_rows(v_move, slots, VALUES, FP8)


@triton.jit
def _rotate_queries(q: Heads, out: View, tables: Tables, batch: Batch, tile: tl.tensor, TILE: tl.constexpr) -> None:
    rows, columns = find_rows(q.sizes, tile, TILE.rows), tl.arange(0, TILE.dims)
    sequences, places, placed = _find_places(batch, rows)
    positions = _default_positions(batch, sequences, places, placed)
    rotated = rotate_rows(q, tables, rows, columns, positions, placed, TILE.interleaved)
    store_rows(out, pointers_to(out, rows), columns, rows.live, rotated)


@triton.jit
def _check_positions(tables: Tables, batch: Batch, number: tl.tensor, lengths: tl.tensor) -> None:
    sequence = load_sequence(batch, number)
    if tables.positions is None and batch.draft is not None:
        places = sequence.q_offset + tl.arange(0, DRAFTS)
        placed = (places >= 0) & (places < sequence.key_end)
        known = in_tables(tables, _default_positions(batch, sequence, places, placed))
        out_of_range = tl.max((placed & ~known).to(tl.int32)) != 0
    elif tables.positions is None:
        out_of_range = sequence.key_end > tables.max_positions
    else:
        outside = tl.zeros([_POSITIONS], tl.int32)
        for first in range(tl.maximum(-sequence.q_offset, 0), sequence.queries, _POSITIONS):
            queries = first + tl.arange(0, _POSITIONS)
            wanted = queries < sequence.queries
            pointers = row_pointers(tables.positions, number, sequence.first_query + queries, number)
            outside |= (wanted & ~in_tables(tables, tl.load(pointers, wanted, other=0))).to(tl.int32)
        out_of_range = tl.max(outside) != 0
    tl.store(lengths + number, tl.where(sequence.bad | out_of_range, -1, sequence.key_end))


@triton.jit
def rotate_and_store(
    q: Heads,
    k: Heads,
    q_out: "View | None",
    k_move: Move,
    v_move: Move,
    tables: Tables,
    batch: Batch,
    cache: Cache,
    lengths: "tl.tensor | None",
    first_program: tl.tensor,
    TILE: tl.constexpr,
    VALUES: tl.constexpr,
    FP8: tl.constexpr,
) -> None:
    """The grid has the tiles of K and V, then those of q, then under RoPE one program for each sequence.

    That one gives attention a length of -1, which makes the sequence bad, if one of its positions is not in the tables.
    """
    program = first_program + tl.program_id(0).to(tl.int64)
    if program < k.tiles:
        _store_tile(k, k_move, v_move, tables, batch, cache, program, TILE, VALUES, FP8)
    elif program < k.tiles + q.tiles:
        if q_out is not None:
            _rotate_queries(q, q_out, tables, batch, program - k.tiles, TILE)
    elif lengths is not None:
        _check_positions(tables, batch, program - k.tiles - q.tiles, lengths)
