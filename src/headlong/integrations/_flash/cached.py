"""`flash_attn_with_kvcache`: one `attention_step` where that means the same, and its three parts in turn elsewhere."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

import headlong
from headlong._core.limits import FLOAT_DTYPES, FP8_DTYPES
from headlong._ops import checks
from headlong._ops.options import check_per_sequence
from headlong.integrations._flash import arguments, packing
from headlong.integrations._flash.arguments import Descales, scaled
from headlong.integrations._flash.cache import Cache
from headlong.integrations._flash.rotation import rotate


class NewTokens(NamedTuple):
    """Keys and values to append. They need not be as many as the queries."""

    k: Tensor
    v: Tensor
    offsets: Tensor | None
    rope: headlong.Rope | None
    rotary_starts: Tensor | None  # [B]: the first one's position, where that is not its place in the cache


def describe_new_tokens(
    cache: Cache,
    k: Tensor | None,
    v: Tensor | None,
    cache_seqlens: object,
    rotary_cos: Tensor | None,
    rotary_sin: Tensor | None,
    rotary_interleaved: bool,
    cu_seqlens_k_new: Tensor | None = None,
    rotary_seqlens: Tensor | None = None,
) -> NewTokens | None:
    if k is None or v is None:
        extras = {
            "k": k, "v": v, "rotary_cos": rotary_cos, "rotary_sin": rotary_sin, "cu_seqlens_k_new": cu_seqlens_k_new,
        }  # fmt: skip
        for name, value in extras.items():
            if value is not None:
                raise ValueError(f"{name} is given; it is for appending to the cache, which takes both k and v")
        return None
    if cache_seqlens is None:
        raise ValueError("cache_seqlens is None; with k and v it must say where they go in the cache")
    batch, device = cache.lengths.shape[0], cache.lengths.device
    if (count := arguments.count_sequences("k", k, "cu_seqlens_k_new", cu_seqlens_k_new)) != batch:
        raise ValueError(f"k has {count} sequences and q has {batch}; they must have the same number")
    checks.check_tensor("v", v, (k.dtype,), device)
    if isinstance(cache_seqlens, int) and cu_seqlens_k_new is None and cache_seqlens + k.shape[1] > cache.capacity:
        raise ValueError(
            f"cache_seqlens is {cache_seqlens} and k adds {k.shape[1]}; a sequence has room for {cache.capacity}"
        )

    if rotary_cos is None and rotary_sin is None:
        return NewTokens(k, v, cu_seqlens_k_new, None, None)
    cos = checks.check_tensor("rotary_cos", rotary_cos, FLOAT_DTYPES, device)
    sin = checks.check_tensor("rotary_sin", rotary_sin, (cos.dtype,), device)
    if rotary_seqlens is not None:
        check_per_sequence("rotary_seqlens", rotary_seqlens, batch, device)
    return NewTokens(k, v, cu_seqlens_k_new, headlong.Rope(cos, sin, bool(rotary_interleaved)), rotary_seqlens)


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
    batch, chunk = cache.lengths.shape[0], arguments.chunk_size(chunk)
    if q.requires_grad:
        checks.refuse_gradient("q")
    q_descale, k_descale, v_descale = arguments.check_descales(descales, (q, cache.k, cache.v), batch)
    if qv is not None:
        arguments.check_qv(qv, q, cache.v)
    if q.dtype in FP8_DTYPES:
        if cache.k.dtype not in FP8_DTYPES:
            raise TypeError(f"k_cache has dtype {cache.k.dtype}; under {q.dtype} queries it must be FP8 too")
        q = _widen(q)
    # FlashAttention needs the bound and Headlong does not, so one that would have to be fetched is left out.
    bound = max_seqlen_q if cu_seqlens_q is not None and not isinstance(max_seqlen_q, Tensor) else None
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
            new = new._replace(k=rotate(_widen(new.k), new.rope, packing.positions(new.k, new.offsets, starts)))

    q, keys = (q, cache.k) if qv is None else cache.joined(q, qv)
    if new is not None and batch > 0:
        if not torch.compiler.is_compiling():  # a bad argument is refused before anything is stored
            headlong.explain(headlong.paged_attention, q, keys, cache.v, lengths, cache.table, **options)
        _append(cache, new, k_descale, v_descale)
    if q_descale is not None:  # the scores take the product, and a group of query heads shares one descale
        k_descale = q_descale if k_descale is None else q_descale * k_descale
    if chunk and batch > 0:
        return _attend_in_chunks(q, cache._replace(k=keys, lengths=lengths), k_descale, v_descale, chunk, options)
    caches = scaled(keys, k_descale), scaled(cache.v, v_descale)
    result = headlong.paged_attention(q, *caches, lengths, cache.table, **options)
    return result if return_lse else (result, None)


def _widen(tokens: Tensor) -> Tensor:
    """bf16 holds every FP8 number, and is what the fast kernels take."""
    return tokens.to(torch.bfloat16) if tokens.dtype in FP8_DTYPES else tokens


def _append(cache: Cache, new: NewTokens, k_descale: Tensor | None, v_descale: Tensor | None) -> None:
    sequences, index, inside = packing.locate_tokens(new.k, new.offsets)
    slots = cache.slots(sequences, cache.lengths[sequences] + index)
    k, v = new.k, new.v
    if v.dtype in FP8_DTYPES:  # these share the cache's descales, so they go in as they are
        k, v = _widen(k), _widen(v)
    elif k_descale is not None or v_descale is not None:
        k, v = (
            tokens.float() if descale is None else tokens / descale[sequences][..., None]
            for tokens, descale in ((k, k_descale), (v, v_descale))
        )
    headlong.store_kv(k, v, cache.k, cache.v, slots if inside is None else slots.where(inside, -1))


def _attend_in_chunks(
    q: Tensor, cache: Cache, k_descale: Tensor | None, v_descale: Tensor | None, size: int, options: dict[str, Any]
) -> tuple[Tensor, Tensor | None]:
    offsets, packed = options["cu_seqlens_q"], q.flatten(0, -3)
    if offsets is None:
        offsets, options = packing.even_offsets(q), {**options, "max_seqlen_q": q.shape[1]}
    leftpad = torch.zeros_like(cache.lengths) if cache.leftpad is None else cache.leftpad
    keys = (cache.lengths - leftpad).clamp(min=0)
    chunks = packing.split_into_chunks(offsets, offsets.diff(), keys, packed.shape[0], size)
    rows = chunks.sequences
    caches = scaled(cache.k, k_descale, rows), scaled(cache.v, v_descale, rows)
    table = rows[:, None] if cache.table is None else cache.table[rows]
    options = {**options, "cu_seqlens_q": chunks.cu_seqlens_q, "key_start": chunks.key_start + leftpad[rows]}
    result = headlong.paged_attention(packed, *caches, chunks.key_end + leftpad[rows], table, **options)
    out, lse = result if options["return_lse"] else (result, None)
    return packing.unflatten(out, lse, q)
