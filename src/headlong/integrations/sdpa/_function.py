"""`scaled_dot_product_attention`: from PyTorch's layout and broadcasting to calls of `attention`."""

import dataclasses
import math
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.bias import CausalBias, CausalVariant

from headlong import attention, explain, varlen_attention
from headlong._core import checks, torch_compat
from headlong._core.limits import FLOAT_DTYPES
from headlong._ops import internal
from headlong.integrations._conventions import on_host
from headlong.integrations.sdpa import _pytorch_kernels


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Run PyTorch's `scaled_dot_product_attention` on Headlong's kernels. A query that sees no key gives 0.

    On a GPU other than Hopper, a call goes to PyTorch's own kernel where that is the faster one.

    Args:
        query: `[..., H, L, E]`, or `[L, E]`. The leading dimensions of the three tensors broadcast.
        key: `[..., H, S, E]`.
        value: `[..., H, S, Ev]`.
        attn_mask: Boolean, true for the keys to keep, or added to the scores; broadcasts to `[..., H, L, S]`. Or a
            causal bias from `torch.nn.attention.bias`.
        dropout_p: The probability of dropping each entry of P.
        is_causal: Query `i` keeps the keys `j <= i`. In jagged tensors, a sequence's last query sits on its last key.
        scale: Multiplies the scores; `E ** -0.5` by default.
        enable_gqa: Let the heads of `key` and `value` be any divisors of the query's.

    Returns:
        `[..., H, L, Ev]`, with heads and length in the order in which the query has them in memory.
    """
    checks.check_flag("is_causal", is_causal)
    checks.check_flag("enable_gqa", enable_gqa)
    dropout_p, scale = on_host("dropout_p", dropout_p), on_host("scale", scale)
    if (capability := _pytorch_kernels.other_gpu(query)) is not None:
        q, k, v = _cast_by_autocast(query, key, value)
        declined = _pytorch_declines(capability, q, k, v, attn_mask, dropout_p, is_causal, scale, enable_gqa)
        causal = is_causal or attn_mask is not None
        if declined is None and _pytorch_kernels.is_usable(q, k, v, dropout_p, causal):
            internal.record_drop_in(
                scaled_dot_product_attention, query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa
            )
            return _in_order_of(q, _pytorch_kernels.attend(q, k, v, dropout_p, causal, scale))
    options = {"causal": is_causal, "dropout_p": dropout_p, "scale": scale}
    tensors = {"query": query, "key": key, "value": value}
    if any(isinstance(tensor, Tensor) and tensor.is_nested for tensor in tensors.values()):
        return _attend_jagged(tensors, attn_mask, enable_gqa, options)
    if type(query) is not Tensor and checks.is_dtensor(query):
        return _attend_shards(tensors, attn_mask, enable_gqa, options)
    return _attend_strided(tensors, attn_mask, enable_gqa, options)


def _cast_by_autocast(*tensors: Any) -> tuple[Any, ...]:
    return tuple(internal.autocast(x) if isinstance(x, Tensor) and x.is_floating_point() else x for x in tensors)


def _pytorch_declines(
    capability: int, q: Any, k: Any, v: Any, attn_mask: Any, dropout_p: Any, is_causal: bool, scale: Any, gqa: bool
) -> str | None:
    if attn_mask is not None and not isinstance(attn_mask, CausalBias):
        return "it is slower with a mask"
    if (reason := _pytorch_kernels.decline(capability, q, k, v, dropout_p, scale)) is not None:
        return reason
    if not gqa and k.shape[1] not in (1, q.shape[1]):
        return "it needs enable_gqa for grouped heads"
    queries, keys = q.shape[2], k.shape[2]
    if is_causal or attn_mask is not None:
        bottom_right = attn_mask is not None and _offset_of(attn_mask, is_causal, queries, keys) is None
        if queries > keys or (queries < keys and (not bottom_right or q.dtype == torch.float32)):
            return "it needs a causal mask that is square, or in 16 bits bottom-right with more keys"
    return None


def _in_order_of(query: Tensor, out: Tensor) -> Tensor:
    """Lay out `[B, H, S, D]` as Headlong would have. PyTorch's output nearly always is."""
    if _has_heads_first(query):
        return out.contiguous()
    _, heads, length, dim = out.shape
    in_order = out.stride() == (length * heads * dim, dim, heads * dim, 1)
    return out if in_order else out.transpose(1, 2).contiguous().transpose(1, 2)


