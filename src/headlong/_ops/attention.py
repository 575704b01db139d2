"""`attention` and `varlen_attention`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from headlong._core.limits import FP8_DTYPES
from headlong._core.quantized import Quantized
from headlong._ops.describe import describe_attention
from headlong._ops.forward import attend
from headlong._ops.options import Window
from headlong._ops.scales import uses_fp8
from headlong._ops.shortcuts import Outcome, execute


def attention(
    q: Tensor | Quantized,
    k: Tensor | Quantized,
    v: Tensor | Quantized,
    *,
    causal: bool = False,
    window: Window = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    dropout_p: float = 0.0,
    q_offset: int | Tensor | None = None,
    key_start: Tensor | None = None,
    key_end: Tensor | None = None,
    deterministic: bool | None = None,
    batch_invariant: bool = False,
    out_dtype: torch.dtype | None = None,
    out_scale: float | Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    """Softmax attention over a batch of sequences, in memory that grows linearly with their length.

    Query `i` sits at position `p = i + q_offset`, and head `h` reads KV head `h // (H / Hkv)`. A query that sees no
    key gives 0, with an LSE of `-inf` (or its sink). Gradients flow from the output and the LSE to q, k, v, `bias`
    and `sinks`, except in a call that reads or writes FP8.

    Args:
        q: `[B, Sq, H, D]`, with any strides, in fp16, bf16, fp32 or fp64; or in FP8 if k and v are.
        k: `[B, Sk, Hkv, D]`, in q's dtype or FP8. A bare FP8 tensor has a scale of 1.
        v: `[B, Sk, Hkv, Dv]`, in k's dtype.
        causal: Keep the keys `j <= p`.
        window: `(left, right)` keeps `p - left <= j <= p + right`, where None is unbounded. `W` means `(W - 1, W - 1)`.
        scale: Multiplies `q·k`; `D ** -0.5` by default.
        softcap: `c` turns each scaled score `s` into `c * tanh(s / c)`.
        sinks: `[H]`; adds `exp(sinks[h])` to the softmax's denominator.
        alibi_slopes: `[H]` or `[B, H]`; adds `-slope * |p - j|` to each score, after the softcap.
        mask: Boolean, true for the keys to keep; broadcasts to `[B, H, Sq, Sk]`.
        bias: Added to the scores after the softcap; broadcasts to `[B, H, Sq, Sk]`.
        dropout_p: The probability of dropping each attention weight, drawn from PyTorch's generator.
        q_offset: An integer or `[B]`. By default the last query sits on the last key; 0 is PyTorch's top-left mask.
        key_start: `[B]`; keys before it do not exist, and may hold anything.
        key_end: `[B]`; likewise the keys from it on.
        deterministic: Make the backward pass give the same bits on every run, as the forward pass always does. None
            follows `torch.use_deterministic_algorithms`.
        batch_invariant: Make the bits of a sequence's output and LSE independent of the rest of the batch.
        out_dtype: q's dtype by default, or bf16 for FP8 queries. `torch.float32` gives partial results fit for
            `merge_states`, and an FP8 dtype gives `Quantized(data, out_scale)`.
        out_scale: Divides an FP8 output, which then saturates; any scale that a `Quantized` takes, and 1 by default.
        return_lse: Also return the natural log of the softmax's denominator, fp32 `[B, H, Sq]`.

    Returns:
        The output `[B, Sq, H, Dv]`, or `(out, lse)`.
    """
    arguments = {
        "q": q, "k": k, "v": v, "causal": causal, "window": window, "scale": scale, "softcap": softcap, "sinks": sinks,
        "alibi_slopes": alibi_slopes, "mask": mask, "bias": bias, "dropout_p": dropout_p, "q_offset": q_offset,
        "key_start": key_start, "key_end": key_end, "deterministic": deterministic, "batch_invariant": batch_invariant,
        "out_dtype": out_dtype, "out_scale": out_scale, "return_lse": return_lse,
    }  # fmt: skip
    result = execute(arguments, _in_full)
    if out_dtype is not None and out_dtype in FP8_DTYPES:
        result = _with_scale(result, out_scale)
    return result if return_lse else result[0]


def varlen_attention(
    q: Tensor | Quantized,
    k: Tensor | Quantized,
    v: Tensor | Quantized,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None = None,
    *,
    causal: bool = False,
    window: Window = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    dropout_p: float = 0.0,
    q_offset: int | Tensor | None = None,
    key_start: Tensor | None = None,
    key_end: Tensor | None = None,
    deterministic: bool | None = None,
    batch_invariant: bool = False,
    out_dtype: torch.dtype | None = None,
    out_scale: float | Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    """`attention` over sequences of different lengths, packed end to end.

    The keywords are those of `attention`; positions and key ranges count from each sequence's own first key. Rows
    outside the offsets get output 0 and LSE `-inf`.

    Args:
        q: `[Tq, H, D]`.
        k: `[Tk, Hkv, D]`.
        v: `[Tk, Hkv, Dv]`.
        cu_seqlens_q: `[B + 1]`; sequence `b` has the queries from `cu_seqlens_q[b]` up to `cu_seqlens_q[b + 1]`.
        cu_seqlens_k: Likewise for the keys. If `Tk` is `Tq`, it defaults to `cu_seqlens_q`.

    Returns:
        The output `[Tq, H, Dv]`, or with `return_lse` the pair `(out, lse)`, where the LSE is `[H, Tq]`.
    """
    arguments = {
        "q": q, "k": k, "v": v, "cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k, "causal": causal,
        "window": window, "scale": scale, "softcap": softcap, "sinks": sinks, "alibi_slopes": alibi_slopes,
        "dropout_p": dropout_p, "q_offset": q_offset, "key_start": key_start, "key_end": key_end,
        "deterministic": deterministic, "batch_invariant": batch_invariant, "out_dtype": out_dtype,
        "out_scale": out_scale, "return_lse": return_lse,
    }  # fmt: skip
    result = execute(arguments, _in_full)
    if out_dtype is not None and out_dtype in FP8_DTYPES:
        result = _with_scale(result, out_scale)
    return result if return_lse else result[0]


def _in_full(arguments: Mapping[str, Any]) -> Outcome:
    call = describe_attention(arguments)
    if uses_fp8(call):
        with torch.no_grad():  # scales may be parameters
            return attend(call)
    return attend(call)


def _with_scale(result: tuple[Any, ...], scale: float | Tensor | None) -> tuple[Any, ...]:
    return Quantized(result[0], 1.0 if scale is None else scale), result[1]
