"""The host's side of `kernels/rotation/squad.cuh` and `kernels/rotation/new_tokens.cuh`."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from headlong._backends.cuda.alignment import readable
from headlong._backends.cuda.runtime.arguments import HEADS, INDEX_TABLE, heads, index_table, is_narrow
from headlong._backends.cuda.runtime.program import Field
from headlong._backends.cuda.runtime.source import Source
from headlong._core.calls import Rotation, StepCall

ROTATION = f"4P2q {INDEX_TABLE} q 3i2f0P"
NEW_TOKENS = f"{ROTATION} {HEADS * 2} f0P"

THREADS = 256
HEADS_AT_ONCE = 4

_MAX_HEAD_DIM = 512  # two octets in each lane of a warp
_MAX_HEADS = 2**30  # of all tokens together


class Variant(NamedTuple):
    """All about a rotation that needs a kernel of its own. The defaults do nothing."""

    rotation_lanes: int = 1
    norms: bool = False
    ropes: bool = False
    interleaved: bool = False
    weight_format: torch.dtype = torch.float32
    table_format: torch.dtype = torch.float32

    @classmethod
    def of(cls, rotation: Rotation, head_dim: int) -> "Variant":
        weight, table = rotation.q_weight, rotation.cos
        formats = (torch.float32 if tensor is None else tensor.dtype for tensor in (weight, table))
        lanes = 1 << (-(-head_dim // 16) - 1).bit_length()
        return cls(lanes, weight is not None, table is not None, table is not None and rotation.interleaved, *formats)

    def blocks(self, squads: int) -> int:
        return -(-squads * self.rotation_lanes // THREADS)


@functools.cache
def source(stem: str, variant: Variant, **constants: Any) -> Source:
    """Of a kernel that is built on `kernels/rotation/heads.cuh`."""
    constants = variant._asdict() | {"threads": THREADS, "heads_at_once": HEADS_AT_ONCE} | constants
    return Source.of(stem, constants, THREADS)


def unsuitable(rotation: Rotation, q: Tensor, k: Tensor) -> str | None:
    """Why the kernels cannot rotate these, or None."""
    head_dim, rotary_dim = q.shape[-1], 0 if rotation.cos is None else 2 * rotation.cos.shape[1]
    if q.dtype not in (torch.bfloat16, torch.float16):
        return f"it serves bf16 and fp16, not {q.dtype}"
    if head_dim % 8 or head_dim > _MAX_HEAD_DIM or rotary_dim % 16:
        return (
            f"it serves head dims that are multiples of 8 up to {_MAX_HEAD_DIM}, and rotary dims that are multiples of "
            f"16, not {head_dim} and {rotary_dim}"
        )
    if any(tensor.dtype == torch.float64 or not tensor.numel() for tensor in tables(rotation).values()):
        return "it serves no weights or tables that are in fp64 or empty"
    if (q.numel() + k.numel()) // head_dim > _MAX_HEADS or not is_narrow(rotation.positions):
        return f"it serves at most {_MAX_HEADS} rows (tokens × heads), and positions that are less than 2 GiB apart"
    return None


def fields(rotation: Rotation, head_dim: int) -> list[Field]:
    q_weight, k_weight, cos, sin = (None if one is None else readable(one) for one in rotation.tensors()[:4])
    positions = rotation.positions
    return [
        *(0 if tensor is None else tensor for tensor in (q_weight, k_weight, cos, sin)),
        *(0 if table is None else table.stride(0) * table.itemsize for table in (cos, sin)),
        *index_table(positions),
        positions.stride(0) * positions.itemsize if positions is not None and positions.dim() == 2 else 0,
        0 if cos is None else min(len(cos), 2**31 - 1),
        *(head_dim // 8, 0 if cos is None else cos.shape[1] // 8, rotation.eps, rotation.weight_offset),
    ]


def new_token_fields(call: StepCall) -> list[Field]:
    k, v = readable(call.k), readable(call.v)
    return [*fields(call.rotation, k.shape[-1]), *heads(k), *heads(v), call.attention.scales.k.factor]


def tables(rotation: Rotation) -> dict[str, Tensor]:
    """The weights and tables that are given, by name."""
    named = zip(("q_weight", "k_weight", "cos", "sin"), rotation.tensors(), strict=False)
    return {name: tensor for name, tensor in named if tensor is not None}
