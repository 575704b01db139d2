"""From the arguments of `attention` and `varlen_attention` to a checked `AttentionCall`. Runs nothing."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from headlong._backends.selection import forced_backend
from headlong._core.calls import AttentionCall
from headlong._core.limits import FLOAT_DTYPES, INDEX_DTYPES, MAX_DISTANCE, MAX_HEAD_DIM, MAX_LENGTH, MAX_VALUE_DIM
from headlong._ops import checks


def autocast_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype in which q, k or v takes part: autocast's where it is on, as in PyTorch's own attention."""
    device_type = tensor.device.type
    if device_type != "meta" and torch.is_autocast_enabled(device_type) and tensor.dtype != torch.float64:
        return torch.get_autocast_dtype(device_type)
    return tensor.dtype


def describe_attention(arguments: Mapping[str, Any]) -> AttentionCall:
    """Check the arguments of either public function, given by name. q, k and v are not yet cast for autocast."""
    q, k, v = arguments["q"], arguments["k"], arguments["v"]
    packed = "cu_seqlens_q" in arguments
    device = checks.check_tensor("q", q, FLOAT_DTYPES).device
    checks.check_tensor("k", k, FLOAT_DTYPES, device)
    checks.check_tensor("v", v, FLOAT_DTYPES, device)
    dtype = autocast_dtype(q)
    if not q.dtype == k.dtype == v.dtype and not dtype == autocast_dtype(k) == autocast_dtype(v):
        raise TypeError(f"q, k and v have dtypes {q.dtype}, {k.dtype} and {v.dtype}; they must have the same one")
    _check_shapes(q, k, v, packed)

    cu_seqlens_q, cu_seqlens_k = _packed_offsets(arguments, device) if packed else (None, None)
    batch = q.shape[0] if cu_seqlens_q is None else cu_seqlens_q.shape[0] - 1
    left, right = _window(arguments["window"], arguments["causal"])
    q_offset, q_offsets = _query_offset(arguments["q_offset"], batch, device)
    scale = arguments["scale"]
    if arguments["deterministic"] is not None:  # every forward kernel is deterministic
        checks.check_flag("deterministic", arguments["deterministic"])
    checks.check_flag("return_lse", arguments["return_lse"])

    return AttentionCall(
        q=q,
        k=k,
        v=v,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        scale=q.shape[-1] ** -0.5 if scale is None else checks.check_number("scale", scale),
        window_left=left,
        window_right=right,
        softcap=_softcap(arguments["softcap"]),
        sinks=_sinks(arguments["sinks"], q),
        alibi_slopes=_alibi_slopes(arguments["alibi_slopes"], batch, q),
        mask=_per_score("mask", arguments.get("mask"), (torch.bool,), q, k),
        bias=_per_score("bias", arguments.get("bias"), FLOAT_DTYPES, q, k),
        dropout_p=_dropout(arguments["dropout_p"]),
        dropout_seed=None,
        q_offset=q_offset,
        q_offsets=q_offsets,
        key_start=_per_sequence("key_start", arguments["key_start"], batch, device),
        key_end=_per_sequence("key_end", arguments["key_end"], batch, device),
        out_dtype=_out_dtype(arguments["out_dtype"], arguments["out_scale"], dtype),
        return_lse=arguments["return_lse"],
        backend=forced_backend(),
    )


def _check_shapes(q: Tensor, k: Tensor, v: Tensor, packed: bool) -> None:
    rank, layout = (3, "[tokens, heads, head_dim]") if packed else (4, "[batch, length, heads, head_dim]")
    q_shape, k_shape, v_shape = q.shape, k.shape, v.shape
    for name, shape in (("q", q_shape), ("k", k_shape), ("v", v_shape)):
        if len(shape) != rank:
            raise ValueError(f"{name} has shape {list(shape)}; it must be {layout}")
        if shape[-3] > MAX_LENGTH:
            raise ValueError(f"{name} has {shape[-3]} tokens; the limit is {MAX_LENGTH}")
    heads, kv_heads, head_dim, value_dim = q_shape[-2], k_shape[-2], q_shape[-1], v_shape[-1]
    if k_shape[-1] != head_dim or (not packed and k_shape[0] != q_shape[0]):
        shared = "head dim" if packed else "batch size and head dim"
        raise ValueError(f"k has shape {list(k_shape)}; it must have the {shared} of q, which is {list(q_shape)}")
    if v_shape[-2] != kv_heads or v_shape[-3] != k_shape[-3] or v_shape[0] != k_shape[0]:
        raise ValueError(f"v has shape {list(v_shape)}; all but its last size must be k's, which is {list(k_shape)}")
    if heads < 1 or kv_heads < 1 or heads % kv_heads:
        raise ValueError(
            f"q has {heads} heads and k has {kv_heads}; q's must be a positive multiple of k's (the layout is {layout})"
        )
    if not 1 <= head_dim <= MAX_HEAD_DIM:
        raise ValueError(f"q and k have head dim {head_dim}; it must be from 1 to {MAX_HEAD_DIM}")
    if not 1 <= value_dim <= MAX_VALUE_DIM:
        raise ValueError(f"v has head dim {value_dim}; it must be from 1 to {MAX_VALUE_DIM}")


