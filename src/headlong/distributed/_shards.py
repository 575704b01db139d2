"""`shard` and `unshard`."""

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from headlong._core import checks
from headlong.distributed._agreement import agreement
from headlong.distributed._layout import Layout, assemble, check_layout, choose_layout, pieces_of, record_layout
from headlong.distributed._peers import Peers, check_local


def shard(x: Tensor, dim: int = 1, *, group: ProcessGroup | None = None, layout: Layout = "zigzag") -> Tensor:
    """A copy of this rank's tokens of `x`, which holds the whole sequence. Nothing is sent, and gradients flow.

    Args:
        x: Any tensor, such as token ids, positions, labels or q.
        dim: The sequence's dimension, whose size must be a multiple of the number of ranks.
        group: The ranks that share the sequence; all by default.
        layout: With "contiguous", each rank holds one run of tokens. With "zigzag" it holds an early run and a late
            one, which evens out the work under a causal mask. The other functions follow it by default.
    """
    peers = Peers(group)
    dim = _check(x, dim)
    check_layout(layout)
    if x.shape[dim] % peers.size:
        raise ValueError(
            f"x has {x.shape[dim]} tokens in dimension {dim}, which {peers.size} ranks cannot share equally; "
            f"it must have a multiple of {peers.size}"
        )
    record_layout(peers.group, layout)
    return torch.cat(pieces_of(x, dim, layout, peers.rank, peers.size), dim)


@torch.compiler.disable
def unshard(
    x: Tensor, dim: int = 1, *, group: ProcessGroup | None = None, layout: Layout | None = None, check: bool = True
) -> Tensor:
    """The whole sequence on every rank, from each one's shard `x`. It records no gradient.

    `dim` and `group` are as in `shard`, and `layout` and `check` as in `ring_attention`. Here the order always matters.
    """
    peers = Peers(group)
    with agreement(peers, "unshard", check, infers_layout=layout is None) as facts:
        dim = _check(x, dim)
        peers.check_device("x", x)
        if x.requires_grad:
            checks.refuse_gradient("x", "calls of unshard")
        layout = choose_layout(layout, peers.group, order_matters=peers.size > 1)
        facts |= {"x's shape": list(x.shape), "x's dtype": x.dtype, "x's device": x.device.type}
        facts |= {"dim": dim, "layout": layout}
    return assemble(peers.all_gather(x.detach()), dim, layout)


def _check(x: Tensor, dim: int) -> int:
    """`dim`, counted from the front."""
    if not isinstance(x, Tensor):
        raise checks.wrong_type("x", x, "a tensor")
    checks.check_tensor("x", x, (x.dtype,))
    check_local("x", x)
    dim = checks.check_integer("dim", dim, "an integer")
    if not -x.dim() <= dim < x.dim():
        raise ValueError(f"dim is {dim}; it must be a dimension of x, which has shape {list(x.shape)}")
    return dim % x.dim()
