"""`flash_attn.utils.distributed`: collectives along the first dimension, which OpenRLHF imports with attention."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

Group = Any  # a process group, or None for the default one


def all_gather_raw(input_: Tensor, process_group: Group, async_op: bool = False) -> tuple[Tensor, Any]:
    """Return every rank's tensor end to end, and an asynchronous call's handle. The `_raw` calls record no gradient."""
    whole = input_.new_empty(dist.get_world_size(process_group) * input_.shape[0], *input_.shape[1:])
    return whole, dist.all_gather_into_tensor(whole, input_.contiguous(), process_group, async_op)


def reduce_scatter_raw(input_: Tensor, process_group: Group, async_op: bool = False) -> tuple[Tensor, Any]:
    """Return this rank's part of the sum over all ranks."""
    ranks = dist.get_world_size(process_group)
    if input_.shape[0] % ranks:
        raise ValueError(f"input_ has shape {list(input_.shape)}; its first size must be a multiple of {ranks} ranks")
    part = input_.new_empty(input_.shape[0] // ranks, *input_.shape[1:])
    return part, dist.reduce_scatter_tensor(part, input_.contiguous(), group=process_group, async_op=async_op)


def all_reduce_raw(input_: Tensor, process_group: Group, async_op: bool = False) -> tuple[Tensor, Any]:
    """Return the sum over all ranks, in place if the tensor is contiguous."""
    total = input_.contiguous()
    return total, dist.all_reduce(total, group=process_group, async_op=async_op)


class _Collective(torch.autograd.Function):
    """One raw collective, whose gradient is another, or the identity."""

    @staticmethod
    def forward(context: Any, tensor: Tensor, group: Group, collective: Any, adjoint: Any) -> Any:
        context.group, context.adjoint = group, adjoint
        return collective(tensor, group)[0]

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return gradient if context.adjoint is None else context.adjoint(gradient, context.group)[0], None, None, None


def all_gather(input_: Tensor, process_group: Group) -> Any:
    return _Collective.apply(input_, process_group, all_gather_raw, reduce_scatter_raw)


def reduce_scatter(input_: Tensor, process_group: Group) -> Any:
    return _Collective.apply(input_, process_group, reduce_scatter_raw, all_gather_raw)


def all_reduce(input_: Tensor, process_group: Group) -> Any:
    """As in tensor parallelism, every rank goes on to the same loss, so the gradient is not summed."""
    return _Collective.apply(input_, process_group, all_reduce_raw, None)


def sync_shared_params(model: torch.nn.Module, process_group: Group) -> None:
    """Give every rank the first rank's values of the parameters marked `_shared_params`."""
    for parameter in _marked(model, "_shared_params"):
        dist.broadcast(parameter.detach(), group=process_group, group_src=0)


def allreduce_sequence_parallel_grad(model: torch.nn.Module, process_group: Group) -> None:
    """Sum, in one collective, the gradients of the parameters marked `_sequence_parallel`."""
    gradients: list[Any] = [parameter.grad for parameter in _marked(model, "_sequence_parallel")]
    if gradients:
        with torch.no_grad():
            total, _ = all_reduce_raw(torch.cat([gradient.flatten() for gradient in gradients]), process_group)
            for gradient, part in zip(gradients, total.split([each.numel() for each in gradients]), strict=True):
                gradient.copy_(part.view(gradient.shape))


def _marked(model: torch.nn.Module, mark: str) -> list[Tensor]:
    """List the marked parameters by name, since ranks may hold them in different orders."""
    parameters = dict(model.named_parameters())
    return [parameters[name] for name in sorted(parameters) if getattr(parameters[name], mark, False)]


def get_dim_for_local_rank(dim: int, world_size: int, local_rank: int, multiple_of: int = 1) -> int:
    """Return a rank's part of `dim`, in whole multiples. The first ranks take what does not divide."""
    return len(range(local_rank, dim // multiple_of, world_size)) * multiple_of