def _packed_offsets(arguments: Mapping[str, Any], device: torch.device) -> tuple[Tensor, Tensor]:
    queries = checks.check_tensor("cu_seqlens_q", arguments["cu_seqlens_q"], INDEX_DTYPES, device)
    if queries.dim() != 1 or queries.shape[0] < 1:
        raise ValueError(f"cu_seqlens_q has shape {list(queries.shape)}; it must be [batch + 1]")
    if arguments["cu_seqlens_k"] is None:
        return queries, queries
    keys = checks.check_tensor("cu_seqlens_k", arguments["cu_seqlens_k"], INDEX_DTYPES, device)
    checks.check_shape("cu_seqlens_k", keys, "that of cu_seqlens_q", queries.shape)
    return queries, keys


def _window(window: object, causal: object) -> tuple[int | None, int | None]:
    """How far left and right of its position a query sees."""
    checks.check_flag("causal", causal)
    if window is None:
        left = right = None
    elif isinstance(window, (tuple, list)):
        if len(window) != 2:
            raise ValueError(f"window has {len(window)} sides; it must be an integer or a pair (left, right)")
        left, right = _window_side("left", window[0]), _window_side("right", window[1])
    else:
        width = checks.check_integer("window", window, "an integer or a pair (left, right)")
        if width < 1:
            raise ValueError(f"window is {width}; it must be at least 1, or None for no window")
        left = right = min(width - 1, MAX_DISTANCE)
    return left, 0 if causal else right


def _window_side(name: str, value: object) -> int | None:
    if value is None:
        return None
    side = checks.check_integer(f"window's {name} side", value, "an integer or None")
    if side < 0:
        raise ValueError(f"window's {name} side is {side}; it must be at least 0, or None for unbounded")
    return min(side, MAX_DISTANCE)


def _query_offset(value: object, batch: int, device: torch.device) -> tuple[int | None, Tensor | None]:
    if value is None:
        return None, None
    if isinstance(value, Tensor):
        return None, _per_sequence("q_offset", value, batch, device)
    offset = checks.check_integer("q_offset", value, "an integer or a tensor of shape [batch]")
    if not -MAX_LENGTH <= offset <= MAX_LENGTH:
        raise ValueError(f"q_offset is {offset}; it must be from {-MAX_LENGTH} to {MAX_LENGTH}")
    return offset, None


def _per_sequence(name: str, value: object, batch: int, device: torch.device) -> Tensor | None:
    if value is None:
        return None
    tensor = checks.check_tensor(name, value, INDEX_DTYPES, device)
    checks.check_shape(name, tensor, "[batch]", (batch,))
    return tensor


def _per_score(name: str, value: object, dtypes: tuple[torch.dtype, ...], q: Tensor, k: Tensor) -> Tensor | None:
    if value is None:
        return None
    tensor = checks.check_tensor(name, value, dtypes, q.device)
    batch, queries, heads, _ = q.shape
    checks.check_broadcast(name, tensor, "[batch, heads, queries, keys]", (batch, heads, queries, k.shape[1]))
    return tensor


def _sinks(value: object, q: Tensor) -> Tensor | None:
    if value is None:
        return None
    sinks = checks.check_tensor("sinks", value, FLOAT_DTYPES, q.device)
    checks.check_shape("sinks", sinks, "[heads]", (q.shape[-2],))
    return sinks


def _alibi_slopes(value: object, batch: int, q: Tensor) -> Tensor | None:
    if value is None:
        return None
    slopes = checks.check_tensor("alibi_slopes", value, FLOAT_DTYPES, q.device)
    checks.check_shape("alibi_slopes", slopes, "[heads] or [batch, heads]", (q.shape[-2],), (batch, q.shape[-2]))
    return slopes


def _softcap(value: object) -> float | None:
    if value is None:
        return None
    softcap = checks.check_number("softcap", value)
    if softcap <= 0:
        raise ValueError(f"softcap is {value}; it must be positive, or None for no cap")
    return softcap


def _dropout(value: object) -> float:
    probability = checks.check_number("dropout_p", value)
    if not 0 <= probability <= 1:
        raise ValueError(f"dropout_p is {value}; it must be from 0 to 1")
    return probability


def _out_dtype(value: object, out_scale: object, default: torch.dtype) -> torch.dtype:
    if out_scale is not None:
        raise ValueError("out_scale is given; it scales FP8 output, which is not supported, so it must be None")
    if value is None:
        return default
    # An fp64 output would claim a precision that narrower inputs' arithmetic does not have.
    allowed = FLOAT_DTYPES if default == torch.float64 else FLOAT_DTYPES[:-1]
    if not isinstance(value, torch.dtype) or value not in allowed:
        raise TypeError(f"out_dtype is {value}; for {default} inputs it must be {checks.dtype_names(allowed)}")
    return value
