"""Compiles a kernel with NVRTC. Needs no GPU."""

from typing import Any, NamedTuple

from cuda.bindings import nvrtc

from headlong._backends.cuda.runtime.source import COMPILER_OPTIONS, Source


class Compiled(NamedTuple):
    cubin: bytes
    log: str  # with ptxas's count of registers and spills


def compile_source(source: Source) -> Compiled:
    files = source.files()
    name = f"{source.stem}.cu"
    texts, names = [text.encode() for text in files.values()], [name.encode() for name in files]
    program = _checked(nvrtc.nvrtcCreateProgram(files[name].encode(), name.encode(), len(files), texts, names))
    try:
        options = [option.encode() for option in COMPILER_OPTIONS]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = _fetch(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).rstrip(b"\0").decode()
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise RuntimeError(f"NVRTC could not compile {name} ({status.name}):\n{log}")
        return Compiled(_fetch(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _fetch(program: Any, get_size: Any, get_bytes: Any) -> bytes:
    buffer = bytearray(_checked(get_size(program)))
    _checked(get_bytes(program, buffer))
    return bytes(buffer)


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0] != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise RuntimeError(f"NVRTC failed with {result[0].name}")
    return result[-1]
