"""The keys and values that `flash_attn_with_kvcache` appends."""

from typing import NamedTuple

import torch
from torch import Tensor

import headlong
from headlong._core import checks
from headlong._core.limits import CACHE_DTYPES, FP8_DTYPES
from headlong.integrations._flash import arguments, packing
from headlong.integrations._flash.cache import Cache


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
    rope = headlong.Rope(widen(cos), widen(sin), bool(rotary_interleaved))  # version 3 wants FP8 tables with FP8 q
    return NewTokens(k, v, cu_seqlens_k_new, rope, rotary_seqlens)


def widen(tokens: Tensor) -> Tensor:
    """bf16 holds every FP8 number, and is what the fast kernels take."""
    return tokens.to(torch.bfloat16) if tokens.dtype in FP8_DTYPES else tokens


def append(cache: Cache, new: NewTokens, k_descale: Tensor | None, v_descale: Tensor | None) -> None:
    sequences, index, inside = packing.locate_tokens(new.k, new.offsets)
    slots = cache.slots(sequences, cache.lengths[sequences] + index)
    k, v = new.k, new.v
    if v.dtype in FP8_DTYPES:  # these share the cache's descales, so they go in as they are
        k, v = widen(k), widen(v)
    elif k_descale is not None or v_descale is not None:
        k, v = (
            tokens.float() if descale is None else tokens / descale[sequences][..., None]
            for tokens, descale in ((k, k_descale), (v, v_descale))
        )
    headlong.store_kv(k, v, cache.k, cache.v, slots if inside is None else slots.where(inside, -1))
