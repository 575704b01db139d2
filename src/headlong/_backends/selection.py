"""Which back end serves a call: the first that accepts it, or the one that `use_backend` forces."""

import functools
import importlib
import threading
import warnings
from collections.abc import Callable, Iterable
from typing import Any, Literal, Protocol, cast

import torch
from torch import Tensor

from headlong._backends import targets
from headlong._core import torch_compat
from headlong._core.calls import Gradients, Plan, Repeat

BACKENDS = ("cuda", "triton", "torch")
OPERATIONS = (
    *("forward", "backward", "paged", "step", "sparse", "sparse_backward"),
    *("store", "rotate", "rotate_backward", "merge", "quantize"),
)


class Call(Protocol):
    """A `Spec`, or one of the records in `_core.calls` and `_core.sparse`."""

    @property
    def backend(self) -> str | None: ...
    @property
    def device(self) -> torch.device: ...


class CompileError(RuntimeError):
    """A kernel could be neither found nor compiled. Raised before any launch of its call."""


class Operation(Protocol):
    """One module of one back end, such as `cuda.forward`."""

    def decline(self, call: Any) -> str | None:
        """Say why this back end cannot serve the call, or return None."""

    def plan(self, call: Any) -> Plan:
        """Say how an accepted call would run, and compile and launch nothing."""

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
    return None if torch.compiler.is_compiling() else torch_compat.borrow(_LENT)


def _choose(name: str | None) -> None:
    _thread.backend = name
    # Any other thread could deadlock as it ends, when PyTorch takes the GIL to free what it holds.
    if not torch.compiler.is_compiling() and threading.current_thread() is threading.main_thread():
        torch_compat.lend(_LENT, BACKENDS[BACKENDS.index(name)] if name else None)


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


class Choice:
    """The first of `backends` that accepts a call, and why each before it declined."""

    def __init__(self, operation: str, call: Call, backends: Iterable[str | None], declined: dict[str, str]) -> None:
        self.operation, self.declined = operation, declined
        for backend in filter(None, backends):
            module = _load(backend, operation)
            if isinstance(module, str):
                declined[backend] = module
            elif (reason := module.decline(call) or _toolchain_fault(backend, call)) is not None:
                declined[backend] = reason
            else:
                self.backend, self.module = backend, module
                if backend == "triton" and call.backend is None and operation in ("forward", "backward"):
                    self._hand_off(call)
                return
        name, reason = declined.popitem()
        raise ValueError(f"the {name!r} back end cannot serve this call: {reason}. Without use_backend, another will")

    def _hand_off(self, call: Call) -> None:
        """Take PyTorch's fused GPU kernel instead, if that is faster."""
        if _needs_gpu(call.device) and targets.assumed.get() is None:
            return
        if (other := _hand_off().candidate(self.operation, call.device)) is None:
            return
        if (reason := other.decline(call)) is not None:
            self.declined["PyTorch's kernel"] = reason
        else:
            self.declined["triton"] = "PyTorch's kernel is faster on this GPU"
            self.backend, self.module = "torch", other

    def run(self, call: Call, *outputs: Tensor | Gradients | None) -> Repeat | None:
        """A kernel that will not compile shows only here: one in the disk cache must not wait for NVRTC to load."""
        try:
            repeat = self.module.run(call, *outputs)
        except CompileError as error:
            reason = str(error)
        else:
            for observe in tuple(observers):
                observe(self, call)
            return repeat
        other = Choice(self.operation, call, () if call.backend else BACKENDS[1:], {"cuda": reason})
        _warn_once(reason)
        return other.run(call, *outputs)


# Each is told of every call that has run, on any thread. While there are any, no call comes from the launch cache.
observers: list[Callable[[Choice, Any], None]] = []


def select(operation: str, call: Call) -> Choice:
    if call.backend is not None:
        return Choice(operation, call, (call.backend,), {})
    if (reason := _needs_gpu(call.device)) is not None and targets.assumed.get() is None:
        # Spares a CPU program the import of Triton, and keeps it out of Triton's interpreter.
        return Choice(operation, call, BACKENDS[-1:], {"cuda": reason, "triton": reason})
    return Choice(operation, call, BACKENDS, {})


def capability(device: torch.device) -> int:
    """Return the compute capability that kernels are chosen for, or 0 where `cuda` has none, as on an AMD GPU."""
    return _registry().capability(device) or 0


@functools.cache
def _registry() -> Any:
    return importlib.import_module("headlong._backends.cuda.registry")


@functools.cache
def _compiler() -> Any:
    return importlib.import_module("headlong._backends.cuda.jit.compiler")


@functools.cache
def _hand_off() -> Any:
    return importlib.import_module("headlong._backends.hand_off")


def _toolchain_fault(backend: str, call: Call) -> str | None:
    if backend != "cuda" or targets.assumed.get() is not None:
        return None
    if (reason := _compiler().evident_fault()) is not None and call.backend is None:
        _warn_once(reason)
    return cast(str | None, reason)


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
    """Return the module, or why it is missing. Triton comes only with some builds of PyTorch."""
    try:
        return cast(Operation, importlib.import_module(f"headlong._backends.{backend}.{operation}"))
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != "triton":
            raise
        return f"it needs the module {error.name}, which is not installed"


@functools.cache
def _needs_gpu(device: torch.device) -> str | None:
    return None if device.type == "cuda" else f"it needs a GPU, and the tensors are on {device}"
