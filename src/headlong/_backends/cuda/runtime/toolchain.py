"""Whether NVRTC and the driver are there to be used. A kernel from the disk cache needs only the driver."""

import functools
import importlib.util

from headlong._backends.cuda.runtime import cache, driver
from headlong._backends.cuda.runtime.rehearsal import rehearsing
from headlong._backends.cuda.runtime.source import Source


class NoCompilerError(RuntimeError):
    """A kernel is not in the disk cache, and NVRTC does not work. Raised before any launch of its call."""


def compile_kernel(source: Source) -> bytes:
    if (fault := compiler_fault()) is not None:
        _evident_fault.cache_clear()
        raise NoCompilerError(f"its kernel is not in the disk cache, and {fault}")
    return _compile(source)


@functools.cache
def compiler_fault() -> str | None:
    """Why nothing can be compiled, or None. Loads NVRTC, which takes long."""
    if (fault := _bindings_fault()) is not None:
        return fault
    try:
        _compile(Source("empty", (("empty.cu", "__global__ void empty() {}"),), threads=1, shared_bytes=0))
    except Exception as error:  # each version of the bindings has its own for a library that is missing or too old
        return f"NVRTC does not work ({' '.join(str(error).split())[:200]})"
    return None


def evident_fault() -> str | None:
    """Why no kernel at all can run, as far as is known without loading NVRTC."""
    return None if rehearsing() else _evident_fault()


@functools.cache
def _evident_fault() -> str | None:
    fault = compiler_fault() if compiler_fault.cache_info().currsize else _bindings_fault()
    return driver.fault() or (fault if fault is not None and not cache.entries() else None)


def _bindings_fault() -> str | None:
    if importlib.util.find_spec("cuda") is None or importlib.util.find_spec("cuda.bindings") is None:
        return "the package cuda-bindings is not installed"
    return None


def _compile(source: Source) -> bytes:
    from headlong._backends.cuda.runtime.compiler import compile_source

    return compile_source(source).cubin
