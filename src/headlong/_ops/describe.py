"""From the arguments of `attention` and `varlen_attention` to a checked `AttentionCall`. Runs nothing.

Every eager call pays for this module, so an option left at its default costs one comparison and no function call.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from headlong._backends.selection import forced_backend
from headlong._core.calls import AttentionCall
from headlong._core.limits import (
    FLOAT_DTYPES,
    INDEX_DTYPES,
    MAX_DISTANCE,
    MAX_FACTOR,
    MAX_HEAD_DIM,
    MAX_LENGTH,
    MAX_VALUE_DIM,
)
from headlong._ops import checks

Cast = Callable[[Tensor, torch.dtype], Tensor]


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype)


def _autocast_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype in which q, k or v takes part: autocast's where it is on, as in PyTorch's own attention."""
    device_type = "cuda" if tensor.is_cuda else "cpu" if tensor.is_cpu else tensor.device.type  # the last is slow
    if device_type != "meta" and torch.is_autocast_enabled(device_type) and tensor.dtype != torch.float64:
        return torch.get_autocast_dtype(device_type)
    return tensor.dtype


def describe_attention(arguments: Mapping[str, Any], cast: Cast = _cast) -> AttentionCall:
    """Check the arguments of either public function, given by name, and cast q, k and v if autocast asks for it."""
    q, k, v = arguments["q"], arguments["k"], arguments["v"]
    device = checks.check_tensor("q", q, FLOAT_DTYPES).device
    checks.check_tensor("k", k, FLOAT_DTYPES, device)
    checks.check_tensor("v", v, FLOAT_DTYPES, device)
    packed = "cu_seqlens_q" in arguments
    batch, heads, head_dim = _check_shapes(q, k, v, packed)
    dtype = _autocast_dtype(q)
    needs_cast = not dtype is q.dtype is k.dtype is v.dtype
    if needs_cast and not dtype == _autocast_dtype(k) == _autocast_dtype(v):
        raise TypeError(f"q, k and v have dtypes {q.dtype}, {k.dtype} and {v.dtype}; they must have the same one")

    cu_seqlens_q = cu_seqlens_k = mask = bias = None
    if packed:
        cu_seqlens_q, cu_seqlens_k = _packed_offsets(arguments, device)
        batch = cu_seqlens_q.shape[0] - 1
    else:
        if (mask := arguments["mask"]) is not None:
            _check_per_score("mask", mask, (torch.bool,), q, k)
        if (bias := arguments["bias"]) is not None:
            _check_per_score("bias", bias, FLOAT_DTYPES, q, k)

    # Which keys each query sees.
    left, right = (None, None) if arguments["window"] is None else _window(arguments["window"])
    if checks.check_flag("causal", arguments["causal"]):
        right = 0
    q_offset, q_offsets = arguments["q_offset"], None
    if q_offset is not None:
        q_offset, q_offsets = _query_offset(q_offset, batch, device)
    if (key_start := arguments["key_start"]) is not None:
        _check_per_sequence("key_start", key_start, batch, device)
    if (key_end := arguments["key_end"]) is not None:
        _check_per_sequence("key_end", key_end, batch, device)

    # From scores to weights.
    scale = arguments["scale"]
    scale = head_dim**-0.5 if scale is None else checks.check_number("scale", scale, -MAX_FACTOR, MAX_FACTOR)
    if (softcap := arguments["softcap"]) is not None:
        softcap = checks.check_number("softcap", softcap, 1 / MAX_FACTOR, MAX_FACTOR, ", or None for no cap")
    if (sinks := arguments["sinks"]) is not None:
        checks.check_tensor("sinks", sinks, FLOAT_DTYPES, device)
        checks.check_shape("sinks", sinks, "[heads]", (heads,))
    if (slopes := arguments["alibi_slopes"]) is not None:
        checks.check_tensor("alibi_slopes", slopes, FLOAT_DTYPES, device)
        checks.check_shape("alibi_slopes", slopes, "[heads] or [batch, heads]", (heads,), (batch, heads))
    if type(dropout_p := arguments["dropout_p"]) is not float or dropout_p != 0:
        dropout_p = checks.check_number("dropout_p", dropout_p, 0, 1)

    # The result.
    if arguments["deterministic"] is not None:  # every forward kernel is deterministic
        checks.check_flag("deterministic", arguments["deterministic"])
    if arguments["out_scale"] is not None:
        raise ValueError("out_scale is given; it scales FP8 output, which is not supported, so it must be None")
    out_dtype = dtype if arguments["out_dtype"] is None else _out_dtype(arguments["out_dtype"], dtype)
    return_lse = checks.check_flag("return_lse", arguments["return_lse"])

    if needs_cast:
        q, k, v = cast(q, dtype), cast(k, dtype), cast(v, dtype)
    # By position, since this many keywords take over a microsecond.
    return AttentionCall(
        q, k, v, cu_seqlens_q, cu_seqlens_k, scale, left, right, softcap, sinks, slopes, mask, bias, dropout_p, None,
        q_offset, q_offsets, key_start, key_end, out_dtype, return_lse, forced_backend(),
    )  # fmt: skip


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
    if heads < 1 or kv_heads < 1 or heads % kv_heads:
        raise ValueError(
            f"q has {heads} heads and k has {kv_heads}; q's must be a positive multiple of k's (the layout is {layout})"
        )
    if not 1 <= head_dim <= MAX_HEAD_DIM:
        raise ValueError(f"q and k have head dim {head_dim}; it must be from 1 to {MAX_HEAD_DIM}")
    if not 1 <= value_dim <= MAX_VALUE_DIM:
        raise ValueError(f"v has head dim {value_dim}; it must be from 1 to {MAX_VALUE_DIM}")
    return batch, heads, head_dim


