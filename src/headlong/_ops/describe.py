"""From the arguments of `attention` and `varlen_attention` to a checked `AttentionCall`. Runs nothing.

Every eager call pays for this module, so an option left at its default costs one comparison and no function call.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from headlong._backends.selection import forced_backend
from headlong._core.calls import AttentionCall
from headlong._core.limits import FLOAT_DTYPES, FP8_DTYPES, INDEX_DTYPES, MAX_LENGTH
from headlong._ops import checks, options, scales


def describe_attention(arguments: Mapping[str, Any], cast: options.Cast = options.cast) -> AttentionCall:
    """Check the arguments of either public function, given by name, and cast q, k and v if autocast asks for it."""
    q = scales.check_data("q", arguments["q"])
    device = q.device
    k, v = scales.check_data("k", arguments["k"], device), scales.check_data("v", arguments["v"], device)
    packed = "cu_seqlens_q" in arguments
    batch, heads, head_dim = _check_shapes(q, k, v, packed)
    dtype = options.autocast_dtype(q)
    mixed = not dtype is q.dtype is k.dtype is v.dtype
    if mixed:
        _check_dtypes(q, k, v)

    cu_seqlens_q = cu_seqlens_k = mask = bias = None
    if packed:
        cu_seqlens_q, cu_seqlens_k = _packed_offsets(arguments, q, k)
        batch = cu_seqlens_q.shape[0] - 1
    else:
        if (mask := arguments["mask"]) is not None:
            _check_per_score("mask", mask, (torch.bool,), q, k)
        if (bias := arguments["bias"]) is not None:
            _check_per_score("bias", bias, FLOAT_DTYPES, q, k)

    scale, left, right, softcap, sinks, slopes, key_start = options.scoring(arguments, batch, heads, head_dim, device)
    if slopes is not None and slopes.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            "alibi_slopes needs a gradient, and headlong computes none for it; detach it, or learn a bias in its place"
        )
    q_offset, q_offsets = arguments["q_offset"], None
    if q_offset is not None:
        q_offset, q_offsets = _query_offset(q_offset, batch, device)
    if (key_end := arguments["key_end"]) is not None:
        checks.check_per_sequence("key_end", key_end, batch, device)
    if type(dropout_p := arguments["dropout_p"]) is not float or dropout_p != 0:
        dropout_p = checks.check_number("dropout_p", dropout_p, 0, 1)

    # The result.
    if (deterministic := arguments["deterministic"]) is not None:
        deterministic = checks.check_flag("deterministic", deterministic)
    if (batch_invariant := arguments["batch_invariant"]) is not False:
        batch_invariant = checks.check_flag("batch_invariant", batch_invariant)
    if (out_dtype := arguments["out_dtype"]) is None:
        out_dtype = torch.bfloat16 if dtype in FP8_DTYPES else dtype
    else:
        out_dtype = options.out_dtype(out_dtype, dtype, fp8=True)
    if arguments["out_scale"] is not None and out_dtype not in FP8_DTYPES:
        raise ValueError(f"out_scale is given; it scales FP8 output, so for {out_dtype} output it must be None")
    return_lse = checks.check_flag("return_lse", arguments["return_lse"])

    fp8_fields: tuple[Any, ...] = ()
    if k.dtype in FP8_DTYPES or out_dtype in FP8_DTYPES:
        scales.refuse_gradients({"q": q, "k": k, "v": v, "sinks": sinks, "bias": bias})
        fp8_fields = _factors_and_scales(arguments, batch, heads, device)
    if mixed:
        q = cast(q, dtype)
        if k.dtype not in FP8_DTYPES:
            k, v = cast(k, dtype), cast(v, dtype)
    # By position, since this many keywords take over a microsecond.
    return AttentionCall(
        q, k, v, cu_seqlens_q, cu_seqlens_k, scale, left, right, softcap, sinks, slopes, mask, bias, dropout_p, None,
        q_offset, q_offsets, key_start, key_end, out_dtype, return_lse, forced_backend(), deterministic,
        batch_invariant, *fp8_fields,
    )  # fmt: skip


def _check_dtypes(q: Tensor, k: Tensor, v: Tensor) -> None:
    if k.dtype in FP8_DTYPES and v.dtype == k.dtype and q.dtype != torch.float64:
        return
    if not options.autocast_dtype(q) == options.autocast_dtype(k) == options.autocast_dtype(v):
        wanted = "they must have the same one"
        if q.dtype in FP8_DTYPES or k.dtype in FP8_DTYPES or v.dtype in FP8_DTYPES:
            wanted = "for FP8, k and v must have the same FP8 dtype, and q may have any but torch.float64"
        raise TypeError(f"q, k and v have dtypes {q.dtype}, {k.dtype} and {v.dtype}; {wanted}")


def _factors_and_scales(arguments: Mapping[str, Any], batch: int, heads: int, device: torch.device) -> tuple[Any, ...]:
    """Those of q, k, v and the output, in turn."""
    q, k, v = (scales.scale_of(name, arguments[name], batch) for name in "qkv")
    if arguments["out_scale"] is None:
        return *q, *k, *v
    factor, scale = scales.check_scale("out_scale", arguments["out_scale"], batch, heads, device)
    scales.check_divisor("out_scale", factor)
    return *q, *k, *v, factor, scale


def _check_shapes(q: Tensor, k: Tensor, v: Tensor, packed: bool) -> tuple[int, int, int]:
    """The batch size (1 if packed), and q's heads and head dim."""
    layout = "[tokens, heads, head_dim]" if packed else "[batch, length, heads, head_dim]"
    rank = 3 if packed else 4
    q_shape, k_shape, v_shape = q.shape, k.shape, v.shape
    if not len(q_shape) == len(k_shape) == len(v_shape) == rank:
        for name, shape in (("q", q_shape), ("k", k_shape), ("v", v_shape)):
            if len(shape) != rank:
                raise ValueError(f"{name} has shape {list(shape)}; it must be {layout}")
    batch, queries, heads, head_dim = (1, *q_shape) if packed else q_shape
    k_batch, keys, kv_heads, k_dim = (1, *k_shape) if packed else k_shape
    v_batch, values, v_heads, value_dim = (1, *v_shape) if packed else v_shape
    if queries > MAX_LENGTH or keys > MAX_LENGTH:
        raise ValueError(f"q has {queries} tokens and k has {keys}; the limit for each is {MAX_LENGTH}")
    if k_dim != head_dim or k_batch != batch:
        shared = "head dim" if packed else "batch size and head dim"
        raise ValueError(f"k has shape {list(k_shape)}; it must have the {shared} of q, which is {list(q_shape)}")
    if v_batch != batch or values != keys or v_heads != kv_heads:
        raise ValueError(f"v has shape {list(v_shape)}; all but its last size must be k's, which is {list(k_shape)}")
    options.check_heads(heads, kv_heads, head_dim, value_dim, "k", "v", layout)
    return batch, heads, head_dim


