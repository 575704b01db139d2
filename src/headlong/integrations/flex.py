"""Headlong in place of `torch.nn.attention.flex_attention.flex_attention`."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxOutput, AuxRequest, BlockMask

from headlong import attention
from headlong._core import checks
from headlong._core.limits import CACHE_DTYPES, FP8_DTYPES
from headlong._ops.internal import attention_with_row_maxima

__all__ = ["flex_attention"]

# The `kernel_options` that choose or tune one of PyTorch's kernels, or promise it something about the mask. Inductor
# lets any other key replace a constant of its template, such as the scale.
_TUNING = (
    *("BACKEND", "FORCE_USE_FLEX_ATTENTION", "USE_TMA", "WRITE_DQ", "SPLIT_KV", "PRESCALE_QK", "FLOAT32_PRECISION"),
    *("BLOCK_M", "BLOCK_N", "BLOCK_M1", "BLOCK_N1", "BLOCK_M2", "BLOCK_N2"),
    *("num_warps", "num_stages", "num_consumer_groups", "num_buffers_warp_spec"),
    *("kpack", "matrix_instr_nonkdim", "waves_per_eu"),
    *("ROWS_GUARANTEED_SAFE", "BLOCKS_ARE_CONTIGUOUS", "IS_DIVISIBLE"),
)
_TUNING_NAMES = frozenset(prefix + name for prefix in ("", "fwd_", "bwd_") for name in _TUNING)

# PyTorch lets a mask whose blocks have this size serve any lengths.
_ENDLESS_BLOCK = 1 << 30


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor] | None = None,
    block_mask: BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Mapping[str, Any] | None = None,
    *,
    return_aux: AuxRequest | None = None,
) -> Any:
    """Run PyTorch's `flex_attention` on Headlong's kernels, with or without `torch.compile`.

    A query that sees no key gives 0, with an LSE of `-inf`.

    Args:
        query: `[B, H, L, E]`.
        key: `[B, Hkv, S, E]`, where `B` may be 1. Its values count as cast to the query's dtype. That takes a copy,
            unless `key` and `value` both have that dtype or the same FP8 one.
        value: `[B, Hkv, S, Ev]`, likewise.
        score_mod: `f(score, b, h, i, j)`. The tensors that it captures get gradients.
        block_mask: Its blocks must be multiples of 64. A slice of one needs a new `mask_mod`, as in PyTorch.
        scale: Multiplies the scores, before `score_mod`; `E ** -0.5` by default.
        enable_gqa: Let `Hkv` be any divisor of `H`.
        return_lse: Also return the natural log of the softmax's denominator, `[B, H, L]`, which has a gradient.
        kernel_options: Those that choose or tune PyTorch's kernels have no effect. Any other is refused.
        return_aux: With `lse`, asks for the same in an `AuxOutput`. With `max_scores`, asks for each row's largest
            score, `[B, H, L]`, or `-inf` if it sees no key. That has no gradient.

    Returns:
        The output `[B, H, L, Ev]`, a view of `[B, L, H, Ev]` in memory; or `(out, lse)`; or `(out, aux)`.
    """
    _check_tensors(query, key, value, checks.check_flag("enable_gqa", enable_gqa))
    wants_lse = _wants_lse(checks.check_flag("return_lse", return_lse), return_aux)
    if kernel_options is not None:
        _check_options(kernel_options)
    if block_mask is not None:
        block_mask = _fitted(block_mask, query.shape[2], key.shape[2])
    if not (key.dtype == value.dtype == query.dtype or _takes_dtypes(query, key, value)):
        key, value = key.to(query.dtype), value.to(query.dtype)

    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    if k.shape[0] != q.shape[0]:
        k, v = k.expand(q.shape[0], -1, -1, -1), v.expand(q.shape[0], -1, -1, -1)
    out_dtype = q.dtype if q.dtype in FP8_DTYPES else None
    wants_max = return_aux is not None and return_aux.max_scores
    result = (attention_with_row_maxima if wants_max else attention)(
        q, k, v, mask=block_mask, score_mod=score_mod, scale=scale, out_dtype=out_dtype, return_lse=wants_lse
    )
    out, lse = result[0] if wants_lse or wants_max else result, result[1] if wants_lse else None
    out = (out if out_dtype is None else out.data).transpose(1, 2)
    if return_aux is not None:
        return out, AuxOutput(lse=lse, max_scores=result[-1] if wants_max else None)
    return (out, lse) if return_lse else out


def _check_tensors(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> None:
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        device = None if name == "query" else query.device
        checks.check_rank(name, tensor, CACHE_DTYPES, "[batch, heads, length, head_dim]", device)
    (batch, heads, _, head_dim), (kv_batch, kv_heads, _, key_dim) = query.shape, key.shape
    if key_dim != head_dim:
        raise ValueError(f"key has head dim {key_dim}; it must have the query's, {head_dim}")
    if value.shape[:3] != key.shape[:3]:
        raise ValueError(f"value has shape {list(value.shape)}; it must start as the key's does, {list(key.shape[:3])}")
    if kv_batch != batch and kv_batch != 1:
        raise ValueError(f"key has a batch of {kv_batch}; it must be 1 or the query's, {batch}")
    if kv_heads != heads and not enable_gqa:
        raise ValueError(f"query has {heads} heads and key has {kv_heads}; that needs enable_gqa=True")
    if kv_heads == 0 or heads % kv_heads:
        raise ValueError(f"query has {heads} heads and key has {kv_heads}; key's must divide them")


def _wants_lse(return_lse: bool, return_aux: object) -> bool:
    if return_aux is None:
        return return_lse
    if not isinstance(return_aux, AuxRequest):
        raise checks.wrong_type("return_aux", return_aux, "an AuxRequest or None")
    if return_lse:
        raise ValueError("return_lse is True; with return_aux it must be False")
    for name in return_aux._fields:  # of which a later PyTorch may have more
        if name not in ("lse", "max_scores") and getattr(return_aux, name):
            raise NotImplementedError(f"return_aux.{name} is set, and headlong gives only lse and max_scores")
    return bool(return_aux.lse)


def _check_options(kernel_options: object) -> None:
    if not isinstance(kernel_options, Mapping):
        raise checks.wrong_type("kernel_options", kernel_options, "a dict or None")
    for name in kernel_options:
        if name not in _TUNING_NAMES:
            raise NotImplementedError(
                f"kernel_options has {name!r}, which may change the result; headlong takes only those that tune"
            )


def _fitted(mask: object, queries: int, keys: int) -> BlockMask:
    if not isinstance(mask, BlockMask):  # `attention` would take a tensor
        raise checks.wrong_type("block_mask", mask, "a BlockMask or None")
    if not mask.BLOCK_SIZE[0] == mask.BLOCK_SIZE[1] == _ENDLESS_BLOCK:
        return mask
    lists = mask.kv_num_blocks, mask.kv_indices, mask.full_kv_num_blocks, mask.full_kv_indices
    return BlockMask((queries, keys), *lists, None, None, None, None, mask.BLOCK_SIZE, mask.mask_mod)


def _takes_dtypes(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Say whether unlike dtypes are left to `attention`, which reads FP8, follows autocast, or refuses them."""
    if query.dtype in FP8_DTYPES:
        return True
    if query.dtype == torch.float64:
        return False
    if key.dtype in FP8_DTYPES or value.dtype in FP8_DTYPES:
        return key.dtype == value.dtype
    return not query.is_meta and torch.is_autocast_enabled(query.device.type)
