"""FlashAttention-3's interface, served by Headlong. `docs/migration.md` lists the differences.

With `num_splits=1` a sequence's bits do not depend on the rest of the batch. Its other values, `pack_gqa`, `sm_margin`
and `scheduler_metadata` only tune FlashAttention's kernels, and have no effect here.
"""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import headlong
from headlong._core import checks
from headlong._core.limits import CACHE_DTYPES, FLOAT_DTYPES
from headlong._ops import internal
from headlong.integrations._flash import aliases, arguments, kvcache, uncached
from headlong.integrations._flash.arguments import is_batch_invariant
from headlong.integrations._flash.modes import own_precision

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
    "install",
]
__version__ = "3.0.0"  # the release whose interface this is


def install() -> None:
    """Make `import flash_attn_interface` give this module in this process, whether or not the real one is on the path.

    So does `import flash_attn_3.flash_attn_interface`. Call it before importing the code that looks for either.
    Calling it again does nothing.

    Raises:
        RuntimeError: If the real module is already imported.
    """
    this = sys.modules[__name__]
    # FlashAttention-3 also ships a package, by which diffusers and others tell that it is there.
    modules = {"flash_attn_interface": this, "flash_attn_3.flash_attn_interface": this}
    aliases.install("flash-attn-3", __version__, modules, {"flash_attn_3": {"__version__": __version__}})


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """Attend with a `[B, Sq, H, D]` q over `[B, Sk, Hkv, D]` k and v. The last query sits on the last key.

    `qv` adds `qv·v` to `q·k`. The descales are fp32 `[B, Hkv]`, and multiply FP8 tensors only, through which a
    backward pass raises. With `attention_chunk`, a query sees only the keys in its own chunk of that many positions.
    `return_attn_probs` gives `(out, lse)`, where the LSE is `[B, H, Sq]` and is `-inf` for a query that sees no key.
    """
    return flash_attn_varlen_func(
        q, k, v, None, None, None, None, None, None, softmax_scale, causal, qv, q_descale, k_descale, v_descale,
        window_size, attention_chunk, softcap, num_splits, pack_gqa, deterministic, sm_margin, return_attn_probs,
    )  # fmt: skip


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """Run `flash_attn_func` with a `qkv` of `[B, S, 3, H, D]`, or of `[B, S, num_heads_q + 2 * Hkv, D]`."""
    if isinstance(qkv, Tensor) and qkv.dim() == 4:
        heads, kv_heads = arguments.count_kv_heads(qkv, num_heads_q)
        q, k, v = qkv.split([heads, kv_heads, kv_heads], 2)
    else:
        q, k, v = arguments.check_stack("qkv", qkv, 3).unbind(2)
    return flash_attn_func(
        q, k, v, softmax_scale, causal, None, q_descale, k_descale, v_descale, window_size, attention_chunk, softcap,
        deterministic=deterministic, return_attn_probs=return_attn_probs,
    )  # fmt: skip


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int | None,
    max_seqlen_k: int | None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """Run `flash_attn_func` over packed `[T, H, D]` tensors. The LSE is `[H, Tq]`. A side with no offsets is dense.

    `seqused_q` and `seqused_k` are `[B]`, and keep only that many of each sequence's first queries and keys. The other
    queries get the output 0.
    """
    options = arguments.score_and_mask(softmax_scale, causal, window_size, softcap)
    options |= {"deterministic": bool(deterministic) or None, "batch_invariant": is_batch_invariant(num_splits)}
    with own_precision(q, k, v):
        return uncached.attend(
            q, k, v, options, qv=qv,
            descales=(q_descale, k_descale, v_descale), chunk=attention_chunk, return_lse=bool(return_attn_probs),
            cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k, seqused_q=seqused_q, seqused_k=seqused_k,
        )  # fmt: skip


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Append `k` and `v` to the cache if they are given, then attend to it. A backward pass raises.

    `cache_seqlens` counts the left padding and not the new tokens, and is left unchanged. The new keys' positions count
    up from `rotary_seqlens`, or else from `cache_seqlens`. So do the queries' if there is a causal mask, a window or
    a chunk; otherwise they all take the first. `return_softmax_lse` gives `(out, lse)` and two empty tensors, in the
    place of FlashAttention's partial results.
    """
    options = arguments.score_and_mask(softmax_scale, causal, window_size, softcap)
    options["batch_invariant"] = is_batch_invariant(num_splits)
    batch = arguments.count_sequences("q", q, "cu_seqlens_q", cu_seqlens_q)
    cache = kvcache.describe_cache(
        q, batch, k_cache, v_cache, cache_seqlens, cache_batch_idx, cache_leftpad, page_table, "page_table"
    )
    new = kvcache.describe_new_tokens(
        cache, k, v, cache_seqlens, rotary_cos, rotary_sin, rotary_interleaved, cu_seqlens_k_new, rotary_seqlens
    )
    attend = kvcache.attend
    if qv is not None and torch.compiler.is_compiling():  # a trace does not know where the two caches lie
        attend = torch.compiler.disable(attend, reason="qv against a cache depends on the caches' addresses")
    with own_precision(q, q if k is None else k):
        out, lse = attend(
            q, cache, new, options, return_lse=bool(return_softmax_lse), cu_seqlens_q=cu_seqlens_q,
            max_seqlen_q=max_seqlen_q, qv=qv, descales=(q_descale, k_descale, v_descale), chunk=attention_chunk,
        )  # fmt: skip
    return out if lse is None else (out, lse, lse.new_empty(0), lse.new_empty(0))


def flash_attn_combine(
    out_partial: Tensor, lse_partial: Tensor, out: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """Merge partial outputs `[parts, B, S, H, D]` and LSEs `[parts, B, S, H]`. The LSE returned is `[B, S, H]`."""
    checks.check_rank("out_partial", out_partial, CACHE_DTYPES, "[parts, batch, length, heads, head_dim]")
    checks.check_tensor("lse_partial", lse_partial, (torch.float32, torch.float64), out_partial.device)
    checks.check_shape("lse_partial", lse_partial, "[parts, batch, length, heads]", out_partial.shape[:4])
    if out_dtype is not None and out_dtype not in FLOAT_DTYPES:
        raise TypeError(f"out_dtype is {out_dtype!r}; it must be {checks.dtype_names(FLOAT_DTYPES)}")
    if out is not None:
        checks.check_tensor("out", out, FLOAT_DTYPES if out_dtype is None else (out_dtype,), out_partial.device)
        checks.check_shape("out", out, "that of one part", out_partial.shape[1:])
    merged, lse = headlong.merge_states(out_partial.unbind(), lse_partial.mT.unbind())
    return merged.to(out_dtype or merged.dtype) if out is None else internal.fill(out, merged), lse.mT


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Tensor,
    qkv_dtype: torch.dtype = torch.bfloat16,
    headdim_v: int | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_size: int | None = None,
    max_seqlen_k_new: int = 0,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    has_softcap: bool = False,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> Tensor:
    """Return one int32 zero, to pass as `scheduler_metadata`. Headlong's kernels schedule their work as they run."""
    return cache_seqlens.new_zeros(1, dtype=torch.int32)


