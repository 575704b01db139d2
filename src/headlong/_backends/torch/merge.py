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
    # A finite floor under the maximum keeps -inf - -inf out of rows where every part is empty.
    maximum = lses.amax(0).clamp_(min=torch.finfo(dtype).min)
    weights = (lses - maximum).exp_()
    total = weights.sum(0)
    lse.copy_(maximum + total.log())
    weights /= total.clamp_(min=1)

    sums = torch.zeros_like(out, dtype=dtype)
    for part, weight, empty in zip(call.outs, weights.mT[..., None], lses.mT[..., None] == -math.inf, strict=True):
        sums.addcmul_(part.masked_fill(empty, 0), weight)
    out.copy_(sums)


def _sum_dtype(call: MergeCall) -> torch.dtype:
    return torch.float64 if any(part.dtype == torch.float64 for part in call.outs) else call.lses[0].dtype
