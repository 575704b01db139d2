"""Which keys each query sees. Causal masks, windows, `key_start` and packing all come to one span of keys a query.

A packed call is treated as a batch of one long sequence, in which a query's span stays within its own keys. Masks and
`key_ranges` then hide some keys of a span, and so does a tree of drafts, in the dense calls that `paged` makes.
"""

from collections.abc import Iterator
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from headlong._backends.torch.functions import Indices, evaluate
from headlong._core.flex import FULL, HIDDEN, PARTIAL
from headlong._core.limits import MAX_LENGTH
from headlong._core.spec import Spec, ancestors

# Computing about this many hidden scores costs as much as dispatching one more Q tile.
_SCORES_WORTH_A_TILE = 2**16


class QTile(NamedTuple):
    """Some queries of some sequences, for all heads."""

    batch: slice
    rows: slice
    keys: range  # no query sees a key outside these
    shared: range  # every query sees these


class Spans(NamedTuple):
    """Each broadcasts to [B, Sq]. Keys count from the start of the key tensor."""

    query: Tensor  # its index in its sequence
    first_key: Tensor  # of that sequence
    position: Tensor
    start: Tensor
    end: Tensor
    inside: Tensor  # the query belongs to a sequence
    bad: Tensor  # and that sequence is bad


class Tree(NamedTuple):
    """What each query makes of its sequence's new tokens."""

    base: Tensor  # [B, 1]: the first new token's key
    depth: Tensor  # [B, Sq]
    distance: Tensor  # [B, Sq, W]: from the query, along its branch; negative for a token that it does not see

    @classmethod
    def of(cls, call: Spec) -> "Tree | None":
        if (draft := call.mask.draft) is None or (base := call.sequences.q_offsets) is None:
            return None
        query = torch.arange(draft.shape[1], device=call.device)
        earlier = ancestors(draft, query)
        depth = earlier.sum(2)
        members = earlier | (torch.arange(draft.shape[2], device=call.device) == query[:, None])
        distance = depth[..., None] + 1 - members.cumsum(2)
        return cls(base[:, None], depth, distance.where(members & (distance <= call.mask.left), -1))

    def look_up(self, tile: QTile, key: Tensor, otherwise: Tensor | int) -> Tensor:
        """Return the distance to each of these keys that is a new token, [batch, 1, rows, keys]."""
        own, token = self.distance[tile.batch, None, tile.rows], (key - self.base[tile.batch])[:, None, None]
        found = own.gather(3, token.clamp(0, own.shape[3] - 1).expand(*own.shape[:3], -1))
        return found.where(token >= 0, otherwise)