def _explain(
    target: str | None,
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any,
    dropout_p: Any,
    is_causal: bool,
    scale: Any,
    enable_gqa: bool,
) -> internal.Explanation:
    name, tensors = scaled_dot_product_attention.__name__, {"query": query, "key": key, "value": value}
    if any(isinstance(x, Tensor) and (x.is_nested or checks.is_dtensor(x)) for x in tensors.values()):
        raise TypeError("explain takes no nested tensor or DTensor; headlong.record() describes such calls")
    is_bias, options = isinstance(attn_mask, CausalBias), {"dropout_p": dropout_p, "scale": scale, "q_offset": 0}
    *operands, mask, _ = broadcast_operands(tensors, None if is_bias else attn_mask, enable_gqa)
    if is_bias:
        options["q_offset"] = _offset_of(attn_mask, is_causal, query.shape[-2], key.shape[-2])
    q, k, v = (x.flatten(0, -4).transpose(1, 2) for x in operands)
    options |= mask_keyword(None if mask is None else mask.flatten(0, -4)[:1])
    ours = explain(attention, q, k, v, causal=is_bias or is_causal, **options, target=target)
    capability = _pytorch_kernels.other_gpu(query)
    if target is not None and not internal.forced_backend():
        capability = internal.TARGETS[target].capability
    if capability is None or capability == _pytorch_kernels.HOPPER:
        return dataclasses.replace(ours, function=name)
    q, k, v = _cast_by_autocast(query, key, value)
    reason = _pytorch_declines(capability, q, k, v, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    if reason is None and target is None and not _pytorch_kernels.is_usable(q, k, v, dropout_p, is_bias or is_causal):
        reason = internal.gpu_kernels.SWITCHED_OFF
    if reason is not None:
        return internal.Explanation(name, ours.backend, f"{ours}\nPyTorch's function declined: {reason}")
    kernel = "memory-efficient attention" if q.dtype == torch.float32 else "flash attention, or cuDNN's if it prefers"
    lines = "back end: torch", f"kernel: PyTorch's {kernel}"
    reason = "triton is slower than PyTorch's kernel on this GPU"
    return internal.Explanation(name, "torch", "\n".join((*lines, reason)), reason)


internal.DROP_INS[scaled_dot_product_attention] = _explain


def _attend_shards(tensors: dict[str, Any], attn_mask: Any, enable_gqa: bool, options: dict[str, Any]) -> Tensor:
    """Run `DTensor`s, `[B, H, S, D]` each, as this rank's sequences and heads."""
    for name, tensor in tensors.items():
        if checks.is_dtensor(tensor) and tensor.dim() != 4:
            raise ValueError(f"{name} has shape {list(tensor.shape)}; a DTensor must be [batch, heads, length, dim]")
    axes = internal.PER_SCORE
    sharding = internal.Sharding("query", tensors["query"], axes)
    local = {name: sharding.operand(name, x, axes._replace(grouped=enable_gqa)) for name, x in tensors.items()}
    if not isinstance(attn_mask, CausalBias):
        attn_mask = sharding.local("attn_mask", attn_mask, axes)
    if checks.check_number("dropout_p", options["dropout_p"], 0, 1) > 0:
        options["dropout_seed"] = sharding.seed(local["query"].device)
    out: Tensor = sharding.result(_attend_strided(local, attn_mask, enable_gqa, options), axes)
    return out


def broadcast_operands(
    tensors: dict[str, Tensor], attn_mask: Tensor | None, enable_gqa: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, tuple[int, ...]]:
    """Check query, key, value and a mask, and return them with the output's leading dimensions.

    Each comes back as `[*batch, heads, rows, columns]`, with one batch dimension or more. The mask is not expanded.
    """
    query, key, value = tensors.values()
    leading = _check_tensors(tensors, enable_gqa)
    if attn_mask is not None:
        checks.check_tensor("attn_mask", attn_mask, (torch.bool, *FLOAT_DTYPES), query.device)
        scores = *leading, query.shape[-2], key.shape[-2]
        checks.check_broadcast("attn_mask", attn_mask, "[..., queries, keys]", scores)

    rank = max(len(leading), 2) + 2
    *batch, heads = (1,) * (rank - 2 - len(leading)) + leading
    q, k, v = (_with_rank(tensor, rank) for tensor in (query, key, value))
    mask = None if attn_mask is None else _with_rank(_autocast(attn_mask), rank)
    kv_heads = _common_multiple(k.shape[-3], v.shape[-3])
    return _broadcast(q, batch, heads), _broadcast(k, batch, kv_heads), _broadcast(v, batch, kv_heads), mask, leading


def mask_keyword(mask: Tensor | None) -> dict[str, Any]:
    """Return a boolean or additive mask under the name that `attention` has for it."""
    return {} if mask is None else {"mask" if mask.dtype == torch.bool else "bias": mask}


def _attend_strided(
    tensors: dict[str, Tensor], attn_mask: Tensor | None, enable_gqa: bool, options: dict[str, Any]
) -> Tensor:
    q, k, v, mask, leading = broadcast_operands(
        tensors, None if isinstance(attn_mask, CausalBias) else attn_mask, enable_gqa
    )
    *batch, heads, queries, _ = q.shape
    options["q_offset"] = 0
    if isinstance(attn_mask, CausalBias):
        options |= {"causal": True, "q_offset": _offset_of(attn_mask, options["causal"], queries, k.shape[-2])}
    if heads == 0 or (mask is None and heads_can_be_sequences(q, k, v)):
        q, k, v = (_broadcast(tensor, batch, heads).unsqueeze(-3) for tensor in (q, k, v))
        mask = None if mask is None else mask.unsqueeze(-3)
    out = _attend(q, k, v, mask, options)
    if out.dim() != len(leading) + 2:
        out = out.view(*leading, *out.shape[-2:])
    return out.contiguous() if _has_heads_first(q) else out


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: dict[str, Any]) -> Tensor:
    batch = q.shape[:-3]
    if len(batch) == 1:
        options = options | mask_keyword(mask)
        function: Any = internal.attention_with_seed if "dropout_seed" in options else attention
        out: Tensor = function(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), **options)
        return out.transpose(1, 2)

    if mask is not None and any(size != 1 for size in mask.shape[:-3]):
        expanded = mask.expand(*batch, -1, -1, -1)
        if q.numel() and not _flattens(expanded, len(batch)):
            # One batch dimension would take a copy of the mask for every sequence, so the shortest is walked instead.
            dim = _shortest(batch)
            masks = [mask.squeeze(dim)] * batch[dim] if mask.shape[dim] == 1 else mask.unbind(dim)
            parts = zip(q.unbind(dim), k.unbind(dim), v.unbind(dim), masks, strict=True)
            outs = [_attend(*part, options).transpose(-3, -2) for part in parts]
            return torch.stack(outs, dim).transpose(-3, -2)
        mask = expanded
    mask = None if mask is None else mask.flatten(0, -4)
    return torch.unflatten(_attend(q.flatten(0, -4), k.flatten(0, -4), v.flatten(0, -4), mask, options), 0, batch)


