"""Which tokens of a sequence each rank holds."""

import weakref
from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

Layout = Literal["zigzag", "contiguous"]

# For each group, the layouts that `shard` has been called with in this process.
_sharded: weakref.WeakKeyDictionary[ProcessGroup, set[Layout]] = weakref.WeakKeyDictionary()


class Span(NamedTuple):
    """A run of consecutive tokens."""

    position: int  # of the first, in the whole sequence
    start: int  # of the first, in the rank's shard
    length: int


def check_layout(layout: object) -> None:
    if layout not in ("zigzag", "contiguous"):
        raise ValueError(f"layout is {layout!r}; it must be 'zigzag' or 'contiguous'")


@torch.compiler.assume_constant_result  # so the compiler runs it while tracing, and breaks no graph
def record_layout(group: ProcessGroup, layout: Layout) -> None:
    _sharded.setdefault(group, set()).add(layout)


def choose_layout(layout: Layout | None, group: ProcessGroup, order_matters: bool) -> Layout:
    """Return `layout`, or without one the layout that `shard` has used for the group. A shard does not show its own."""
    if layout is not None:
        check_layout(layout)
        return layout
    if not order_matters:
        return "zigzag"
    used = _sharded.get(group, set())
    if len(used) != 1:
        reason = "has used both layouts" if used else "has not been called"
        raise ValueError(
            f"layout is needed, since the order of the tokens matters and shard {reason} for this group; pass "
            "layout='contiguous' if each rank holds one run of tokens, as from torch.chunk, or else layout='zigzag'"
        )
    return next(iter(used))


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
