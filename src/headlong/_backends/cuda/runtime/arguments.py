"""The host's side of `kernels/tables.cuh`: `struct` formats, and the values that fill them."""

import torch
from torch import Tensor

FLOAT_FORMATS = {torch.bfloat16: 0, torch.float16: 1, torch.float32: 2, torch.float64: 3}

# "0P" pads to a pointer's alignment, as C++ does at the end of a struct that holds one.
INDEX_TABLE = "Pqq"
HEAD_TABLE = "Pqqi0P"


def index_table(tensor: Tensor | None) -> tuple[int, int, int]:
    return (0, 0, 0) if tensor is None else (tensor.data_ptr(), tensor.stride(0), tensor.itemsize)


def head_table(tensor: Tensor | None) -> tuple[int, int, int, int]:
    """For `[heads]` or `[sequences, heads]`."""
    if tensor is None:
        return 0, 0, 0, 0
    sequence_stride = tensor.stride(0) if tensor.dim() == 2 else 0
    return tensor.data_ptr(), sequence_stride, tensor.stride(-1), FLOAT_FORMATS[tensor.dtype]
