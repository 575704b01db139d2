"""A call's launches, with their addresses left open so that a later call of the same signature can repeat them.

A launcher may also say how a launch follows the first size of the call's tokens and its batch size. All that it leaves
out must then be the same for all sizes of one `size_class`.
"""

import contextlib
import ctypes
import functools
import struct
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from ctypes import byref, c_char_p, c_void_p
from typing import Any, NamedTuple

import torch
from torch import Tensor

from headlong._backends import targets
from headlong._backends.cuda import registry
from headlong._backends.cuda.jit import compiler, structs
from headlong._backends.cuda.jit.counters import COUNTERS, counters_address
from headlong._backends.cuda.jit.driver import (
    allocate,
    check,
    current_context,
    lasting_set_up,
    library,
    primary_context,
)
from headlong._backends.cuda.jit.source import Source
from headlong._backends.cuda.jit.tensor_maps import View, tensor_map
from headlong._core.calls import Repeat
from headlong._core.torch_compat import current_stream

_MAX_DYNAMIC_SHARED_BYTES = 8  # a CUfunction_attribute
_PROGRAMMATIC_STREAM_SERIALIZATION = 6  # a CUlaunchAttributeID

# CUlaunchConfig: grid, block, shared bytes, stream, attributes and their number.
_CONFIGURATION = struct.Struct("3I 3I I P P I 0P")

# A CUlaunchAttribute that lets a kernel start before the one ahead of it has ended: see `pdl_wait`.
_PDL = (ctypes.c_uint64 * 9)(_PROGRAMMATIC_STREAM_SERIALIZATION, 1)
_PDL_ADDRESS = ctypes.addressof(_PDL)

_COUNTERS, _SCRATCH = -2, -1  # their places among a run's addresses; the temporaries come before them, last first

Formula = Callable[[int, int], Any]  # of those two sizes

_wanted: ContextVar[set[Source] | None] = ContextVar("wanted", default=None)


class Mapped(NamedTuple):
    """Stands for a tensor map."""

    view: View
    tensor: Tensor
    formula: Formula | None = None  # for the view


class Counters(NamedTuple):
    """Stands for the address of the stream's counters, from number `start` on."""

    start: int = 0


