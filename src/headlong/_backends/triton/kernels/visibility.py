"""Which keys each row of a tile sees, and so which tiles of keys a program visits and which of them need a mask."""

from typing import NamedTuple

import triton
import triton.language as tl

from headlong._backends.triton.arguments import ALIGNMENT, Value
from headlong._backends.triton.kernels.sequences import Batch, Sequence

_KEY_ALIGNMENT = tl.constexpr(ALIGNMENT)  # a mask has one byte for each key


class Rows(NamedTuple):
    """Each field is [ROWS]. Rows past the sequence's end repeat its last query, so loads need no mask for them."""

    live: Value
    query: Value
    head: Value
    position: Value
    first_key: Value  # the first that the row sees
    end_key: Value  # one past the last, and never before the first


class Reach(NamedTuple):
    """The keys that a tile of rows sees. With the roles swapped, the queries that see a tile of keys."""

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
    """From the first query's first key to one past the last query's last, within the sequence's key range."""
    start = _keys_seen(batch, sequence, sequence.q_offset)[0]
    end = tl.minimum(_keys_seen(batch, sequence, sequence.queries - 1 + sequence.q_offset)[1], sequence.key_end)
    return tl.minimum(start, end), end


@triton.jit
def within(first: tl.tensor, places: tl.tensor, start: tl.tensor, end: tl.tensor) -> tl.tensor:
    """Whether start <= first + place < end, for places from 0. `end` must not be before `start`."""
    # Unclamped, the compiler would lift `place - start` out of the loop over keys, at a register for each score.
    start, end = tl.maximum(start - first, 0), tl.maximum(end - first, 0)
    return (places - start).to(tl.uint32) < (end - start).to(tl.uint32)


@triton.jit
def tile_rows(
    batch: Batch, sequence: Sequence, kv_head: tl.tensor, first_row: tl.tensor, ROWS: tl.constexpr
) -> tuple[Rows, Reach]:
    """The rows from `first_row`, which must be live, and the keys that they see."""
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
    return (
        Rows(live, query, kv_head * batch.group + row % group, position, first_key, end_key),
        Reach(start // _KEY_ALIGNMENT * _KEY_ALIGNMENT, start, end, shared_start, shared_end),
    )


@triton.jit
def count_tiles(reach: Reach, SIZE: tl.constexpr, FIND_INNER: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The edge tiles before the inner ones, the inner ones, and the edge tiles on both sides together."""
    tiles = tl.maximum(tl.cdiv(reach.end - reach.first_tile, SIZE), 0)
    leading = tl.cdiv(reach.shared_start - reach.first_tile, SIZE)
    inner = tl.zeros([], tl.int32)
    if FIND_INNER:
        inner = tl.maximum((tl.minimum(reach.shared_end, reach.end) - reach.first_tile) // SIZE - leading, 0)
    return leading, inner, tiles - inner


@triton.jit
def tile_start(
    reach: Reach, leading: tl.tensor, inner: tl.tensor, index: tl.tensor, SIZE: tl.constexpr, EDGE: tl.constexpr
) -> tl.tensor:
    """Where one of the edge tiles starts, or one of the inner ones. The counts are those of `count_tiles`."""
    return reach.first_tile + (tl.where(index < leading, index, index + inner) if EDGE else leading + index) * SIZE
