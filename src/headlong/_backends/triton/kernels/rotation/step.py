"""All that `attention_step` does before it attends.

The grid has the tiles of K and V, then those of q, then under RoPE one program for each sequence. That one checks the
sequence's positions, and gives attention a length of -1 if one is not in the tables, which makes the sequence bad.
"""

import triton
import triton.language as tl

from headlong._backends.triton.arguments import Vector, View
from headlong._backends.triton.kernels.memory import row_pointers, store_rows
from headlong._backends.triton.kernels.pages import Cache, find_keys
from headlong._backends.triton.kernels.rotation.rows import Heads, Tables, in_tables, rotate_rows
from headlong._backends.triton.kernels.sequences import Batch, Sequence, load_sequence
from headlong._backends.triton.kernels.store import Move, Places, move_rows, put_rows
from headlong._backends.triton.kernels.tokens import Rows, find_rows, pointers_to

_POSITIONS = tl.constexpr(1024)  # checked at a time


@triton.jit
def _search(offsets: Vector, sequences: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """For each token, the last offset that is not past it: from -1 to `sequences`, whatever the offsets hold."""
    numbers = tl.full(tokens.shape, -1, tl.int64)
    candidates = sequences + 2
    while candidates > 1:
        half = candidates // 2
        numbers += tl.where(tl.load(offsets.pointer + (numbers + half) * offsets.stride) <= tokens, half, 0)
        candidates -= half
    return numbers


@triton.jit
def _find_places(batch: Batch, rows: Rows) -> tuple[Sequence, tl.tensor, tl.tensor]:
    """Each row's sequence, its token's place there, and whether it has one. No token of a bad sequence has."""
    numbers = rows.batch
    if batch.cu_seqlens_q is not None:
        numbers = _search(batch.cu_seqlens_q, batch.sequences, rows.token)
    sequences = load_sequence(batch, numbers)
    places = rows.token - sequences.first_query + sequences.q_offset
    return sequences, places, rows.live & (places >= 0) & (places < sequences.key_end)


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
    slots = Places(Rows(kept, sequences.number, rows.token, rows.head), pages, offsets)
    put_rows(k_move, slots, columns, rotate_rows(k, tables, rows, columns, places, placed, TILE.interleaved), FP8)
    tl.debug_barrier()  # where the V cache is a view of the K cache, V is written last
    move_rows(v_move, slots, VALUES, FP8)


@triton.jit
def _rotate_queries(q: Heads, out: View, tables: Tables, batch: Batch, tile: tl.tensor, TILE: tl.constexpr) -> None:
    rows, columns = find_rows(q.sizes, tile, TILE.rows), tl.arange(0, TILE.dims)
    _, places, placed = _find_places(batch, rows)
    rotated = rotate_rows(q, tables, rows, columns, places, placed, TILE.interleaved)
    store_rows(out, pointers_to(out, rows), columns, rows.live, rotated)


@triton.jit
def _check_positions(tables: Tables, batch: Batch, number: tl.tensor, lengths: tl.tensor) -> None:
    sequence = load_sequence(batch, number)
    if tables.positions is None:
        stray = sequence.key_end > tables.max_positions
    else:
        strays = tl.zeros([_POSITIONS], tl.int32)
        for first in range(tl.maximum(-sequence.q_offset, 0), sequence.queries, _POSITIONS):
            queries = first + tl.arange(0, _POSITIONS)
            wanted = queries < sequence.queries
            pointers = row_pointers(tables.positions, number, sequence.first_query + queries, number)
            strays |= (wanted & ~in_tables(tables, tl.load(pointers, wanted, other=0))).to(tl.int32)
        stray = tl.max(strays) != 0
    tl.store(lengths + number, tl.where(sequence.bad | stray, -1, sequence.key_end))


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
    program = first_program + tl.program_id(0).to(tl.int64)
    if program < k.tiles:
        _store_tile(k, k_move, v_move, tables, batch, cache, program, TILE, VALUES, FP8)
    elif program < k.tiles + q.tiles:
        if q_out is not None:
            _rotate_queries(q, q_out, tables, batch, program - k.tiles, TILE)
    elif lengths is not None:
        _check_positions(tables, batch, program - k.tiles - q.tiles, lengths)
