"""`explain` and `record`: how one call would run, and how all those of a block did."""

import inspect
import io
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from headlong._backends import selection, targets
from headlong._core.calls import BackwardCall, Plan, StepCall, StoreCall
from headlong._core.limits import FP8_DTYPES
from headlong._core.records import Quantized, data_of
from headlong._core.sparse import SparseBackwardCall
from headlong._ops import collisions, paged, queries, sparse, step
from headlong._ops.attention import (
    attention,
    attention_backward,
    describe_attention,
    describe_backward,
    varlen_attention,
)
from headlong._ops.merge import describe_merge, merge_states
from headlong._ops.norm_rope import describe_rotate, qk_norm_rope
from headlong._ops.out import writes_directly
from headlong._ops.overlap import has_address, overlap
from headlong._ops.quantize import describe_quantize, quantize
from headlong._ops.store import describe_store, store_kv

# Each function's operation, what describes its calls, and the arguments that may be cast.
_FUNCTIONS: dict[Callable[..., Any], tuple[str, Callable[..., Any], str]] = {
    attention: ("forward", describe_attention, "qkv"),
    varlen_attention: ("forward", describe_attention, "qkv"),
    attention_backward: ("backward", describe_backward, "qkv"),
    merge_states: ("merge", describe_merge, ""),
    paged.paged_attention: ("paged", paged.describe_paged, "q"),
    step.attention_step: ("step", step.describe_step, "qkv"),
    sparse.sparse_attention: ("sparse", sparse.describe_sparse, "qkv"),
    qk_norm_rope: ("rotate", describe_rotate, "qk"),
    store_kv: ("store", describe_store, "kv"),
    quantize: ("quantize", describe_quantize, ""),
}
_NAMES = {entry[0]: function.__name__ for function, entry in reversed(_FUNCTIONS.items())}
_NAMES |= {"rotate_backward": "qk_norm_rope_backward", "sparse_backward": "sparse_attention_backward"}
_WRITES_DIRECTLY: dict[str, Any] = {"step": step.step_writes_directly, "sparse": sparse.writes_directly}
_NO_PAIRS = Plan("none, since no query meets a key", "none")


@dataclass(frozen=True, repr=False)
class Explanation:
    """How a call runs. Print it for the kernel, the copies and the reasons, whose wording may change.

    Attributes:
        function: The name of the public function, or of its backward pass.
        backend: "cuda", "triton" or "torch".
    """

    function: str
    backend: str
    _text: str
    _reasons: str = ""  # for not taking a faster back end

    def __repr__(self) -> str:
        return self._text


# Functions of the integrations that may not use a back end. Each is explained from a target and its arguments.
DROP_INS: dict[Callable[..., Any], Callable[..., Explanation]] = {}


class Recording(list[Explanation]):
    """Prints as a table that counts the calls by function, back end and reasons."""

    def __repr__(self) -> str:
        from rich.console import Console  # slow to import
        from rich.table import Table

        table = Table("Calls", "Function", "Back end", "Why no faster back end", box=None, pad_edge=False)
        for row, count in Counter((each.function, each.backend, each._reasons) for each in self).items():
            table.add_row(str(count), *row)
        text = io.StringIO()
        Console(file=text, width=120, color_system=None, markup=False, emoji=False, force_jupyter=False).print(table)
        return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def explain(function: Callable[..., Any], /, *args: Any, target: str | None = None, **kwargs: Any) -> Explanation:
    """Say how `function(*args, **kwargs)` would run: the back end, its kernel and tiles, any copy that it would
    make, and why each faster back end declined. Compiles and runs nothing, but refuses bad arguments as the call would.

    With a `target` such as "sm_90", it answers for a GPU of that architecture, wherever the tensors are.
    """
    if not any(function is known for known in (*_FUNCTIONS, *DROP_INS)):
        names = ", ".join(f"headlong.{known.__name__}" for known in _FUNCTIONS)
        raise TypeError(
            f"function is {getattr(function, '__name__', type(function).__name__)}; it must be one of {names}"
        )
    gpu, name = targets.named(target), function.__name__
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    arguments = bound.arguments
    if function in DROP_INS:
        return DROP_INS[function](target, **arguments)
    operation, describe, castable = _FUNCTIONS[function]
    stand_in = _StandIn()
    with torch.set_grad_enabled(torch.is_grad_enabled() and operation != "backward"):
        call = describe(arguments, stand_in) if castable else describe(arguments)
    if operation == "sparse":
        call = sparse.as_pools(call, stand_in)
    if operation == "rotate" and arguments["norm"] is None and arguments["rope"] is None:
        return Explanation(name, "torch", "back end: torch\nkernel: none, since there is neither a norm nor a rope")
    if operation == "quantize" and not call.x.numel():
        return Explanation(name, "torch", "back end: torch\nkernel: none, since x is empty")
    parts = {each: arguments[each] if queries.is_pair(arguments[each]) else [arguments[each]] for each in castable}
    cast = [each for each in castable if any(id(part) in stand_in.originals for part in parts[each])]
    dequantised = any(data_of(parts[each][0]).dtype in FP8_DTYPES for each in cast)
    copies = [f"{each}, {'to fp32, since a new token is FP8' if dequantised else 'cast by autocast'}" for each in cast]
    for each in ("dout", "out", "dlse") if operation == "backward" else ():
        if (tensor := getattr(call, each)) is not arguments[each]:
            copies.append(f"{each}, cast to {tensor.dtype}")
    if operation in ("store", "step"):
        copies += _check_writes(call)
    out = None if operation == "backward" else arguments.get("out")
    if out is not None and not _WRITES_DIRECTLY.get(operation, writes_directly)(call, out):
        copies.append("out, through a temporary, since it is not contiguous, is misaligned or overlaps an input")
    with targets.assuming(gpu):
        return _explanation(name, selection.select(operation, call), call, copies)


