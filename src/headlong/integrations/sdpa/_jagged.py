"""Jagged nested tensors, which are packed sequences under another name."""

from typing import Any

import torch
from torch import Tensor

from headlong import varlen_attention


def attend_jagged(tensors: dict[str, Any], attn_mask: object, enable_gqa: bool, options: dict[str, Any]) -> Tensor:
    """`tensors` are the query, key and value by name, each `[B, H, ragged length, D]`."""
    if attn_mask is not None:
        raise ValueError("attn_mask is given; with nested tensors it must be None")
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor) or tensor.layout != torch.jagged:
            raise TypeError(
                f"{name} is not a nested tensor with layout=torch.jagged; if any of query, key and value is nested, "
                "all must be such tensors"
            )
    for name, tensor in tensors.items():
        if tensor.dim() != 4 or tensor._ragged_idx != 2:
            raise ValueError(f"{name} has shape {list(tensor.shape)}; it must be [batch, heads, ragged, head_dim]")
        if tensor.lengths() is not None:
            raise ValueError(f"{name} is a nested tensor with gaps between its sequences; pass {name}.contiguous()")
    query, key, value = tensors.values()
    if key.shape[:3] != value.shape[:3]:
        raise ValueError("value must have the batch size and heads of key, and the same tensor of offsets")
    if not enable_gqa and key.shape[1] not in (1, query.shape[1]):
        raise ValueError(f"query has {query.shape[1]} heads and key has {key.shape[1]}; that needs enable_gqa=True")

    q, k, v = (tensor.transpose(1, 2).values() for tensor in (query, key, value))
    # A causal mask is bottom-right, as in the flash attention to which PyTorch sends jagged tensors on a GPU.
    out = varlen_attention(q, k, v, query.offsets(), key.offsets(), **options)
    # The same tensor of offsets gives the same ragged size, and the known bounds spare later operations a host sync.
    return torch.nested.nested_tensor_from_jagged(
        out, query.offsets(), min_seqlen=query._maybe_min_seqlen, max_seqlen=query._maybe_max_seqlen
    ).transpose(1, 2)