# The two passes are private in FlashAttention-3, but Megatron, Transformer Engine and yunchang call them. They have its
# later parameters, and as keywords the names that some of those have in the source of 2.8.3.


def _flash_attn_forward(
    q: Tensor, k: Tensor, v: Tensor, k_new: Tensor | None = None, v_new: Tensor | None = None,
    qv: Tensor | None = None, out_: Tensor | None = None, cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None, cu_seqlens_k_new: Tensor | None = None, seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None, max_seqlen_q: int | None = None, max_seqlen_k: int | None = None,
    page_table: Tensor | None = None, kv_batch_idx: Tensor | None = None, leftpad_k: Tensor | None = None,
    rotary_cos: Tensor | None = None, rotary_sin: Tensor | None = None, seqlens_rotary: Tensor | None = None,
    q_descale: Tensor | None = None, k_descale: Tensor | None = None, v_descale: Tensor | None = None,
    softmax_scale: float | None = None, causal: bool = False, window_size_left: int = -1, window_size_right: int = -1,
    attention_chunk: int = 0, softcap: float = 0.0, rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None, num_splits: int = 1, pack_gqa: bool | None = None, sm_margin: int = 0,
    *, out: Tensor | None = None, window_size: Sequence[int] | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """Return the output, the LSE, and two empty tensors in the place of partial results."""
    out = out_ if out is None else out
    arguments.check_out(out, q, v)
    shared: dict[str, Any] = {
        "qv": qv, "q_descale": q_descale, "k_descale": k_descale, "v_descale": v_descale, "causal": causal,
        "softmax_scale": softmax_scale, "attention_chunk": attention_chunk, "softcap": softcap,
        "window_size": (window_size_left, window_size_right) if window_size is None else window_size,
        "num_splits": num_splits,
    }  # fmt: skip
    if all(value is None for value in (k_new, v_new, page_table, kv_batch_idx, leftpad_k, rotary_cos, rotary_sin)):
        lengths = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, seqused_q, seqused_k
        result, lse = flash_attn_varlen_func(q, k, v, *lengths, return_attn_probs=True, **shared)
    else:
        for name, value in (("cu_seqlens_k", cu_seqlens_k), ("seqused_q", seqused_q)):
            if value is not None:
                raise ValueError(
                    f"{name} is given; with k_new, page_table, kv_batch_idx, leftpad_k or rotary tables it must be None"
                )
        result, lse, *_ = flash_attn_with_kvcache(
            q, k, v, k_new, v_new, rotary_cos=rotary_cos, rotary_sin=rotary_sin, cache_seqlens=seqused_k,
            cache_batch_idx=kv_batch_idx, cache_leftpad=leftpad_k, page_table=page_table, cu_seqlens_q=cu_seqlens_q,
            cu_seqlens_k_new=cu_seqlens_k_new, max_seqlen_q=max_seqlen_q, rotary_seqlens=seqlens_rotary,
            rotary_interleaved=rotary_interleaved, return_softmax_lse=True, **shared,
        )  # fmt: skip
    return internal.fill(out, result), lse, lse.new_empty(0), lse.new_empty(0)


def _flash_attn_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, softmax_lse: Tensor,
    cu_seqlens_q: Tensor | None = None, cu_seqlens_k: Tensor | None = None, sequed_q: Tensor | None = None,
    sequed_k: Tensor | None = None, max_seqlen_q: int | None = None, max_seqlen_k: int | None = None,
    dq: Tensor | None = None, dk: Tensor | None = None, dv: Tensor | None = None, softmax_scale: float | None = None,
    is_causal: bool = False, window_size_left: int = -1, window_size_right: int = -1, softcap: float = 0.0,
    deterministic: bool = False, sm_margin: int = 0, *, causal: bool = False, window_size: Sequence[int] | None = None,
) -> tuple[Tensor, Tensor, Tensor, None]:  # fmt: skip
    """Return dq, dk and dv, and none of FlashAttention's work buffer. `sequed` is its spelling of `seqused`."""
    window_size = (window_size_left, window_size_right) if window_size is None else window_size
    options = arguments.score_and_mask(softmax_scale, is_causal or causal, window_size, softcap)
    options["deterministic"] = bool(deterministic) or None
    arguments.check_gradients((dq, dk, dv), (q, k, v))
    with torch.no_grad(), own_precision(q, k, v):
        gradients = uncached.differentiate(
            dout, q, k, v, out, softmax_lse, options, cu_seqlens_q, cu_seqlens_k, sequed_q, sequed_k
        )
        return *arguments.fill_gradients((dq, dk, dv), gradients), None