def _packed_offsets(arguments: Mapping[str, Any], q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    device = q.device
    queries = options.query_offsets(arguments["cu_seqlens_q"], device)
    if arguments["cu_seqlens_k"] is None:
        if q.shape[0] != k.shape[0]:
            raise ValueError(
                f"cu_seqlens_k is None, and q has {q.shape[0]} tokens but k has {k.shape[0]}; pass the keys' offsets"
            )
        return queries, queries
    keys = checks.check_tensor("cu_seqlens_k", arguments["cu_seqlens_k"], INDEX_DTYPES, device)
    checks.check_shape("cu_seqlens_k", keys, "that of cu_seqlens_q", queries.shape)
    return queries, keys


def _query_offset(value: object, batch: int, device: torch.device) -> tuple[int | None, Tensor | None]:
    if isinstance(value, Tensor):
        checks.check_per_sequence("q_offset", value, batch, device)
        return None, value
    offset = checks.check_integer("q_offset", value, "an integer or a tensor of shape [batch]")
    if not -MAX_LENGTH <= offset <= MAX_LENGTH:
        raise ValueError(f"q_offset is {offset}; it must be from {-MAX_LENGTH} to {MAX_LENGTH}")
    return offset, None


def _check_per_score(name: str, value: object, dtypes: tuple[torch.dtype, ...], q: Tensor, k: Tensor) -> None:
    tensor = checks.check_tensor(name, value, dtypes, q.device)
    batch, queries, heads, _ = q.shape
    checks.check_broadcast(name, tensor, "[batch, heads, queries, keys]", (batch, heads, queries, k.shape[1]))
