"""FlashAttention-2's two passes with no autograd: private there, but called by ring attention and diffusers."""

import math
from typing import Any

import torch
from torch import Tensor

import headlong
from headlong._core.limits import FLOAT_DTYPES
from headlong._ops import checks
from headlong.integrations._flash import arguments
from headlong.integrations._flash.precision import own_precision


def flip_empty_rows(lse: Tensor) -> Tensor:
    """FlashAttention-2 gives `+inf` to a query that sees no key."""
    return lse.masked_fill(lse == -math.inf, math.inf)


def _flash_attn_forward(
    q: Tensor, k: Tensor, v: Tensor, dropout_p: float, softmax_scale: float, causal: bool, window_size_left: int,
    window_size_right: int, softcap: float, alibi_slopes: Tensor | None, return_softmax: bool,
) -> tuple[Tensor, ...]:  # fmt: skip
    options = _options(dropout_p, softmax_scale, causal, window_size_left, window_size_right, softcap, alibi_slopes)
    return _forward(headlong.attention, q, k, v, return_softmax, options)


def _flash_attn_varlen_forward(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int, max_seqlen_k: int,
    dropout_p: float, softmax_scale: float, causal: bool, window_size_left: int = -1, window_size_right: int = -1,
    softcap: float = 0.0, alibi_slopes: Tensor | None = None, return_softmax: bool = False,
    block_table: Tensor | None = None, leftpad_k: Tensor | None = None, seqused_k: Tensor | None = None,
    zero_tensors: bool = False,
) -> tuple[Tensor, ...]:  # fmt: skip
    if block_table is not None:
        raise ValueError("block_table is given; flash_attn_varlen_func takes one, and this function does not")
    options = _options(dropout_p, softmax_scale, causal, window_size_left, window_size_right, softcap, alibi_slopes)
    options |= {
        "cu_seqlens_q": cu_seqlens_q,
        "cu_seqlens_k": cu_seqlens_k,
        "key_start": leftpad_k,
        "key_end": seqused_k,
    }
    return _forward(headlong.varlen_attention, q, k, v, return_softmax, options)


def _flash_attn_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, softmax_lse: Tensor, dq: Tensor | None,
    dk: Tensor | None, dv: Tensor | None, dropout_p: float, softmax_scale: float, causal: bool, window_size_left: int,
    window_size_right: int, softcap: float, alibi_slopes: Tensor | None, deterministic: bool,
    rng_state: Tensor | None = None,
) -> None:  # fmt: skip
    options = _options(dropout_p, softmax_scale, causal, window_size_left, window_size_right, softcap, alibi_slopes)
    # FlashAttention reads the LSE's memory as `[B, H, Sq]` whatever its shape, and diffusers passes a transposed view.
    if softmax_lse.shape == q.shape[:3] and softmax_lse.mT.is_contiguous():
        softmax_lse = softmax_lse.mT
    _backward(dout, q, k, v, out, softmax_lse, (dq, dk, dv), deterministic, options)


def _flash_attn_varlen_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, softmax_lse: Tensor, dq: Tensor | None,
    dk: Tensor | None, dv: Tensor | None, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int,
    max_seqlen_k: int, dropout_p: float, softmax_scale: float, causal: bool, window_size_left: int,
    window_size_right: int, softcap: float, alibi_slopes: Tensor | None, deterministic: bool,
    rng_state: Tensor | None = None, zero_tensors: bool = False,
) -> None:  # fmt: skip
    options = _options(dropout_p, softmax_scale, causal, window_size_left, window_size_right, softcap, alibi_slopes)
    options |= {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
    _backward(dout, q, k, v, out, softmax_lse, (dq, dk, dv), deterministic, options)


def _options(
    dropout_p: float, scale: float, causal: bool, left: int, right: int, softcap: float, alibi_slopes: Tensor | None
) -> dict[str, Any]:
    if dropout_p != 0:
        raise ValueError(f"dropout_p is {dropout_p}; it must be 0 where the two passes are called apart")
    return {**arguments.scoring(scale, causal, (left, right), softcap), "alibi_slopes": alibi_slopes}


def _forward(
    function: Any, q: Tensor, k: Tensor, v: Tensor, return_softmax: bool, options: dict[str, Any]
) -> tuple[Tensor, ...]:
    """The output, the LSE, no weights, and a state for dropout that nothing reads."""
    if return_softmax:
        raise ValueError("return_softmax is True; Headlong never forms the matrix of weights, so it must be False")
    with torch.no_grad(), own_precision(q, k, v):
        out, lse = function(q, k, v, return_lse=True, **options)
    return out, flip_empty_rows(lse), out.new_empty(0), out.new_empty(2, dtype=torch.int64)


def _backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, targets: tuple[Tensor | None, ...],
    deterministic: bool, options: dict[str, Any],
) -> None:  # fmt: skip
    for name, target, tensor in zip("qkv", targets, (q, k, v), strict=True):
        if target is not None:
            checks.check_tensor(f"d{name}", target, FLOAT_DTYPES, tensor.device)
            checks.check_shape(f"d{name}", target, f"that of {name}", tensor.shape)
    with torch.no_grad(), own_precision(q, k, v):
        lse = lse.masked_fill(lse == math.inf, -math.inf)
        options = {**options, "deterministic": bool(deterministic) or None}
        for target, gradient in zip(
            targets, headlong.attention_backward(dout, q, k, v, out, lse, **options), strict=True
        ):
            if target is not None:
                target.copy_(gradient)