class record:
    """`with record() as calls:` gives a list that gains an entry, like `explain`'s, for each call that runs inside.

    It sees every thread, and so backward passes, and calls from integrations and compiled functions. The replay of a
    CUDA graph makes no call. With a `target` such as "sm_90", the entries answer for a GPU of that architecture, while
    the calls run where their tensors are.
    """

    def __init__(self, target: str | None = None) -> None:
        self._target, self._gpu, self._calls = target, targets.named(target), Recording()

    def __enter__(self) -> Recording:
        _now(self._start)
        return self._calls

    def __exit__(self, *exception: object) -> None:
        _now(self._stop)

    def _start(self) -> None:
        _recorders.append(self)
        selection.observers.append(self._observe)

    def _stop(self) -> None:
        selection.observers.remove(self._observe)
        _recorders.remove(self)

    def _observe(self, choice: selection.Choice, call: Any) -> None:
        name = "varlen_attention" if choice.operation == "forward" and call.packed else _NAMES[choice.operation]
        with targets.assuming(self._gpu):
            if self._gpu is not None:
                choice = selection.Choice(choice.operation, call, (call.backend, *selection.BACKENDS), {})
            self._calls.append(_explanation(name, choice, call))


_recorders: list[record] = []  # whose blocks are open


def record_drop_in(function: Callable[..., Any], *arguments: Any) -> None:
    """List an eager call of one of the `DROP_INS` that goes to no back end."""
    for recorder in () if torch.compiler.is_compiling() else tuple(_recorders):
        recorder._calls.append(DROP_INS[function](recorder._target, *arguments))


def _now(change: Callable[[], None]) -> None:
    """Break a graph that is being traced, which would put off the change until after its calls had run."""
    if torch.compiler.is_compiling():
        torch.compiler.disable(change)()
    else:
        change()


def _explanation(name: str, choice: selection.Choice, call: Any, copies: Sequence[str] = ()) -> Explanation:
    idle = isinstance(call, (BackwardCall, SparseBackwardCall)) and not call.has_pairs
    plan = _NO_PAIRS if idle else choice.module.plan(call)
    forced = call.backend == choice.backend
    reasons = [f"{backend} declined: {reason}" for backend, reason in choice.declined.items()]
    lines = [
        f"back end: {choice.backend}" + " (forced by use_backend)" * forced,
        f"kernel: {plan.kernel}",
        f"tiles: {plan.tiles}",
        f"copies: {'; '.join((*copies, *plan.copies)) or 'none'}",
    ]
    summary = "forced by use_backend" if forced else "\n".join(reasons)
    return Explanation(name, choice.backend, "\n".join(lines + reasons), summary)


def _check_writes(call: StoreCall | StepCall) -> list[str]:
    """Refuse caches that collide, and list the tokens that are copied because they lie in one."""
    caches = collisions.cache_parts(call.cache, call.scales)
    tokens = ({"q": call.attention.q} if isinstance(call, StepCall) else {}) | {"k": call.k}
    tokens |= {} if call.v is None else {"v": call.v}
    if not all(map(has_address, (*caches, *tokens.values()))):
        return []
    collisions.check_caches(call)
    return [f"{name}, since it overlaps a cache" for name, x in tokens.items() if any(overlap(x, y) for y in caches)]


class _StandIn:
    """Gives a tensor laid out as the cast one would be, made with no launch."""

    def __init__(self) -> None:
        self.originals: set[int] = set()

    def __call__(self, value: Tensor | Quantized, dtype: torch.dtype, offsets: Tensor | None = None) -> Tensor:
        tensor = data_of(value)
        if tensor.dtype == dtype:
            return tensor
        self.originals.add(id(value))
        return torch.empty_like(tensor, dtype=dtype)
