"""Trees of drafts: which of its sequence's new tokens each row sees, as the bits of one word."""

import triton
import triton.language as tl

from headlong._backends.triton.arguments import View
from headlong._backends.triton.kernels.mask import Bounds, Rows, live_keys, make_bounds
from headlong._backends.triton.kernels.memory import load_rows, row_pointers
from headlong._backends.triton.kernels.sequences import Batch, Sequence
from headlong._core.limits import MAX_DRAFTS

DRAFTS = tl.constexpr(MAX_DRAFTS)


@triton.jit
def load_ancestors(draft: View, sequence: Sequence, queries: tl.tensor, wanted: "tl.tensor | None" = None) -> tl.tensor:
    """Return [rows, `DRAFTS`], with 1 for each earlier token that a query's row marks, and otherwise 0."""
    tokens = tl.arange(0, DRAFTS)
    pointers = row_pointers(draft, sequence.number, sequence.first_query + queries, queries)
    return ((load_rows(draft, pointers, tokens, wanted) != 0) & (tokens[None, :] < queries[:, None])).to(tl.int32)


@triton.jit
def follow_tree(batch: Batch, sequence: Sequence, rows: Rows, bounds: Bounds) -> tuple[Rows, Bounds, tl.tensor]:
    """Move the rows of `tile_rows` to their depths. Also return their branches: bit j is set if token j is seen."""
    base, left, tokens = sequence.q_offset, batch.window_left.to(tl.int32), tl.arange(0, DRAFTS)[None, :]
    ancestors = load_ancestors(batch.draft, sequence, rows.query)
    depth = tl.sum(ancestors, 1)
    in_window = (ancestors != 0) & (depth[:, None] - tl.cumsum(ancestors, 1) < left)
    seen = in_window | (tokens == rows.query[:, None])
    branches = tl.sum(seen.to(tl.uint64) << tokens.to(tl.uint64), 1)

    first_key = tl.maximum(base + tl.minimum(depth - left, 0), sequence.key_start)
    end_key = tl.maximum(tl.minimum(rows.position + 1, sequence.key_end), first_key)
    # Any row may be a root, whose window starts where the first query's does.
    start, end = live_keys(batch, sequence)
    end = tl.minimum(tl.max(rows.position) + 1, end)
    return (
        Rows(rows.live, rows.query, rows.head, base + depth, first_key, end_key),
        make_bounds(start, tl.where(start < end, end, 0), bounds.shared_start, tl.minimum(bounds.shared_end, base)),
        branches,
    )


@triton.jit
def _from_key(branches: tl.tensor, sequence: Sequence, keys: tl.tensor) -> tl.tensor:
    """Return [rows, keys]: the row's branch, from the bit of that key up. It means nothing unless that is new."""
    return branches[:, None] >> ((keys - sequence.q_offset) & (DRAFTS - 1)).to(tl.uint64)[None, :]


@triton.jit
def hide_other_branches(scores: tl.tensor, branches: tl.tensor, sequence: Sequence, keys: tl.tensor) -> tl.tensor:
    seen = (keys < sequence.q_offset)[None, :] | ((_from_key(branches, sequence, keys).to(tl.uint32) & 1) != 0)
    return tl.where(seen, scores, float("-inf"))


@triton.jit
def _count_bits(word: tl.tensor) -> tl.tensor:
    """Count the set bits of a uint32. Triton has no such operation that every target and its interpreter share."""
    word -= (word >> 1) & 0x55555555
    word = (word & 0x33333333) + ((word >> 2) & 0x33333333)
    return ((((word + (word >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24).to(tl.int32)


@triton.jit
def along_branch(distance: tl.tensor, branches: tl.tensor, sequence: Sequence, keys: tl.tensor) -> tl.tensor:
    """Replace the distance to each new token that a row sees with the number of steps up its branch."""
    above = _from_key(branches, sequence, keys)
    steps = _count_bits(above.to(tl.uint32)) + _count_bits((above >> 32).to(tl.uint32)) - 1
    return tl.where((keys < sequence.q_offset)[None, :], distance, steps)
