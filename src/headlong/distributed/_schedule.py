"""Which queries meet which keys at each step of the ring, and so which keys travel. Only arithmetic."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

from headlong.distributed._layout import Layout, spans


class Geometry(NamedTuple):
    layout: Layout
    ranks: int
    queries: int  # on each rank
    keys: int
    left: int | None  # the window's sides, with a causal mask included
    right: int | None


class Block(NamedTuple):
    """One call of the kernel."""

    rows: slice  # of the rank's queries
    keys: slice  # of the keys that the rank holds in this step
    q_offset: int = 0
    window: tuple[int | None, int | None] | None = None

    def mask(self) -> dict[str, Any]:
        return {"q_offset": self.q_offset, "window": self.window}


class Step(NamedTuple):
    """A rank works on the keys of `owner`, while `reader` works on the rank's own."""

    owner: int
    fetched: tuple[slice, ...]  # of the owner's shard; they arrive end to end
    blocks: tuple[Block, ...]
    reader: int
    sent: tuple[slice, ...]  # of the rank's shard


def size(*runs: slice) -> int:
    return sum(run.stop - run.start for run in runs)


@functools.lru_cache(maxsize=256)
def schedule(geometry: Geometry, rank: int) -> tuple[tuple[Block, ...], tuple[Step, ...]]:
    """Return the rank's blocks over its own keys, and its steps. All ranks have as many steps, so that they post
    their transfers in one order; a step is left out only if every rank is idle in it.
    """
    ranks, steps = geometry.ranks, []
    for distance in range(1, ranks):
        if any(_blocks(geometry, each, (each - distance) % ranks) for each in range(ranks)):
            owner, reader = (rank - distance) % ranks, (rank + distance) % ranks
            blocks = _blocks(geometry, rank, owner)
            fetched, sent = _runs(blocks), _runs(_blocks(geometry, reader, rank))
            packed = tuple(block._replace(keys=_place(block.keys, fetched)) for block in blocks)
            steps.append(Step(owner, fetched, packed, reader, sent))
    return _blocks(geometry, rank, rank), tuple(steps)


def halves(blocks: tuple[Block, ...]) -> tuple[list[Block], list[Block]]:
    """Split the work in two: each block's earlier rows, and its later ones."""
    earlier, later = [], []
    for block in blocks:
        half = size(block.rows) // 2
        middle = block.rows.start + half
        if half:
            earlier.append(block._replace(rows=slice(block.rows.start, middle)))
        later.append(block._replace(rows=slice(middle, block.rows.stop), q_offset=block.q_offset + half))
    return earlier, later


def _blocks(geometry: Geometry, rank: int, owner: int) -> tuple[Block, ...]:
    """Return where the queries of `rank` see the keys of `owner`, in as few calls as the mask allows."""
    length = geometry.queries
    if rank == owner and length == geometry.keys > 0 and (geometry.left, geometry.right) == (None, 0):
        return (Block(slice(0, length), slice(0, length), 0, (None, 0)),)  # a shard keeps its tokens' order
    blocks = tuple(_span_blocks(geometry, rank, owner))
    if not blocks or any(block.window is not None for block in blocks):
        return blocks
    rows = slice(min(block.rows.start for block in blocks), max(block.rows.stop for block in blocks))
    keys = slice(min(block.keys.start for block in blocks), max(block.keys.stop for block in blocks))
    filled = sum(size(block.rows) * size(block.keys) for block in blocks) == size(rows) * size(keys)
    return (Block(rows, keys),) if filled else blocks


def _span_blocks(geometry: Geometry, rank: int, owner: int) -> Iterator[Block]:
    """Yield a block for each pair of spans, cut down to the queries that see a key and the keys that are seen."""
    layout, ranks, query_count, key_count, *window = geometry
    left, right = (ranks * (query_count + key_count) if side is None else side for side in window)
    for queries in spans(layout, rank, ranks, query_count):
        for keys in spans(layout, owner, ranks, key_count):
            # Query `i` of its span sits on key `i + offset` of theirs; the sequence's last query is on its last key.
            offset = queries.position + ranks * (key_count - query_count) - keys.position
            first_row, end_row = max(0, -offset - right), min(queries.length, keys.length - offset + left)
            first_key, end_key = max(0, offset - left), min(keys.length, queries.length + offset + right)
            if first_row >= end_row or first_key >= end_key:
                continue
            block = Block(
                slice(queries.start + first_row, queries.start + end_row),
                slice(keys.start + first_key, keys.start + end_key),
            )
            if end_row - 1 + offset - left > first_key or first_row + offset + right < end_key - 1:
                block = block._replace(q_offset=first_row + offset - first_key, window=(geometry.left, geometry.right))
            yield block


def _runs(blocks: tuple[Block, ...]) -> tuple[slice, ...]:
    """Return the keys that the blocks read, each once."""
    runs: list[slice] = []
    for start, stop in sorted((block.keys.start, block.keys.stop) for block in blocks):
        if runs and start <= runs[-1].stop:
            runs[-1] = slice(runs[-1].start, max(runs[-1].stop, stop))
        else:
            runs.append(slice(start, stop))
    return tuple(runs)


def _place(keys: slice, runs: tuple[slice, ...]) -> slice:
    """Return where `keys` lie once the runs are put end to end."""
    start = sum(min(run.stop, keys.start) - run.start for run in runs if run.start <= keys.start)
    return slice(start, start + size(keys))
