"""`paged_attention`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from headlong._backends.selection import forced_backend, select
from headlong._core.cache_calls import PagedCall
from headlong._core.calls import new_lse, new_out
from headlong._core.limits import FP8_DTYPES, INDEX_DTYPES, MAX_LENGTH
from headlong._core.quantized import Quantized
from headlong._ops import caches, checks, collisions, options, scales
from headlong._ops.library import define_op, needs_dispatcher
from headlong._ops.overlap import overlap
from headlong._ops.shortcuts import Accesses, Outcome, execute, with_shortcuts
from headlong._ops.traced_views import refuse_shared_input
from headlong._ops.values import check_paged_values

_ACCESSES = Accesses(written=("out",), read=("q", "k_cache", "v_cache"))


def paged_attention(
    q: Tensor | Quantized,
    k_cache: Tensor | Quantized,
    v_cache: Tensor | Quantized,
    seq_lens: Tensor,
    block_table: Tensor | None = None,
    *,
    cu_seqlens_q: Tensor | None = None,
    max_seqlen_q: int | None = None,
    causal: bool = True,
    window: options.Window = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    key_start: Tensor | None = None,
    batch_invariant: bool = False,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    return_lse: bool = False,
) -> Any:
    """Attention over a KV cache: decoding, speculative drafts, chunked prefill, and batches that mix them.

    Each sequence's last query sits on its last key, so store the new tokens first. The keywords not listed here are
    those of `attention`. No gradient is recorded.

    Args:
        q: `[B, Sq, H, D]`, or `[T, H, D]` with `cu_seqlens_q`. FP8 queries give bf16 output by default.
        k_cache: `[pages, page_size, Hkv, D]`, with any strides, in any of q's dtypes or FP8. It is never copied.
        v_cache: `[pages, page_size, Hkv, Dv]`, in the dtype of `k_cache`.
        seq_lens: `[B]`; each sequence's keys, the new tokens included. 0 marks a padding row, whose output is 0.
        block_table: `[B, max_pages]`; each sequence's pages, in order. Without one, page `b` is sequence `b`.
        cu_seqlens_q: `[B + 1]`; sequence `b` has the queries from `cu_seqlens_q[b]` up to `cu_seqlens_q[b + 1]`.
        max_seqlen_q: A bound on the queries of one packed sequence, which can save a launch.
        batch_invariant: Make a sequence's bits independent of the rest of the batch, of its pages and of the capacity.
        out: Receives the output, and is returned. Its dtype is the default for `out_dtype`. It may overlap q, but
            not a cache.

    Returns:
        The output, which has q's shape with `Dv` last, or `(out, lse)`. The LSE is `[B, H, Sq]`, or packed `[H, T]`.
    """
    arguments = {
        "q": q, "k_cache": k_cache, "v_cache": v_cache, "seq_lens": seq_lens, "block_table": block_table,
        "cu_seqlens_q": cu_seqlens_q, "max_seqlen_q": max_seqlen_q, "causal": causal, "window": window, "scale": scale,
        "softcap": softcap, "sinks": sinks, "alibi_slopes": alibi_slopes, "key_start": key_start,
        "batch_invariant": batch_invariant, "out": out, "out_dtype": out_dtype, "return_lse": return_lse,
    }  # fmt: skip
    result, lse = execute(arguments, _in_full, _ACCESSES)
    if out is not None:
        caches.mark_written(out)
        result = out
    return (result, lse) if return_lse else result


def _in_full(arguments: Mapping[str, Any]) -> tuple[Any, ...]:
    call, out = describe_paged(arguments), arguments["out"]
    if needs_dispatcher((*call.tensors(), out)):
        with torch.no_grad():  # sinks and scales may be parameters
            return deliver(Outcome(*_op(*call)), out, call)
    return deliver(_run(call, out if out is not None and writes_directly(call, out) else None), out, call)


def deliver(outcome: Outcome, out: Tensor | None, call: PagedCall) -> tuple[Any, ...]:
    """Sees that the caller's `out` is filled, and then gives None in its place, so that a shortcut allocates none."""
    if out is None:
        return outcome
    if outcome.out is out:
        return None, outcome.lse, outcome.repeat
    if torch.compiler.is_compiling():
        _fill_op(out, outcome.out, call.k, call.v)
    else:
        out.copy_(outcome.out)
    return None, outcome.lse, None


def _fill_traced(out: Tensor, result: Tensor, k_cache: Tensor, v_cache: Tensor) -> None:
    """An op, since Dynamo cannot ask which tensors share memory. AOTAutograd traces through it."""
    refuse_shared_input("out", out)
    collisions.check_traced_out(out, k_cache, v_cache)
    out.copy_(result)


def writes_directly(call: PagedCall, out: Tensor) -> bool:
    """Whether a kernel can write to the caller's `out`."""
    return out.is_contiguous() and out.data_ptr() % 16 == 0 and not overlap(out, call.q)


