"""A call's launches, with their addresses left open so that a later call of the same signature can repeat them.

A launcher may also say how a launch follows the first size of the call's tokens and its batch size. All that it leaves
out must then be the same for all sizes of one `size_class`.
"""

import contextlib
import ctypes
import functools
import struct
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from ctypes import byref, c_char, c_void_p
from threading import get_ident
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
from headlong._backends.cuda.jit.tensor_maps import MAP_ALIGNMENT, View, encode, move
from headlong._core.calls import Repeat
from headlong._core.torch_compat import allocator, current_stream

_MAX_DYNAMIC_SHARED_BYTES = 8  # a CUfunction_attribute
_PROGRAMMATIC_STREAM_SERIALIZATION = 6  # a CUlaunchAttributeID

# CUlaunchConfig: grid, block, shared bytes, stream, attributes and their number.
_CONFIGURATION = struct.Struct("3I 3I I P P I 0P")

# A CUlaunchAttribute that lets a kernel start before the one ahead of it has ended: see `pdl_wait`.
_PDL = (ctypes.c_uint64 * 9)(_PROGRAMMATIC_STREAM_SERIALIZATION, 1)
_PDL_ADDRESS = ctypes.addressof(_PDL)

_COUNTERS, _SCRATCH = -2, -1  # their places among a run's addresses; the temporaries come before them, last first
_ALLOCATION_BYTES = 512  # PyTorch's alignment

Formula = Callable[[int, int], int]  # of those two sizes
Numbers = Callable[[int, int], tuple[int, int]]

_wanted: ContextVar[set[Source] | None] = ContextVar("wanted", default=None)


class Resizing(NamedTuple):
    """Where a launch takes the numbers of sequences and of rows, and its grid's width if that follows the two sizes."""

    field: str  # the dotted name of the first number in its arguments; the second comes next
    width: Formula | None = None


class Mapped(NamedTuple):
    """Stands for a tensor map."""

    view: View
    memory: "Tensor | Scratch"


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


class _Launch(NamedTuple):
    function: c_void_p
    source: Source
    grid: tuple[int, int]
    resizing: Resizing | None
    arguments: bytearray
    # The gaps in those: a field's index in 64-bit words, which address it takes, the bytes to add to that, and a view.
    pointers: list[tuple[int, int, int]]
    maps: list[tuple[int, int, int, View]]


@functools.lru_cache(maxsize=1024)
def _bound(program: "Program", stream: int, thread: int, exact: bool) -> Callable[[Sequence[int], Sequence[int]], None]:
    """Return what launches with these addresses and sizes in the stream's context.

    It fills in the same arguments each time, so it is one thread's. The driver copies them. The last two parameters
    only tell the entries apart.
    """
    pointers, maps = defaultdict[int, list[Any]](list), defaultdict[int, list[Any]](list)  # by their address's place
    calls, resizings = list[list[Any]](), []
    launch_kernel, has_pdl = library().cuLaunchKernelEx, program.target.capability >= 90
    memory = memoryview(bytearray(sum(len(launch.arguments) + MAP_ALIGNMENT for launch in program.launches)))
    end = 0
    for function, source, grid, resizing, arguments, own_pointers, own_maps in program.launches:
        base = ctypes.addressof(c_char.from_buffer(memory))
        start = end + -(base + end) % MAP_ALIGNMENT
        memory[start : (end := start + len(arguments))] = arguments
        words, parameters = memory[start:end].cast("Q"), byref(c_void_p(base + start))
        for index, place, more in own_pointers:
            pointers[place].append((words, index, more))
        for index, place, more, view in own_maps:
            maps[place].append((c_void_p(base + start + 8 * index), view, more))
        shape = *grid, 1, source.threads, 1, 1, source.shared_bytes
        calls.append([_CONFIGURATION.pack(*shape, stream, _PDL_ADDRESS, has_pdl), function, parameters])
        if resizing:
            resizings.append((*structs.locate_pair(source.path, resizing.field), words, resizing.width, calls[-1]))
    gaps = [(place, pointers[place], maps[place]) for place in pointers.keys() | maps.keys()]
    filled: Sequence[int] = ()  # the addresses that the arguments hold
    sized: Sequence[int] = ()  # and the sizes, in a resized run

    def run(addresses: Sequence[int], sizes: Sequence[int]) -> None:
        nonlocal filled, sized
        if addresses != filled:
            earlier, filled = filled, ()  # in case a map fails
            for place, own_pointers, own_maps in gaps:
                address = addresses[place]
                if not earlier or address != earlier[place]:
                    for words, index, more in own_pointers:
                        words[index] = address + more
                    for field, view, more in own_maps:
                        (move if earlier else encode)(field, view, address + more)
            filled = addresses
        if sizes != sized:
            (rows, batch, first, second), sized = sizes, ()  # in case of an interruption
            for write, offset, words, width, call in resizings:
                write(words, offset, first, second)
                if width is not None:
                    call[0] = struct.pack("I", width(rows, batch)) + call[0][4:]
            sized = sizes
        for configuration, function, parameters in calls:
            if status := launch_kernel(configuration, function, parameters, None):
                check(status)

    return run


