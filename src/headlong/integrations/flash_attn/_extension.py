"""FlashAttention-2's compiled extension, `flash_attn_2_cuda`: its passes with no autograd, which xformers calls."""

import math
from typing import Any

import torch
from torch import Tensor

import headlong
from headlong._core import checks
from headlong._ops import internal
from headlong.integrations._conventions import attend_key_ranges, on_host
from headlong.integrations._flash import arguments, packing
from headlong.integrations._flash.modes import forward_only, own_precision
from headlong.integrations.flash_attn import _lse
from headlong.integrations.flash_attn._cached import attend_to_cache, attend_to_pages

Results = tuple[Tensor, Tensor, Tensor, Tensor]  # the output, the LSE, an empty P, and `rng_state`
Gradients = tuple[Tensor, Tensor, Tensor, None]  # dq, dk and dv, and none of FlashAttention's work buffer

_PASS = "FlashAttention's forward pass, called by itself,"


def fwd(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor | None, alibi_slopes: Tensor | None, dropout_p: float,
    softmax_scale: float, causal: bool, window_size_left: int, window_size_right: int, softcap: float,
    return_softmax: bool, generator: torch.Generator | None,
) -> Results:  # fmt: skip
    options = _options(softmax_scale, causal, window_size_left, window_size_right, softcap, alibi_slopes)
    dropout_p, rng_state = _prepare(q, v, out, dropout_p, return_softmax, generator)

    def attend() -> Any:
        if dropout_p != 0:
            return internal.seeded_forward(q, k, v, options | {"dropout_p": dropout_p}, rng_state)
        return headlong.attention(q, k, v, return_lse=True, **options)

    with own_precision(q, k, v):
        result, lse = forward_only(_PASS, (q, k, v), attend)
    lse = _lse.to_flash(lse, _lse.Rows(q, None, k.shape[1], k.shape[1]), options)
    return internal.fill(out, result), lse, result.new_empty(0), rng_state