def _packed_offsets(arguments: Mapping[str, Any], device: torch.device) -> tuple[Tensor, Tensor]:
    queries = checks.check_tensor("cu_seqlens_q", arguments["cu_seqlens_q"], INDEX_DTYPES, device)
    if queries.dim() != 1 or queries.shape[0] < 1:
        raise ValueError(f"cu_seqlens_q has shape {list(queries.shape)}; it must be [batch + 1]")
    if arguments["cu_seqlens_k"] is None:
        return queries, queries
    keys = checks.check_tensor("cu_seqlens_k", arguments["cu_seqlens_k"], INDEX_DTYPES, device)
    checks.check_shape("cu_seqlens_k", keys, "that of cu_seqlens_q", queries.shape)
    return queries, keys


def _window(window: object) -> tuple[int | None, int | None]:
    """How far left and right of its position a query sees."""
    if isinstance(window, (tuple, list)):
        if len(window) != 2:
            raise ValueError(f"window has {len(window)} sides; it must be an integer or a pair (left, right)")
        return _window_side("left", window[0]), _window_side("right", window[1])
    width = checks.check_integer("window", window, "an integer or a pair (left, right)")
    if width < 1:
        raise ValueError(f"window is {width}; it must be at least 1, or None for no window")
    side = min(width - 1, MAX_DISTANCE)
    return side, side


def _window_side(name: str, value: object) -> int | None:
    if value is None:
        return None
    side = checks.check_integer(f"window's {name} side", value, "an integer or None")
    if side < 0:
        raise ValueError(f"window's {name} side is {side}; it must be at least 0, or None for unbounded")
    return min(side, MAX_DISTANCE)


def _query_offset(value: object, batch: int, device: torch.device) -> tuple[int | None, Tensor | None]:
    if isinstance(value, Tensor):
        _check_per_sequence("q_offset", value, batch, device)
        return None, value
    offset = checks.check_integer("q_offset", value, "an integer or a tensor of shape [batch]")
    if not -MAX_LENGTH <= offset <= MAX_LENGTH:
        raise ValueError(f"q_offset is {offset}; it must be from {-MAX_LENGTH} to {MAX_LENGTH}")
    return offset, None


def _check_per_sequence(name: str, value: object, batch: int, device: torch.device) -> None:
    checks.check_shape(name, checks.check_tensor(name, value, INDEX_DTYPES, device), "[batch]", (batch,))


def _check_per_score(name: str, value: object, dtypes: tuple[torch.dtype, ...], q: Tensor, k: Tensor) -> None:
    tensor = checks.check_tensor(name, value, dtypes, q.device)
    batch, queries, heads, _ = q.shape
    checks.check_broadcast(name, tensor, "[batch, heads, queries, keys]", (batch, heads, queries, k.shape[1]))


def _out_dtype(value: object, default: torch.dtype) -> torch.dtype:
    # An fp64 output would claim a precision that narrower inputs' arithmetic does not have.
    allowed = FLOAT_DTYPES if default == torch.float64 else FLOAT_DTYPES[:-1]
    if not isinstance(value, torch.dtype) or value not in allowed:
        raise TypeError(f"out_dtype is {value!r}; for {default} inputs it must be {checks.dtype_names(allowed)}")
    return value
