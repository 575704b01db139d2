"""A kernel loaded on a device, and its launch."""

import ctypes
import functools
import struct
from collections.abc import Callable
from ctypes import byref, c_char_p, c_void_p
from typing import NamedTuple

from headlong._backends.cuda.runtime import cache, rehearsal, toolchain
from headlong._backends.cuda.runtime.driver import allocate, check, lasting_set_up, library
from headlong._backends.cuda.runtime.source import Source

_MAX_DYNAMIC_SHARED_BYTES = 8  # a CUfunction_attribute
_PROGRAMMATIC_STREAM_SERIALIZATION = 6  # a CUlaunchAttributeID

# CUlaunchConfig: grid, block, shared bytes, stream, attributes and their number.
_CONFIGURATION = struct.Struct("3I 3I I P P I 0P")

# A CUlaunchAttribute that lets a kernel start before the one ahead of it has ended: see `await_earlier_kernels`.
_EARLY_START = (ctypes.c_uint64 * 9)(_PROGRAMMATIC_STREAM_SERIALIZATION, 1)
_EARLY_START_ADDRESS = ctypes.addressof(_EARLY_START)


class Kernel(NamedTuple):
    function: c_void_p
    threads: int
    shared_bytes: int

    def bind(self, grid: tuple[int, int], stream: int, arguments: bytes) -> Callable[[], int]:
        """A launch that any thread may make any number of times, in the stream's context. It gives the driver's status.

        `arguments` is the kernel's one parameter.
        """
        configuration = _CONFIGURATION.pack(
            *grid, 1, self.threads, 1, 1, self.shared_bytes, stream, _EARLY_START_ADDRESS, 1
        )
        parameters = byref(c_char_p(arguments))  # which keeps `arguments` alive
        return functools.partial(library().cuLaunchKernelEx, configuration, self.function, parameters, None)


def load_kernel(source: Source, device: int) -> Kernel:
    if (wanted := rehearsal.wanted.get()) is None:
        return loaded(source, device)
    wanted.add(source)
    return Kernel(c_void_p(), source.threads, source.shared_bytes)


@functools.cache
def loaded(source: Source, device: int) -> Kernel:
    """Never unloaded, so a captured graph stays valid."""
    cubin = cache.cached(source.fingerprint(), lambda: toolchain.compile_kernel(source))
    module = allocate(device, library().cuModuleLoadData, cubin)
    function = allocate(device, library().cuModuleGetFunction, module, f"headlong_{source.stem}".encode())  # loads it
    with lasting_set_up(device):
        check(library().cuFuncSetAttribute(function, _MAX_DYNAMIC_SHARED_BYTES, source.shared_bytes))
    return Kernel(function, source.threads, source.shared_bytes)
