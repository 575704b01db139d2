"""FlashMLA's interface, served by Headlong. `docs/migration.md` lists the differences."""

import sys
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from headlong import LatentCache, merge_states, paged_attention
from headlong._core import checks
from headlong._core.limits import FLOAT_DTYPES, INDEX_DTYPES, MAX_FACTOR, lse_dtype
from headlong._core.sparse import LATENT_HEAD_DIMS, LATENT_VALUE_DIM
from headlong._ops.internal import fill, sparse_forward
from headlong.integrations._conventions import empty_rows_to_inf
from headlong.integrations._flash import aliases

__all__ = ["FlashMLASchedMeta", "flash_mla_sparse_fwd", "flash_mla_with_kvcache", "get_mla_metadata", "install"]
__version__ = "1.0.0"  # as FlashMLA calls itself

_BYTE_DTYPES = (torch.uint8, torch.int8, torch.float8_e4m3fn)  # in any of which FlashMLA takes its FP8 layouts
_CACHE_LAYOUT = "[pages, page_size, kv_heads, head_dim]"


def install() -> None:
    """Make `import flash_mla` give these functions in this process, whether or not the real package is on the path.

    Call it before importing the code that looks for `flash_mla`. Calling it again does nothing.

    Raises:
        RuntimeError: If the real package is already imported.
    """
    members = {name: globals()[name] for name in (*__all__, "__version__", "__file__") if name != "install"}
    modules = {"flash_mla.flash_mla_interface": sys.modules[__name__]}
    aliases.install("flash-mla", __version__, modules, {"flash_mla": members})


@dataclass
class FlashMLASchedMeta:
    """Stands for FlashMLA's plan. Headlong plans on the device, so this stays empty, and one serves any calls."""

    have_initialized: bool = False
    config: Any = None
    tile_scheduler_metadata: Tensor | None = None
    num_splits: Tensor | None = None


def get_mla_metadata(*args: Any, **kwargs: Any) -> tuple[FlashMLASchedMeta, None]:
    """Return the `tile_scheduler_metadata` and `num_splits` of a call. As in FlashMLA, the arguments are not read."""
    return FlashMLASchedMeta(), None


def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: FlashMLASchedMeta,
    num_splits: None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
    out: Tensor | None = None,
    enable_batch_invariant: bool = False,
) -> tuple[Tensor, Tensor]:
    """Decoding over a paged cache whose keys' first `head_dim_v` columns are the values.

    Args:
        q: `[B, Sq, H, D]`.
        k_cache: `[pages, page_size, Hkv, D]`. With `indices` and `is_fp8_kvcache`, the bytes of a `LatentCache`.
        block_table: `[B, max_pages]`. It and `cache_seqlens`, `[B]`, are read only without `indices`.
        indices: `[B, Sq, K]`; each query's slots. One that is negative or past the cache is skipped.
        attn_sink: `[H]`. It shrinks the output, and is left out of the LSE. This and the next four need `indices`.
        extra_k_cache: More keys for the same softmax, with their own indices and lengths.
        topk_length: `[B]`; how many of the entries count, for each query of a sequence.
        out: Receives the output, and is returned.

    Returns:
        The output, `[B, Sq, H, head_dim_v]`, and the LSE, `[B, H, Sq]`. A query with no keys gets 0 and `+inf`.
    """
    if num_splits is not None:
        raise ValueError("num_splits is given; it must be None, as get_mla_metadata returns it")
    checks.check_rank("q", q, FLOAT_DTYPES, "[batch, length, heads, head_dim]")
    scale = None if softmax_scale is None else _scale("softmax_scale", softmax_scale)
    options: dict[str, Any] = {"scale": scale, "batch_invariant": bool(enable_batch_invariant)}
    extras = {"extra_indices_in_kvcache": extra_indices_in_kvcache, "extra_topk_length": extra_topk_length}
    if indices is None:
        _refuse_without("indices", attn_sink=attn_sink, topk_length=topk_length, extra_k_cache=extra_k_cache, **extras)
        k, v = _rows("k_cache", k_cache, _CACHE_LAYOUT, q, "head_dim_v", head_dim_v)
        checks.check_tensor("block_table", block_table, INDEX_DTYPES, q.device)
        checks.check_per_sequence("cache_seqlens", cache_seqlens, len(q), q.device)
        options |= {"seq_lens": cache_seqlens, "block_table": block_table, "causal": bool(causal)}
        result, lse = paged_attention(q, k, v, **options, out=out, return_lse=True)
        return result, empty_rows_to_inf(lse)

    if causal:
        raise ValueError("causal is True; with indices it must be False")
    _check_sinks(attn_sink, q)
    tokens, target = q.flatten(0, 1), None if out is None else _flat_out(out, q, head_dim_v)
    own = _cache("k_cache", k_cache, q, head_dim_v, is_fp8_kvcache)
    own |= _entries("indices", indices, "topk_length", topk_length, q)
    if extra_k_cache is None:
        _refuse_without("extra_k_cache", **extras)
        result, lse, _ = sparse_forward(tokens, **own, **options, sinks=attn_sink, out=target, flash_mla=True)
    else:
        extra = _cache("extra_k_cache", extra_k_cache, q, head_dim_v, is_fp8_kvcache)
        extra |= _entries(
            "extra_indices_in_kvcache", extra_indices_in_kvcache, "extra_topk_length", extra_topk_length, q
        )
        result, lse = _attend_both(tokens, [own | options, extra | options], head_dim_v, attn_sink, target)
    return result.unflatten(0, q.shape[:2]) if out is None else out, lse.unflatten(1, q.shape[:2]).transpose(0, 1)


