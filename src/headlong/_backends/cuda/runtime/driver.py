"""The few calls that Headlong makes into the CUDA driver.

They go through ctypes because importing cuda-bindings' driver module takes 140 ms, several times all the rest of a
first call from the disk cache. The names are those that libcuda exports, whose signatures never change.
"""

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from ctypes import byref, c_char_p, c_int, c_void_p
from typing import Any

import torch

_CAPTURE_MODE_RELAXED = 2


@functools.cache
def library() -> ctypes.CDLL:
    """Pointers and 64-bit numbers must be passed as ctypes objects: a bare integer is a C `int`."""
    return ctypes.CDLL("libcuda.so.1")


def check(status: int) -> None:
    if status:
        name = c_char_p()
        library().cuGetErrorName(status, byref(name))
        raise RuntimeError(f"the CUDA driver failed with {(name.value or b'an unknown error').decode()} ({status})")


def fetch(function: Any, *arguments: object) -> c_void_p:
    """Calls a function whose first parameter receives a handle."""
    handle = c_void_p()
    check(function(byref(handle), *arguments))
    return handle


@functools.cache
def _primary_context(device: int) -> c_void_p:
    handle = c_int()
    check(library().cuDeviceGet(byref(handle), device))
    return fetch(library().cuDevicePrimaryCtxRetain, handle)


class DeviceContext:
    """Makes PyTorch's context for a device current. Another may be, or in a new thread none at all."""

    __slots__ = ("_context", "_pushed")

    def __init__(self, device: int) -> None:
        self._context = _primary_context(device)

    def __enter__(self) -> None:
        self._pushed = fetch(library().cuCtxGetCurrent).value != self._context.value
        if self._pushed:
            check(library().cuCtxPushCurrent_v2(self._context))

    def __exit__(self, *exception: object) -> None:
        if self._pushed:
            fetch(library().cuCtxPopCurrent_v2)


def current_stream(device: int) -> int:
    # The public torch.cuda.current_stream builds an object, which would add a fifth to the host time of a call.
    return torch._C._cuda_getCurrentRawStream(device)


@contextlib.contextmanager
def outside_capture() -> Iterator[None]:
    """Allows one-off set-up, which belongs to no graph, while a graph is being captured."""
    mode = c_int(_CAPTURE_MODE_RELAXED)
    check(library().cuThreadExchangeStreamCaptureMode(byref(mode)))
    try:
        yield
    finally:
        check(library().cuThreadExchangeStreamCaptureMode(byref(mode)))
