"""Which keys each query sees. Causal masks, windows, key ranges and packing all come to one span of keys a query.

A packed call is treated as a batch of one long sequence, in which a query's span stays within its own keys. A tree
of drafts then hides some of the new tokens in a span; it comes only in the dense calls that `paged` makes.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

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
    """Each is [B, Sq]. Keys count from the start of the key tensor."""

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
    """Index tensors are read only on the CPU. Elsewhere that would wait for the device, so fewer tiles are skipped."""

    def __init__(self, call: Spec) -> None:
        self._call = call
        self._queries, self._keys = call.q.shape[-3], call.k.shape[-3]
        self._left, self._right = call.mask.left, call.mask.right
        self.uniform = all(tensor is None for tensor in call.sequences.index_tensors().values())
        self._tree = Tree.of(call)
        # Not `cached_property`, whose lock before Python 3.12 all instances share, and a forked child may find held.
        self._sequence: Tensor | None = None
        self._spans: Spans | None = None

    def q_tiles(self, batch: slice, rows: slice) -> Iterator[QTile]:
        """Yield Q tiles that together hold these queries."""
        call, sequences, q_offset = self._call, self._call.sequences, self._call.sequences.q_offset
        if not self.uniform and call.q.is_cpu:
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
        end = torch.where(inside & ~bad, end.maximum(start), start)
        return Spans(position, start, end, inside, bad & inside)

    def _extent(self, offsets: Tensor | None, tokens: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return where each query's sequence starts and ends among `tokens`, and whether that lies outside them."""
        if offsets is None:
            start = torch.zeros_like(self.sequence)
            return start, start + tokens, start.bool()
        start, end = offsets[self.sequence].long(), offsets[self.sequence + 1].long()
        return start, end, (start.minimum(end) < 0) | (start.maximum(end) > tokens)


def _halves(whole: slice) -> tuple[slice, slice]:
    middle = (whole.start + whole.stop) // 2
    return slice(whole.start, middle), slice(middle, whole.stop)
