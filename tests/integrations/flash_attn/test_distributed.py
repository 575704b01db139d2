"""`flash_attn.utils.distributed`, on two real processes."""

import torch
import torch.distributed as dist

from headlong.integrations import flash_attn
from tests.distributed.ranks import started


def collectives():
    flash_attn.install()
    from flash_attn.utils import distributed

    rank, group, found = dist.get_rank(), dist.group.WORLD, {}
    for name in ("all_gather", "reduce_scatter", "all_reduce"):
        x = torch.tensor([1.0, 2]).mul(10**rank).requires_grad_()
        out = getattr(distributed, name)(x * 1, group)
        (gradient,) = torch.autograd.grad(out, x, torch.arange(1.0, len(out) + 1) * 10**rank)
        found[name] = out.tolist(), gradient.tolist()

    model = torch.nn.ParameterDict({name: torch.full((2,), 1.0 + rank) for name in ("abc", "cba")[rank]})
    model["a"]._shared_params = model["b"]._sequence_parallel = model["c"]._sequence_parallel = True
    for name, parameter in model.items():
        parameter.grad = torch.full((2,), "abc".index(name) + 10.0 * rank)
    distributed.sync_shared_params(model, group)
    distributed.allreduce_sequence_parallel_grad(model, group)
    found["parameters"] = [(model[name][1].item(), model[name].grad[1].item()) for name in "abc"]
    found["dim"] = distributed.get_dim_for_local_rank(22, 2, rank, 4)
    return found


def test_collectives_and_their_gradients(tmp_path):
    with started(2, tmp_path) as run:
        first, second = run(collectives)
    assert {name: (first[name], second[name]) for name in first} == {
        "all_gather": (([1, 2, 10, 20], [11, 22]), ([1, 2, 10, 20], [33, 44])),
        "reduce_scatter": (([11], [1, 10]), ([22], [1, 10])),
        "all_reduce": (([11, 22], [1, 2]), ([11, 22], [10, 20])),
        "parameters": ([(1, 0), (1, 12), (1, 14)], [(1, 10), (2, 12), (2, 14)]),
        "dim": (12, 8),
    }
