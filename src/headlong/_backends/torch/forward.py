"""The forward pass: from a call to tiles for the online softmax."""

import math

from torch import Tensor

from headlong._backends.torch import invariant
from headlong._backends.torch.online_softmax import Forward, Tiles
from headlong._core import torch_compat
from headlong._core.calls import Plan
from headlong._core.limits import lse_dtype
from headlong._core.spec import Spec


def decline(call: Spec) -> str | None:
    return None


def plan(call: Spec) -> Plan:
    tiles = invariant.TILES if _is_invariant(call) else choose_tiles(call)
    return Plan(f"PyTorch matmuls and an online softmax, in {lse_dtype(call.q.dtype)}", str(tiles))


def choose_tiles(call: Spec) -> Tiles:
    """The largest tiles whose scores, and whose copies of q, k and v, each stay near a fixed number of elements."""
    # 4 MB of fp32 scores stay in a CPU's caches. Other devices need larger tiles to hide their launches.
    budget = 2**20 if call.q.is_cpu else 2**24
    queries, heads, head_dim = call.q.shape[-3:]
    key_count, kv_heads, value_dim = call.v.shape[-3:]
    width = max(head_dim, value_dim)
    # Few rows waste little on the causal diagonal; too few starve the matmul.
    rows = max(min(queries, 256 if heads <= 8 or not call.q.is_cpu else 128), 1)
    per_key = max(heads * rows, kv_heads * width)
    keys = max(min(key_count, max(budget // per_key, 256)), 1)
    return Tiles(max(budget // max(per_key * keys, heads * rows * width), 1), rows, keys)


def run(call: Spec, out: Tensor, lse: Tensor | None) -> None:
    if call.batch == 0:  # packed rows that belong to no sequence
        out.zero_()
        if lse is not None:
            lse.fill_(-math.inf)
        return
    if call.packed:
        out, lse = out[None], None if lse is None else lse[None]
    with torch_compat.autocast_disabled(call.device):
        if _is_invariant(call):
            invariant.fill(call, out, lse)
        else:
            Forward(call, choose_tiles(call)).fill(out, lse)


def _is_invariant(call: Spec) -> bool:
    """Dropout's pattern depends on a sequence's place in the batch."""
    return call.batch_invariant and call.score.dropout_p == 0
