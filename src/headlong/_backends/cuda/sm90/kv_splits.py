"""The forward kernel's KV splits: the room for them, and the launch that merges them. The kernel chooses them."""

import functools

from headlong._backends.cuda import registry
from headlong._backends.cuda.arguments import RESIZING, Fields, Problem, divisor
from headlong._backends.cuda.jit.program import Program, Scratch
from headlong._backends.cuda.jit.source import Source
from headlong._backends.cuda.jit.structs import FORMATS
from headlong._core.spec import Spec

_MAX_WAVES = 4  # of CTAs that the splits fill; a fifth could win back a few percent at most
_MAX_SPLIT_SEQUENCES = 160  # more than there are SMs
_MAX_MEASURED_SEQUENCES = 2048  # that fit the smallest Q tiles' shared memory
_MANY_KEYS = 512  # by estimate, fewer take about as long as a merge
_MIN_SPLIT_KEYS = 64  # the narrowest KV tile

LIST_BYTES = 32 + 32 * _MAX_SPLIT_SEQUENCES
CONSTANTS = {
    "max_waves": _MAX_WAVES,
    "max_split_sequences": _MAX_SPLIT_SEQUENCES,
    "max_measured_sequences": _MAX_MEASURED_SEQUENCES,
    "split_list_bytes": LIST_BYTES,
}

_THREADS, _CTAS_PER_SM = 512, 2


@functools.cache
def source() -> Source:
    constants = CONSTANTS | {"threads": _THREADS, "ctas_per_sm": _CTAS_PER_SM}
    return Source.of(registry.MERGE_SPLITS.path, constants, _THREADS)


def count_tiles(call: Spec, queries: int, batch: int, work_tiles: int, sms: int) -> int:
    """Return how many splits of Q tiles a call of these sizes needs room for: 0 if it could gain nothing."""
    keys = call.kv.capacity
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


def add_merge(program: Program, problem: Problem, fields: Fields, splits: Fields) -> None:
    """Take the forward kernel's arguments."""
    call, ctas = problem.call, _CTAS_PER_SM * program.target.sms
    program.add(
        source(),
        (ctas, 1),
        RESIZING,
        problem=fields,
        splits=splits,
        heads=divisor(call.q.shape[-2]),
        input_format=FORMATS[call.q.dtype],
        value_format=FORMATS[call.q.dtype if call.scales.v.dynamic else call.k.dtype],
        output_format=FORMATS[call.out_dtype],
        packed=call.packed,
    )
