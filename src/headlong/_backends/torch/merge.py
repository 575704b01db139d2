"""Merging partial results, one part at a time."""

import math

import torch
from torch import Tensor

from headlong._core.calls import MergeCall, Plan


def decline(call: MergeCall) -> str | None:
    return None


def plan(call: MergeCall) -> Plan:
    return Plan(kernel=f"PyTorch's elementwise operations, in {_sum_dtype(call)}", tiles="one whole part at a time")


def run(call: MergeCall, out: Tensor, lse: Tensor) -> None:
    dtype = _sum_dtype(call)
    lses = torch.stack(list(call.lses)).to(dtype)
    lses.masked_fill_(lses == math.inf, -math.inf)
    # A finite floor under the max keeps -inf - -inf out of rows where every part is empty.
    row_max = lses.amax(0).clamp_(min=torch.finfo(dtype).min)
    p = (lses - row_max).exp_()
    row_sum = p.sum(0)
    lse.copy_(row_max + row_sum.log())
    p /= row_sum.clamp_(min=1)

    acc = torch.zeros_like(out, dtype=dtype)
    for part, own_p, empty in zip(call.outs, p.mT[..., None], lses.mT[..., None] == -math.inf, strict=True):
        acc.addcmul_(part.masked_fill(empty, 0), own_p)
    out.copy_(acc)


def _sum_dtype(call: MergeCall) -> torch.dtype:
    return torch.float64 if any(part.dtype == torch.float64 for part in call.outs) else call.lses[0].dtype
