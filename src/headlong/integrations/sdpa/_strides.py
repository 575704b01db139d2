"""Giving results the strides that PyTorch would, with no copy where that can be had."""

from itertools import pairwise

import torch
from torch import Tensor


def flattens(tensor: Tensor, count: int) -> bool:
    """Whether a view can make one dimension of the first `count`."""
    dims = [dim for dim in range(count) if tensor.shape[dim] != 1]
    return all(tensor.stride(outer) == tensor.stride(inner) * tensor.shape[inner] for outer, inner in pairwise(dims))


def has_heads_first(tensor: Tensor) -> bool:
    """Whether `[..., H, S, D]` lies in memory in that order, and not as Headlong's results do, in `[..., S, H, D]`."""
    return tensor.shape[-3] > 1 and tensor.shape[-2] > 1 and tensor.stride(-3) > tensor.stride(-2)


def heads_can_be_sequences(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Whether each head can pass for a sequence with one head, so that results come in the query's order."""
    return has_heads_first(query) and all(
        tensor.shape[:-2] == query.shape[:-2] and flattens(tensor, tensor.dim() - 2) for tensor in (query, key, value)
    )


def laid_out_like(result: Tensor, model: Tensor) -> Tensor:
    """`result` with the strides of `empty_like(model)`, on which compiled code relies."""
    if result.shape != model.shape or result.stride() == model.stride():
        return result
    wanted = torch.empty_like(model)
    if all(size == 1 or a == b for size, a, b in zip(model.shape, result.stride(), wanted.stride(), strict=True)):
        return result
    return wanted.copy_(result)
