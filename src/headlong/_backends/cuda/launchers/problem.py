"""The host's side of `kernels/call/problem.cuh`: either kind of call, as every attention kernel is told it."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from headlong._backends.cuda.alignment import readable
from headlong._backends.cuda.runtime.arguments import (
    DIVISOR,
    HEAD_TABLE,
    INDEX_TABLE,
    divisor,
    head_table,
    index_table,
    is_narrow,
    scale_table,
)
from headlong._backends.cuda.runtime.program import Field, Scratch
from headlong._core.limits import FP8_DTYPES, MAX_DISTANCE, MAX_LENGTH
from headlong._core.spec import Scale, Spec

# Batch; Window; Cache, with its two pools; sinks and slopes; outputs; sizes, scales and switches.
_POOL = f"P3qi0P {HEAD_TABLE}"
PROBLEM = f"{INDEX_TABLE * 5} 5i0P 2i {_POOL * 2} {INDEX_TABLE} qi{DIVISOR} {HEAD_TABLE * 2} PP i{DIVISOR}2i 3f 2i0P"

# The kernels count rows of q, padded to whole tiles, in 32-bit integers.
_MAX_ROWS, _MAX_SEQUENCES = 2**30, 2**22


class Problem(NamedTuple):
    """The call's tensors in a form that the kernels can read, and its outputs.

    An empty k or v has a stand-in of one row, so the numbers of pages and keys come from the call itself.
    """

    call: Spec
    q: Tensor
    k: Tensor
    v: Tensor
    out: Tensor
    lse: Tensor | None

    @classmethod
    def of(cls, call: Spec, out: Tensor, lse: Tensor | None) -> "Problem":
        return cls(call, readable(call.q), readable(call.k), readable(call.v), out, lse)

    def fields(self, short_queries: int, snapshot: Scratch | None = None) -> list[Field]:
        """With a `snapshot`, the kernel reads the index tensors from that: equal rows of int32, one for each."""
        call, q, k, v, out, lse = self
        *_, rows, heads, head_dim = q.shape
        left, right, softcap = call.mask.left, call.mask.right, call.score.softcap
        table, position = call.kv.block_table, call.sequences.q_offset
        tensors = index_tensors(call)
        indices: list[Field] = []
        for row, tensor in enumerate(tensors):
            if snapshot is None or tensor is None:
                indices += index_table(tensor)
            else:
                row_bytes = snapshot.size // len(tensors)
                indices += Scratch(row_bytes, snapshot.start + row * row_bytes), 4, False
        return [
            *indices,
            *(call.batch, rows, key_capacity(call), position or 0, position is not None),
            *(MAX_DISTANCE if left is None else left, MAX_DISTANCE if right is None else right),
            *_pool(k, call.scales.k),
            *_pool(v, call.scales.v),
            *index_table(table),
            *(0 if table is None else table.stride(0) * table.itemsize, min(call.k.shape[0], 2**31 - 1)),
            *divisor(min(max(call.k.shape[-3], 1), MAX_LENGTH)),
            *head_table(call.score.sinks),
            *head_table(call.score.alibi_slopes),
            *(out, 0 if lse is None else lse),
            *(heads, *divisor(heads // k.shape[-2]), head_dim, v.shape[-1]),
            *(0 if softcap is None else _key_scale(call) / softcap, score_scale(call), call.scales.v.factor),
            *(softcap is not None, short_queries),
        ]


def index_tensors(call: Spec) -> tuple[Tensor | None, ...]:
    """Those of `Batch` in kernels/call/sequences.cuh."""
    return (
        call.sequences.cu_seqlens_q,
        call.sequences.cu_seqlens_k,
        call.sequences.key_start,
        call.sequences.key_end,
        call.sequences.q_offsets,
    )


def key_capacity(call: Spec) -> int:
    return call.kv.capacity


def score_scale(call: Spec) -> float:
    """Takes q·k, or the softcap's tanh, to powers of two."""
    return (_key_scale(call) if call.score.softcap is None else call.score.softcap) * math.log2(math.e)


def unsuitable(call: Spec) -> str | None:
    """Why neither kernel can serve these queries, or None."""
    q = call.q
    if q.dtype not in (torch.bfloat16, torch.float16, *FP8_DTYPES):
        return f"it serves bf16, fp16 and FP8, not {q.dtype}"
    sequences = call.batch if call.packed else 0
    if sequences > _MAX_SEQUENCES or q.numel() // q.shape[-1] + sequences * q.shape[-2] > _MAX_ROWS:
        return f"it serves at most {_MAX_ROWS} rows (tokens × heads) and {_MAX_SEQUENCES} packed sequences"
    table = call.kv.block_table
    if not all(map(is_narrow, (*index_tensors(call), table))):
        return "it needs index tensors whose entries are less than 2 GiB apart"
    return None


def _key_scale(call: Spec) -> float:
    return call.score.scale * call.scales.k.factor


def _pool(tensor: Tensor, scale: Scale) -> tuple[Field, ...]:
    size = tensor.itemsize
    page, row, head, _ = (0, *tensor.stride())[-4:]
    return tensor, page * size, row * size, head * size, tensor.shape[-1] * size, *scale_table(scale)
