"""Index arithmetic on packed sequences. Nothing here reads a value back from the device."""

from typing import NamedTuple

import torch
from torch import Tensor


def even_offsets(tokens: Tensor) -> Tensor:
    """Return the offsets that `[B, S, ...]` tokens have once flattened."""
    return torch.arange(tokens.shape[0] + 1, device=tokens.device) * tokens.shape[1]


def locate(offsets: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return each of `count` rows' sequence and index there. A row outside the offsets goes with the nearest one."""
    rows = torch.arange(count, device=offsets.device)
    sequences = torch.searchsorted(offsets[1:-1].long().clone(), rows, right=True)
    return sequences, rows - offsets[sequences]


def locate_tokens(tokens: Tensor, offsets: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return each token's sequence, its index there and, if packed, whether it is within the offsets. All broadcast."""
    if offsets is None:
        batch, length = tokens.shape[:2]
        return torch.arange(batch, device=tokens.device)[:, None], torch.arange(length, device=tokens.device), None
    sequences, index = locate(offsets, tokens.shape[0])
    return sequences, index, (index >= 0) & (index < offsets.diff()[sequences])


def positions(tokens: Tensor, offsets: Tensor | None, starts: Tensor, advancing: bool = True) -> Tensor:
    """Return each token's position, from its sequence's start on or at that start. A row outside the offsets gets 0."""
    sequences, index, inside = locate_tokens(tokens, offsets)
    found = starts[sequences] + index if advancing else starts[sequences]
    return found if inside is None else found.where(inside, 0)


class Chunks(NamedTuple):
    """Chunked attention as packed sequences: each chunk, whose queries see only its own keys, is one sequence."""

    sequences: Tensor  # [chunks]: the sequence that it comes from
    is_first: Tensor  # [chunks]: whether it is the first of its sequence
    cu_seqlens_q: Tensor  # [chunks + 1]
    q_offset: Tensor  # [chunks]: its first query's position. This and the next two count from its sequence's key 0.
    key_start: Tensor
    key_end: Tensor


def split_into_chunks(cu_seqlens_q: Tensor, queries: Tensor, keys: Tensor, tokens: int, size: int) -> Chunks:
    """`queries` and `keys` count those of each sequence. The chunks that are not needed come last, and are empty."""
    first = (keys - queries).long()  # the first query's position, which may be negative
    counts = ((keys - 1) // size - first // size + 1).clamp(min=1)
    sequences, index = locate(torch.nn.functional.pad(counts.cumsum(0), (1, 0)), tokens // size + 2 * len(keys))
    first, queries, keys = first[sequences], queries[sequences], keys[sequences]
    start = (first // size + index) * size
    skipped = (start - first).clamp(min=0).minimum(queries)
    offsets = torch.cat([cu_seqlens_q[sequences] + skipped, cu_seqlens_q[-1:]])
    key_start, key_end = (edge.clamp(min=0).minimum(keys) for edge in (start, start + size))
    return Chunks(sequences, index == 0, offsets, first + skipped, key_start, key_end)


def unflatten(out: Tensor, lse: Tensor | None, q: Tensor) -> tuple[Tensor, Tensor | None]:
    """Return the results of a packed call, laid out for the `q` that may have been flattened for it."""
    if q.dim() == 3:
        return out, lse
    sizes = q.shape[:2]
    return out.unflatten(0, sizes), None if lse is None else lse.unflatten(1, sizes).transpose(0, 1).contiguous()
