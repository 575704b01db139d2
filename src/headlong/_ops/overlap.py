"""Whether strided tensors share bytes, judged from their addresses and layouts alone."""

import functools
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from headlong._core import torch_compat
from headlong._core.checks import PLAIN_TYPES

# The problem is NP-complete. Slices and permutations take a few steps, and what takes more than this counts as overlap.
_MAX_WORK = 100_000
_ORIGIN = 2**62  # of the addresses that NumPy is given, and never reads


class _Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    itemsize: int


def has_address(tensor: Tensor) -> bool:
    """Say whether `data_ptr` says where the tensor's elements are. Not for a compiler to trace."""
    return type(tensor) in PLAIN_TYPES and not (
        tensor.is_meta or torch_compat.is_zero_tensor(tensor) or torch_compat.is_func_wrapper(tensor)
    )


def extent(tensor: Tensor) -> int:
    """Count the bytes from the tensor's first to its last."""
    return tensor.nbytes if tensor.is_contiguous() else _extent(tensor.shape, tensor.stride(), tensor.itemsize)


def overlap(first: Tensor, second: Tensor) -> bool:
    """Say whether a byte belongs to both. Interleaved views, such as those of `unbind`, do not overlap."""
    distance = second.data_ptr() - first.data_ptr()
    if abs(distance) >= extent(first if distance >= 0 else second):
        return False
    return _overlap(_layout(first), _layout(second), distance)


def views_overlap(first: Tensor, second: Tensor) -> bool:
    """Test `overlap` with no addresses. Symbolic sizes and offsets of one storage's views get guards."""
    if not torch_compat.share_storage(first, second):
        return False
    distance = int(second.storage_offset() * second.itemsize - first.storage_offset() * first.itemsize)
    return _overlap(_layout(first), _layout(second), distance)


def overlaps_itself(tensor: Tensor) -> bool:
    """Say whether two of its elements share memory."""
    return not tensor.is_contiguous() and _overlaps_itself(tensor.shape, tensor.stride())


def first_column(part: Tensor, whole: Tensor, distance: int) -> int | None:
    """Return `start` if `part`, `distance` bytes on, is `whole[..., start:end]`. Their other sizes are equal."""
    step = whole.stride(-1) * whole.itemsize
    if part.dtype != whole.dtype or part.is_neg() != whole.is_neg() or step == 0:
        return None
    if not 0 <= distance <= (whole.shape[-1] - part.shape[-1]) * step or distance % step != 0:
        return None
    strides = zip(part.shape, part.stride(), whole.stride(), strict=True)
    return None if any(one != other and size > 1 for size, one, other in strides) else distance // step


def _layout(tensor: Tensor) -> _Layout:
    return _Layout(tuple(map(int, tensor.shape)), tuple(map(int, tensor.stride())), tensor.itemsize)


@functools.lru_cache(1024)
def _extent(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> int:
    last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return 0 if 0 in shape else (last + 1) * itemsize


@functools.lru_cache(1024)
def _overlap(first: _Layout, second: _Layout, distance: int) -> bool:
    try:
        return bool(np.shares_memory(_array(first, 0), _array(second, distance), _MAX_WORK))  # type: ignore[arg-type]
    except RuntimeError:  # TooHardError
        return True


@functools.lru_cache(1024)
def _overlaps_itself(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    """Two elements first differ in some dimension, and can be moved until one has the index 0 there."""
    return 0 not in shape and any(
        _overlap(
            _Layout(shape[dim + 1 :], strides[dim + 1 :], 1),
            _Layout((shape[dim] - 1, *shape[dim + 1 :]), strides[dim:], 1),
            strides[dim],
        )
        for dim in range(len(shape))
    )


def _array(layout: _Layout, offset: int) -> Any:
    interface = {
        "version": 3,
        "data": (_ORIGIN + offset, True),
        "typestr": f"|V{layout.itemsize}",
        "shape": tuple(layout.shape),
        "strides": tuple(stride * layout.itemsize for stride in layout.strides),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
