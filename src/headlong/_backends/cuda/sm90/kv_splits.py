"""The forward kernel's KV splits: the room for them, and the launch that merges them. The kernel chooses them."""

import functools

import torch

from headlong._backends.cuda import registry
from headlong._backends.cuda.arguments import RESIZING, Fields, Problem, divisor
from headlong._backends.cuda.jit.program import Program, Scratch
from headlong._backends.cuda.jit.source import Source
from headlong._backends.cuda.jit.structs import FORMATS
from headlong._backends.cuda.sm90.tile_heights import IDLE_CONSUMER
from headlong._core.spec import Spec

_MAX_WAVES = 4  # of CTAs that the splits fill; a fifth could win back a few percent at most
_MAX_SPLIT_SEQUENCES = 160  # more than there are SMs
_MAX_MEASURED_SEQUENCES = 2048  # that fit the smallest Q tiles' shared memory
_MANY_KEYS = 512  # by estimate, fewer take about as long as a merge
_MIN_SPLIT_KEYS = 64  # the narrowest KV tile

LIST_BYTES = 32 + 32 * _MAX_SPLIT_SEQUENCES
CONSTANTS = {
    "idle_consumer": IDLE_CONSUMER,
    "max_waves": _MAX_WAVES,
    "max_split_sequences": _MAX_SPLIT_SEQUENCES,
    "max_measured_sequences": _MAX_MEASURED_SEQUENCES,
    "split_list_bytes": LIST_BYTES,
}

_THREADS, _CTAS_PER_SM = 512, 2


@functools.cache
def source(indexed: bool = False, max_of_rows: bool = False) -> Source:
    constants = CONSTANTS | {
        "threads": _THREADS,
        "ctas_per_sm": _CTAS_PER_SM,
        "indexed": indexed,
        "max_of_rows": max_of_rows,
    }
    return Source.of(registry.MERGE_SPLITS.path, constants, _THREADS)


def count_tiles(call: Spec, queries: int, batch: int, work_tiles: int, sms: int, keys: int | None = None) -> int:
    """Return how many splits of Q tiles a call of these sizes needs room for: 0 if it could gain nothing.

    `keys` replaces the call's capacity.
    """
    keys = call.kv.capacity if keys is None else keys
    reach = min(keys, call.mask.left + call.mask.right + queries)
    if call.batch_invariant or reach < _MANY_KEYS or not 0 < batch <= _MAX_MEASURED_SEQUENCES:
        return 0
    if call.score.unbounded or call.score.dropout_p > 0:  # which the merge does not know
        return 0
    if not call.kv.paged and keys < 2 * queries:  # which leaves self-attention as it is
        return 0
    ragged = call.sequences.key_start is not None or call.sequences.key_end is not None
    fewest_tiles = 1 if call.packed else work_tiles // batch if ragged else work_tiles  # that are split together
    most = _MAX_WAVES * sms
    return min(most, work_tiles * (reach // _MIN_SPLIT_KEYS)) if 2 * fewest_tiles <= most else 0


def scratch(rows: int, value_dim: int, after: Scratch) -> Fields:
    values = after.then(rows * value_dim * 4)
    softmaxes = values.then(rows * 8)
    return dict(values=values, softmaxes=softmaxes, list=softmaxes.then(LIST_BYTES), capacity=rows)


def add_merge(
    program: Program, problem: Problem, fields: Fields, splits: Fields, row_results: Fields | None = None
) -> None:
    """Take the arguments of the kernel before it. Only sparse attention has `row_results`."""
    call, ctas = problem.call, _CTAS_PER_SM * program.target.sms
    scaled = call.scales.v.dynamic or call.k.dtype == torch.uint8  # values with the range of the queries' format
    program.add(
        source(row_results is not None, call.max_of == "row"),
        (ctas, 1),
        RESIZING,
        problem=fields,
        splits=splits,
        heads=divisor(call.q.shape[-2]),
        input_format=FORMATS[call.q.dtype],
        value_format=FORMATS[call.q.dtype if scaled else call.k.dtype],
        output_format=FORMATS[call.out_dtype],
        packed=call.packed,
        row_results=row_results,
    )