def varlen_fwd(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor | None, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor,
    seqused_k: Tensor | None, leftpad_k: Tensor | None, block_table: Tensor | None, alibi_slopes: Tensor | None,
    max_seqlen_q: int, max_seqlen_k: int, dropout_p: float, softmax_scale: float, zero_tensors: bool, causal: bool,
    window_size_left: int, window_size_right: int, softcap: float, return_softmax: bool,
    generator: torch.Generator | None,
) -> Results:  # fmt: skip
    options = _options(softmax_scale, causal, window_size_left, window_size_right, softcap, alibi_slopes)
    arguments.check_offsets(cu_seqlens_q, cu_seqlens_k)
    dropout_p, rng_state = _prepare(q, v, out, dropout_p, return_softmax, generator)
    ranges: dict[str, Any] = {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
    ranges |= {"key_start": leftpad_k, "key_end": seqused_k}
    offsets = cu_seqlens_q, cu_seqlens_k

    def attend() -> Any:
        if block_table is not None:
            return attend_to_pages(
                q, k, v, *offsets, max_seqlen_q, dropout_p, block_table, options, True, seqused_k, leftpad_k
            )
        if dropout_p != 0:
            return internal.seeded_forward(q, k, v, options | ranges | {"dropout_p": dropout_p}, rng_state)
        if seqused_k is not None and k.shape[0] > 0:
            bound = {"max_seqlen_q": arguments.query_bound(max_seqlen_q)}
            return attend_key_ranges(q, k, v, *offsets, seqused_k, leftpad_k, options | bound)
        return headlong.varlen_attention(q, k, v, return_lse=True, **options | ranges)

    with own_precision(q, k, v):
        result, lse = forward_only(_PASS, (q, k, v), attend)
    lse = _lse.to_flash(lse, _lse.packed_rows(q, *offsets, max_seqlen_k, options, seqused_k, leftpad_k), options)
    if zero_tensors and cu_seqlens_q.shape[0] > 1:  # which gives the rows of no sequence an LSE of -inf
        lse = lse.where(packing.locate_tokens(q, cu_seqlens_q)[2], -math.inf)  # type: ignore[arg-type]
    return internal.fill(out, result), lse, result.new_empty(0), rng_state


def bwd(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, softmax_lse: Tensor, dq: Tensor | None,
    dk: Tensor | None, dv: Tensor | None, alibi_slopes: Tensor | None, dropout_p: float, softmax_scale: float,
    causal: bool, window_size_left: int, window_size_right: int, softcap: float, deterministic: bool,
    generator: torch.Generator | None, rng_state: Tensor | None,
) -> Gradients:  # fmt: skip
    options = _options(softmax_scale, causal, window_size_left, window_size_right, softcap, alibi_slopes)
    # FlashAttention reads the LSE's memory as `[B, H, Sq]` whatever its shape, and diffusers passes a transposed view.
    if softmax_lse.shape == q.shape[:3] and softmax_lse.mT.is_contiguous():
        softmax_lse = softmax_lse.mT
    rows = _lse.Rows(q, None, k.shape[1], k.shape[1])
    return _backward(dout, k, v, out, softmax_lse, (dq, dk, dv), rows, options, dropout_p, deterministic, rng_state)


def varlen_bwd(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, softmax_lse: Tensor, dq: Tensor | None,
    dk: Tensor | None, dv: Tensor | None, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, alibi_slopes: Tensor | None,
    max_seqlen_q: int, max_seqlen_k: int, dropout_p: float, softmax_scale: float, zero_tensors: bool, causal: bool,
    window_size_left: int, window_size_right: int, softcap: float, deterministic: bool,
    generator: torch.Generator | None, rng_state: Tensor | None,
) -> Gradients:  # fmt: skip
    """Rows outside the offsets get the gradient 0, which is all that `zero_tensors` asks for."""
    options = _options(softmax_scale, causal, window_size_left, window_size_right, softcap, alibi_slopes)
    arguments.check_offsets(cu_seqlens_q, cu_seqlens_k)
    options |= {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
    rows = _lse.packed_rows(q, cu_seqlens_q, cu_seqlens_k, max_seqlen_k, options)
    return _backward(dout, k, v, out, softmax_lse, (dq, dk, dv), rows, options, dropout_p, deterministic, rng_state)


def fwd_kvcache(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, k: Tensor | None, v: Tensor | None, cache_seqlens: Tensor | None,
    rotary_cos: Tensor | None, rotary_sin: Tensor | None, cache_batch_idx: Tensor | None, cache_leftpad: Tensor | None,
    block_table: Tensor | None, alibi_slopes: Tensor | None, out: Tensor | None, softmax_scale: float, causal: bool,
    window_size_left: int, window_size_right: int, softcap: float, rotary_interleaved: bool, num_splits: int,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    options = _options(softmax_scale, causal, window_size_left, window_size_right, softcap, alibi_slopes)
    arguments.check_out(out, q, v_cache)
    result, lse = attend_to_cache(
        q, k_cache, v_cache, k, v, rotary_cos, rotary_sin, cache_seqlens, cache_batch_idx, cache_leftpad, block_table,
        rotary_interleaved, num_splits, options, True,
    )  # fmt: skip
    return internal.fill(out, result), lse


def _options(
    scale: float, causal: bool, left: int, right: int, softcap: float, alibi_slopes: Tensor | None
) -> dict[str, Any]:
    return {**arguments.score_and_mask(scale, causal, (left, right), softcap), "alibi_slopes": alibi_slopes}


def _prepare(
    q: Tensor, v: Tensor, out: Tensor | None, dropout_p: float, return_softmax: bool, generator: torch.Generator | None
) -> tuple[float, Tensor]:
    """Check what the forward passes share, and return `dropout_p` as a number, and `rng_state`."""
    if return_softmax:
        raise ValueError("return_softmax is True; Headlong never materialises P, so it must be False")
    arguments.check_out(out, q, v)
    if (dropout_p := on_host("dropout_p", dropout_p)) == 0:
        return 0.0, q.new_empty(2, dtype=torch.int64)
    if generator is None:
        return dropout_p, internal.draw_seed(q.device).repeat(2)
    return dropout_p, torch.randint(2**62, (2,), device=q.device, generator=generator)


def _backward(
    dout: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, given: tuple[Tensor | None, ...], rows: _lse.Rows,
    options: dict[str, Any], dropout_p: float, deterministic: bool, rng_state: Tensor | None,
) -> Gradients:  # fmt: skip
    q, options = rows.q, options | {"deterministic": bool(deterministic) or None}
    arguments.check_gradients(given, (q, k, v))
    arguments.check_lse(lse, q)
    with torch.no_grad(), own_precision(q, k, v):
        lse = _lse.from_flash(lse, rows, options)
        gradients: tuple[Tensor, ...]
        if (dropout_p := on_host("dropout_p", dropout_p)) == 0:
            gradients = headlong.attention_backward(dout, q, k, v, out, lse, **options)
        elif rng_state is None:
            raise ValueError(
                f"rng_state is None; with a dropout_p of {dropout_p} it must be the forward pass's, which says what "
                "was dropped"
            )
        else:
            checks.check_tensor("rng_state", rng_state, (torch.int64, torch.uint64), q.device)
            checks.check_shape("rng_state", rng_state, "the forward pass's", (2,))
            for name, tensor in (("dout", dout), ("out", out)):
                checks.check_tensor(name, tensor, (out.dtype, q.dtype), q.device)
                checks.check_shape(name, tensor, "q's, with the head dim of v", (*q.shape[:-1], v.shape[-1]))
            gradients = internal.seeded_backward(dout, q, k, v, out, lse, options | {"dropout_p": dropout_p}, rng_state)
        return *arguments.fill_gradients(given, gradients), None
