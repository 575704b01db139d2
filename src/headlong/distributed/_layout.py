"""Which tokens of a sequence each rank holds, with `shard` and `unshard`."""

import weakref
from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from headlong._core import checks
from headlong.distributed._agreement import agreement
from headlong.distributed._peers import Peers, check_local

Layout = Literal["zigzag", "contiguous"]

# For each group, the layouts that `shard` has been called with in this process.
_sharded: weakref.WeakKeyDictionary[ProcessGroup, set[Layout]] = weakref.WeakKeyDictionary()


class Span(NamedTuple):
    """A run of consecutive tokens."""

    position: int  # of the first, in the whole sequence
    start: int  # of the first, in the rank's shard
    length: int


def _check_layout(layout: object) -> None:
    if layout not in ("zigzag", "contiguous"):
        raise ValueError(f"layout is {layout!r}; it must be 'zigzag' or 'contiguous'")


@torch.compiler.assume_constant_result  # so the compiler runs it while tracing, and breaks no graph
def _record_layout(group: ProcessGroup, layout: Layout) -> None:
    _sharded.setdefault(group, set()).add(layout)


def choose_layout(layout: Layout | None, group: ProcessGroup, order_matters: bool) -> Layout:
    """Return `layout`, or without one the layout that `shard` has used for the group. A shard does not show its own."""
    if layout is not None:
        _check_layout(layout)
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
    """Return the spans of a rank's shard of `length` tokens, in rising order."""
    if layout == "contiguous":
        return (Span(rank * length, 0, length),)
    # The earlier a rank's first span, the later its second, so a causal mask leaves every rank the same work.
    early, late = length // 2, length - length // 2
    return Span(rank * early, 0, early), Span(ranks * early + (ranks - 1 - rank) * late, early, late)


def chunks_of(whole: Tensor, dim: int, layout: Layout, rank: int, ranks: int) -> list[Tensor]:
    """Return views that make a rank's shard when joined."""
    own = spans(layout, rank, ranks, whole.shape[dim] // ranks)
    return [whole.narrow(dim, span.position, span.length) for span in own]


def assemble(shards: Sequence[Tensor], dim: int, layout: Layout) -> Tensor:
    """Return the whole sequence, from every rank's shard."""
    chunks = [
        (span.position, shard.narrow(dim, span.start, span.length))
        for rank, shard in enumerate(shards)
        for span in spans(layout, rank, len(shards), shard.shape[dim])
    ]
    return torch.cat([chunk for _, chunk in sorted(chunks, key=lambda pair: pair[0])], dim)


def shard(x: Tensor, dim: int = 1, *, group: ProcessGroup | None = None, layout: Layout = "zigzag") -> Tensor:
    """Return a copy of this rank's tokens of `x`, which holds the whole sequence. Nothing is sent, and gradients flow.

    Args:
        x: Any tensor, such as token ids, positions, labels or q.
        dim: The sequence's dimension, whose size must be a multiple of the number of ranks.
        group: The ranks that share the sequence; all by default.
        layout: With "contiguous", each rank holds one run of tokens. With "zigzag" it holds an early run and a late
            one, which evens out the work under a causal mask. The other functions follow it by default.
    """
    peers = Peers(group)
    dim = _checked_dim(x, dim)
    _check_layout(layout)
    if x.shape[dim] % peers.size:
        raise ValueError(
            f"x has {x.shape[dim]} tokens in dimension {dim}, which {peers.size} ranks cannot share equally; "
            f"it must have a multiple of {peers.size}"
        )
    _record_layout(peers.group, layout)
    return torch.cat(chunks_of(x, dim, layout, peers.rank, peers.size), dim)


@torch.compiler.disable
def unshard(
    x: Tensor, dim: int = 1, *, group: ProcessGroup | None = None, layout: Layout | None = None, check: bool = True
) -> Tensor:
    """Gather the whole sequence on every rank, from each one's shard `x`. It records no gradient.

    `dim` and `group` are as in `shard`, and `layout` and `check` as in `ring_attention`. Here the order always matters.
    """
    peers = Peers(group)
    with agreement(peers, "unshard", check, infers_layout=layout is None) as facts:
        dim = _checked_dim(x, dim)
        peers.check_device("x", x)
        if x.requires_grad:
            checks.refuse_gradient("x", "calls of unshard")
        layout = choose_layout(layout, peers.group, order_matters=peers.size > 1)
        facts |= {"x's shape": list(x.shape), "x's dtype": x.dtype, "x's device": x.device.type}
        facts |= {"dim": dim, "layout": layout}
    return assemble(peers.all_gather(x.detach()), dim, layout)


def _checked_dim(x: Tensor, dim: int) -> int:
    """Check `x` and `dim`, and return `dim` counted from the front."""
    if not isinstance(x, Tensor):
        raise checks.wrong_type("x", x, "a tensor")
    checks.check_tensor("x", x, (x.dtype,))
    check_local("x", x)
    dim = checks.check_integer("dim", dim, "an integer")
    if not -x.dim() <= dim < x.dim():
        raise ValueError(f"dim is {dim}; it must be a dimension of x, which has shape {list(x.shape)}")
    return dim % x.dim()
