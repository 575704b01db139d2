"""`explain`: what a call would do, without doing it."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from headlong._backends.selection import select
from headlong._core.calls import AttentionCall, MergeCall
from headlong._ops.attention import attention, varlen_attention
from headlong._ops.describe import autocast_dtype, describe_attention
from headlong._ops.merge import describe_merge, merge_states

_OPERATIONS: dict[Callable[..., Any], tuple[str, Callable[[Mapping[str, Any]], AttentionCall | MergeCall]]] = {
    attention: ("forward", describe_attention),
    varlen_attention: ("forward", describe_attention),
    merge_states: ("merge", describe_merge),
}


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
    if not any(function is known for known in _OPERATIONS):
        names = ", ".join(f"headlong.{known.__name__}" for known in _OPERATIONS)
        raise TypeError(
            f"function is {getattr(function, '__name__', type(function).__name__)}; it must be one of {names}"
        )
    operation, describe = _OPERATIONS[function]
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    call = describe(bound.arguments)

    casts: list[str] = []
    if isinstance(call, AttentionCall):
        dtype = autocast_dtype(call.q)
        casts = [name for name in "qkv" if getattr(call, name).dtype != dtype]
        stand_ins: dict[str, Any] = {name: torch.empty_like(getattr(call, name), dtype=dtype) for name in casts}
        call = call._replace(**stand_ins)

    backend, module, declined = select(operation, call)
    plan = module.plan(call)
    copies = [f"{name}, cast by autocast" for name in casts] + list(plan.copies)
    lines = [
        f"back end: {backend}" + (" (forced by use_backend)" if call.backend else ""),
        f"kernel: {plan.kernel}",
        f"tiles: {plan.tiles}",
        f"copies: {'; '.join(copies) or 'none'}",
        *(f"{name} declined: {reason}" for name, reason in declined.items()),
    ]
    return Explanation(backend, "\n".join(lines))
