"""Whether NVRTC and the driver are there to be used. A kernel from the disk cache needs only the driver."""

import functools

from headlong._backends.cuda.runtime import cache, compiler, driver
from headlong._backends.cuda.runtime.rehearsal import rehearsing
from headlong._backends.cuda.runtime.source import Source
from headlong._backends.selection import CompileError

_failures: dict[Source, str] = {}  # so that a kernel which does not compile costs its seconds once


def compile_kernel(source: Source) -> bytes:
    """Raises `CompileError` if NVRTC does not work, or refuses this kernel."""
    if (fault := compiler_fault()) is not None:
        _evident_fault.cache_clear()
        raise CompileError(f"its kernel is not in the disk cache, and {fault}")
    if source not in _failures:
        try:
            return compiler.compile_source(source).cubin
        except CompileError as error:
            _failures[source] = _in_one_line(error)
    raise CompileError(_failures[source])


@functools.cache
def compiler_fault() -> str | None:
    """Why nothing can be compiled, or None. Starts NVRTC, which takes long."""
    try:
        compiler.compile_source(Source("empty", (("empty.cu", "__global__ void empty() {}"),), 1, 0))
    except CompileError as error:
        return f"NVRTC does not work ({_in_one_line(error)})"
    return None


def evident_fault() -> str | None:
    """Why no kernel at all can run, as far as is known without starting NVRTC."""
    return None if rehearsing() else _evident_fault()


@functools.cache
def _evident_fault() -> str | None:
    fault = compiler_fault() if compiler_fault.cache_info().currsize else None
    return driver.fault() or (fault if fault is not None and not cache.entries() else None)


def _in_one_line(error: CompileError) -> str:
    return " ".join(str(error).split())[:300]
