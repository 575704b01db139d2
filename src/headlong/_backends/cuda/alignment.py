"""Which tensors the kernels can read as they lie, and copies of the others."""

import functools

import torch
from torch import Tensor


def is_aligned(tensor: Tensor) -> bool:
    """Whether the tensor's rows are contiguous and start on multiples of 16 bytes, as wide loads need."""
    return tensor.data_ptr() % 16 == 0 and _strides_are_aligned(tensor.shape, tensor.stride(), tensor.itemsize)


def readable(tensor: Tensor) -> Tensor:
    if tensor.numel() == 0:  # no keys: nothing is read, but a tensor map needs a real address
        return tensor.new_empty([1] * (tensor.dim() - 2) + list(tensor.shape[-2:]))
    return tensor if is_aligned(tensor) else tensor.clone(memory_format=torch.contiguous_format)


def copies(**tensors: Tensor) -> tuple[str, ...]:
    """Those of the tensors that `readable` copies."""
    return tuple(
        f"{name}, whose rows are not contiguous and 16-byte aligned"
        for name, tensor in tensors.items()
        if tensor.numel() and not is_aligned(tensor)
    )


@functools.lru_cache(maxsize=1024)
def _strides_are_aligned(shape: tuple[int, ...], strides: tuple[int, ...], element_bytes: int) -> bool:
    outer = zip(shape[:-1], strides, strict=False)
    return strides[-1] == 1 and all(size == 1 or stride * element_bytes % 16 == 0 for size, stride in outer)