def describe_paged(arguments: Mapping[str, Any], cast: options.Cast = options.cast) -> PagedCall:
    """Check the arguments, given by name, and cast q if autocast asks for it."""
    q = scales.check_data("q", arguments["q"])
    device, q_shape = q.device, q.shape
    if q.requires_grad:
        checks.refuse_gradient("q")
    cu_seqlens_q, max_seqlen_q = arguments["cu_seqlens_q"], arguments["max_seqlen_q"]
    if len(q_shape) != (4 if cu_seqlens_q is None else 3):
        raise ValueError(
            f"q has shape {list(q_shape)}; it must be [batch, length, heads, head_dim], "
            "or [tokens, heads, head_dim] if and only if cu_seqlens_q is given"
        )
    if cu_seqlens_q is None:
        batch, queries, heads, head_dim = q_shape
    else:
        batch = options.query_offsets(cu_seqlens_q, device).shape[0] - 1
        queries, heads, head_dim = q_shape
    if max_seqlen_q is not None:
        max_seqlen_q = _query_bound(max_seqlen_q, cu_seqlens_q is not None)

    # The cache, and each sequence's place in it.
    k, v, k_factor, k_scale, v_factor, v_scale = caches.check_caches(arguments, batch, device)
    pages, capacity, kv_heads, k_dim = k.shape
    if k_dim != head_dim:
        raise ValueError(f"k_cache has shape {list(k.shape)}; it must have the head dim of q, which is {list(q_shape)}")
    options.check_heads(heads, kv_heads, head_dim, v.shape[3], "k_cache", "v_cache", caches.LAYOUT)
    seq_lens, table = arguments["seq_lens"], arguments["block_table"]
    checks.check_per_sequence("seq_lens", seq_lens, batch, device)
    if table is not None:
        table_shape = checks.check_tensor("block_table", table, INDEX_DTYPES, device).shape
        if len(table_shape) != 2 or table_shape[0] != batch:
            raise ValueError(
                f"block_table has shape {list(table_shape)}; it must be [batch, max_pages], with a batch of {batch}"
            )
        capacity = capacity * table_shape[1]
    elif pages != batch:
        raise ValueError(
            f"k_cache has shape {list(k.shape)}; without a block_table it must be [batch, max_length, heads, head_dim],"
            f" with a batch of {batch}"
        )
    if queries > MAX_LENGTH or capacity > MAX_LENGTH:
        raise ValueError(
            f"q has {queries} tokens and k_cache has room for {capacity} in a sequence; "
            f"the limit for each is {MAX_LENGTH}"
        )

    scale, left, right, softcap, sinks, slopes, key_start = options.scoring(arguments, batch, heads, head_dim, device)
    batch_invariant = checks.check_flag("batch_invariant", arguments["batch_invariant"])
    return_lse = checks.check_flag("return_lse", arguments["return_lse"])
    dtype = options.autocast_dtype(q)
    q_factor, q_scale = 1.0, None
    if dtype in FP8_DTYPES:
        if k.dtype == torch.float64:
            raise TypeError(f"k_cache has dtype torch.float64; under {dtype} queries it must have 32 bits or fewer")
        q_factor, q_scale = scales.scale_of("q", arguments["q"], batch)
    out_dtype = None if arguments["out_dtype"] is None else options.out_dtype(arguments["out_dtype"], dtype)
    if arguments["out"] is not None:
        dtypes = options.out_dtypes(dtype) if out_dtype is None else (out_dtype,)
        out_dtype = _check_out(arguments["out"], dtypes, (*q_shape[:-1], v.shape[3]), device).dtype

    call = PagedCall(
        q if dtype is q.dtype else cast(q, dtype), k, v, k_factor, k_scale, v_factor, v_scale, seq_lens, table,
        cu_seqlens_q, max_seqlen_q, scale, left, right, softcap, sinks, slopes, key_start, batch_invariant,
        out_dtype or options.default_out_dtype(dtype), return_lse, forced_backend(), q_factor, q_scale,
    )  # fmt: skip
    if arguments["out"] is not None:
        collisions.check_out(arguments["out"], call)
    return call


def _query_bound(value: object, packed: bool) -> int:
    bound = checks.check_integer("max_seqlen_q", value, "an integer or None")
    if not packed:
        raise ValueError(f"max_seqlen_q is {bound}; without cu_seqlens_q it must be None")
    if bound < 0:
        raise ValueError(f"max_seqlen_q is {bound}; it must be at least 0, or None for no bound")
    return min(max(bound, 1), MAX_LENGTH)  # kernels size their grids by it


def _check_out(value: object, dtypes: tuple[torch.dtype, ...], shape: tuple[int, ...], device: torch.device) -> Tensor:
    out = checks.check_tensor("out", value, dtypes, device)
    checks.check_shape("out", out, "q's, with the head dim of v_cache", shape)
    checks.check_writable("out", out)
    if out.requires_grad:
        checks.refuse_gradient("out")
    return out


def _run(call: PagedCall, out: Tensor | None = None) -> Outcome:
    _, backend, _ = select("paged", call)
    check_paged_values(call)
    if out is None:
        out = new_out(call.q, call.v, call.out_dtype)
    lse = new_lse(call.q) if call.return_lse else None
    return Outcome(out, lse, backend.run(call, out, lse) if out.numel() else None)


_op = define_op("paged_attention", PagedCall, with_shortcuts(PagedCall, _run))

torch.library.define("headlong::_fill_out", "(Tensor(a!) out, Tensor result, Tensor k_cache, Tensor v_cache) -> ()")
torch.library.impl("headlong::_fill_out", "CompositeImplicitAutograd", _fill_traced)
_fill_op = torch.ops.headlong._fill_out.default