class Scratch(NamedTuple):
    """Stands for the address of `size` bytes, `start` bytes into the memory that is allocated for each run."""

    size: int
    start: int = 0

    def then(self, size: int) -> "Scratch":
        """Return the bytes after these, from a whole cache line on."""
        return Scratch(size, -(-(self.start + self.size) // 128) * 128)


class _Launch:
    def __init__(self, function: c_void_p, source: Source, grid: tuple[int, int], arguments: bytearray) -> None:
        self.function, self.source, self.grid, self.arguments = function, source, grid, arguments
        # A field's offset, which address it takes, and the map to make of that or else the bytes to add to it.
        self.gaps: list[tuple[int, int, View | int]] = []
        self.formulas: Mapping[str, Formula] = {}
        self.view_formulas: list[tuple[int, Formula]] = []  # by the index of the gap

    def resized(self, rows: int, batch: int) -> "_Launch":
        launch = _Launch(self.function, self.source, self.grid, self.arguments.copy())
        for path, formula in self.formulas.items():
            if path == "grid":
                launch.grid = formula(rows, batch)
            else:
                code, offset = structs.locate(self.source.path, path)
                struct.pack_into(code, launch.arguments, offset, formula(rows, batch))
        launch.gaps = self.gaps.copy()
        for index, formula in self.view_formulas:
            offset, place, _ = self.gaps[index]
            launch.gaps[index] = offset, place, formula(rows, batch)
        return launch

    def bind(self, stream: int, addresses: tuple[int, ...]) -> Callable[[], int]:
        """Make a launch that any thread may repeat, in the stream's context. It returns the driver's status."""
        arguments, source = self.arguments.copy(), self.source
        for offset, place, how in self.gaps:
            if isinstance(how, int):
                struct.pack_into("Q", arguments, offset, addresses[place] + how)
            else:
                struct.pack_into("128s", arguments, offset, tensor_map(how, addresses[place]))
        shape = *self.grid, 1, source.threads, 1, 1, source.shared_bytes
        configuration = _CONFIGURATION.pack(*shape, stream, _PDL_ADDRESS, 1)
        parameters = byref(c_char_p(bytes(arguments)))  # which keeps the bytes alive
        return functools.partial(library().cuLaunchKernelEx, configuration, self.function, parameters, None)


# PyTorch's allocator gives a loop the same addresses on every pass.
_bound = functools.lru_cache(maxsize=1024)(_Launch.bind)


class Program:
    def __init__(self, device: torch.device) -> None:
        self.device, self._index, self.target = device, device.index, registry.target(device)
        self._launches: list[_Launch] = []
        self._tensors: list[Tensor] = []
        self._counts, self._scratch_bytes = False, 0
        self._temporaries: list[Tensor] = []
        self._temporary_bytes: list[Formula] = []

    def temporary(self, tensor: Tensor, size: Formula) -> Tensor:
        """Mark a new tensor that passes from one launch to the next. A repeat allocates `size` bytes in its place."""
        self._temporaries.append(tensor)
        self._temporary_bytes.append(size)
        return tensor

    def add(
        self, source: Source, grid: tuple[int, int], formulas: Mapping[str, Formula] = {}, /, **arguments: Any
    ) -> None:
        """Load the kernel, and pack its `Arguments` as `structs.Type.pack` does. A tensor stands for its address.

        `formulas` are for "grid", and for numbers in the arguments by their dotted names.
        """
        if (wanted := _wanted.get()) is not None:
            wanted.add(source)
        function = loaded(source, self.target.architecture, self._index) if wanted is None else c_void_p()
        kind = structs.arguments_of(source)
        launch = _Launch(function, source, grid, bytearray(kind.size))
        launch.formulas = formulas
        addresses: list[tuple[int, Any]] = []
        kind.pack(arguments, launch.arguments, 0, addresses)
        for offset, field in addresses:
            if type(field) is Counters:
                launch.gaps.append((offset, _COUNTERS, 4 * field.start))
                self._counts = True
            elif type(field) is Scratch:
                launch.gaps.append((offset, _SCRATCH, field.start))
                self._scratch_bytes = max(self._scratch_bytes, field.start + field.size)
            elif type(field) is Mapped:
                if field.formula is not None:
                    launch.view_formulas.append((len(launch.gaps), field.formula))
                launch.gaps.append((offset, self._place(field.tensor), field.view))
            else:
                launch.gaps.append((offset, self._place(field), 0))
        self._launches.append(launch)

    def _place(self, tensor: Tensor) -> int:
        for number, temporary in enumerate(self._temporaries):
            if tensor is temporary:
                return _COUNTERS - 1 - number
        self._tensors.append(tensor)
        return len(self._tensors) - 1

    def run(self, resizable: bool = False) -> Repeat:
        """Launch with the tensors that were added, and let go of them. If `resizable`, the formulas are complete."""
        tensors, temporaries, self._tensors, self._temporaries = self._tensors, self._temporaries[::-1], [], []
        if _wanted.get() is None:
            self._launch(self._launches, [], tuple([tensor.data_ptr() for tensor in tensors + temporaries]))
        launch = functools.partial(self._launch, self._launches, [tensor.nbytes for tensor in temporaries])
        return Repeat(tensors, launch, self._resized if resizable else None)

    def _resized(self, rows: int, batch: int) -> Callable[[tuple[int, ...]], None]:
        launches = [launch.resized(rows, batch) for launch in self._launches]
        return functools.partial(self._launch, launches, [size(rows, batch) for size in self._temporary_bytes[::-1]])

    def _launch(self, launches: list[_Launch], temporary_bytes: list[int], addresses: tuple[int, ...]) -> None:
        if temporary_bytes:
            temporaries = [torch.empty(size, dtype=torch.uint8, device=self.device) for size in temporary_bytes]
            addresses += tuple([tensor.data_ptr() for tensor in temporaries])
        size = self._scratch_bytes
        scratch = torch.empty(size, dtype=torch.uint8, device=self.device) if size else None
        start = 0 if scratch is None else scratch.data_ptr()
        if (context := current_context(self._index)) is not None:
            return self._launch_in(context, launches, addresses, start)
        with primary_context(self._index) as context:
            return self._launch_in(context, launches, addresses, start)

    def _launch_in(self, context: int, launches: list[_Launch], addresses: tuple[int, ...], scratch: int) -> None:
        stream = current_stream(self._index)
        try:
            counters = counters_address(self._index, context, stream) if self._counts else 0
        except torch.OutOfMemoryError:  # PyTorch's pools may still have room. Clearing these costs one more launch.
            own = torch.zeros(COUNTERS, dtype=torch.int32, device=self.device)
            counters = own.data_ptr()
        addresses += counters, scratch
        for launch in launches:
            if status := _bound(launch, stream, addresses)():
                check(status)


@functools.cache
def loaded(source: Source, architecture: str, device: int) -> c_void_p:
    """Return the kernel's function. It is never unloaded, so a captured graph stays valid."""
    cubin = compiler.cubin(source, architecture)
    module = allocate(device, library().cuModuleLoadData, cubin)
    function = allocate(device, library().cuModuleGetFunction, module, f"headlong_{source.stem}".encode())  # loads it
    with lasting_set_up(device):
        check(library().cuFuncSetAttribute(function, _MAX_DYNAMIC_SHARED_BYTES, source.shared_bytes))
    return function


@contextlib.contextmanager
def dry_run(target: str = "sm_90") -> Iterator[set[Source]]:
    """Inside, the back end takes CPU tensors as if they were on that GPU. It adds each kernel that it would launch to
    the set, and leaves the outputs uninitialised."""
    sources: set[Source] = set()
    token = _wanted.set(sources)
    try:
        with targets.assuming(targets.named(target)):
            yield sources
    finally:
        _wanted.reset(token)
