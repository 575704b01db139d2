"""FlashAttention-2's two calls over a cache, which its functions and its extension both make."""

from typing import Any

from torch import Tensor

from headlong.integrations._flash import arguments, kvcache
from headlong.integrations._flash.modes import own_precision
from headlong.integrations.flash_attn import _lse


def attend_to_cache(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, k: Tensor | None, v: Tensor | None, rotary_cos: Tensor | None,
    rotary_sin: Tensor | None, cache_seqlens: int | Tensor | None, cache_batch_idx: Tensor | None,
    cache_leftpad: Tensor | None, block_table: Tensor | None, rotary_interleaved: bool, num_splits: int,
    options: dict[str, Any], return_lse: bool,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    """Run `flash_attn_with_kvcache`, with FlashAttention-2's LSE."""
    batch = arguments.count_sequences("q", q, "cu_seqlens_q", None)
    cache = kvcache.describe_cache(
        q, batch, k_cache, v_cache, cache_seqlens, cache_batch_idx, cache_leftpad, block_table, "block_table"
    )
    new = kvcache.describe_new_tokens(cache, k, v, cache_seqlens, rotary_cos, rotary_sin, rotary_interleaved)
    options = options | {"batch_invariant": arguments.is_batch_invariant(num_splits)}
    with own_precision(q, q if k is None else k):
        out, lse = kvcache.attend(q, cache, new, options, return_lse=return_lse)
    if lse is None:
        return out, None
    keys = None
    if options["alibi_slopes"] is not None:
        keys = cache.lengths + (0 if k is None else k.shape[1]) - (0 if cache_leftpad is None else cache_leftpad)
    return out, _lse.to_flash(lse, _lse.Rows(q, None, keys, cache.capacity), options)


def attend_to_pages(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int, dropout_p: float,
    block_table: Tensor, options: dict[str, Any], return_lse: bool, seqused_k: Tensor | None = None,
    leftpad_k: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    """Run `flash_attn_varlen_func` with a `block_table`, with Headlong's LSE."""
    if dropout_p != 0:
        raise ValueError(f"dropout_p is {dropout_p}; with a block_table it must be 0")
    batch = arguments.count_sequences("q", q, "cu_seqlens_q", cu_seqlens_q)
    if arguments.count_sequences("q", q, "cu_seqlens_k", cu_seqlens_k) != batch:
        raise ValueError(f"cu_seqlens_k has shape {list(cu_seqlens_k.shape)}; it must have that of cu_seqlens_q")
    lengths = cu_seqlens_k.diff() if seqused_k is None else seqused_k
    cache = kvcache.describe_cache(q, batch, k, v, lengths, None, leftpad_k, block_table, "block_table")
    with own_precision(q):
        return kvcache.attend(
            q, cache, None, options, return_lse=return_lse, cu_seqlens_q=cu_seqlens_q, max_seqlen_q=max_seqlen_q
        )
