"""Which keys each row sees, and so which KV tiles a program visits: full ones, and partial ones that need a mask."""

from typing import NamedTuple

import triton
import triton.language as tl

from headlong._backends.triton.arguments import ALIGNMENT, Value
from headlong._backends.triton.kernels.sequences import Batch, Sequence

KEY_ALIGNMENT = tl.constexpr(ALIGNMENT)  # a mask has one byte for each key


class Rows(NamedTuple):
    """Each field is [ROWS]. Rows past the sequence's end repeat its last query, so loads need no mask for them."""

    live: Value
    query: Value
    head: Value
    position: Value
    first_key: Value  # the first that the row sees
    end_key: Value  # one past the last, and never before the first


class Bounds(NamedTuple):
    """The keys that a Q tile sees. With the roles swapped, the queries that see a KV tile."""

    first_tile: Value  # the key at which tiles start
    start: Value  # some row sees each key in [start, end). The others may hold anything, and must not be loaded
    end: Value
    shared_start: Value  # every row sees the keys in [shared_start, shared_end)
    shared_end: Value


@triton.jit
def _keys_seen(batch: Batch, sequence: Sequence, position: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    first = tl.maximum(position - batch.window_left.to(tl.int32), sequence.key_start)
    last = tl.minimum(position + batch.window_right.to(tl.int32), sequence.key_end - 1)
    return first, tl.maximum(last + 1, first)


@triton.jit
def live_keys(batch: Batch, sequence: Sequence) -> tuple[tl.tensor, tl.tensor]:
    """Return the range from the first query's first key to the last query's last, within the sequence's keys."""
    start = _keys_seen(batch, sequence, sequence.q_offset)[0]
    end = tl.minimum(_keys_seen(batch, sequence, sequence.queries - 1 + sequence.q_offset)[1], sequence.key_end)
    return tl.minimum(start, end), end


@triton.jit
def within(first: tl.tensor, in_tile: tl.tensor, start: tl.tensor, end: tl.tensor) -> tl.tensor:
    """Say whether start <= first + in_tile < end, where `in_tile` >= 0. `end` must not be before `start`."""
    # Unclamped, the compiler would lift `in_tile - start` out of the loop over keys, at a register for each score.
    start, end = tl.maximum(start - first, 0), tl.maximum(end - first, 0)
    return (in_tile - start).to(tl.uint32) < (end - start).to(tl.uint32)


@triton.jit
def tile_rows(
    batch: Batch, sequence: Sequence, kv_head: tl.tensor, first_row: tl.tensor, ROWS: tl.constexpr
) -> tuple[Rows, Bounds]:
    """Return the rows from `first_row`, which must be live, and the keys that they see."""
    group = batch.group.to(tl.int32)
    first_query = (first_row // batch.group).to(tl.int32)
    first_head = (first_row % batch.group).to(tl.int32)
    row = first_head + tl.arange(0, ROWS)
    query = first_query + row // group
    live = query < sequence.queries
    query = tl.minimum(query, sequence.queries - 1)
    position = query + sequence.q_offset
    first_key, end_key = _keys_seen(batch, sequence, position)

    last_query = tl.minimum(first_query + (first_head + ROWS - 1) // group, sequence.queries - 1)
    start, shared_end = _keys_seen(batch, sequence, first_query + sequence.q_offset)
    shared_start, end = _keys_seen(batch, sequence, last_query + sequence.q_offset)
    end = tl.minimum(end, sequence.key_end)  # the last rows' windows may lie past it
    end = tl.where(start < end, end, 0)
    rows = Rows(live, query, kv_head * batch.group + row % group, position, first_key, end_key)
    return rows, make_bounds(start, end, shared_start, shared_end)


@triton.jit
def make_bounds(start: tl.tensor, end: tl.tensor, shared_start: tl.tensor, shared_end: tl.tensor) -> Bounds:
    return Bounds(start // KEY_ALIGNMENT * KEY_ALIGNMENT, start, end, shared_start, shared_end)


@triton.jit
def count_tiles(bounds: Bounds, SIZE: tl.constexpr, FIND_FULL: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Count the partial tiles before the full ones, the full ones, and the partial tiles on both sides together."""
    tiles = tl.maximum(tl.cdiv(bounds.end - bounds.first_tile, SIZE), 0)
    leading = tl.cdiv(bounds.shared_start - bounds.first_tile, SIZE)
    full = tl.zeros([], tl.int32)
    if FIND_FULL:
        full = tl.maximum((tl.minimum(bounds.shared_end, bounds.end) - bounds.first_tile) // SIZE - leading, 0)
    return leading, full, tiles - full


@triton.jit
def tile_start(
    bounds: Bounds, leading: tl.tensor, full: tl.tensor, index: tl.tensor, SIZE: tl.constexpr, PARTIAL: tl.constexpr
) -> tl.tensor:
    """Return where one of the partial tiles starts, or one of the full ones. `count_tiles` gives the counts."""
    return bounds.first_tile + (tl.where(index < leading, index, index + full) if PARTIAL else leading + index) * SIZE


@triton.jit
def apply_mask(scores: tl.tensor, rows: Rows, first: tl.tensor) -> tl.tensor:
    """Return the scores of the keys from `first`, with -inf outside each row's window or its sequence's key range."""
    seen = within(first, tl.arange(0, scores.shape[1])[None, :], rows.first_key[:, None], rows.end_key[:, None])
    return tl.where(seen, scores, float("-inf"))
