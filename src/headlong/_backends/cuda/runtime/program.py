"""A call's launches, with their addresses left open so that a later call of the same form can repeat them."""

import functools
import struct
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from headlong._backends.cuda.runtime.counters import counters_address
from headlong._backends.cuda.runtime.driver import CurrentQueue
from headlong._backends.cuda.runtime.kernel import Kernel
from headlong._backends.cuda.runtime.tensor_maps import View, tensor_map
from headlong._core.calls import Repeat


class Mapped(NamedTuple):
    """Stands for a tensor map."""

    view: View
    tensor: Tensor


class Counters:
    """Stands for the address of the queue's counters."""


class Scratch(NamedTuple):
    """Stands for the address of memory that is allocated for each run."""

    size: int


Field = float | bytes | Tensor | Mapped | Counters | Scratch  # a tensor stands for its address
_CONSTANTS = (int, float, bool, bytes)
_COUNTERS, _SCRATCH = -2, -1  # their places among a run's addresses


class _Launch:
    def __init__(self, kernel: Kernel, grid: tuple[int, int], layout: struct.Struct, fields: Sequence[Field]) -> None:
        self.kernel, self.grid, self.layout, self.fields = kernel, grid, layout, list(fields)
        self.gaps: list[tuple[int, int, View | None]] = []  # which field, which address, and the map to make of it


# PyTorch's allocator gives a loop the same addresses on every pass.
@functools.lru_cache(maxsize=1024)
def _arguments(launch: _Launch, addresses: tuple[int, ...]) -> bytes:
    fields = launch.fields.copy()
    for field, place, view in launch.gaps:
        fields[field] = addresses[place] if view is None else tensor_map(view, addresses[place])
    return launch.layout.pack(*fields)


class Program:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._launches: list[_Launch] = []
        self._tensors: list[Tensor] = []
        self._counts, self._scratch_bytes = False, 0

    def add(self, kernel: Kernel, grid: tuple[int, int], layout: struct.Struct, fields: Sequence[Field]) -> None:
        launch = _Launch(kernel, grid, layout, fields)
        for index, field in enumerate(fields):
            if type(field) in _CONSTANTS:
                continue
            view, place = None, len(self._tensors)
            if isinstance(field, Mapped):
                view = field.view
                self._tensors.append(field.tensor)
            elif isinstance(field, Tensor):
                self._tensors.append(field)
            elif isinstance(field, Counters):
                place, self._counts = _COUNTERS, True
            elif isinstance(field, Scratch):
                place, self._scratch_bytes = _SCRATCH, max(self._scratch_bytes, field.size)
            else:
                continue
            launch.fields[index] = 0
            launch.gaps.append((index, place, view))
        self._launches.append(launch)

    def run(self) -> Repeat:
        """Launches with the tensors that were added, and lets go of them."""
        tensors, self._tensors = self._tensors, []
        self._launch(tuple([tensor.data_ptr() for tensor in tensors]))
        return Repeat(tensors, self._launch)

    def _launch(self, addresses: tuple[int, ...]) -> None:
        size = self._scratch_bytes
        scratch = torch.empty(size, dtype=torch.uint8, device=self.device) if size else None
        with CurrentQueue(self.device.index) as queue:
            addresses += (counters_address(queue) if self._counts else 0, 0 if scratch is None else scratch.data_ptr())
            for launch in self._launches:
                launch.kernel.launch(launch.grid, queue.stream, _arguments(launch, addresses))
