"""A call's writes: to memory that cannot take them, that the call also reads, or that it writes a second time."""

from collections.abc import Callable, Sequence
from itertools import combinations

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from headlong._core import checks
from headlong._core.calls import StepCall, StoreCall
from headlong._core.records import LatentCache, Quantized, data_of, stored_parts
from headlong._core.spec import KV, Scales
from headlong._ops.dtypes import Cast
from headlong._ops.overlap import first_column, has_address, overlap, overlaps_itself, views_overlap
from headlong._ops.traced_views import traced_column

PART_NAMES = ("k_cache", "v_cache", "k_cache.scale", "v_cache.scale")


def cache_parts(cache: KV, scales: Scales) -> tuple[Tensor, ...]:
    """Return what a store writes, in the order of `PART_NAMES`: the caches, and their scales if those are dynamic."""
    return (cache.k, cache.v, *scales.of_tokens()) if cache.paged else ()


def check_storable(cache: KV, scales: Scales) -> None:
    for name, tensor in zip(PART_NAMES, cache_parts(cache, scales), strict=False):
        checks.check_writable(name, tensor)
        if not torch.compiler.is_compiling() and tensor.is_neg():
            raise ValueError(
                f"{name} is a negated view, whose memory holds its values' negatives; pass an ordinary tensor"
            )
        if tensor.requires_grad:
            checks.refuse_gradient(name)
    for name, scale in (("k_cache", scales.k), ("v_cache", scales.v)):
        if scale.factor != 1:
            scale.check_divisor(f"{name}.scale")


def mark_written(*tensors: Tensor | Quantized | LatentCache | None) -> None:
    """Let autograd notice that a kernel has changed them. The launch cache only launches, so this follows it."""
    if not torch.compiler.is_compiling():
        increment_version(stored_parts(tensors))


def check_caches(call: StoreCall | StepCall) -> None:
    """The caches of a store may overlap only as MLA's do: V is some of K's columns, so both writes are the same."""
    k_cache, v_cache, (_, k_scale, v_scale, _) = call.cache.k, call.cache.v, call.scales
    _check_elements("k_cache", k_cache)
    if call.v is None:
        if k_scale.dynamic:
            _check_dynamic(PART_NAMES[::2], cache_parts(call.cache, call.scales)[::2])
        return
    _check_elements("v_cache", v_cache)
    if k_scale.dynamic:
        _check_dynamic(PART_NAMES, cache_parts(call.cache, call.scales))
    if not overlap(k_cache, v_cache):
        return

    column = _first_column(v_cache, k_cache)
    if column is None or (call.k.numel() and _first_column(call.v, call.k) != column):
        raise ValueError(
            "k_cache and v_cache overlap, so storing v would overwrite keys; give each its own memory. Or, as in MLA, "
            "make v_cache a slice of k_cache's last dimension, and v the same slice of k"
        )
    if k_scale.factor != v_scale.factor or not _same_scale(k_scale.tensor, v_scale.tensor):
        raise ValueError("v_cache is a slice of k_cache with another scale; it must have k_cache.scale itself")
    if isinstance(call, StepCall):
        rotary_dim = 0 if call.rotation.cos is None else 2 * call.rotation.cos.shape[1]
        if call.rotation.k_weight is not None or rotary_dim > column:
            raise ValueError(
                "v_cache is a slice of k_cache, and norm or rope changes those columns of k but not of v; "
                "apply them before the call"
            )


def _check_dynamic(names: Sequence[str], parts: Sequence[Tensor]) -> None:
    """A row of V would get another scale than the row of K that it lies in, so not even MLA's caches may overlap."""
    named = list(zip(names, parts, strict=True))
    for name, scale in named[len(named) // 2 :]:
        _check_elements(name, scale)
    for (name, one), (other_name, other) in combinations(named, 2):
        if overlap(one, other):
            raise ValueError(
                f"{name} and {other_name} overlap; for a store with dynamic scales, each must have its own memory"
            )


def check_out(out: Tensor, parts: Sequence[Tensor]) -> None:
    """Check `out` beside the `cache_parts`. Under a compiler, `check_traced_out` does this."""
    if not torch.compiler.is_compiling() and has_address(out):
        _check_elements("out", out)
        if all(map(has_address, parts)):
            _check_apart(out, parts, overlap)


def check_traced_out(out: Tensor, parts: Sequence[Tensor]) -> None:
    _check_apart(out, parts, views_overlap)


def apart_from(tokens: Tensor, parts: Sequence[Tensor]) -> Tensor:
    """Tokens that lie in a cache, as when a page is copied, may lie in the slots that are written. They are copied."""
    for part in parts:
        if overlap(tokens, part):
            return tokens.clone()
    return tokens


def cast_tokens(
    k: Tensor | Quantized, v: Tensor | Quantized, dtype: torch.dtype, cast: Cast, offsets: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """New keys and values in `dtype`. Values that are some of the keys' columns stay so, for `check_caches`."""
    keys, values = cast(k, dtype, offsets), cast(v, dtype, offsets)
    if keys is k or not _same_scale(*(x.scale if isinstance(x, Quantized) else None for x in (k, v))):
        return keys, values
    keep_columns = _keep_columns_op if torch.compiler.is_compiling() else _keep_columns
    return keys, keep_columns(keys, values, data_of(k), data_of(v))


def _keep_columns(keys: Tensor, values: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Return `values`, as a view of `keys` if v is one of k. It is also an op: Dynamo cannot ask what aliases."""
    column = _first_column(v, k) if has_address(k) and has_address(v) else traced_column(v, k)
    return values if column is None else keys.narrow(-1, column, v.shape[-1])


def _check_elements(name: str, tensor: Tensor) -> None:
    if overlaps_itself(tensor):
        raise ValueError(
            f"{name} overlaps itself, with strides {list(tensor.stride())}; each element must have its own memory"
        )


def _check_apart(out: Tensor, parts: Sequence[Tensor], collide: Callable[[Tensor, Tensor], bool]) -> None:
    for name, part in zip(PART_NAMES, parts, strict=False):
        if collide(out, part):
            raise ValueError(f"out overlaps {name}, which the output would overwrite; give it its own memory")


def _first_column(part: Tensor, whole: Tensor) -> int | None:
    return first_column(part, whole, part.data_ptr() - whole.data_ptr()) if part.data_ptr() else None


def _same_scale(first: float | Tensor | None, second: float | Tensor | None) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        if first is second or torch.compiler.is_compiling():
            return first is second
        return has_address(first) and has_address(second) and first.is_set_to(second)
    return not isinstance(first, Tensor) and not isinstance(second, Tensor) and first == second


torch.library.define("headlong::_keep_columns", "(Tensor(a) keys, Tensor(a) values, Tensor k, Tensor v) -> Tensor(a)")
torch.library.impl("headlong::_keep_columns", "CompositeImplicitAutograd", _keep_columns)
_keep_columns_op = torch.ops.headlong._keep_columns.default
