"""`explain`: what a call would do, without doing it."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from headlong._backends.selection import select
from headlong._core.cache_calls import StoreCall
from headlong._core.calls import Plan
from headlong._core.limits import FP8_DTYPES
from headlong._core.quantized import Quantized
from headlong._ops import collisions, paged, scales, step
from headlong._ops.attention import attention, varlen_attention
from headlong._ops.backward import attention_backward, describe_backward
from headlong._ops.describe import describe_attention
from headlong._ops.library import has_address
from headlong._ops.merge import describe_merge, merge_states
from headlong._ops.overlap import overlap
from headlong._ops.quantize import describe_quantize, quantize
from headlong._ops.rotate import describe_rotate, qk_norm_rope
from headlong._ops.store import describe_store, store_kv

# Each function's operation, what describes its calls, and the arguments that may be cast.
_FUNCTIONS: dict[Callable[..., Any], tuple[str, Callable[..., Any], str]] = {
    attention: ("forward", describe_attention, "qkv"),
    varlen_attention: ("forward", describe_attention, "qkv"),
    attention_backward: ("backward", describe_backward, "qkv"),
    merge_states: ("merge", describe_merge, ""),
    paged.paged_attention: ("paged", paged.describe_paged, "q"),
    step.attention_step: ("step", step.describe_step, "qkv"),
    qk_norm_rope: ("rotate", describe_rotate, "qk"),
    store_kv: ("store", describe_store, "kv"),
    quantize: ("quantize", describe_quantize, ""),
}
_WRITES_DIRECTLY: dict[str, Callable[..., bool]] = {"paged": paged.writes_directly, "step": step.writes_directly}
_NO_PAIRS = Plan("none, since no query meets a key", "none")


@dataclass(frozen=True, repr=False)
class Explanation:
    """`backend` is "cuda", "triton" or "torch". Print the object for the rest, whose wording may change."""

    backend: str
    _text: str

    def __repr__(self) -> str:
        return self._text


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Say how `function(*args, **kwargs)` would run: the back end, its kernel and tiles, any copy that it would
    make, and why each faster back end declined. Compiles and runs nothing, but refuses bad arguments as the call would.
    """
    if not any(function is known for known in _FUNCTIONS):
        names = ", ".join(f"headlong.{known.__name__}" for known in _FUNCTIONS)
        raise TypeError(
            f"function is {getattr(function, '__name__', type(function).__name__)}; it must be one of {names}"
        )
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    arguments = bound.arguments
    operation, describe, castable = _FUNCTIONS[function]
    stand_in = _StandIn()
    with torch.set_grad_enabled(torch.is_grad_enabled() and operation != "backward"):
        call = describe(arguments, stand_in) if castable else describe(arguments)
    if operation == "rotate" and arguments["norm"] is None and arguments["rope"] is None:
        return Explanation("torch", "back end: torch\nkernel: none, since there is neither a norm nor a rope")
    if operation == "quantize" and not call.x.numel():
        return Explanation("torch", "back end: torch\nkernel: none, since x is empty")
    backend, module, declined = select(operation, call)
    cast = [name for name in castable if id(arguments[name]) in stand_in.originals]
    dequantised = any(scales.data_of(arguments[name]).dtype in FP8_DTYPES for name in cast)
    copies = [f"{name}, {'to fp32, since a new token is FP8' if dequantised else 'cast by autocast'}" for name in cast]
    for name in ("dout", "out", "dlse") if operation == "backward" else ():
        if (tensor := getattr(call, name)) is not arguments[name]:
            copies.append(f"{name}, cast to {tensor.dtype}")
    if operation in ("store", "step"):
        copies += _check_writes(call)
    plan = _NO_PAIRS if operation == "backward" and not call.has_pairs else module.plan(call)
    copies += plan.copies
    writes_directly = _WRITES_DIRECTLY.get(operation)
    if writes_directly is not None and (out := arguments["out"]) is not None and not writes_directly(call, out):
        copies.append("out, through a temporary, since it is not contiguous, is misaligned or overlaps an input")
    lines = [
        f"back end: {backend}" + (" (forced by use_backend)" if call.backend else ""),
        f"kernel: {plan.kernel}",
        f"tiles: {plan.tiles}",
        f"copies: {'; '.join(copies) or 'none'}",
        *(f"{name} declined: {reason}" for name, reason in declined.items()),
    ]
    return Explanation(backend, "\n".join(lines))


def _check_writes(call: Any) -> list[str]:
    """Refuses caches that collide, and lists the tokens that are copied because they lie in one."""
    tokens = {"k": call.k, "v": call.v}
    if isinstance(call, StoreCall):
        caches = call.k_cache, call.v_cache
    else:
        caches, tokens = (call.paged.k, call.paged.v), {"q": call.paged.q} | tokens
    if not all(map(has_address, (*caches, *tokens.values()))):
        return []
    collisions.check_caches(call)
    return [f"{name}, since it overlaps a cache" for name, x in tokens.items() if any(overlap(x, y) for y in caches)]


class _StandIn:
    """Gives a tensor laid out as the cast one would be, made with no launch."""

    def __init__(self) -> None:
        self.originals: set[int] = set()

    def __call__(self, value: Tensor | Quantized, dtype: torch.dtype, offsets: Tensor | None = None) -> Tensor:
        tensor = scales.data_of(value)
        if tensor.dtype == dtype:
            return tensor
        self.originals.add(id(value))
        return torch.empty_like(tensor, dtype=dtype)
