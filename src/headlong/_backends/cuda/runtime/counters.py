"""Counters in device memory that kernels leave at zero, for sharing out work.

Launches that share a counter must never overlap, so a counter belongs to one stream, or to one stream within one
graph capture, since graphs captured on the same stream may be replayed side by side. Counters are never freed, and
come from the driver so that no memory pool of PyTorch's can take them back.
"""

import threading
from collections import defaultdict
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

from headlong._backends.cuda.runtime.driver import check, fetch, lasting_set_up, library

COUNTERS = 8192  # of 32 bits, for each owner; the decode kernel takes 34 a multiprocessor

_SLAB_OWNERS = 32
_STREAM_NON_BLOCKING = 1
_PER_THREAD_STREAM = 2  # one handle that means another stream in each thread

_lock = threading.Lock()
_owned: dict[tuple[int, ...], int] = {}
_spare: defaultdict[int, list[int]] = defaultdict(list)


def counters_address(device: int, context: int, stream: int) -> int:
    """Stream 0 is another stream in each context."""
    owner = (device, context, stream, _capture(stream), threading.get_ident() if stream == _PER_THREAD_STREAM else 0)
    if owner not in _owned:
        with _lock:
            if owner not in _owned:
                if not _spare[device]:
                    _spare[device] = _new_slab(device)
                _owned[owner] = _spare[device].pop()
    return _owned[owner]


def _capture(stream: int) -> int:
    """The capture's number, unique in the process, or -1."""
    if stream == 0:  # the default stream cannot be captured
        return -1
    capturing, number = c_int(), c_uint64()
    check(library().cuStreamGetCaptureInfo_v2(c_void_p(stream), byref(capturing), byref(number), None, None, None))
    return number.value if capturing.value else -1


def _new_slab(device: int) -> list[int]:
    driver, size = library(), 4 * COUNTERS * _SLAB_OWNERS
    with lasting_set_up(device):
        slab = fetch(driver.cuMemAlloc_v2, c_size_t(size))
        # A stream of its own, so that this neither joins a capture nor waits for the caller's work.
        stream = fetch(driver.cuStreamCreate, _STREAM_NON_BLOCKING)
        check(driver.cuMemsetD8Async(slab, 0, c_size_t(size), stream))
        check(driver.cuStreamSynchronize(stream))
        check(driver.cuStreamDestroy_v2(stream))
    assert slab.value is not None
    return list(range(slab.value, slab.value + size, 4 * COUNTERS))