def _autocast(mask: Tensor) -> Tensor:
    """PyTorch casts an additive mask too, so one that overflows hides its keys, and a whole row of it gives 0."""
    device = mask.device.type
    if mask.dtype in (torch.bool, torch.float64) or device == "meta" or not torch.is_autocast_enabled(device):
        return mask
    if not mask.requires_grad:  # what is expanded stays so
        mask = mask[tuple(slice(1 if stride == 0 else None) for stride in mask.stride())]
    return mask.to(torch.get_autocast_dtype(device))


def _shortest(sizes: torch.Size) -> int:
    """Find the dimension of least size above 1. The compiler cannot trace `min` over symbolic sizes with a key."""
    best = 0
    for dim, size in enumerate(sizes):
        if size != 1 and (sizes[best] == 1 or size < sizes[best]):
            best = dim
    return best


def _check_tensors(tensors: dict[str, Tensor], enable_gqa: bool) -> tuple[int, ...]:
    """Return the output's leading dimensions."""
    query, key, value = tensors.values()
    for name, tensor in tensors.items():
        checks.check_tensor(name, tensor, FLOAT_DTYPES, None if name == "query" else query.device)
        if tensor.dim() < 2:
            raise ValueError(f"{name} has shape {list(tensor.shape)}; it must be [..., length, head_dim]")
    if key.shape[-1] != query.shape[-1]:
        raise ValueError(f"key has head dim {key.shape[-1]}; it must have the query's, {query.shape[-1]}")
    if value.shape[-2] != key.shape[-2]:
        raise ValueError(f"value has length {value.shape[-2]}; it must have the key's, {key.shape[-2]}")

    rank = max(query.dim(), key.dim(), value.dim())
    shapes = [(1,) * (rank - tensor.dim()) + tuple(tensor.shape[:-2]) for tensor in tensors.values()]
    leading = list(shapes[0])
    for name, shape in (("key", shapes[1]), ("value", shapes[2])):
        for dim, size in enumerate(shape):
            is_heads = dim == rank - 3
            if size == leading[dim] or size == 1:
                continue
            if is_heads and enable_gqa:
                if size == 0 or leading[dim] % size or leading[dim] == 0:
                    raise ValueError(f"query has {leading[dim]} heads and {name} has {size}; {name}'s must divide them")
            elif leading[dim] == 1:
                leading[dim] = size
            else:
                raise ValueError(
                    f"query, key and value have shapes {list(query.shape)}, {list(key.shape)} and {list(value.shape)}; "
                    f"all but their last two sizes must broadcast{', unless enable_gqa is True' if is_heads else ''}"
                )
    return tuple(leading)


