"""Which tile of keys a program serves, and which queries see it."""

from typing import NamedTuple

import triton
import triton.language as tl

from headlong._backends.triton.arguments import Value
from headlong._backends.triton.kernels.sequences import Batch, Sequence, find_packed, load_sequence, load_span
from headlong._backends.triton.kernels.visibility import Reach, live_keys


class KeyGrid(NamedTuple):
    """A *lane* is one KV head of one dense sequence, or of all the packed ones."""

    column_tiles: Value
    tiles: Value  # in a lane
    kv_heads: Value
    lanes: Value
    band: Value  # lanes whose programs take turns


class Keys(NamedTuple):
    """Each field is [KEYS]."""

    key: Value
    live: Value  # false for the keys that no query sees, which may hold anything
    first_query: Value  # the first that sees the key, if it is live
    end_query: Value  # one past the last, and never before the first


def count_key_tiles(batch: Batch, tile_keys: int) -> tuple[int, int]:
    """The tiles in a lane, and the lanes for each KV head."""
    packed = batch.cu_seqlens_k is not None
    spans = batch.sequences + 2 if packed else 1
    return (batch.keys + spans * (tile_keys - 1)) // tile_keys, 1 if packed else batch.sequences


@triton.jit
def find_key_tile(batch: Batch, grid: KeyGrid, index: tl.tensor, KEYS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The sequence, how many keys it has in memory, the KV head, and the tile's index there, which may be past the end.

    Under a causal mask the first keys take the longest, and must not start last. So a band's lanes go through their
    tiles together. A band is no wider than that needs, because the programs of one lane share their rows in L2.
    """
    first_lane, index = index // (grid.band * grid.tiles) * grid.band, index % (grid.band * grid.tiles)
    band = tl.minimum(grid.band, grid.lanes - first_lane)
    lane, tile = first_lane + index % band, index // band
    kv_head, number = lane % grid.kv_heads, lane // grid.kv_heads
    length = batch.keys
    if batch.cu_seqlens_k is not None:
        number, tile = find_packed(batch.cu_seqlens_k, batch.sequences, batch.keys, 1, tile, KEYS)
        length = load_span(batch.cu_seqlens_k, number, batch.sequences, batch.keys)[1]
    return load_sequence(batch, number), length, kv_head, tile


@triton.jit
def _queries_seeing(batch: Batch, sequence: Sequence, key: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    first = tl.maximum(key - sequence.q_offset - batch.window_right.to(tl.int32), 0)
    last = tl.minimum(key - sequence.q_offset + batch.window_left.to(tl.int32), sequence.queries - 1)
    return first, tl.maximum(last + 1, first)


@triton.jit
def tile_keys(batch: Batch, sequence: Sequence, first_key: tl.tensor, KEYS: tl.constexpr) -> tuple[Keys, Reach]:
    """The keys from `first_key`, and the queries that see the live ones."""
    live_start, live_end = live_keys(batch, sequence)
    live_start, live_end = tl.maximum(live_start, first_key), tl.minimum(live_end, first_key + KEYS)
    key = first_key + tl.arange(0, KEYS)
    first_query, end_query = _queries_seeing(batch, sequence, key)

    start, shared_end = _queries_seeing(batch, sequence, live_start)
    shared_start, end = _queries_seeing(batch, sequence, live_end - 1)
    end = tl.where(live_start < live_end, tl.minimum(end, sequence.queries), 0)
    live = (key >= live_start) & (key < live_end) & (start < end)
    start = tl.minimum(start, end)
    return Keys(key, live, first_query, end_query), Reach(
        start, start, end, tl.maximum(shared_start, start), shared_end
    )
