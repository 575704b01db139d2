"""The launcher of `kernels/merge.cu`."""

import functools
import struct

import torch
from torch import Tensor

from headlong._backends.cuda import hardware
from headlong._backends.cuda.alignment import is_aligned
from headlong._backends.cuda.runtime.arguments import FLOAT_FORMATS
from headlong._backends.cuda.runtime.driver import CurrentQueue
from headlong._backends.cuda.runtime.kernel import load_kernel
from headlong._backends.cuda.runtime.source import Constants, Source
from headlong._core.calls import MergeCall, Plan

_MAX_PARTS = 32  # that fit a kernel's 4 KB of arguments
_THREADS = 256
_HEADER, _PART = struct.Struct("PP 4Q i0P"), struct.Struct("PP 4q 3q i0P")
_ARGUMENT_BYTES = _HEADER.size + _MAX_PARTS * _PART.size


@functools.cache
def source(output_format: torch.dtype, columns: int) -> Source:
    constants: Constants = {
        "output_format": output_format,
        "columns": columns,
        "threads": _THREADS,
        "max_parts": _MAX_PARTS,
        "argument_bytes": _ARGUMENT_BYTES,
    }
    return Source.of("merge", constants, _THREADS)


def decline(call: MergeCall) -> str | None:
    if (reason := hardware.unsuitable(call.device)) is not None:
        return reason
    if any(part.dtype == torch.float64 for part in (*call.outs, call.lses[0])):
        return "it does not serve fp64"
    if len(call.outs) > _MAX_PARTS:
        return f"it merges at most {_MAX_PARTS} parts, not {len(call.outs)}"
    return None


def plan(call: MergeCall) -> Plan:
    return Plan(kernel="headlong_merge", tiles=f"{_THREADS} threads × {_columns_a_thread(call)} columns")


def run(call: MergeCall, out: Tensor, lse: Tensor) -> None:
    device, columns = out.get_device(), _columns_a_thread(call)
    no_batch = (0,) * (4 - out.dim())
    batch, tokens, heads, width = (1, *out.shape)[-4:]
    arguments = _HEADER.pack(out.data_ptr(), lse.data_ptr(), batch, tokens, heads, width // columns, len(call.outs))
    for part, part_lse in zip(call.outs, call.lses, strict=True):
        strides = (*no_batch, *part.stride(), *no_batch, *part_lse.stride())
        arguments += _PART.pack(part.data_ptr(), part_lse.data_ptr(), *strides, FLOAT_FORMATS[part.dtype])
    with CurrentQueue(device) as queue:
        load_kernel(source(out.dtype, columns), device).launch(
            (-(-out.numel() // (columns * _THREADS)), 1), queue.stream, arguments.ljust(_ARGUMENT_BYTES, b"\0")
        )


def _columns_a_thread(call: MergeCall) -> int:
    return 8 if call.outs[0].shape[-1] % 8 == 0 and all(is_aligned(part) for part in call.outs) else 1