def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Sparse prefill, over rows whose first `d_v` columns are the values.

    Args:
        q: `[T, H, D]`.
        kv: `[N, Hkv, D]`, in q's dtype.
        indices: `[T, Hkv, K]`; each query's rows. One that is negative, or `N` or more, is skipped.
        attn_sink: `[H]`. It shrinks the output, and is left out of the other two results.
        topk_length: `[T]`; how many of each query's entries count.
        out: Receives the output, and is returned.

    Returns:
        The output, `[T, H, d_v]`, and the largest scaled scores and the LSE, `[T, H]` each and in base e. A query
        with no keys gets 0, `-inf` and `+inf`.
    """
    checks.check_rank("q", q, FLOAT_DTYPES, "[tokens, heads, head_dim]")
    k, v = _rows("kv", kv, "[rows, kv_heads, head_dim]", q, "d_v", d_v)
    checks.check_rank("indices", indices, INDEX_DTYPES, "[tokens, kv_heads, entries]")
    _check_sinks(attn_sink, q)
    if topk_length is not None:
        checks.check_tensor("topk_length", topk_length, INDEX_DTYPES, q.device)
        checks.check_shape("topk_length", topk_length, "[tokens]", (len(q),))
    options: dict[str, Any] = {"counts": topk_length, "scale": _scale("sm_scale", sm_scale), "sinks": attn_sink}
    result, lse, largest = sparse_forward(q, k, v, indices, **options, out=out, return_max=True, flash_mla=True)
    assert largest is not None
    return result, largest.T, lse.T


def _attend_both(
    q: Tensor, calls: list[dict[str, Any]], value_dim: int, sinks: Tensor | None, out: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Merge two calls' results, which are rounded only once. The LSE is `[H, T]`, and in memory `[T, H]`."""
    shape, exact = (*q.shape[:2], value_dim), lse_dtype(q.dtype)
    parts = [sparse_forward(q, **call, out=q.new_empty(shape, dtype=exact), flash_mla=True) for call in calls]
    merged, lse = merge_states([part[0] for part in parts], [part[1] for part in parts])
    if sinks is not None:  # a row with no keys is 0 already, and its share may be NaN
        merged = merged * (lse.T - sinks).sigmoid().nan_to_num()[..., None]
    return merged.to(q.dtype) if out is None else fill(out, merged), empty_rows_to_inf(lse.T.contiguous()).T


def _scale(name: str, value: object) -> float:
    return checks.check_number(name, value, -MAX_FACTOR, MAX_FACTOR)


def _check_sinks(sinks: Tensor | None, q: Tensor) -> None:
    if sinks is not None:
        checks.check_tensor("attn_sink", sinks, FLOAT_DTYPES, q.device)
        checks.check_shape("attn_sink", sinks, "[heads]", (q.shape[-2],))
        checks.refuse_gradients({"attn_sink": sinks}, "FlashMLA's functions")


def _refuse_without(needed: str, **arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise ValueError(f"{name} is given without {needed}")


def _rows(name: str, value: object, layout: str, q: Tensor, dim_name: str, value_dim: int) -> tuple[Tensor, Tensor]:
    """Return the keys, and the values among them."""
    k = checks.check_rank(name, value, (q.dtype,), layout)
    if k.shape[-1] != q.shape[-1]:
        raise ValueError(f"{name} has head dim {k.shape[-1]}; it must have that of q, which is {q.shape[-1]}")
    if not 0 < checks.check_integer(dim_name, value_dim, "an integer") <= k.shape[-1]:
        raise ValueError(f"{dim_name} is {value_dim}; it must be from 1 to the head dim, which is {k.shape[-1]}")
    return k, k[..., :value_dim]


def _cache(name: str, value: object, q: Tensor, value_dim: int, is_fp8: bool) -> dict[str, Any]:
    if not is_fp8:
        return dict(zip("kv", _rows(name, value, _CACHE_LAYOUT, q, "head_dim_v", value_dim), strict=True))
    data = checks.check_rank(name, value, _BYTE_DTYPES, "[pages, page_size, 1, bytes]")
    if LATENT_HEAD_DIMS.get(int(data.shape[3])) != q.shape[3]:
        served = " and ".join(f"{size} for a head dim of {dim}" for size, dim in LATENT_HEAD_DIMS.items())
        raise ValueError(
            f"{name} has {data.shape[3]} bytes a token, and q a head dim of {q.shape[3]}; Headlong reads {served}"
        )
    if value_dim != LATENT_VALUE_DIM:
        raise ValueError(f"head_dim_v is {value_dim}; with is_fp8_kvcache it must be {LATENT_VALUE_DIM}")
    cache = LatentCache(data.view(torch.uint8))
    return {"k": cache, "v": cache}


def _entries(name: str, indices: object, length_name: str, lengths: Tensor | None, q: Tensor) -> dict[str, Any]:
    """Return the indices and counts of the flattened queries."""
    entries = checks.check_tensor(name, indices, INDEX_DTYPES, q.device)
    if entries.dim() != 3 or entries.shape[:2] != q.shape[:2]:
        raise ValueError(f"{name} has shape {list(entries.shape)}; it must be [{q.shape[0]}, {q.shape[1]}, entries]")
    if lengths is not None:
        checks.check_per_sequence(length_name, lengths, len(q), q.device)
        lengths = lengths[:, None].expand(q.shape[:2]).flatten()
    return {"indices": entries.flatten(0, 1), "counts": lengths}


def _flat_out(out: Tensor, q: Tensor, value_dim: int) -> Tensor:
    checks.check_tensor("out", out, (q.dtype,), q.device)
    checks.check_shape("out", out, "q's, with head_dim_v last", (*q.shape[:3], value_dim))
    if not out.is_contiguous():
        raise ValueError(f"out has strides {list(out.stride())}; with indices it must be contiguous")
    return out.flatten(0, 1)
