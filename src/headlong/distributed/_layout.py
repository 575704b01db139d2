"""Which tokens of a sequence each rank holds."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

Layout = Literal["zigzag", "contiguous"]


class Span(NamedTuple):
    """A run of consecutive tokens."""

    position: int  # of the first, in the whole sequence
    start: int  # of the first, in the rank's shard
    length: int


def check_layout(layout: object) -> None:
    if layout not in ("zigzag", "contiguous"):
        raise ValueError(f"layout is {layout!r}; it must be 'zigzag' or 'contiguous'")


def spans(layout: Layout, rank: int, ranks: int, length: int) -> tuple[Span, ...]:
    """Those of a shard of `length` tokens, in rising order."""
    if layout == "contiguous":
        return (Span(rank * length, 0, length),)
    # The earlier a rank's first span, the later its second, so a causal mask leaves every rank the same work.
    early, late = length // 2, length - length // 2
    return Span(rank * early, 0, early), Span(ranks * early + (ranks - 1 - rank) * late, early, late)


def pieces_of(whole: Tensor, dim: int, layout: Layout, rank: int, ranks: int) -> list[Tensor]:
    """Views that make a rank's shard when joined."""
    own = spans(layout, rank, ranks, whole.shape[dim] // ranks)
    return [whole.narrow(dim, span.position, span.length) for span in own]


def assemble(shards: Sequence[Tensor], dim: int, layout: Layout) -> Tensor:
    """The whole sequence, from every rank's shard."""
    pieces = [
        (span.position, shard.narrow(dim, span.start, span.length))
        for rank, shard in enumerate(shards)
        for span in spans(layout, rank, len(shards), shard.shape[dim])
    ]
    return torch.cat([piece for _, piece in sorted(pieces, key=lambda pair: pair[0])], dim)
