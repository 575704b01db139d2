"""Finds the kernels that calls need, by taking them along the usual way and stopping short of the GPU."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

from headlong._backends.cuda.runtime.source import Source

wanted: ContextVar[set[Source] | None] = ContextVar("wanted", default=None)


def rehearsing() -> bool:
    return wanted.get() is not None


@contextlib.contextmanager
def rehearsal() -> Iterator[set[Source]]:
    """Inside, the back end takes CPU tensors as if they were on a Hopper GPU. It adds each kernel that it would launch
    to the set, and leaves the outputs uninitialised."""
    sources: set[Source] = set()
    token = wanted.set(sources)
    try:
        yield sources
    finally:
        wanted.reset(token)
