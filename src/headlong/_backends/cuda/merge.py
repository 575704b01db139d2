"""The launcher of `kernels/merge.cu`."""

import functools
import struct

import torch
from torch import Tensor

from headlong._backends.cuda import hardware
from headlong._backends.cuda.alignment import is_aligned
from headlong._backends.cuda.runtime.arguments import FLOAT_FORMATS
from headlong._backends.cuda.runtime.program import Field, Program
from headlong._backends.cuda.runtime.source import Constants, Source
from headlong._core.calls import MergeCall, Plan, Repeat

_MAX_PARTS = 32  # that fit a kernel's 4 KB of arguments
_THREADS = 256
_HEADER, _PART = "PP 4Q i0P ", "PP 4q 3q i0P "
_ARGUMENT_BYTES = struct.calcsize(_HEADER + _MAX_PARTS * _PART)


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


def run(call: MergeCall, out: Tensor, lse: Tensor) -> Repeat:
    program, columns = Program(call.device), _columns_a_thread(call)
    no_batch = (0,) * (4 - out.dim())
    batch, tokens, heads, width = (1, *out.shape)[-4:]
    fields: list[Field] = [out, lse, batch, tokens, heads, width // columns, len(call.outs)]
    for part, part_lse in zip(call.outs, call.lses, strict=True):
        fields += part, part_lse, *no_batch, *part.stride(), *no_batch, *part_lse.stride(), FLOAT_FORMATS[part.dtype]
    grid = -(-out.numel() // (columns * _THREADS)), 1
    program.add(source(out.dtype, columns), grid, _layout(len(call.outs)), fields)
    return program.run()


@functools.cache
def _layout(parts: int) -> struct.Struct:
    return struct.Struct(f"{_HEADER}{parts * _PART}{(_MAX_PARTS - parts) * struct.calcsize(_PART)}x")


def _columns_a_thread(call: MergeCall) -> int:
    return 8 if call.outs[0].shape[-1] % 8 == 0 and all(is_aligned(part) for part in call.outs) else 1
