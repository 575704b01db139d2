"""The few calls that Headlong makes into the CUDA driver.

They go through ctypes because importing cuda-bindings' driver module takes 140 ms, several times all the rest of a
first call from the disk cache. The names are those that libcuda exports, whose signatures never change.
"""

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from ctypes import byref, c_char_p, c_int, c_void_p
from typing import Any, NamedTuple

import torch

_CAPTURE_MODE_RELAXED = 2
_CPU = -1  # the device of a rehearsal's tensors


@functools.cache
def library() -> ctypes.CDLL:
    """Pointers and 64-bit numbers must be passed as ctypes objects: a bare integer is a C `int`."""
    return ctypes.CDLL("libcuda.so.1")


def fault() -> str | None:
    """Why the driver cannot be called, or None."""
    try:
        library()
    except OSError as error:
        return f"the CUDA driver's library cannot be loaded ({error})"
    return None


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


@functools.cache
def _device_of_current(context: int) -> int:
    handle = c_int()
    check(library().cuCtxGetDevice(byref(handle)))
    return handle.value


class Queue(NamedTuple):
    """Where work goes. Stream 0 is another stream in each context."""

    device: int
    context: int
    stream: int


class CurrentQueue:
    """PyTorch's current stream on a device, with its context made current.

    That is the thread's own context if it is on this device, since it may be a green one with a share of the chip. If
    it is on another device, or in a new thread none at all, it is the primary one.
    """

    __slots__ = ("_device", "_pushed")

    def __init__(self, device: int) -> None:
        self._device = device

    def __enter__(self) -> Queue:
        device, self._pushed = self._device, False
        if device == _CPU:
            return Queue(device, 0, 0)
        context = fetch(library().cuCtxGetCurrent).value
        if context is None or _device_of_current(context) != device:
            check(library().cuCtxPushCurrent_v2(_primary_context(device)))
            self._pushed, context = True, _primary_context(device).value or 0
        # The public torch.cuda.current_stream builds an object, which would add a fifth to the host time of a call.
        return Queue(device, context, torch._C._cuda_getCurrentRawStream(device))

    def __exit__(self, *exception: object) -> None:
        if self._pushed:
            fetch(library().cuCtxPopCurrent_v2)


@contextlib.contextmanager
def lasting_set_up(device: int) -> Iterator[None]:
    """For what is made once and kept: it belongs to the primary context, and to no graph that is being captured."""
    mode = c_int(_CAPTURE_MODE_RELAXED)
    check(library().cuCtxPushCurrent_v2(_primary_context(device)))
    check(library().cuThreadExchangeStreamCaptureMode(byref(mode)))
    try:
        yield
    finally:
        check(library().cuThreadExchangeStreamCaptureMode(byref(mode)))
        fetch(library().cuCtxPopCurrent_v2)