class Visibility:
    """Index tensors are read only on the CPU. Elsewhere that would wait for the device, so fewer tiles are skipped.

    A call that was cut from a batch has the number of its first sequence there.
    """

    def __init__(self, call: Spec, first_sequence: int = 0) -> None:
        self._call, self._first_sequence = call, first_sequence
        self._queries, self._keys = call.q.shape[-3], call.k.shape[-3]
        self._left, self._right = call.mask.left, call.mask.right
        self.uniform = all(tensor is None for tensor in call.sequences.index_tensors().values())
        self._tree = Tree.of(call)
        self._states = call.blocks.states(self._keys) if call.blocks.given else None
        # Not `cached_property`, whose lock before Python 3.12 all instances share, and a forked child may find held.
        self._sequence: Tensor | None = None
        self._spans: Spans | None = None

    def q_tiles(self, batch: slice, rows: slice) -> Iterator[QTile]:
        """Yield Q tiles that together hold these queries."""
        for tile in self._spanning_tiles(batch, rows):
            yield self._within_blocks(tile) if self._states is not None and self._call.q.is_cpu and tile.keys else tile

    def _within_blocks(self, tile: QTile) -> QTile:
        """Narrow the tile's keys to the hull of its rows' listed blocks."""
        size, states = self._call.blocks.keys, self._states_of(tile, slice(0, self._keys), coarse=True)
        assert size is not None
        columns = (states != HIDDEN).flatten(0, 2).any(0).nonzero()
        start, end = (int(columns[0]) * size, (int(columns[-1]) + 1) * size) if len(columns) else (0, 0)
        return tile._replace(keys=range(max(start, tile.keys.start), min(end, tile.keys.stop)) or range(0))

    def _spanning_tiles(self, batch: slice, rows: slice) -> Iterator[QTile]:
        call, sequences, q_offset = self._call, self._call.sequences, self._call.sequences.q_offset
        if call.q.is_cpu and not (self.uniform and call.mask.ranges is None):
            yield from self._measured_tiles(batch, rows)
        elif call.packed or sequences.q_offsets is not None or (q_offset is None and sequences.key_end is not None):
            yield QTile(batch, rows, range(self._keys), range(0))
        else:
            offset = self._keys - self._queries if q_offset is None else q_offset
            first, last = rows.start + offset, rows.stop - 1 + offset
            keys = range(max(first - self._left, 0), min(last + self._right + 1, self._keys))
            shared = range(last - self._left, first + self._right + 1) if self.uniform else range(0)
            yield QTile(batch, rows, keys, shared)

    def _measured_tiles(self, batch: slice, rows: slice) -> Iterator[QTile]:
        start, end = self.spans.start[batch, rows], self.spans.end[batch, rows]
        seen = int((end - start).sum())
        if seen == 0:
            yield QTile(batch, rows, range(0), range(0))
            return
        keys = range(int(start.masked_fill(start == end, self._keys).min()), int((end * (start < end)).max()))
        # Queries with far-apart spans, as in packed decoding, would each pay for all the others' keys.
        if (start.numel() * len(keys) - 2 * seen) * self._call.q.shape[-2] <= _SCORES_WORTH_A_TILE:
            end = end if self._tree is None else end.minimum(self._tree.base[batch])
            yield QTile(batch, rows, keys, range(int(start.max()), int(end.min())))
        elif start.shape[0] > 1:
            for half in _halves(batch):
                yield from self._measured_tiles(half, rows)
        else:
            for half in _halves(rows):
                yield from self._measured_tiles(batch, half)

    def hidden(self, tile: QTile, keys: slice) -> Tensor | None:
        """Return [batch, 1, rows, keys], true where the query does not see the key; or None if all see all."""
        if tile.shared.start <= keys.start and keys.stop <= tile.shared.stop:
            return None
        key = torch.arange(keys.start, keys.stop, device=self._call.device)
        place = (tile.batch, None, tile.rows, None)
        outside = (key < self.spans.start[place]) | (key >= self.spans.end[place])
        return outside if self._tree is None else outside | (self._tree.look_up(tile, key, 0) < 0)

    def skips(self, tile: QTile, keys: slice) -> bool:
        """Say whether the ranges or the blocks are known to hide all these keys from all the tile's queries."""
        if not self._call.q.is_cpu:
            return False
        if self._call.mask.ranges is not None:
            start, end = self._ranges(tile)
            if not (start.clamp(min=keys.start) < end.clamp(max=keys.stop)).any():
                return True
        return self._states is not None and bool((self._states_of(tile, keys, coarse=True) == HIDDEN).all())

    def masked(self, tile: QTile, keys: slice) -> Tensor | None:
        """Return what the masks and `key_ranges` hide, which broadcasts to [batch, heads, rows, keys]; or None."""
        call, seen = self._call, []
        if call.mask.dense is not None:
            seen.append(tile_of(call.mask.dense, tile, keys))
        if call.mask.ranges is not None:
            key = torch.arange(keys.start, keys.stop, device=call.device)
            start, end = (side[..., None] for side in self._ranges(tile))
            seen.append(((start <= key) & (key < end)).any(2)[:, None])
        if self._states is not None:
            states, function = self._states_of(tile, keys), call.blocks.function
            if function is None:
                seen.append(states != HIDDEN)
            else:
                (kept,) = evaluate(function, [function.result], call, self.indices(tile, keys))
                seen.append((states == FULL) | ((states == PARTIAL) & kept))
        return ~reduce(torch.logical_and, seen) if seen else None

    def indices(self, tile: QTile, keys: slice) -> Indices:
        call, place = self._call, (tile.batch, None, tile.rows, None)
        sequence = self.sequence[place] if call.packed else self.sequence[tile.batch, None, None]
        key = torch.arange(keys.start, keys.stop, device=call.device)
        query = self.spans.query[:, None, tile.rows, None]
        head = torch.arange(call.q.shape[-2], device=call.device)[:, None, None]
        own_key = key - self.spans.first_key[place] if call.packed else key
        return Indices(*(each.int() for each in (sequence + self._first_sequence, head, query, own_key)))

    def _ranges(self, tile: QTile) -> tuple[Tensor, Tensor]:
        """Return the starts and ends of the tile's ranges among all the keys, [batch, rows, R] each."""
        ranges = self._call.mask.ranges
        assert ranges is not None
        ranges = ranges[None] if self._call.packed else ranges.expand(self._call.batch, -1, -1, -1)
        first = self.spans.first_key[tile.batch, tile.rows if self._call.packed else slice(None), None, None]
        start, end = (ranges[tile.batch, tile.rows].clamp(0, self._keys) + first).unbind(3)
        return start, end

    def _states_of(self, tile: QTile, keys: slice, coarse: bool = False) -> Tensor:
        """Return the state of each score's block, or if `coarse` of each block that the tile meets."""
        states, blocks = self._states, self._call.blocks
        assert states is not None
        assert blocks.queries is not None
        assert blocks.keys is not None
        states = states if len(states) == 1 else states[tile.batch]
        for axis, part, size in ((2, tile.rows, blocks.queries), (3, keys, blocks.keys)):
            if coarse:
                states = states.narrow(axis, part.start // size, (part.stop - 1) // size + 1 - part.start // size)
            else:
                states = states.index_select(axis, torch.arange(part.start, part.stop, device=states.device) // size)
        return states

    def distance(self, tile: QTile, keys: slice) -> Tensor:
        """Return the distance from each query's position to each key, [batch, 1, rows, keys]."""
        key = torch.arange(keys.start, keys.stop, device=self._call.device)
        distance = (self.spans.position[tile.batch, None, tile.rows, None] - key).abs_()
        return distance if self._tree is None else self._tree.look_up(tile, key, distance)

    @property
    def sequence(self) -> Tensor:
        """Each query's sequence: [B, 1], or packed [1, Tq], where a row outside the offsets gets the nearest."""
        if self._sequence is None:
            self._sequence = self._find_sequence()
        return self._sequence

    @property
    def spans(self) -> Spans:
        if self._spans is None:
            self._spans = self._find_spans()
        return self._spans

    def _find_sequence(self) -> Tensor:
        call, offsets = self._call, self._call.sequences.cu_seqlens_q
        if offsets is None:
            return torch.arange(call.batch, device=call.device)[:, None]
        row = torch.arange(self._queries, device=call.device)[None]
        return torch.searchsorted(offsets[1:-1].long().contiguous(), row, right=True)

    def _find_spans(self) -> Spans:
        sequences, number = self._call.sequences, self.sequence
        row = torch.arange(self._queries, device=self._call.device)[None]
        first_row, row_end, bad_rows = self._extent(sequences.cu_seqlens_q, self._queries)
        first_key, key_end, bad_keys = self._extent(sequences.cu_seqlens_k, self._keys)
        bad = bad_rows | bad_keys

        start, end = first_key, key_end
        if sequences.key_start is not None:
            skipped = sequences.key_start[number]
            start, bad = first_key + skipped.clamp(0, self._keys), bad | (skipped < 0)
        if sequences.key_end is not None:
            count = sequences.key_end[number]
            end, bad = first_key + count, bad | (count < 0) | (count > key_end - first_key)

        if sequences.q_offsets is not None:
            offset = sequences.q_offsets[number]
            first_position, bad = first_key + offset, bad | (offset < -MAX_LENGTH) | (offset > MAX_LENGTH)
        elif sequences.q_offset is not None:
            first_position = first_key + sequences.q_offset
        else:
            first_position = end - (row_end - first_row)
        position = first_position + row - first_row

        inside = (first_row <= row) & (row < row_end)
        first, end = position - self._left, end.minimum(position + self._right + 1)
        if self._tree is not None:
            position = first_position + self._tree.depth
            first = first_position.minimum(position - self._left)
        start = start.maximum(first)
        if (ranges := self._call.mask.ranges) is not None:  # narrow the span to their hull
            starts, ends = ranges.clamp(0, self._keys).unbind(-1)
            start = start.maximum(first_key + starts.masked_fill(starts >= ends, self._keys).amin(-1))
            end = end.minimum(first_key + ends.masked_fill(starts >= ends, 0).amax(-1))
        end = torch.where(inside & ~bad, end.maximum(start), start)
        return Spans((row - first_row)[:1], first_key, position, start, end, inside, bad & inside)

    def _extent(self, offsets: Tensor | None, tokens: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return where each query's sequence starts and ends among `tokens`, and whether that lies outside them."""
        if offsets is None:
            start = torch.zeros_like(self.sequence)
            return start, start + tokens, start.bool()
        start, end = offsets[self.sequence].long(), offsets[self.sequence + 1].long()
        return start, end, (start.minimum(end) < 0) | (start.maximum(end) > tokens)


def tile_of(tensor: Tensor, tile: QTile, keys: slice) -> Tensor:
    """Return the tile's part of a mask or bias, with broadcast dimensions still of size 1, and 0 past its last key."""
    parts = (tile.batch, slice(None), tile.rows, keys)[4 - tensor.dim() :]
    own = tensor[tuple(slice(None) if size == 1 else part for size, part in zip(tensor.shape, parts, strict=True))]
    if tensor.dim() and 1 < tensor.shape[-1] < keys.stop:
        return torch.nn.functional.pad(own, (0, keys.stop - keys.start - own.shape[-1]))
    return own


def _halves(whole: slice) -> tuple[slice, slice]:
    middle = (whole.start + whole.stop) // 2
    return slice(whole.start, middle), slice(middle, whole.stop)
