"""The backward pass of sparse attention, over the forward pass's tiles. Each tile adds to the rows that it names."""

import math

import torch
from torch import Tensor

from headlong._backends.torch.forward import slices
from headlong._backends.torch.sparse import Keys, Lists, Tiles
from headlong._core import torch_compat
from headlong._core.calls import Plan
from headlong._core.sparse import SparseBackwardCall


def decline(call: SparseBackwardCall) -> str | None:
    return None


def plan(call: SparseBackwardCall) -> Plan:
    return Plan(f"PyTorch matmuls over gathered rows, and indexed sums, in {call.lse.dtype}", str(_tiles(call)))


def _tiles(call: SparseBackwardCall) -> Tiles:
    return Tiles.of(call.forward._replace(batch_invariant=False))


def run(call: SparseBackwardCall, dq: Tensor, dk: Tensor, dv: Tensor | None, delta: Tensor) -> None:
    forward, tiles = call.forward._replace(batch_invariant=False), _tiles(call)
    # [slots × KV heads + 1, ...]. The spare last row takes what the entries that are not seen give, which may be NaN.
    dk_sum, dv_sum = (
        None if each is None else call.lse.new_zeros(each.shape[:3].numel() + 1, each.shape[3]) for each in (dk, dv)
    )
    assert dk_sum is not None
    with torch_compat.autocast_disabled(call.device):
        for queries in slices(range(len(dq)), tiles.queries):
            lists = Lists(forward, queries)
            q, out, dout, lse = (
                lists.by_group(x[queries]) for x in (forward.q, call.out, call.dout, call.lse.T[..., None])
            )
            dots, dq_sum = (dout * out).sum(3, keepdim=True), torch.zeros_like(q)
            if call.dlse is not None:
                dots -= lists.by_group(call.dlse.T[queries, :, None])
            lse = lse.masked_fill(lse == -math.inf, math.inf)
            for keys in lists.tiles(tiles.entries):
                p = lists.scores(q, keys).sub_(lse).exp_()
                dscores = (dout @ keys.v.mT).sub_(dots).mul_(p).mul_(forward.scale)
                dq_sum += dscores.masked_fill_(~keys.seen[:, :, None], 0) @ keys.k
                dk_rows, dv_rows = dscores.mT @ q, p.mT @ dout
                if dv_sum is None:
                    dk_rows[..., : dv_rows.shape[3]] += dv_rows
                else:
                    _add_rows(dv_sum, keys, dv_rows, call.deterministic)
                _add_rows(dk_sum, keys, dk_rows, call.deterministic)
            dq[queries] = dq_sum.masked_fill_(lists.bad[..., None], math.nan).flatten(1, 2)
            delta[:, queries] = dots.flatten(1).T
    for gradient, total in ((dk, dk_sum), (dv, dv_sum)):
        if gradient is not None and total is not None:
            gradient.copy_(total[:-1].view_as(gradient))


def _add_rows(total: Tensor, keys: Keys, rows: Tensor, deterministic: bool) -> None:
    kv_heads = rows.shape[1]
    places = keys.slots * kv_heads + torch.arange(kv_heads, device=rows.device)[:, None]
    places = places.masked_fill_(~keys.seen, len(total) - 1).flatten()
    if deterministic and not total.is_cpu:  # there this one sorts, and the other adds atomically
        total.index_put_((places,), rows.flatten(0, 2), accumulate=True)
    else:
        total.index_add_(0, places, rows.flatten(0, 2))
