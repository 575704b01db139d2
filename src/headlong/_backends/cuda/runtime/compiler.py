"""Compiles a kernel with NVRTC, through ctypes. Needs no GPU, and no package beside PyTorch."""

import ctypes
import functools
from collections.abc import Iterable
from ctypes import byref, c_char_p, c_size_t, c_void_p
from typing import Any, NamedTuple

import torch

from headlong._backends.cuda.runtime.source import COMPILER_OPTIONS, Source
from headlong._backends.selection import CompileError


class Compiled(NamedTuple):
    cubin: bytes
    log: str  # with ptxas's count of registers and spills


@functools.cache
def library() -> ctypes.CDLL:
    """PyTorch's own NVRTC, which importing it has loaded."""
    if torch.version.cuda is None:
        raise CompileError("this PyTorch is not a CUDA build")
    try:
        return ctypes.CDLL(f"libnvrtc.so.{torch.version.cuda.partition('.')[0]}")
    except OSError as error:
        raise CompileError(str(error)) from error


def compile_source(source: Source) -> Compiled:
    nvrtc, files, name, program = library(), source.files(), f"{source.stem}.cu", c_void_p()
    headers = len(files), _strings(files.values()), _strings(files)
    _check(nvrtc.nvrtcCreateProgram(byref(program), files[name].encode(), name.encode(), *headers))
    try:
        status = nvrtc.nvrtcCompileProgram(program, len(COMPILER_OPTIONS), _strings(COMPILER_OPTIONS))
        log = _fetch(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).rstrip(b"\0").decode()
        if status:
            raise CompileError(f"NVRTC could not compile {name} (status {status}):\n{log}")
        return Compiled(_fetch(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), log)
    finally:
        nvrtc.nvrtcDestroyProgram(byref(program))


def _strings(texts: Iterable[str]) -> Any:
    encoded = [text.encode() for text in texts]
    return (c_char_p * len(encoded))(*encoded)


def _fetch(program: c_void_p, get_size: Any, get_bytes: Any) -> bytes:
    size = c_size_t()
    _check(get_size(program, byref(size)))
    buffer = ctypes.create_string_buffer(size.value)
    _check(get_bytes(program, buffer))
    return buffer.raw


def _check(status: int) -> None:
    if status:
        raise CompileError(f"NVRTC failed with status {status}")
