"""`attention_step`."""

from collections.abc import Mapping
from typing import Any, NamedTuple, get_type_hints

import torch
from torch import Tensor

from headlong._backends.selection import select
from headlong._core.cache_calls import PagedCall
from headlong._core.calls import new_lse, new_out
from headlong._core.limits import FP8_DTYPES
from headlong._core.quantized import Quantized
from headlong._core.step_calls import Rotation, StepCall
from headlong._ops import caches, checks, collisions, options, paged, scales
from headlong._ops.library import define_mutating_op, needs_dispatcher
from headlong._ops.overlap import overlap
from headlong._ops.rotation import QKNorm, Rope, describe_rotation
from headlong._ops.shortcuts import Accesses, Outcome, execute, through_view, with_shortcuts
from headlong._ops.values import check_step_values

_ACCESSES = Accesses(written=("k_cache", "v_cache", "out"), read=("q", "k", "v"))


def attention_step(
    q: Tensor | Quantized,
    k: Tensor | Quantized,
    v: Tensor | Quantized,
    k_cache: Tensor | Quantized,
    v_cache: Tensor | Quantized,
    seq_lens: Tensor,
    block_table: Tensor | None = None,
    *,
    norm: QKNorm | None = None,
    rope: Rope | None = None,
    positions: Tensor | None = None,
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
    """One layer's attention for new tokens: `qk_norm_rope`, `store_kv` and `paged_attention` in turn.

    The new tokens take the last places of their sequences. A slot that another sequence of the call sees or takes is a
    bad value. The arguments not listed here are those of `paged_attention`, and the caches may overlap only as in
    `store_kv`. No gradient is recorded. If any of q, k and v is FP8, all three are first copied to fp32.

    Args:
        q: `[B, Sq, H, D]`, or `[T, H, D]` with `cu_seqlens_q`; before the norm and RoPE. It is left unchanged.
        k: Likewise, with `Hkv` heads.
        v: Likewise, with `Hkv` heads of `Dv`.
        seq_lens: `[B]`; each sequence's keys, the new tokens included. 0 marks a padding row, which stores nothing.
        norm: None for no norm.
        rope: None for no rotation.
        positions: Each token's row of the tables; broadcasts to `[B, Sq]` or `[T]`. Its place in the cache by default.

    Returns:
        As `paged_attention` does.
    """
    arguments = {
        "q": q, "k": k, "v": v, "k_cache": k_cache, "v_cache": v_cache, "seq_lens": seq_lens,
        "block_table": block_table, "norm": norm, "rope": rope, "positions": positions, "cu_seqlens_q": cu_seqlens_q,
        "max_seqlen_q": max_seqlen_q, "causal": causal, "window": window, "scale": scale, "softcap": softcap,
        "sinks": sinks, "alibi_slopes": alibi_slopes, "key_start": key_start, "batch_invariant": batch_invariant,
        "out": out, "out_dtype": out_dtype, "return_lse": return_lse,
    }  # fmt: skip
    result, lse = execute(arguments, _in_full, _ACCESSES)
    caches.mark_written(k_cache, v_cache, out)
    result = result if out is None else out
    return (result, lse) if return_lse else result


def _in_full(arguments: Mapping[str, Any]) -> tuple[Any, ...]:
    call, out = describe_step(arguments), arguments["out"]
    if needs_dispatcher((*call.paged.tensors(), call.k, call.v, *call.rotation.tensors(), out)):
        with torch.no_grad():  # weights, sinks and scales may be parameters
            return paged.deliver(Outcome(*_op(*call.paged, call.k, call.v, *call.rotation)), out, call.paged)
    result, lse, repeat = _run(call, out if out is not None and writes_directly(call, out) else None)
    repeat = through_view(repeat, call.rotation.positions, arguments["positions"])
    return paged.deliver(Outcome(result, lse, repeat), out, call.paged)


def writes_directly(call: StepCall, out: Tensor) -> bool:
    """Whether a kernel can write to the caller's `out`."""
    return paged.writes_directly(call.paged, out) and not (overlap(out, call.k) or overlap(out, call.v))


def describe_step(arguments: Mapping[str, Any], cast: options.Cast = options.cast) -> StepCall:
    """Check the arguments, given by name, and cast q, k and v if autocast asks for it."""
    call = paged.describe_paged(arguments, cast)
    q, new = call.q, []
    for name, cache, factor in (("k", call.k, call.k_factor), ("v", call.v, call.v_factor)):
        caches.check_storable(f"{name}_cache", cache, factor)
        tokens = scales.check_data(name, arguments[name], q.device)
        if tokens.requires_grad:
            checks.refuse_gradient(name)
        meaning = f"q's tokens with the heads and head dim of {name}_cache"
        checks.check_shape(name, tokens, meaning, (*q.shape[:-2], *cache.shape[2:]))
        new.append(tokens)
    k, v = new
    rotation = describe_rotation(arguments, q)

    if q.dtype in FP8_DTYPES or k.dtype in FP8_DTYPES or v.dtype in FP8_DTYPES:
        scales.check_tokens(arguments, "qkv", call.batch)
        q = cast(arguments["q"], torch.float32, call.cu_seqlens_q)
        k, v = collisions.cast_tokens(arguments["k"], arguments["v"], torch.float32, cast, call.cu_seqlens_q)
        return StepCall(call._replace(q=q, q_factor=1.0, q_scale=None), k, v, rotation)
    for name, tokens in (("k", k), ("v", v)):
        if options.autocast_dtype(tokens) != q.dtype:
            dtypes = f"{arguments['q'].dtype} and {tokens.dtype}"
            raise TypeError(f"q and {name} have dtypes {dtypes}; they must have the same one")
    return StepCall(call, *collisions.cast_tokens(k, v, q.dtype, cast), rotation)


def _run(call: StepCall, out: Tensor | None = None) -> Outcome:
    _, backend, _ = select("step", call)
    collisions.check_caches(call)
    check_step_values(call)
    attention = call.paged
    q, k, v = (collisions.apart_from(tokens, attention.k, attention.v) for tokens in (attention.q, call.k, call.v))
    if q is not attention.q or k is not call.k or v is not call.v:
        call = StepCall(attention._replace(q=q), k, v, call.rotation)
    if out is None:
        out = new_out(attention.q, attention.v, attention.out_dtype)
    lse = new_lse(attention.q) if attention.return_lse else None
    return Outcome(out, lse, backend.run(call, out, lse) if out.numel() else None)


# The op's arguments. Its `k` and `v` are the caches, as in a `PagedCall`.
_TYPES = get_type_hints(PagedCall) | {"new_k": Tensor, "new_v": Tensor} | get_type_hints(Rotation)
_Fields: Any = NamedTuple("_Fields", list(_TYPES.items()))  # type: ignore[misc]


def _described(fields: Any) -> StepCall:
    count = len(PagedCall._fields)
    return StepCall(PagedCall(*fields[:count]), fields.new_k, fields.new_v, Rotation(*fields[count + 2 :]))


_op = define_mutating_op(
    "attention_step",
    _Fields,
    with_shortcuts(_Fields, lambda fields: _run(_described(fields)), Accesses(("k", "v"), ("q", "new_k", "new_v"))),
    written=("k", "v"),
    tokens=("new_k", "new_v"),
    new_outputs=lambda fields: _described(fields).paged.new_outputs(),
)
