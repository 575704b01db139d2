"""`flash_attn_with_kvcache`: one `attention_step` where that means the same, and else RoPE, append KV and attention."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

import headlong
from headlong._core import checks, torch_compat
from headlong._core.limits import CACHE_DTYPES, FP8_DTYPES, INDEX_DTYPES, MAX_LENGTH
from headlong._core.spec import CACHE_LAYOUT
from headlong._ops import internal
from headlong.integrations._flash import arguments, packing
from headlong.integrations._flash.arguments import Descales, scaled
from headlong.integrations._flash.modes import forward_only, rotate


class Cache(NamedTuple):
    k: Tensor
    v: Tensor
    table: Tensor | None
    lengths: Tensor  # [B]: the keys held before the call, left padding included
    leftpad: Tensor | None

    @property
    def capacity(self) -> int:
        return _capacity(self.k, self.table)

    def slots(self, sequences: Tensor, positions: Tensor) -> Tensor:
        """Return the pool's slot for each position in a sequence, or a negative number past its capacity."""
        page_size, capacity = self.k.shape[1], self.capacity
        if capacity == 0:
            return torch.full_like(positions, -1)
        inside = positions.clamp(0, capacity - 1)
        pages = sequences if self.table is None else self.table[sequences, inside // page_size].long()
        return (pages * page_size + inside % page_size).masked_fill(inside != positions, -1)

    def joined(self, q: Tensor, qv: Tensor) -> tuple[Tensor, Tensor]:
        """Return the queries and key cache whose dot product is `q·k + qv·v`, with no copy of the cache."""
        k, v = self.k, self.v
        # A view gives a dimension of size 1, such as MLA's one head, whatever stride it likes.
        aligned = all(k.shape[dim] == 1 or k.stride(dim) == v.stride(dim) for dim in range(3))
        if torch_compat.share_storage(k, v) and aligned and k.stride(3) == v.stride(3) == 1:
            for first, second, queries in ((v, k, (qv, q)), (k, v, (q, qv))):
                if first.storage_offset() + first.shape[3] == second.storage_offset():
                    return torch.cat(queries, -1), first.as_strided((*k.shape[:3], k.shape[3] + v.shape[3]), k.stride())
        raise ValueError(
            "qv is given, and k_cache and v_cache lie apart; they must be adjacent slices of one tensor's last "
            "dimension, such as pool[..., 512:] and pool[..., :512]"
        )


def describe_cache(
    q: Tensor,
    batch: int,
    k_cache: Tensor,
    v_cache: Tensor,
    cache_seqlens: int | Tensor | None,
    cache_batch_idx: Tensor | None,
    cache_leftpad: Tensor | None,
    table: Tensor | None,
    table_name: str,
) -> Cache:
    device = q.device
    for name, cache in (("k_cache", k_cache), ("v_cache", v_cache)):
        checks.check_rank(name, cache, CACHE_DTYPES, CACHE_LAYOUT)
    for name, values in (("cache_batch_idx", cache_batch_idx), ("cache_leftpad", cache_leftpad)):
        if values is not None:
            checks.check_per_sequence(name, values, batch, device)

    if table is not None:
        checks.check_tensor(table_name, table, INDEX_DTYPES, device)
        if table.dim() != 2 or (table.shape[0] != batch if cache_batch_idx is None else table.shape[0] == 0):
            raise ValueError(
                f"{table_name} has shape {list(table.shape)}; it must be [batch, max_pages], with a batch of {batch}"
            )
        if cache_batch_idx is not None:  # a row that does not exist has no pages, which is reported like any bad page
            rows = cache_batch_idx.clamp(0, table.shape[0] - 1)
            table = table[rows].masked_fill((rows != cache_batch_idx)[:, None], -1)
    elif cache_batch_idx is not None:
        table = cache_batch_idx[:, None]  # each row of the cache is one page
    elif k_cache.shape[0] > batch:
        k_cache, v_cache = k_cache[:batch], v_cache[:batch]
    elif k_cache.shape[0] < batch:
        raise ValueError(
            f"k_cache has shape {list(k_cache.shape)}; without {table_name} or cache_batch_idx it must have a row for "
            f"each of the {batch} sequences"
        )

    if isinstance(cache_seqlens, Tensor):
        checks.check_per_sequence("cache_seqlens", cache_seqlens, batch, device)
        return Cache(k_cache, v_cache, table, cache_seqlens, cache_leftpad)
    length = capacity = min(_capacity(k_cache, table), MAX_LENGTH)
    if cache_seqlens is not None:
        length = checks.check_integer("cache_seqlens", cache_seqlens, "an integer, a tensor of shape [batch] or None")
        if not 0 <= length <= capacity:
            raise ValueError(f"cache_seqlens is {length}; it must be from 0 to {capacity}, a sequence's capacity")
    return Cache(k_cache, v_cache, table, torch.full((batch,), length, dtype=torch.int32, device=device), cache_leftpad)


def _capacity(k_cache: Tensor, table: Tensor | None) -> int:
    return k_cache.shape[1] * (1 if table is None else table.shape[1])


class NewTokens(NamedTuple):
    """Keys and values to append. They need not be as many as the queries."""

    k: Tensor
    v: Tensor
    offsets: Tensor | None
    rope: headlong.Rope | None
    rotary_starts: Tensor | None  # [B]: the first one's position, where that is not its index in the cache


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
        # Offsets of no keys describe nothing, and engines pass them all the same.
        for name, value in (("k", k), ("v", v), ("rotary_cos", rotary_cos), ("rotary_sin", rotary_sin)):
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
    cos = checks.check_tensor("rotary_cos", rotary_cos, CACHE_DTYPES, device)
    sin = checks.check_tensor("rotary_sin", rotary_sin, (cos.dtype,), device)
    if rotary_seqlens is not None:
        checks.check_per_sequence("rotary_seqlens", rotary_seqlens, batch, device)
    rope = headlong.Rope(_widen(cos), _widen(sin), bool(rotary_interleaved))  # version 3 wants FP8 tables with FP8 q
    return NewTokens(k, v, cu_seqlens_k_new, rope, rotary_seqlens)


def _widen(tokens: Tensor) -> Tensor:
    """bf16 holds every FP8 number, and is what the fast kernels take."""
    return tokens.to(torch.bfloat16) if tokens.dtype in FP8_DTYPES else tokens


def _append_kv(cache: Cache, new: NewTokens, k_descale: Tensor | None, v_descale: Tensor | None) -> None:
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
    """Return the output, and the LSE if it is asked for."""
    inputs = [q, qv, cache.k, cache.v]
    if new is not None:
        inputs += [new.k, new.v] if new.rope is None else [new.k, new.v, new.rope.cos, new.rope.sin]
    return forward_only(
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
        q = _widen(q)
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
            new = new._replace(k=rotate(_widen(new.k), new.rope, packing.positions(new.k, new.offsets, starts)))

    q, keys = (q, cache.k) if qv is None else cache.joined(q, qv)
    score_descale = k_descale
    if q_descale is not None:  # the scores take both, and a group of query heads shares one descale
        score_descale = q_descale if k_descale is None else q_descale * k_descale
    call, rows = {**options, "q": q, "seq_lens": lengths, "block_table": cache.table}, None
    in_chunks = chunk > 0 and batch > 0
    if in_chunks:
        call, rows = _in_chunks(call, chunk)
    call |= {"k_cache": scaled(keys, score_descale, rows), "v_cache": scaled(cache.v, v_descale, rows)}
    if new is not None and batch > 0:
        if not torch.compiler.is_compiling():
            internal.check_paged(call)  # while nothing is stored yet
        _append_kv(cache, new, k_descale, v_descale)
    result = headlong.paged_attention(**call)
    out, lse = result if return_lse else (result, None)
    return packing.unflatten(out, lse, q) if in_chunks else (out, lse)


def _in_chunks(call: dict[str, Any], size: int) -> tuple[dict[str, Any], Tensor]:
    """Return the arguments of `paged_attention` with each chunk as a packed sequence, and each chunk's sequence."""
    q, lengths, table, offsets = call["q"], call["seq_lens"], call["block_table"], call["cu_seqlens_q"]
    if offsets is None:
        offsets, call = packing.even_offsets(q), {**call, "max_seqlen_q": q.shape[1]}
    q = q.flatten(0, -3)
    leftpad = torch.zeros_like(lengths) if call["key_start"] is None else call["key_start"]
    chunks = packing.split_into_chunks(offsets, offsets.diff(), (lengths - leftpad).clamp(min=0), q.shape[0], size)
    rows = chunks.sequences
    changes = {
        "q": q,
        "cu_seqlens_q": chunks.cu_seqlens_q,
        "key_start": chunks.key_start + leftpad[rows],
        "seq_lens": chunks.key_end + leftpad[rows],
        "block_table": rows[:, None] if table is None else table[rows],
    }
    return call | changes, rows
