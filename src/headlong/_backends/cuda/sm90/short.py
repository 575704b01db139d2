"""The launchers of the kernels for many short sequences, and the choice between those and the persistent ones.

A *pair* is one sequence and KV head. Its *rows* are its queries × the heads of the group.
"""

import functools
import math
from typing import Any, NamedTuple

import torch

from headlong._backends.cuda import arguments, elementwise, registry
from headlong._backends.cuda.arguments import Fields, Problem, divisor, heads, readable
from headlong._backends.cuda.jit.program import Program, Scratch
from headlong._backends.cuda.jit.source import Source
from headlong._backends.cuda.sm90 import backward, backward_tiles, forward
from headlong._core.calls import BackwardCall, Gradients, Plan
from headlong._core.limits import round_up
from headlong._core.spec import Spec

# With fewer pairs a call takes a few microseconds either way, which is not worth a compilation for each 16 keys.
MIN_PAIRS = 128
MIN_PACKED_PAIRS = 512  # these also pay for more launches
MAX_KEYS = registry.SHORT_FORWARD.limits["keys of a dense sequence"]

_SM_SHARED_BYTES, _CTA_RESERVED_BYTES, _MOST_CTAS = 228 << 10, 1024, 32
_MOST_WARPS = 4  # that a forward CTA takes for the sake of its rows
_DBIAS_WARPS = 24  # for each SM, where CTAs sum the gradient of a bias over their sequences

_PACKED_TILE_KEYS, _LIST_THREADS = 32, 1024
_PACKED_FORWARD_CTAS = 16  # for each SM, which walk a list
_PACKED_BACKWARD_WARPS = 16  # likewise, in the CTAs of each size
_MAX_PACKED_ROWS = 2**12  # of one pair, whose tiles one thread lists


def takes_forward(call: Spec) -> bool:
    """With `batch_invariant` the choice may depend neither on the batch nor on k's length."""
    if call.batch_invariant or not _suits(registry.SHORT_FORWARD, call):
        return False
    return not call.packed or not (call.masks_elements or forward.choose_shape(call).split_rows)


def takes_backward(call: Spec) -> bool:
    return _suits(registry.SHORT_BACKWARD, call) and not (call.packed and call.masks_elements)


def _suits(kernel: registry.Kernel, call: Spec) -> bool:
    if not (call.k.numel() and _is_faster(kernel, call)):
        return False
    return not arguments.decline(kernel, call, {} if call.packed else {"keys of a dense sequence": call.k.shape[1]})


