"""A call's launches, with their addresses left open so that a later call of the same form can repeat them."""

import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from headlong._backends.cuda.runtime.counters import COUNTERS, counters_address
from headlong._backends.cuda.runtime.driver import check, current_context, primary_context
from headlong._backends.cuda.runtime.kernel import Kernel, load_kernel
from headlong._backends.cuda.runtime.rehearsal import rehearsing
from headlong._backends.cuda.runtime.source import Source
from headlong._backends.cuda.runtime.tensor_maps import View, tensor_map
from headlong._core.calls import Repeat
from headlong._core.torch_compat import current_stream


class Mapped(NamedTuple):
    """Stands for a tensor map."""

    view: View
    tensor: Tensor


class Counters(NamedTuple):
    """Stands for the address of the stream's counters, from number `start` on."""

    start: int = 0


class Scratch(NamedTuple):
    """Stands for the address of `size` bytes, `start` bytes into the memory that is allocated for each run."""

    size: int
    start: int = 0

    def then(self, size: int) -> "Scratch":
        """The bytes after these, from a whole cache line on."""
        return Scratch(size, -(-(self.start + self.size) // 128) * 128)


Field = float | bytes | Tensor | Mapped | Counters | Scratch  # a tensor stands for its address
_CONSTANTS = (int, float, bool, bytes)
_COUNTERS, _SCRATCH = -2, -1  # their places among a run's addresses


class _Launch:
    def __init__(self, kernel: Kernel, grid: tuple[int, int], layout: struct.Struct, fields: Sequence[Field]) -> None:
        self.kernel, self.grid, self.layout, self.fields = kernel, grid, layout, list[Any](fields)
        # Which field, which address, and the map to make of it. Without a map, the field holds an offset.
        self.gaps: list[tuple[int, int, View | None]] = []

    def bind(self, stream: int, addresses: tuple[int, ...]) -> Callable[[], int]:
        fields = self.fields.copy()
        for field, place, view in self.gaps:
            fields[field] = addresses[place] + fields[field] if view is None else tensor_map(view, addresses[place])
        return self.kernel.bind(self.grid, stream, self.layout.pack(*fields))


# PyTorch's allocator gives a loop the same addresses on every pass.
_bound = functools.lru_cache(maxsize=1024)(_Launch.bind)


class Program:
    def __init__(self, device: torch.device) -> None:
        self.device, self._index = device, device.index
        self._launches: list[_Launch] = []
        self._tensors: list[Tensor] = []
        self._counts, self._scratch_bytes = False, 0

    def add(self, source: Source, grid: tuple[int, int], layout: struct.Struct, fields: Sequence[Field]) -> None:
        """Loads the kernel, whose one argument is `fields` packed by `layout`."""
        launch = _Launch(load_kernel(source, self._index), grid, layout, fields)
        for index, field in enumerate(fields):
            if type(field) in _CONSTANTS:
                continue
            view, place, offset = None, len(self._tensors), 0
            if isinstance(field, Mapped):
                view = field.view
                self._tensors.append(field.tensor)
            elif isinstance(field, Tensor):
                self._tensors.append(field)
            elif isinstance(field, Counters):
                place, offset, self._counts = _COUNTERS, 4 * field.start, True
            elif isinstance(field, Scratch):
                place, offset = _SCRATCH, field.start
                self._scratch_bytes = max(self._scratch_bytes, field.start + field.size)
            else:
                continue
            launch.fields[index] = offset
            launch.gaps.append((index, place, view))
        self._launches.append(launch)

    def run(self) -> Repeat:
        """Launches with the tensors that were added, and lets go of them."""
        tensors, self._tensors = self._tensors, []
        if not rehearsing():
            self._launch(tuple([tensor.data_ptr() for tensor in tensors]))
        return Repeat(tensors, self._launch)

    def _launch(self, addresses: tuple[int, ...]) -> None:
        size = self._scratch_bytes
        scratch = torch.empty(size, dtype=torch.uint8, device=self.device) if size else None
        start = 0 if scratch is None else scratch.data_ptr()
        if (context := current_context(self._index)) is not None:
            return self._launch_in(context, addresses, start)
        with primary_context(self._index) as context:
            return self._launch_in(context, addresses, start)

    def _launch_in(self, context: int, addresses: tuple[int, ...], scratch: int) -> None:
        stream = current_stream(self._index)
        try:
            counters = counters_address(self._index, context, stream) if self._counts else 0
        except torch.OutOfMemoryError:  # PyTorch's pools may still have room. Clearing these costs one more launch.
            own = torch.zeros(COUNTERS, dtype=torch.int32, device=self.device)
            counters = own.data_ptr()
        addresses += counters, scratch
        for launch in self._launches:
            if status := _bound(launch, stream, addresses)():
                check(status)
