"""A kernel loaded on a device, and its launch."""

import ctypes
import functools
import struct
from ctypes import byref, c_char_p, c_void_p
from typing import NamedTuple

from headlong._backends.cuda.runtime import cache
from headlong._backends.cuda.runtime.driver import check, fetch, lasting_set_up, library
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

    def launch(self, grid: tuple[int, int], stream: int, arguments: bytes) -> None:
        """`arguments` is the kernel's one parameter, which the driver copies at once. Needs a `CurrentQueue`."""
        configuration = _CONFIGURATION.pack(
            *grid, 1, self.threads, 1, 1, self.shared_bytes, stream, _EARLY_START_ADDRESS, 1
        )
        check(library().cuLaunchKernelEx(configuration, self.function, byref(c_char_p(arguments)), None))


@functools.cache
def load_kernel(source: Source, device: int) -> Kernel:
    """Never unloaded, so a captured graph stays valid."""
    cubin = cache.cached(source.fingerprint(), lambda: _compile(source))
    with lasting_set_up(device):
        module = fetch(library().cuModuleLoadData, cubin)
        function = fetch(library().cuModuleGetFunction, module, f"headlong_{source.stem}".encode())
        check(library().cuFuncSetAttribute(function, _MAX_DYNAMIC_SHARED_BYTES, source.shared_bytes))
    return Kernel(function, source.threads, source.shared_bytes)


def _compile(source: Source) -> bytes:
    # Imported here because NVRTC's bindings take long to load, and a kernel from the disk cache does not need them.
    from headlong._backends.cuda.runtime.compiler import compile_source

    return compile_source(source).cubin
