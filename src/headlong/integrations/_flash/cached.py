"""`flash_attn_with_kvcache`: one `attention_step` where that means the same, and its three parts in turn elsewhere."""

from typing import Any

import torch
from torch import Tensor

import headlong
from headlong._core.limits import FP8_DTYPES
from headlong._ops import internal
from headlong.integrations._flash import arguments, forward_only, packing
from headlong.integrations._flash.arguments import Descales, scaled
from headlong.integrations._flash.cache import Cache
from headlong.integrations._flash.new_tokens import NewTokens, append, widen
from headlong.integrations._flash.rotation import rotate


def attend(
    q: Tensor,
    cache: Cache,
    new: NewTokens | None,
    options: dict[str, Any],
    *,
    return_lse: bool,
    cu_seqlens_q: Tensor | None = None,
    max_seqlen_q: int | None = None,
    qv: Tensor | None = None,
    descales: Descales = (None, None, None),
    chunk: int = 0,
) -> tuple[Tensor, Tensor | None]:
    """The output, and the LSE if it is asked for."""
    inputs = [q, qv, cache.k, cache.v]
    if new is not None:
        inputs += [new.k, new.v] if new.rope is None else [new.k, new.v, new.rope.cos, new.rope.sin]
    return forward_only.run(
        "attention over a KV cache or a block_table",
        inputs,
        lambda: _attend(q, cache, new, options, return_lse, cu_seqlens_q, max_seqlen_q, qv, descales, chunk),
    )


def _attend(
    q: Tensor,
    cache: Cache,
    new: NewTokens | None,
    options: dict[str, Any],
    return_lse: bool,
    cu_seqlens_q: Tensor | None,
    max_seqlen_q: int | None,
    qv: Tensor | None,
    descales: Descales,
    chunk: int,
) -> tuple[Tensor, Tensor | None]:
    batch, chunk = cache.lengths.shape[0], arguments.chunk_size(chunk)
    q_descale, k_descale, v_descale = arguments.check_descales(descales, (q, cache.k, cache.v), batch)
    if qv is not None:
        arguments.check_qv(qv, q, cache.v)
    if q.dtype in FP8_DTYPES:
        if cache.k.dtype not in FP8_DTYPES:
            raise TypeError(f"k_cache has dtype {cache.k.dtype}; under {q.dtype} queries it must be FP8 too")
        q = widen(q)
    bound = None if cu_seqlens_q is None else arguments.query_bound(max_seqlen_q)
    options = {
        **options, "cu_seqlens_q": cu_seqlens_q, "max_seqlen_q": bound, "key_start": cache.leftpad,
        "return_lse": return_lse,
    }  # fmt: skip

    lengths = cache.lengths
    if new is not None and batch > 0:
        lengths = lengths + (new.k.shape[1] if new.offsets is None else new.offsets.diff())
        # With no mask at all, FlashAttention gives every query the first new key's position.
        advancing = options["causal"] or options["window"] is not None or chunk > 0 or q.shape[1:-2] == (1,)
        paired = new.offsets is cu_seqlens_q and new.k.shape[:-2] == q.shape[:-2] and new.k.dtype == q.dtype
        if paired and (advancing or new.rope is None) and qv is None and q_descale is None and not chunk:
            positions = None if new.rotary_starts is None else packing.positions(q, cu_seqlens_q, new.rotary_starts)
            caches = scaled(cache.k, k_descale), scaled(cache.v, v_descale)
            result = headlong.attention_step(
                q, new.k, new.v, *caches, lengths, cache.table, rope=new.rope, positions=positions, **options
            )
            return result if return_lse else (result, None)
        if new.rope is not None:
            starts = cache.lengths if new.rotary_starts is None else new.rotary_starts
            q = rotate(q, new.rope, packing.positions(q, cu_seqlens_q, starts, advancing))
            new = new._replace(k=rotate(widen(new.k), new.rope, packing.positions(new.k, new.offsets, starts)))

    q, keys = (q, cache.k) if qv is None else cache.joined(q, qv)
    score_descale = k_descale
    if q_descale is not None:  # the scores take the product, and a group of query heads shares one descale
        score_descale = q_descale if k_descale is None else q_descale * k_descale
    call, rows = {**options, "q": q, "seq_lens": lengths, "block_table": cache.table}, None
    in_chunks = chunk > 0 and batch > 0
    if in_chunks:
        call, rows = _in_chunks(call, chunk)
    call |= {"k_cache": scaled(keys, score_descale, rows), "v_cache": scaled(cache.v, v_descale, rows)}
    if new is not None and batch > 0:
        if not torch.compiler.is_compiling():
            internal.check_paged(call)  # while nothing is stored yet
        append(cache, new, k_descale, v_descale)
    result = headlong.paged_attention(**call)
    out, lse = result if return_lse else (result, None)
    return packing.unflatten(out, lse, q) if in_chunks else (out, lse)


def _in_chunks(call: dict[str, Any], size: int) -> tuple[dict[str, Any], Tensor]:
    """The arguments of `paged_attention` with each chunk as a packed sequence, and whose chunk each is."""
    q, lengths, table, offsets = call["q"], call["seq_lens"], call["block_table"], call["cu_seqlens_q"]
    if offsets is None:
        offsets, call = packing.even_offsets(q), {**call, "max_seqlen_q": q.shape[1]}
    q = q.flatten(0, -3)
    leftpad = torch.zeros_like(lengths) if call["key_start"] is None else call["key_start"]
    chunks = packing.split_into_chunks(offsets, offsets.diff(), (lengths - leftpad).clamp(min=0), q.shape[0], size)
    rows = chunks.sequences
    pieces = {
        "q": q,
        "cu_seqlens_q": chunks.cu_seqlens_q,
        "key_start": chunks.key_start + leftpad[rows],
        "seq_lens": chunks.key_end + leftpad[rows],
        "block_table": rows[:, None] if table is None else table[rows],
    }
    return call | pieces, rows