def _is_faster(kernel: registry.Kernel, call: Spec) -> bool:
    """Compare with the persistent kernels, as measured on an H100."""
    (queries, heads, head_dim), (keys, _, value_dim) = call.q.shape[-3:], call.v.shape[-3:]
    if call.packed:
        # At these mean lengths even a batch whose sequences are all alike gains what the extra launches cost.
        longest = (96 if head_dim + value_dim <= 128 else 64) * (2 if _pairs(call) >= 8 * MIN_PACKED_PAIRS else 1)
        is_short = _rows(call) <= 192 * call.batch or (kernel is registry.SHORT_BACKWARD and queries <= 32 * call.batch)
        return is_short and keys <= longest * call.batch and _pairs(call) >= MIN_PACKED_PAIRS
    if _pairs(call) < MIN_PAIRS:
        return False
    rows, tile_keys = _rows(call), _tile_keys(call)
    if kernel is registry.SHORT_FORWARD:
        # A persistent work tile takes at least 1.7 µs, in which an SM moves up to 50 KB or finds 80 × 80 scores here.
        moved = 2 * (rows + keys) * (head_dim + value_dim)
        few_keys = tile_keys <= (32 if head_dim + value_dim <= 128 else 16)  # that any number of rows gains
        return few_keys or (moved <= 50 << 10 and rows * tile_keys <= 80 * 80)
    if tile_keys > 64:  # few such CTAs fit an SM
        return rows <= tile_keys and max(head_dim, value_dim) <= 64
    # One CTA walks all of a pair's rows, where the persistent kernel shares out its steps of one head and 64 queries.
    return queries <= 256 and rows <= 2048 and 64 * -(-rows // tile_keys) <= call.batch * heads * -(-queries // 64)


def _most_steps(call: Spec) -> int:
    """Count the short forward kernel's steps that take as long as one of the persistent kernel's work tiles.

    A step is a tile of rows with one of keys.
    """
    return 1408 // max(call.q.shape[-1] + call.v.shape[-1], 96)


def _size_classes(call: Spec) -> dict[int, int]:
    """Give the keys of each tile that the backward pass of a packed batch launches, and the most rows for it.

    One CTA takes all of a pair's tiles of rows in turn, which may not outlast the rest of the batch.
    """
    row_tiles = min(max(call.batch * call.q.shape[1] // 512, 2), 32) if _rows(call) > len(call.k) else 1
    takes_more = row_tiles == 1 and max(call.q.shape[-1], call.v.shape[-1]) <= 64  # as in a dense batch
    return {keys: keys * row_tiles for keys in (16, 32, 64, *[MAX_KEYS] * takes_more)}


def _pairs(call: Spec) -> int:
    return call.batch * call.k.shape[-2]


def _rows(call: Spec) -> int:
    """Count those of one pair, or if the sequences are packed of one KV head."""
    return call.q.shape[-3] * call.q.shape[-2] // call.k.shape[-2]


def _tile_keys(call: Spec) -> int:
    return _PACKED_TILE_KEYS if call.packed else round_up(call.k.shape[1], 16)


def _forward_warps(call: Spec) -> int:
    if call.packed:
        return 1 if _rows(call) <= 12 * call.batch else 2
    return max(_tile_keys(call) // 16, 1 if _rows(call) <= 16 else 2 if _rows(call) <= 32 else _MOST_WARPS)


def _bias_bytes(call: Spec) -> int:
    """Return the size of an element if the bias goes through shared memory, and otherwise 0.

    Those copies bypass L1, so all SMs would queue for the few lines of a small bias, or of a row that queries share.
    """
    if (bias := call.score.bias) is None:
        return 0
    sizes = [size if stride else 1 for size, stride in zip(bias.shape, bias.stride(), strict=True)]
    is_large = math.prod(sizes) * bias.itemsize >= 16 << 10 and sizes[-2:-1] == [call.q.shape[1]]
    return elementwise.staged_bias_bytes(call) if is_large else 0


class Variant(NamedTuple):
    """All about a call that needs a kernel of its own in either pass."""

    input_format: torch.dtype
    head_dim: int
    value_dim: int
    tile_keys: int
    packed: bool
    nonlinear: bool
    biased: bool
    bias_bytes: int
    elements: elementwise.Variant

    @classmethod
    def of(cls, call: Spec, tile_keys: int, backward: BackwardCall | None = None) -> "Variant":
        sizes = call.q.shape[-1], call.v.shape[-1], tile_keys, call.packed
        score = call.score.nonlinear, call.score.alibi_slopes is not None, _bias_bytes(call)
        return cls(call.q.dtype, *sizes, *score, elementwise.Variant.of(call, backward))

    @property
    def warp_bias_bytes(self) -> int:
        return elementwise.bias_tile_bytes(self.bias_bytes, 16, self.tile_keys)

    def source(self, kernel: registry.Kernel, warps: int, shared_bytes: int, registers: int, **more: Any) -> Source:
        """A thread needs about `registers`. It takes more only where that costs an SM none of its CTAs."""
        registers += 24 * (self.elements.dropout or self.elements.listed)
        resident_warps = 4 * (512 // round_up(min(registers, 256), 8))  # each quarter of an SM has 512 a lane
        ctas = min(_SM_SHARED_BYTES // (shared_bytes + _CTA_RESERVED_BYTES), resident_warps // warps, _MOST_CTAS)
        constants = self._asdict() | self.elements.constants() | more
        constants |= {"threads": 32 * warps, "shared_bytes": shared_bytes, "min_ctas": ctas}
        del constants["elements"]
        return Source.of(kernel.path, constants, 32 * warps, shared_bytes, functions=self.elements.functions)


class Backward(NamedTuple):
    """What else the backward kernel compiles in."""

    output_format: torch.dtype
    gradient_format: torch.dtype
    whole_rows: bool
    many_tiles: bool  # of rows
    sums_dbias: bool  # over a CTA's sequences, before it adds to the gradient
    stores_dbias: bool


def _tile_bytes(rows: int, width: int) -> int:
    """Return the size of a `PaddedTile`."""
    return rows * (2 * round_up(width, 16) + 16)


@functools.lru_cache(maxsize=1024)
def forward_source(variant: Variant, output_format: torch.dtype, warps: int) -> Source:
    keys, value_dim = variant.tile_keys, variant.value_dim
    tiles = _tile_bytes(16 * warps + keys, variant.head_dim) + _tile_bytes(keys, value_dim)
    shared_bytes = tiles + (warps * variant.warp_bias_bytes or 16)
    registers = 72 + (keys + value_dim) // 2 if variant.packed else 56 + max(keys, value_dim) // 2
    return variant.source(registry.SHORT_FORWARD, warps, shared_bytes, registers, output_format=output_format)


@functools.cache
def list_source(tile_rows: int) -> Source:
    sizes = dict(tile_rows=tile_rows, tile_keys=_PACKED_TILE_KEYS, max_rows=_MAX_PACKED_ROWS)
    return Source.of(registry.SHORT_LIST.path, {"threads": _LIST_THREADS, **sizes}, _LIST_THREADS)


@functools.lru_cache(maxsize=1024)
def backward_source(variant: Variant, own: Backward) -> Source:
    keys, dims = variant.tile_keys, (variant.head_dim, variant.value_dim)
    scores = max(2 * _tile_bytes(16, keys), variant.warp_bias_bytes)
    shared_bytes = keys // 16 * scores + sum(_tile_bytes(2 * keys, dim) for dim in dims)
    by_score = keys // 2 * (2 + variant.nonlinear + variant.elements.wants_dbias) + 16 * own.sums_dbias
    registers = 48 + (by_score + sum(dims) // 2 + 32 if own.many_tiles else max(by_score, max(dims) // 2 + 16))
    registers += 16 * variant.packed
    return variant.source(registry.SHORT_BACKWARD, keys // 16, shared_bytes, registers, **own._asdict())


def plan_forward(call: Spec) -> Plan:
    kernel = str(registry.SHORT_FORWARD)
    if call.packed:
        kernel += f", beside {registry.FORWARD.name} for the long ones that {registry.SHORT_LIST.name} finds"
    return Plan(kernel, f"{16 * _forward_warps(call)} rows × {_tile_keys(call)} keys")


def plan_backward(call: Spec) -> Plan:
    kernel, sizes = str(registry.SHORT_BACKWARD), _size_classes(call) if call.packed else [_tile_keys(call)]
    if call.packed:
        kernel += f", beside {registry.BACKWARD.name} for the long ones that {registry.BACKWARD_PREPROCESS.name} finds"
    return Plan(kernel, ", ".join(f"{keys} keys × {keys} rows" for keys in sizes))


def add_forward(program: Program, problem: Problem) -> None:
    call, warps = problem.call, _forward_warps(problem.call)
    row_tiles, fields = -(-_rows(call) // (16 * warps)), problem.fields(pools=False)
    listed = _add_list(program, problem, fields, 16 * warps) if call.packed else None
    program.add(
        forward_source(Variant.of(call, _tile_keys(call)), problem.out.dtype, warps),
        (program.target.sms * _PACKED_FORWARD_CTAS if call.packed else _pairs(call) * row_tiles, 1),
        problem=fields,
        elementwise=elementwise.Elementwise(program, call, Scratch(0)).unmapped_fields(),
        **dict(q=heads(problem.q), k=heads(problem.k), v=heads(problem.v)),
        kv_heads=divisor(call.k.shape[-2]),
        row_tiles=divisor(row_tiles),
        list=listed,
    )


def _tile_list(end: Scratch, capacity: int) -> Fields:
    """Lay out a `TileList` of kernels/sm90/short/list.cuh from `end` on."""
    return dict(count=(count := end.then(4)), tiles=count.then(8 * capacity), capacity=capacity)


def _add_list(program: Program, problem: Problem, fields: Fields, tile_rows: int) -> Fields:
    """Add the launch that divides a packed batch's sequences, and the persistent kernel's. Return the short list."""
    call, shape = problem.call, forward.choose_shape(problem.call)
    # The rows outside the offsets are two more sequences.
    listed = _tile_list(counter := Scratch(4), _rows(call) // tile_rows + call.batch + 2)
    long_tiles = _tile_list(listed["tiles"], len(call.q) // shape.heights.tokens + call.batch + 2)
    program.add(
        list_source(tile_rows),
        (1, 1),
        problem=fields,
        short_tiles=listed,
        long_tiles=long_tiles,
        counter=counter,
        long_tokens=divisor(shape.heights.tokens),
        most_steps=_most_steps(call) * call.q.shape[1] // call.k.shape[1] // shape.heads_per_tile,
    )
    forward.add(program, problem, listed=dict(long_tiles=long_tiles, counter=counter))
    return listed


def reads_out(call: BackwardCall) -> bool:
    """With `whole_rows`, only the long sequences of a packed batch need the output."""
    return call.forward.packed or not call.whole_rows


def stores_dbias(call: BackwardCall) -> bool:
    """Say whether the backward kernel writes the bias's gradient itself, as it does if each element has one term."""
    spec, bias = call.forward, call.forward.score.bias
    scores = spec.q.shape[:-1].numel() * spec.k.shape[1]
    return call.wants_dbias and bias is not None and bias.itemsize <= 4 and bias.numel() == scores


def add_backward(program: Program, call: BackwardCall, gradients: Gradients) -> None:
    """Unless it `stores_dbias`, the kernel adds to `dbias`, which must be fp32 zeros."""
    spec, dout, dlse = call.forward, readable(call.dout), None if call.dlse is None else call.dlse.contiguous()
    out, lse = readable(call.out) if reads_out(call) else call.out, call.lse.contiguous()
    problem = Problem(spec, out, lse)
    sequences, kv_heads = spec.batch, spec.k.shape[-2]
    dbias, stores = elementwise.score_tensor(gradients.dbias), stores_dbias(call)
    formats = spec.q.dtype if call.whole_rows else call.out.dtype, call.grad_dtype
    elements = elementwise.Elementwise(program, spec, Scratch(0), call)
    shared: Fields = dict(
        problem=problem.fields(pools=False),
        elementwise=elements.unmapped_fields(delta=gradients.delta, dbias=dbias),
        **dict(q=heads(problem.q), k=heads(problem.k), v=heads(problem.v), out=heads(out), dout=heads(dout)),
        **dict(dlse=dlse, dq=gradients.dq, dk=gradients.dk, dv=gradients.dv),
        kv_heads=divisor(kv_heads),
        scale=spec.score.scale,
    )

    def source(keys: int, rows: int, sums: bool = False) -> Source:
        own = Backward(*formats, call.whole_rows, rows > keys, sums, stores)
        return backward_source(Variant.of(spec, keys, call), own)

    if spec.packed:
        # With the tensors that have been made readable, so that none is copied twice.
        spec = spec._replace(q=problem.q, kv=spec.kv._replace(k=problem.k, v=problem.v))
        call = call._replace(forward=spec, out=out, lse=lse, dout=dout, dlse=dlse)
        for size in reversed(_add_long_backward(program, call, gradients)):  # the quickest CTAs even out the finish
            keys, rows = size["most_keys"], size["most_rows"]
            ctas = min(program.target.sms * (_PACKED_BACKWARD_WARPS * 16 // keys), _pairs(spec))
            program.add(source(keys, rows), (ctas, 1), **shared, sequence_step=0, list=size["list"])
        return
    keys, rows = _tile_keys(spec), _rows(spec)
    if sums := dbias is not None and dbias["batch_stride"] == 0 and not (rows > keys or stores):
        sequences = min(sequences, max(program.target.sms * _DBIAS_WARPS // (keys // 16 * kv_heads), 1))
    program.add(source(keys, rows, sums), (sequences * kv_heads, 1), **shared, sequence_step=sequences, list=None)


def _add_long_backward(program: Program, call: BackwardCall, gradients: Gradients) -> list[Fields]:
    """Add the persistent kernel's launches, of which the first divides the sequences. Return each `SizeClass`."""
    long_tiles = _tile_list(Scratch(0), backward.kv_tiles(call.forward))
    end, classes = long_tiles["tiles"], []
    for keys, rows in _size_classes(call.forward).items():
        classes.append(dict(list=(listed := _tile_list(end, call.forward.batch)), most_keys=keys, most_rows=rows))
        end = listed["tiles"]
    lists = dict(classes=classes, long_tiles=long_tiles, long_keys=backward_tiles.TILE_KEYS)
    backward.add(program, call, gradients, lists, end)
    return classes
