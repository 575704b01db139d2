"""Dropout's seed, which must be the same in the backward pass whatever a compiler recomputes."""

from itertools import islice

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointPolicy

from headlong._core import torch_compat


def draw_seed(device: torch.device) -> Tensor:
    """Draw int64 `[1]` on the device, so each replay of a CUDA graph gets a new one and attention stays pure."""
    seed: Tensor = _op(device) if torch.compiler.is_compiling() else _draw(device)
    return seed


def _draw(device: torch.device) -> Tensor:
    """Inductor leaves this overload alone. It replaces the usual one with nodes of its own, which lose the tag."""
    seed: Tensor = torch.ops.aten.randint.generator(2**62, [1], generator=None, device=device)
    return seed


def _draw_and_tag(device: torch.device) -> Tensor:
    """To save memory, AOTAutograd's partitioner repeats an untagged draw in the backward graph, with a new result.

    So the draw is tagged to be saved. A budget of 0 saves nothing whatever the tags say, and there it is tagged as a
    checkpoint's draws are, which are repeated from the generator's saved state.
    """
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    if (mode := get_proxy_mode()) is None:
        return _draw(device)
    nodes = mode.tracer.graph.nodes
    earlier, seed = len(nodes), _draw(device)
    for node in islice(reversed(nodes), len(nodes) - earlier):
        budget = torch_compat.memory_budget(node)
        if node.meta.get("recompute") not in (CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE):
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE if budget else CheckpointPolicy.MUST_RECOMPUTE
    return seed


# Dynamo records this op whole, and AOTAutograd traces through it.
torch.library.define("headlong::_dropout_seed", "(Device device) -> Tensor", tags=torch.Tag.nondeterministic_seeded)
torch.library.impl("headlong::_dropout_seed", "CompositeImplicitAutograd", _draw_and_tag)
_op = torch.ops.headlong._dropout_seed.default
