"""The launch that widens FP8 keys and values ahead of the forward kernel, for sequences with many Q tiles.

Shared memory is nearly as busy as the tensor cores in that kernel, so widening there slows it by half, for each Q tile.
"""

import functools
from typing import NamedTuple

import torch

from headlong._backends.cuda import registry
from headlong._backends.cuda.arguments import RESIZING, Fields, divisor
from headlong._backends.cuda.jit.program import Program, Scratch
from headlong._backends.cuda.jit.source import Constants, Source
from headlong._core.calls import size_class
from headlong._core.spec import Spec

MAX_BYTES = 256 << 20

_MIN_ROWS = 1024  # that read a key; about 800 repay its trip through memory
_MAX_SEQUENCES = 2048
_THREADS, _CTAS_PER_SM = 512, 4
_RUN_BYTES = 16


class Room(NamedTuple):
    rows: int  # of all KV heads
    keys: Scratch
    values: Scratch
    scales: Scratch  # empty unless they are dynamic
    runs: Scratch  # which come last
    folded: bool  # whether dynamic scales go into the rows, which changes the bits and needs bf16's range

    def fields(self) -> Fields:
        scales = self.scales if self.scales.size else None
        return dict(runs=self.runs, scales=scales, capacity=self.rows, folded=self.folded)


@functools.cache
def source(input_format: torch.dtype, cache_format: torch.dtype, packed: bool) -> Source:
    constants: Constants = {
        "input_format": input_format,
        "cache_format": cache_format,
        "packed": packed,
        "max_sequences": _MAX_SEQUENCES,
        "threads": _THREADS,
        "ctas_per_sm": _CTAS_PER_SM,
    }
    return Source.of(registry.WIDEN_KV.path, constants, _THREADS)


def choose_room(call: Spec, queries: int, batch: int) -> Room | None:
    """Return the scratch for a call of these sizes, unless it could gain nothing. Packed `queries` are the batch's."""
    least, reach = _min_queries(call), call.mask.left + call.mask.right + 1
    most = size_class(call.most_queries) if call.packed else queries
    if call.k.dtype == call.q.dtype or min(most, reach) < least or batch > _MAX_SEQUENCES:
        return None
    sequences = min(batch, queries // least) if call.packed else batch
    key_bytes, value_bytes = (2 * tensor.shape[-2] * tensor.shape[-1] for tensor in (call.k, call.v))
    rows = min(sequences * min(call.kv.capacity, reach + queries), MAX_BYTES // (key_bytes + value_bytes))
    keys = Scratch(rows * key_bytes)
    values = keys.then(rows * value_bytes)
    scales = values.then(rows * call.k.shape[-2] * 8 * call.scales.k.dynamic)
    folded = call.scales.k.dynamic and call.q.dtype == torch.bfloat16 and not call.batch_invariant
    return Room(rows, keys, values, scales, scales.then(batch * _RUN_BYTES), folded) if rows else None


def add(program: Program, call: Spec, fields: Fields, room: Room) -> None:
    """Take the forward kernel's `problem`."""
    program.add(
        source(call.q.dtype, call.k.dtype, call.packed),
        (_CTAS_PER_SM * program.target.sms, 1),
        RESIZING,
        problem=fields,
        wide=room.fields(),
        keys=room.keys,
        values=room.values,
        min_queries=_min_queries(call),
        kv_heads=divisor(call.k.shape[-2]),
        vec8s=divisor(max(call.k.shape[-1], call.v.shape[-1]) // 8),
    )


def _min_queries(call: Spec) -> int:
    return max(_MIN_ROWS * call.k.shape[-2] // call.q.shape[-2], registry.DECODE.limits["queries a sequence"] + 1)
