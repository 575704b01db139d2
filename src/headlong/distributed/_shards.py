"""`shard` and `unshard`."""

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from headlong._ops import checks
from headlong.distributed._agreement import agreement
from headlong.distributed._layout import Layout, assemble, check_layout, pieces_of
from headlong.distributed._peers import Peers, check_local


def shard(x: Tensor, dim: int = 1, *, group: ProcessGroup | None = None, layout: Layout = "zigzag") -> Tensor:
    """A copy of this rank's tokens of `x`, which holds the whole sequence. Nothing is sent, and gradients flow.

    Args:
        x: Any tensor, such as token ids, positions, labels or q.
        dim: The sequence's dimension, whose size must be a multiple of the number of ranks.
        group: The ranks that share the sequence; all by default.
        layout: With "contiguous", each rank holds one run of tokens. With "zigzag" it holds an early run and a late
            one, which evens out the work under a causal mask.
    """
    peers = Peers(group)
    dim = _check(x, dim, layout)
    if x.shape[dim] % peers.size:
        raise ValueError(
            f"x has {x.shape[dim]} tokens in dimension {dim}, which {peers.size} ranks cannot share equally; "
            f"it must have a multiple of {peers.size}"
        )
    return torch.cat(pieces_of(x, dim, layout, peers.rank, peers.size), dim)


@torch.compiler.disable
def unshard(
    x: Tensor, dim: int = 1, *, group: ProcessGroup | None = None, layout: Layout = "zigzag", check: bool = True
) -> Tensor:
    """The whole sequence on every rank, from each one's shard `x`. It records no gradient.

    `dim`, `group` and `layout` are as in `shard`, and `check` as in `ring_attention`.
    """
    peers = Peers(group)
    with agreement(peers, "unshard", check) as facts:
        dim = _check(x, dim, layout)
        peers.check_device("x", x)
        if x.requires_grad:
            checks.refuse_gradient("x", "calls of unshard")
        facts |= {"x's shape": list(x.shape), "x's dtype": x.dtype, "x's device": x.device.type}
        facts |= {"dim": dim, "layout": layout}
    return assemble(peers.all_gather(x.detach()), dim, layout)


def _check(x: Tensor, dim: int, layout: Layout) -> int:
    """`dim`, counted from the front."""
    if not isinstance(x, Tensor):
        raise checks.wrong_type("x", x, "a tensor")
    checks.check_tensor("x", x, (x.dtype,))
    check_local("x", x)
    check_layout(layout)
    dim = checks.check_integer("dim", dim, "an integer")
    if not -x.dim() <= dim < x.dim():
        raise ValueError(f"dim is {dim}; it must be a dimension of x, which has shape {list(x.shape)}")
    return dim % x.dim()
