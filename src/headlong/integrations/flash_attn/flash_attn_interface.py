"""FlashAttention-2's seven attention functions, and its passes with no autograd."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

import headlong
from headlong.integrations._conventions import on_host
from headlong.integrations._flash import arguments
from headlong.integrations._flash.modes import own_precision
from headlong.integrations.flash_attn import _cached, _extension, _lse

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]

flash_attn_gpu = _extension


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attend with a `[B, Sq, H, D]` q over `[B, Sk, Hkv, D]` k and v. The last query sits on the last key.

    A side of -1 in `window_size` has no bound, and a `softcap` of 0 is none. `return_attn_probs` gives
    `(out, lse, an empty tensor)`, where the LSE is `[B, H, Sq]` and is `+inf` for a query that sees no key.
    """
    options = {**arguments.score_and_mask(softmax_scale, causal, window_size, softcap), "alibi_slopes": alibi_slopes}
    options |= _training(dropout_p, deterministic, return_attn_probs)
    with own_precision(q, k, v):
        result = headlong.attention(q, k, v, **options)
    return _with_probs(result, _lse.Rows(q, None, k.shape[1], k.shape[1]), options) if return_attn_probs else result


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Run `flash_attn_func` with a `kv` of `[B, Sk, 2, Hkv, D]`."""
    k, v = arguments.check_stack("kv", kv, 2).unbind(2)
    return flash_attn_func(
        q, k, v, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    )


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Run `flash_attn_func` with a `qkv` of `[B, S, 3, H, D]`."""
    q, k, v = arguments.check_stack("qkv", qkv, 3).unbind(2)
    return flash_attn_func(
        q, k, v, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    )


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """Run `flash_attn_func` over packed `[T, H, D]` tensors, whose LSE is `[H, Tq]`.

    With a `block_table`, k and v are pools of `[pages, page_size, Hkv, D]`, `cu_seqlens_k` gives only the lengths, and
    a backward pass raises.
    """
    options = {**arguments.score_and_mask(softmax_scale, causal, window_size, softcap), "alibi_slopes": alibi_slopes}
    arguments.check_offsets(cu_seqlens_q, cu_seqlens_k)
    if block_table is None:
        options |= _training(dropout_p, deterministic, return_attn_probs)
        with own_precision(q, k, v):
            result = headlong.varlen_attention(q, k, v, cu_seqlens_q, cu_seqlens_k, **options)
        if not return_attn_probs:
            return result
    else:
        result = _cached.attend_to_pages(
            q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, dropout_p, block_table, options, bool(return_attn_probs)
        )
        if not return_attn_probs:
            return result[0]
    return _with_probs(result, _lse.packed_rows(q, cu_seqlens_q, cu_seqlens_k, max_seqlen_k, options), options)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Run `flash_attn_varlen_func` with a `kv` of `[Tk, 2, Hkv, D]`."""
    k, v = arguments.check_stack("kv", kv, 2, packed=True).unbind(1)
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k,
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs,
    )  # fmt: skip


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Run `flash_attn_varlen_func` with a `qkv` of `[T, 3, H, D]`."""
    q, k, v = arguments.check_stack("qkv", qkv, 3, packed=True).unbind(1)
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen,
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs,
    )  # fmt: skip


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Append `k` and `v` to the cache if they are given, then attend to it. A backward pass raises.

    `cache_seqlens` counts the left padding and not the new tokens, and is left unchanged. The new keys are rotated by
    their positions in the cache. So are the queries if there is a causal mask or a window; otherwise they all take the
    position `cache_seqlens`. With `num_splits=1` a sequence's bits do not depend on the rest of the batch.
    `return_softmax_lse` gives `(out, lse)`, with the LSE of `flash_attn_func`.
    """
    options = {**arguments.score_and_mask(softmax_scale, causal, window_size, softcap), "alibi_slopes": alibi_slopes}
    out, lse = _cached.attend_to_cache(
        q, k_cache, v_cache, k, v, rotary_cos, rotary_sin, cache_seqlens, cache_batch_idx, cache_leftpad, block_table,
        rotary_interleaved, num_splits, options, bool(return_softmax_lse),
    )  # fmt: skip
    return out if lse is None else (out, lse)


def _training(dropout_p: float, deterministic: bool, return_attn_probs: bool) -> dict[str, Any]:
    dropout_p = on_host("dropout_p", dropout_p)
    if return_attn_probs and dropout_p != 0:
        raise ValueError(
            f"return_attn_probs with a dropout_p of {dropout_p} asks for the attention matrix P, which Headlong never "
            "materialises; set one of them to its default"
        )
    return {"dropout_p": dropout_p, "deterministic": bool(deterministic) or None, "return_lse": bool(return_attn_probs)}


def _with_probs(result: tuple[Tensor, Any], rows: _lse.Rows, options: dict[str, Any]) -> tuple[Tensor, Tensor, Tensor]:
    out, lse = result
    return out, _lse.to_flash(lse, rows, options), out.new_empty(0)  # without dropout, FlashAttention gives no P either


# The passes are private in FlashAttention-2, but ring attention and diffusers call them.


def _flash_attn_forward(
    q: Tensor, k: Tensor, v: Tensor, dropout_p: float, softmax_scale: float, causal: bool, window_size_left: int,
    window_size_right: int, softcap: float, alibi_slopes: Tensor | None, return_softmax: bool,
) -> tuple[Tensor, ...]:  # fmt: skip
    return _extension.fwd(
        q, k, v, None, alibi_slopes, dropout_p, softmax_scale, causal, window_size_left, window_size_right, softcap,
        return_softmax, None,
    )  # fmt: skip


def _flash_attn_varlen_forward(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int, max_seqlen_k: int,
    dropout_p: float, softmax_scale: float, causal: bool, window_size_left: int = -1, window_size_right: int = -1,
    softcap: float = 0.0, alibi_slopes: Tensor | None = None, return_softmax: bool = False,
    block_table: Tensor | None = None, leftpad_k: Tensor | None = None, seqused_k: Tensor | None = None,
    zero_tensors: bool = False,
) -> tuple[Tensor, ...]:  # fmt: skip
    return _extension.varlen_fwd(
        q, k, v, None, cu_seqlens_q, cu_seqlens_k, seqused_k, leftpad_k, block_table, alibi_slopes, max_seqlen_q,
        max_seqlen_k, dropout_p, softmax_scale, zero_tensors, causal, window_size_left, window_size_right, softcap,
        return_softmax, None,
    )  # fmt: skip


def _flash_attn_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, softmax_lse: Tensor, dq: Tensor | None,
    dk: Tensor | None, dv: Tensor | None, dropout_p: float, softmax_scale: float, causal: bool, window_size_left: int,
    window_size_right: int, softcap: float, alibi_slopes: Tensor | None, deterministic: bool,
    rng_state: Tensor | None = None,
) -> None:  # fmt: skip
    _extension.bwd(
        dout, q, k, v, out, softmax_lse, dq, dk, dv, alibi_slopes, dropout_p, softmax_scale, causal, window_size_left,
        window_size_right, softcap, deterministic, None, rng_state,
    )  # fmt: skip


def _flash_attn_varlen_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, softmax_lse: Tensor, dq: Tensor | None,
    dk: Tensor | None, dv: Tensor | None, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int,
    max_seqlen_k: int, dropout_p: float, softmax_scale: float, causal: bool, window_size_left: int,
    window_size_right: int, softcap: float, alibi_slopes: Tensor | None, deterministic: bool,
    rng_state: Tensor | None = None, zero_tensors: bool = False,
) -> None:  # fmt: skip
    _extension.varlen_bwd(
        dout, q, k, v, out, softmax_lse, dq, dk, dv, cu_seqlens_q, cu_seqlens_k, alibi_slopes, max_seqlen_q,
        max_seqlen_k, dropout_p, softmax_scale, zero_tensors, causal, window_size_left, window_size_right, softcap,
        deterministic, None, rng_state,
    )  # fmt: skip


_wrapped_flash_attn_forward = _flash_attn_forward
_wrapped_flash_attn_backward = _flash_attn_backward
_wrapped_flash_attn_varlen_forward = _flash_attn_varlen_forward
_wrapped_flash_attn_varlen_backward = _flash_attn_varlen_backward
