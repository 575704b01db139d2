"""Which back end serves a call: the first that accepts it, or the one that `use_backend` forces."""

import ctypes
import functools
import importlib
import threading
import warnings
from typing import Any, Literal, Protocol, cast

import torch
from torch import Tensor

from headlong._core.backward_calls import BackwardCall, Gradients
from headlong._core.cache_calls import PagedCall, StoreCall
from headlong._core.calls import AttentionCall, MergeCall, Plan, QuantizeCall, Repeat
from headlong._core.step_calls import RotateBackwardCall, RotateCall, StepCall

BACKENDS = ("cuda", "triton", "torch")

Call = (
    AttentionCall | BackwardCall | MergeCall | PagedCall | StoreCall | RotateCall | RotateBackwardCall | StepCall
    | QuantizeCall
)  # fmt: skip


class Operation(Protocol):
    """One module of one back end, such as `cuda.forward`."""

    def decline(self, call: Any) -> str | None:
        """Why this back end cannot serve the call, or None if it can."""

    def plan(self, call: Any) -> Plan:
        """How an accepted call would run. Compiles and launches nothing."""

    def run(self, call: Any, *outputs: Tensor | Gradients | None) -> Repeat | None:
        """Fill `call.new_outputs()`, which are not empty. The LSE is None if the caller does not want it.

        A store has no outputs, and at least one token. A backward pass has at least one sequence, query and key.
        """


# Not a subclass with defaults, whose attributes `torch.compile` guards wrongly.
_thread = threading.local()
_thread.backend = None  # a missing attribute is slower to look up

# On a GPU, a checkpoint runs its calls again on a thread of autograd's. PyTorch lends that thread the state of the one
# that started the backward pass, so a thread that has made no choice of its own looks there.
_LENT, _NO_CHOICE = "headlong.backend", ""


def forced_backend() -> str | None:
    name: str | None = getattr(_thread, "backend", _NO_CHOICE)
    if name != _NO_CHOICE:
        return name
    if torch.compiler.is_compiling() or not torch._C._is_key_in_tls(_LENT):
        return None
    return cast(str | None, torch._C._get_obj_in_tls(_LENT))


def _choose(name: str | None) -> None:
    _thread.backend = name
    # Any other thread could deadlock as it ends, when PyTorch takes the GIL to free what it holds.
    if not torch.compiler.is_compiling() and threading.current_thread() is threading.main_thread():
        # PyTorch 2.11 takes over a reference that it was not given, and later frees the object under its owners. Where
        # that is mended, a spare reference to one of these few constants costs nothing.
        lent = BACKENDS[BACKENDS.index(name)] if name else None
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(lent))
        torch._C._stash_obj_in_tls(_LENT, lent)


class use_backend:
    """Force one back end for the calls that this thread makes inside a `with` block, and for their backward passes.

    A call that the back end cannot serve raises `ValueError` with the reason.
    """

    def __init__(self, name: Literal["cuda", "triton", "torch"]) -> None:
        if name not in BACKENDS:
            raise ValueError(f"name is {name!r}; the back ends are 'cuda', 'triton' and 'torch'")
        self._name = name

    def __enter__(self) -> None:
        # The outer choices live with the thread, so one object may be entered again, or from several threads.
        _thread.outer = (getattr(_thread, "backend", _NO_CHOICE), getattr(_thread, "outer", None))
        _choose(self._name)

    def __exit__(self, *exception: object) -> None:
        name, _thread.outer = _thread.outer
        _choose(name)


class _Compiled:
    """An operation of `cuda`, which passes a call on if its kernel can be neither found nor compiled.

    That shows only as the call runs, because a call whose kernel is in the disk cache must not wait for NVRTC to load.
    """

    def __init__(self, operation: str, module: Operation) -> None:
        from headlong._backends.cuda.runtime import toolchain

        self._operation, self._module, self._toolchain = operation, module, toolchain

    def decline(self, call: Call) -> str | None:
        if (reason := self._module.decline(call)) is not None:
            return reason
        if (reason := self._toolchain.evident_fault()) is not None and call.backend is None:
            _warn_once(reason)
        return reason

    def plan(self, call: Call) -> Plan:
        return self._module.plan(call)

    def run(self, call: Call, *outputs: Tensor | Gradients | None) -> Repeat | None:
        try:
            return self._module.run(call, *outputs)
        except self._toolchain.CompileError as error:
            reason = str(error)
        _, other, _ = _first(self._operation, call, () if call.backend else BACKENDS[1:], {"cuda": reason})
        _warn_once(reason)
        return other.run(call, *outputs)


_warned = threading.Lock()  # never released


def _warn_once(reason: str) -> None:
    if _warned.acquire(blocking=False):
        warnings.warn(
            f"Headlong's cuda back end cannot serve a call: {reason}. Such calls go to triton, which is slower. "
            "`headlong doctor` says how to mend this.",
            stacklevel=1,
        )


@functools.cache
def _load(backend: str, operation: str) -> Operation | str:
    """The module, or why it is missing. Triton comes only with some builds of PyTorch."""
    try:
        module = cast(Operation, importlib.import_module(f"headlong._backends.{backend}.{operation}"))
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != "triton":
            raise
        return f"it needs the module {error.name}, which is not installed"
    return _Compiled(operation, module) if backend == "cuda" else module


@functools.cache
def _needs_gpu(device: torch.device) -> str | None:
    return None if device.type == "cuda" else f"it needs a GPU, and the tensors are on {device}"


def select(operation: str, call: Call) -> tuple[str, Operation, dict[str, str]]:
    """The back end's name, its module, and why each faster back end declined."""
    if call.backend is not None:
        return _first(operation, call, (call.backend,), {})
    if (reason := _needs_gpu(call.device)) is not None:
        # Spares a CPU program the import of Triton, and keeps it out of Triton's interpreter.
        return _first(operation, call, BACKENDS[-1:], {"cuda": reason, "triton": reason})
    return _first(operation, call, BACKENDS, {})


def _first(
    operation: str, call: Call, names: tuple[str, ...], declined: dict[str, str]
) -> tuple[str, Operation, dict[str, str]]:
    for name in names:
        module = _load(name, operation)
        if isinstance(module, str):
            declined[name] = module
        elif (reason := module.decline(call)) is not None:
            declined[name] = reason
        else:
            return name, module, declined
    name, reason = declined.popitem()
    raise ValueError(f"the {name!r} back end cannot serve this call: {reason}. Without use_backend, another will")
