"""Counters in device memory through which the CTAs of a launch share out work. They start at zero, and each kernel
leaves them fit for the next launch, whatever its index tensors held and even if those changed under it.

Launches that share a counter must never overlap, so a set of counters belongs to one stream, or to one stream within
one graph capture, since graphs captured on the same stream may be replayed side by side. A graph's set is free again
once the graph is destroyed. The memory comes from the driver, so that no memory pool of PyTorch's can take it back.
"""

import ctypes
import functools
import threading
from collections import defaultdict
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

from headlong._backends.cuda.jit.driver import allocate, check, fetch, lasting_set_up, library

COUNTERS = 8192  # of 32 bits, in a set
DECODE_START = 1088  # the decode kernel has those from here on; the other kernels leave the first ones at zero

_SLAB_SETS = 32
_STREAM_NON_BLOCKING = 1
_PER_THREAD_STREAM = 2  # one handle that means another stream in each thread
_NO_DESTRUCTOR_SYNC, _MOVE_REFERENCE = 1, 1
_SEMAPHORE_BYTES = 32  # a sem_t on 64-bit Linux

_Owner = tuple[int, ...]  # a device, and then what tells its owners apart

_lock = threading.Lock()
_owned: dict[_Owner, int] = {}
_graphs: dict[_Owner, c_void_p] = {}  # each with the semaphore that its destruction posts
_spare: defaultdict[int, list[int]] = defaultdict(list)


def counters_address(device: int, context: int, stream: int) -> int:
    """Stream 0 is another stream in each context. Raises `torch.OutOfMemoryError` if there is no room for a new set."""
    capture, graph = _capture(stream)
    owner = (device, context, stream, capture, threading.get_ident() if stream == _PER_THREAD_STREAM else 0)
    if owner not in _owned:
        with _lock:
            if owner not in _owned:
                if not _spare[device]:
                    _reclaim()
                if not _spare[device]:
                    _spare[device] = _new_slab(device)
                _owned[owner] = _spare[device].pop()
                if graph is not None:
                    _graphs[owner] = _watch(graph)
    return _owned[owner]


def _capture(stream: int) -> tuple[int, c_void_p | None]:
    """Return the capture's number, unique in the process, and its graph; or -1 and None."""
    if stream == 0:  # the default stream cannot be captured
        return -1, None
    capturing, number, graph = c_int(), c_uint64(), c_void_p()
    answers = byref(capturing), byref(number), byref(graph)
    check(library().cuStreamGetCaptureInfo_v2(c_void_p(stream), *answers, None, None))
    return (number.value, graph) if capturing.value else (-1, None)


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None)
    libc.malloc.restype = c_void_p
    return libc


def _watch(graph: c_void_p) -> c_void_p:
    """Make a semaphore that is posted once the graph and all its copies and executables are gone, and have ended.

    The driver runs a user object's destructor on a thread of its own, perhaps after Python has shut down. So neither
    the destructor nor the semaphore's memory may be Python's.
    """
    libc = _libc()
    semaphore = c_void_p(libc.malloc(c_size_t(_SEMAPHORE_BYTES)))
    libc.sem_init(semaphore, 0, 0)
    user_object = fetch(library().cuUserObjectCreate, semaphore, libc.sem_post, 1, _NO_DESTRUCTOR_SYNC)
    # If a graph takes no user object, the reference stays here, and so its set is never given to another.
    library().cuGraphRetainUserObject(graph, user_object, 1, _MOVE_REFERENCE)
    return semaphore


def _reclaim() -> None:
    """Take back the sets of the graphs that are gone."""
    for owner, semaphore in list(_graphs.items()):
        if _libc().sem_trywait(semaphore) == 0:
            _libc().free(_graphs.pop(owner))
            _spare[owner[0]].append(_owned.pop(owner))


def _new_slab(device: int) -> list[int]:
    driver, size = library(), 4 * COUNTERS * _SLAB_SETS
    # A stream of its own, so that this neither joins a capture nor waits for the caller's work.
    stream = allocate(device, driver.cuStreamCreate, _STREAM_NON_BLOCKING)
    with lasting_set_up(device):
        try:
            slab = allocate(device, driver.cuMemAlloc_v2, c_size_t(size))
            check(driver.cuMemsetD8Async(slab, 0, c_size_t(size), stream))
            check(driver.cuStreamSynchronize(stream))
        finally:
            check(driver.cuStreamDestroy_v2(stream))
    assert slab.value is not None
    return list(range(slab.value, slab.value + size, 4 * COUNTERS))
