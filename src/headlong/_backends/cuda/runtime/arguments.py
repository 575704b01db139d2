"""The host's side of `kernels/call/tables.cuh`: `struct` formats, and the fields that fill them."""

import torch
from torch import Tensor

from headlong._core.spec import Scale

FLOAT_FORMATS = {torch.bfloat16: 0, torch.float16: 1, torch.float32: 2, torch.float64: 3}
SOURCE_FORMATS = (torch.bfloat16, torch.float16, torch.float32)  # that a kernel can store or quantise

# "0P" pads to a pointer's alignment, as C++ does at the end of a struct that holds one.
DIVISOR = "3I"
INDEX_TABLE = "P2i"
HEAD_TABLE = "Pqqi0P"
HEADS = "P3q"


def divisor(value: int) -> tuple[int, int, int]:
    shift = (value - 1).bit_length()
    return value, ((1 << shift) - value << 32) // value + 1, shift


def index_table(tensor: Tensor | None) -> tuple[Tensor | int, int, int]:
    """Along the last dimension, whose stride must fit `is_narrow`."""
    if tensor is None:
        return 0, 0, 0
    return tensor, tensor.stride(-1) * tensor.itemsize if tensor.shape[-1] > 1 else 0, tensor.itemsize == 8


def is_narrow(tensor: Tensor | None) -> bool:
    """Whether an index tensor's neighbouring entries are less than 2 GiB apart."""
    return tensor is None or tensor.stride(-1) * tensor.itemsize < 2**31 or tensor.shape[-1] <= 1


def head_table(tensor: Tensor | None) -> tuple[Tensor | int, int, int, int]:
    """For `[heads]` or `[sequences, heads]`."""
    if tensor is None:
        return 0, 0, 0, 0
    sequence_stride = tensor.stride(0) if tensor.dim() == 2 else 0
    return tensor, sequence_stride, tensor.stride(-1), FLOAT_FORMATS[tensor.dtype]


def scale_table(scale: Scale) -> tuple[Tensor | int, int, int, int]:
    """A `HEAD_TABLE` for the scale of an FP8 tensor."""
    return head_table(None) if scale.tensor is None else (scale.tensor, *scale.strides(), 2)


def heads(tensor: Tensor) -> tuple[Tensor | int, ...]:
    """A packed tensor is a batch of one."""
    return tensor, *(stride * tensor.itemsize for stride in (0, *tensor.stride())[-4:-1])