def _offset_of(bias: CausalBias, is_causal: bool, queries: int, keys: int) -> int | None:
    if is_causal:
        raise ValueError("is_causal is True; with a causal bias for attn_mask it must be False")
    if (bias.seq_len_q, bias.seq_len_kv) != (queries, keys):
        raise ValueError(
            f"attn_mask is a causal bias for {bias.seq_len_q} queries and {bias.seq_len_kv} keys; "
            f"it must be for {queries} and {keys}"
        )
    return 0 if bias.variant == CausalVariant.UPPER_LEFT else None


def _with_rank(tensor: Tensor, rank: int) -> Tensor:
    return tensor if tensor.dim() == rank else tensor[(None,) * (rank - tensor.dim())]


def _common_multiple(first: int, second: int) -> int:
    return first if first == second else math.lcm(int(first), int(second))


def _broadcast(tensor: Tensor, batch: list[int], heads: int) -> Tensor:
    if tensor.shape[-3] != heads and tensor.shape[-3] != 1:  # key and value have different groups
        tensor = tensor.repeat_interleave(heads // tensor.shape[-3], -3)
    return tensor if tensor.shape[:-2] == (*batch, heads) else tensor.expand(*batch, heads, -1, -1)


def _attend_jagged(tensors: dict[str, Any], attn_mask: object, enable_gqa: bool, options: dict[str, Any]) -> Tensor:
    """Run jagged nested tensors as packed sequences. `tensors` has query, key and value, `[B, H, ragged, D]` each."""
    if attn_mask is not None:
        raise ValueError("attn_mask is given; with nested tensors it must be None")
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor) or tensor.layout != torch.jagged:
            raise TypeError(
                f"{name} is not a nested tensor with layout=torch.jagged; if any of query, key and value is nested, "
                "all must be such tensors"
            )
    for name, tensor in tensors.items():
        if tensor.dim() != 4 or torch_compat.ragged_dim(tensor) != 2:
            raise ValueError(f"{name} has shape {list(tensor.shape)}; it must be [batch, heads, ragged, head_dim]")
        if tensor.lengths() is not None:
            raise ValueError(f"{name} is a nested tensor with gaps between its sequences; pass {name}.contiguous()")
    query, key, value = tensors.values()
    if key.shape[:3] != value.shape[:3]:
        raise ValueError("value must have the batch size and heads of key, and the same tensor of offsets")
    if not enable_gqa and key.shape[1] not in (1, query.shape[1]):
        raise ValueError(f"query has {query.shape[1]} heads and key has {key.shape[1]}; that needs enable_gqa=True")

    q, k, v = (tensor.transpose(1, 2).values() for tensor in (query, key, value))
    # A causal mask is bottom-right, as in the flash attention to which PyTorch sends jagged tensors on a GPU.
    out = varlen_attention(q, k, v, query.offsets(), key.offsets(), **options)
    # The same tensor of offsets gives the same ragged size, and the known bounds spare later operations a host sync.
    least, most = torch_compat.known_lengths(query)
    jagged = torch.nested.nested_tensor_from_jagged(out, query.offsets(), min_seqlen=least, max_seqlen=most)
    return jagged.transpose(1, 2)


def _flattens(tensor: Tensor, count: int) -> bool:
    """Return whether a view can make one dimension of the first `count`."""
    dims = [dim for dim in range(count) if tensor.shape[dim] != 1]
    return all(tensor.stride(outer) == tensor.stride(inner) * tensor.shape[inner] for outer, inner in pairwise(dims))


def _has_heads_first(tensor: Tensor) -> bool:
    """Return whether `[..., H, S, D]` has that order in memory, and not Headlong's, `[..., S, H, D]`."""
    return tensor.shape[-3] > 1 and tensor.shape[-2] > 1 and tensor.stride(-3) > tensor.stride(-2)


def heads_can_be_sequences(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Return whether each head can pass for a sequence with one head, so that results come in the query's order."""
    return _has_heads_first(query) and all(
        tensor.shape[:-2] == query.shape[:-2] and _flattens(tensor, tensor.dim() - 2) for tensor in (query, key, value)
    )