class Program:
    def __init__(self, device: torch.device) -> None:
        self.device, self._index, self.target = device, device.index, registry.target(device)
        self.launches: list[_Launch] = []
        self._allocate = allocator(device)
        self._tensors: list[Tensor] = []
        self._counts, self._scratch_bytes = False, 0
        self._temporaries: list[Tensor] = []
        self._temporary_bytes: list[Formula] = []

    def temporary(self, tensor: Tensor, size: Formula) -> Tensor:
        """Mark a new tensor that passes from one launch to the next. A repeat allocates `size` bytes in its place."""
        self._temporaries.append(tensor)
        self._temporary_bytes.append(size)
        return tensor

    def add(self, source: Source, grid: tuple[int, int], resizing: Resizing | None = None, /, **arguments: Any) -> None:
        """Load the kernel, and pack its `Arguments` as `structs.Type.pack` does. A tensor stands for its address."""
        if (wanted := _wanted.get()) is not None:
            wanted.add(source)
        function = loaded(source, self.target.compiled_for, self._index) if wanted is None else c_void_p()
        kind, addresses = structs.arguments_of(source), list[tuple[int, Any]]()
        launch = _Launch(function, source, grid, resizing, bytearray(kind.size), [], [])
        kind.pack(arguments, launch.arguments, 0, addresses)
        for offset, field in addresses:
            if type(field) is Mapped:
                launch.maps.append((offset // 8, *self._place(field.memory), field.view))
            else:
                launch.pointers.append((offset // 8, *self._place(field)))
        self.launches.append(launch)

    def _place(self, memory: Any) -> tuple[int, int]:
        """Return which of a run's addresses it takes, and the bytes to add to that."""
        if type(memory) is Counters:
            self._counts = True
            return _COUNTERS, 4 * memory.start
        if type(memory) is Scratch:
            self._scratch_bytes = max(self._scratch_bytes, memory.start + memory.size)
            return _SCRATCH, memory.start
        for number, temporary in enumerate(self._temporaries):
            if memory is temporary:
                return _COUNTERS - 1 - number, 0
        for place, tensor in enumerate(self._tensors):
            if memory is tensor:
                return place, 0
        self._tensors.append(memory)
        return len(self._tensors) - 1, 0

    def run(self, numbers: Numbers | None = None) -> Repeat:
        """Launch with the tensors that were added, and let go of them.

        With `numbers`, which gives those of a `Resizing` from the two sizes, every launch has one.
        """
        tensors, temporaries, self._tensors, self._temporaries = self._tensors, self._temporaries[::-1], [], []
        if _wanted.get() is None:
            self._launch((), [], tuple([tensor.data_ptr() for tensor in tensors + temporaries]))
        launch = functools.partial(self._launch, (), [tensor.nbytes for tensor in temporaries])
        return Repeat(tensors, launch, numbers and functools.partial(self._resized, numbers))

    def _resized(self, numbers: Numbers, addresses: tuple[int, ...], rows: int, batch: int) -> None:
        sizes = self._temporary_bytes
        temporary_bytes = [size(rows, batch) for size in sizes[::-1]] if sizes else []
        self._launch((rows, batch, *numbers(rows, batch)), temporary_bytes, addresses)

    def _launch(self, sizes: tuple[int, ...], temporary_bytes: list[int], addresses: tuple[int, ...]) -> None:
        if (context := current_context(index := self._index)) is None:
            with primary_context(index):
                return self._launch(sizes, temporary_bytes, addresses)
        size, start = self._scratch_bytes, 0
        if size or temporary_bytes:
            offsets = []
            for more in temporary_bytes:  # one allocation holds them too
                offsets.append(size := size + -size % _ALLOCATION_BYTES)
                size += more
            scratch = self._allocate((size,), (1,), torch.uint8)
            start = scratch.data_ptr()
            for offset in offsets:
                addresses += (start + offset,)
        stream = current_stream(index)
        try:
            counters = counters_address(index, context, stream) if self._counts else 0
        except torch.OutOfMemoryError:  # PyTorch's pools may still have room. Clearing these costs one more launch.
            own = torch.zeros(COUNTERS, dtype=torch.int32, device=self.device)
            counters = own.data_ptr()
        return _bound(self, stream, get_ident(), not sizes)((*addresses, counters, start), sizes)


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
