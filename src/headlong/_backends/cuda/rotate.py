"""QK-norm and RoPE: the launcher of their own kernel, and the arguments that the other kernels share with it."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from headlong._backends.cuda import registry
from headlong._backends.cuda.arguments import INT_MAX, Fields, copies, heads, index_table, is_narrow, readable
from headlong._backends.cuda.jit.program import Program
from headlong._backends.cuda.jit.source import Source
from headlong._core.calls import Plan, Repeat, RotateCall, Rotation, StepCall

THREADS = 256
HEADS_AT_ONCE = 4  # in a head group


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

    def ctas(self, lane_groups: int) -> int:
        return -(-lane_groups * self.rotation_lanes // THREADS)


@functools.cache
def source(path: str, variant: Variant, input_format: torch.dtype, **constants: Any) -> Source:
    """Specialise a kernel that is built on `kernels/smxx/head_groups.cuh`."""
    constants = variant._asdict() | {"threads": THREADS, "heads_at_once": HEADS_AT_ONCE} | constants
    return Source.of(path, constants | {"input_format": input_format}, THREADS)


def decline(call: RotateCall) -> str | None:
    return decline_with(registry.ROTATE, call.rotation, call.q, call.k)


def decline_with(kernel: registry.Kernel, rotation: Rotation, q: Tensor, k: Tensor) -> str | None:
    if (reason := kernel.decline(q, q, sizes={"rows": (q.numel() + k.numel()) // q.shape[-1]})) is not None:
        return reason
    if rotation.cos is not None and rotation.cos.shape[1] % 8:
        return f"it serves rotary dims that are multiples of 16, not {2 * rotation.cos.shape[1]}"
    if any(tensor.dtype == torch.float64 or not tensor.numel() for tensor in tables(rotation).values()):
        return "it serves no weights or tables that are in fp64 or empty"
    return None if is_narrow(rotation.positions) else "it needs positions that are less than 2 GiB apart"


def plan(call: RotateCall) -> Plan:
    lanes = Variant.of(call.rotation, call.q.shape[-1]).rotation_lanes
    copied = copies(q=call.q, k=call.k, **tables(call.rotation))
    return Plan(registry.ROTATE.name, f"{lanes} lanes × {HEADS_AT_ONCE} heads", copied)


def run(call: RotateCall, q_out: Tensor, k_out: Tensor) -> Repeat:
    program, q, k = Program(call.device), readable(call.q), readable(call.k)
    variant, tokens = Variant.of(call.rotation, q.shape[-1]), q.shape[:-2].numel()
    head_groups = sum(-(-tensor.shape[-2] // HEADS_AT_ONCE) for tensor in (q, k))
    program.add(
        source(registry.ROTATE.path, variant, q.dtype),
        (variant.ctas(tokens * head_groups), 1),
        rotation=fields(call.rotation, q.shape[-1]),
        q=heads(q),
        k=heads(k),
        q_out=q_out,
        k_out=k_out,
        tokens=tokens,
        rows=q.shape[-3],
        heads=q.shape[-2],
        kv_heads=k.shape[-2],
    )
    return program.run()


def fields(rotation: Rotation, head_dim: int) -> Fields:
    given, positions = {name: readable(tensor) for name, tensor in tables(rotation).items()}, rotation.positions
    cos, sin = given.get("cos"), given.get("sin")
    return dict(
        q_weight=given.get("q_weight"),
        k_weight=given.get("k_weight"),
        cos=cos,
        sin=sin,
        cos_stride=_row_bytes(cos),
        sin_stride=_row_bytes(sin),
        positions_stride=_row_bytes(positions),
        positions=index_table(positions),
        max_positions=0 if cos is None else min(len(cos), INT_MAX),
        vec8s=head_dim // 8,
        rotary_vec8s=0 if cos is None else cos.shape[1] // 8,
        eps=rotation.eps,
        weight_offset=rotation.weight_offset,
    )


def _row_bytes(table: Tensor | None) -> int:
    return table.stride(0) * table.itemsize if table is not None and table.dim() == 2 else 0


def new_tokens(call: StepCall) -> Fields:
    k, v = readable(call.k), readable(call.v)
    return dict(rotation=fields(call.rotation, k.shape[-1]), k=heads(k), v=heads(v), k_factor=call.scales.k.factor)


def tables(rotation: Rotation) -> dict[str, Tensor]:
    """Return the weights and tables that are given, by name."""
    named = zip(("q_weight", "k_weight", "cos", "sin"), rotation.tensors(), strict=False)
    return {name: tensor for name, tensor in named if tensor is not None}
