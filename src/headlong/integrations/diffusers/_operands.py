"""From the tensors that diffusers passes, with the meaning that its native back end gives them, to `attention`'s."""

from typing import Any

from torch import Tensor
from torch.nn.attention.bias import CausalBias
from torch.nn.attention.flex_attention import BlockMask

from headlong._core import checks
from headlong._core.limits import FLOAT_DTYPES
from headlong.integrations.sdpa._function import broadcast_operands, mask_keyword


def check_tensors(query: Tensor, key: Tensor, value: Tensor, attn_mask: object) -> None:
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        checks.check_rank(name, tensor, FLOAT_DTYPES, "[batch, length, heads, head_dim]")
    if isinstance(attn_mask, CausalBias):  # a tensor with no values
        raise TypeError("attn_mask is a causal bias; pass is_causal or a boolean mask")
    if attn_mask is not None and not isinstance(attn_mask, (Tensor, BlockMask)):
        raise checks.wrong_type("attn_mask", attn_mask, "a tensor, a BlockMask or None")


def operands(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | BlockMask | None, enable_gqa: bool
) -> tuple[Tensor, Tensor, Tensor, dict[str, Any]]:
    """Return views of q, k and v with one batch size, and the mask as a keyword."""
    if isinstance(attn_mask, Tensor) and attn_mask.shape == (query.shape[0], key.shape[1]):
        attn_mask = attn_mask[:, None, None]  # over each sequence's keys, even with as many queries as sequences
    tensors = {"query": query.transpose(1, 2), "key": key.transpose(1, 2), "value": value.transpose(1, 2)}
    q, k, v, mask, _ = broadcast_operands(tensors, None if isinstance(attn_mask, BlockMask) else attn_mask, enable_gqa)
    keyword = {"mask": attn_mask} if isinstance(attn_mask, BlockMask) else mask_keyword(mask)
    return q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), keyword
