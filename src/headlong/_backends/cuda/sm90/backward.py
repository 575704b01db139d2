"""The launcher of the backward kernel, and of the one that comes before it."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from headlong._backends.cuda import elementwise, registry
from headlong._backends.cuda.arguments import INT_MAX, Fields, Problem, heads, readable
from headlong._backends.cuda.jit import tensor_maps
from headlong._backends.cuda.jit.program import Counters, Mapped, Program, Scratch
from headlong._backends.cuda.jit.source import Constants, Source
from headlong._backends.cuda.jit.tensor_maps import PANEL_COLUMNS, Layout
from headlong._backends.cuda.jit.wgmma import wgmma_header
from headlong._backends.cuda.sm90 import forward as forward_kernel
from headlong._backends.cuda.sm90.backward_tiles import (
    HEIGHTS,
    TILE_KEYS,
    Pass,
    Sizes,
    choose_height,
    choose_passes,
    choose_slices,
    choose_stagger,
    ends_in_a_queue,
)
from headlong._core.calls import BackwardCall, Gradients, Plan
from headlong._core.spec import Spec

_THREADS, _WORK_STAGES = 384, 2
_COLUMN_GROUP, _ROW_GROUP = 8, 16  # as in kernels/sm90/backward/accumulators.cuh
SCHEDULER_COUNTERS = 2  # one for each pass

# Of the preprocessing kernel.
_PREPROCESS_THREADS, _CTA_TOKENS, _MAX_GRID_HEIGHT = 128, 16, 65535
_HEADS_AT_ONCE, _RESIDENT_CTAS = 4, 8  # of a CTA, and on an SM
_LISTING_THREADS = 1024  # where its first CTA also lists thousands of sequences

# Below this an LSE divided by the scale may overflow, and a negative scale would undo the term of an empty row.
_SMALLEST_SCALE = 1e-20


class Variant(NamedTuple):
    """All about a call that needs a kernel of its own."""

    input_format: torch.dtype
    gradient_format: torch.dtype
    packed: bool
    nonlinear: bool
    biased: bool
    elements: elementwise.Variant = elementwise.PLAIN
    leaves_short: bool = False  # the short sequences of a packed batch, to their own kernels


class _Accumulator(NamedTuple):
    """The sizes of an `Accumulator` in global memory. One for sums of a single term has no lines."""

    groups: int
    tiles: int
    counters: int
    floats: int

    @classmethod
    def of(cls, lines: int, rows: int, sequences: int, group: int, tile: int, columns: int) -> "_Accumulator":
        groups, tiles = ((rows + sequences * (run - 1)) // run for run in (group, tile))
        # The last tile is read whole, however few its rows.
        return cls(groups, tiles, lines * tiles, lines and (lines * groups * group + tile) * columns)

    def fields(self, sums: Scratch, counters: Scratch, first_kv_head: int = 0) -> Fields:
        return dict(sums=sums, counters=counters, groups=self.groups, acc_tiles=self.tiles, first_kv_head=first_kv_head)


@functools.lru_cache(maxsize=1024)
def source(variant: Variant, shape: Pass) -> Source:
    derived = {name: getattr(shape, name) for name in ("shared_bytes", "transposes_dq", "dkv_columns")}
    constants = variant._asdict() | variant.elements.constants() | shape._asdict() | derived
    del constants["elements"]
    instructions = wgmma_header(shape.widths, variant.input_format)
    return Source.of(
        registry.BACKWARD.path, constants, _THREADS, shape.shared_bytes, instructions, variant.elements.functions
    )


@functools.lru_cache(maxsize=1024)
def preprocess_source(variant: Variant, output_format: torch.dtype) -> Source:
    threads = _LISTING_THREADS if variant.leaves_short else _PREPROCESS_THREADS
    constants: Constants = {
        **dict(zip(variant._fields[:3], variant[:3], strict=True)),
        "listed": variant.elements.listed,
        "unbounded": variant.elements.unbounded,
        "output_format": output_format,
        "leaves_short": variant.leaves_short,
        "threads": threads,
        "tokens": _CTA_TOKENS * threads // _PREPROCESS_THREADS,
        "scheduler_counters": SCHEDULER_COUNTERS,
        "max_work_tiles": registry.BACKWARD.limits["work tiles"],
    }
    return Source.of(registry.BACKWARD_PREPROCESS.path, constants, threads)


def plan(call: Spec) -> Plan:
    first, *others = _passes(call)
    slices = choose_slices(sizes_of(call), registry.target(call.device).sms)
    earlier = f"{registry.FORWARD.name} for any rows whose LSE is too coarse, then " * call.score.unbounded
    earlier += elementwise.kernels(call)
    return Plan(
        kernel=f"{earlier}{registry.BACKWARD} at head dims {first.head_dim}/{first.value_dim}"
        f"{', with a second launch for dv' if others else ''}, after {registry.BACKWARD_PREPROCESS.name}",
        tiles=f"{TILE_KEYS} keys × {first.tile_queries} queries, for {slices.heads_per_slice} heads in turn",
    )


def _passes(call: Spec) -> tuple[Pass, ...]:
    score, dropout = call.score, call.score.dropout_p > 0
    options = score.nonlinear or score.unbounded or dropout, elementwise.staged_bias_bytes(call)
    # Only plain dense calls have a kernel for each height, since `headlong compile` can build those ahead.
    plain = not (call.packed or call.masks_elements or score.unbounded or dropout)
    tallest = choose_height(call.q.shape[1]) if plain else HEIGHTS[0]
    passes = choose_passes(call.q.shape[-1], call.v.shape[-1], *options, tallest)
    # A low Q tile leaves room for the second store buffer that staggering needs.
    if plain and passes[0].store_buffers == 1 and ends_in_a_queue(sizes_of(call), registry.target(call.device).sms):
        return choose_passes(call.q.shape[-1], call.v.shape[-1], *options, HEIGHTS[-1])
    return passes


def kv_tiles(call: Spec) -> int:
    """Count those of one head in the whole batch; packed ones as `Schedule::find` counts them."""
    keys = call.k.shape[-3]
    return (keys + call.batch * (TILE_KEYS - 1)) // TILE_KEYS if call.packed else call.batch * -(-keys // TILE_KEYS)


def add(
    program: Program, call: BackwardCall, gradients: Gradients, lists: Fields | None = None, end: Scratch | None = None
) -> None:
    """The kernel adds to `dbias` and `dcaptured`, which must be fp32 zeros.

    With `lists`, the `BackwardLists` of kernels/sm90/short/list.cuh, it serves only the long sequences, and takes its
    scratch from their `end` on.
    """
    forward, score, sizes = call.forward, call.forward.score, sizes_of(call.forward)
    problem, dout = Problem(forward, readable(call.out), call.lse.contiguous()), readable(call.dout)
    passes = _passes(forward)
    slices = choose_slices(sizes, program.target.sms, call.deterministic)
    wide_heads = slices.wide_slices * slices.heads_per_slice
    single_heads = sizes.sequences * sizes.heads - wide_heads
    work_tiles = kv_tiles(forward) * (slices.wide_slices + single_heads * slices.max_q_splits) // sizes.sequences

    # A group of heads that is one work tile for each KV tile needs no accumulator for dk and dv.
    whole_groups = wide_heads // sizes.group if slices.heads_per_slice == sizes.group else 0
    dq, dkv = _dq_accumulator(sizes, passes[0]), _dkv_accumulator(sizes, passes[0], whole_groups)
    counters = (end or Scratch(0)).then(4 * (SCHEDULER_COUNTERS + dq.counters + dkv.counters))
    dq_counters = Scratch(4 * dq.counters, counters.start + 4 * SCHEDULER_COUNTERS)
    dkv_counters = Scratch(4 * dkv.counters, dq_counters.start + dq_counters.size)
    snapshot = counters.then(snapshot_bytes(forward))
    dq_sums = snapshot.then(4 * dq.floats)
    dkv_sums = dq_sums.then(4 * dkv.floats)
    rows = dkv_sums.then(16 * call.lse.numel() * score.unbounded)
    options = score.nonlinear, score.alibi_slopes is not None, elementwise.Variant.of(forward, call)
    variant, ctas = (
        Variant(forward.q.dtype, call.grad_dtype, forward.packed, *options, lists is not None),
        min(work_tiles, program.target.sms),
    )

    add_preprocess(program, variant, problem, call._replace(dout=dout), gradients, counters, snapshot, rows, lists)
    elements = None
    if variant.elements != elementwise.PLAIN:
        elements = elementwise.Elementwise(program, forward, rows, call)
    if elements is not None and score.unbounded:
        results = dict(rows=rows, delta=gradients.delta, whole_rows=call.whole_rows)
        undropped = forward._replace(score=score._replace(dropout_p=0.0), out_dtype=forward.q.dtype)
        forward_kernel.add(program, problem.of(undropped), renormalising=(elements, results))
    sums = dict(rows=rows, dbias=elementwise.score_tensor(gradients.dbias), dcaptured=gradients.dcaptured)
    stagger = 0 if call.deterministic else choose_stagger(sizes, passes[0], slices, program.target.sms)
    schedule = dict(work_tiles=work_tiles, max_tiles=INT_MAX, stagger=stagger, long_tiles=lists and lists["long_tiles"])
    for index, shape in enumerate(passes):
        counter = Scratch(4, counters.start + 4 * index) if forward.packed else Counters(index)
        fields = problem.fields(snapshot=snapshot, pools=False)
        tiling = elementwise.Tiling(shape.tile_queries, TILE_KEYS, ctas * (_WORK_STAGES + 1), backward=True)
        by_query, by_key = dict(q=problem.q, dout=dout, dq=gradients.dq), dict(k=problem.k, v=problem.v)
        by_key |= dict(dk=gradients.dk, dv=gradients.dv)
        program.add(
            source(variant, shape),
            (ctas, 1),
            **{name: rows_map(tensor, shape.tile_queries) for name, tensor in by_query.items()},
            **{name: rows_map(tensor, TILE_KEYS) for name, tensor in by_key.items()},
            problem=fields,
            schedule=dict(counter=counter, **schedule, **slices._asdict()),
            dq_accumulator=dq.fields(dq_sums, dq_counters),
            dkv_accumulator=dkv.fields(dkv_sums, dkv_counters, whole_groups),
            delta=gradients.delta,
            fp32_dq=gradients.dq,
            fp32_dk=gradients.dk,
            fp32_dv=gradients.dv,
            scale=score.scale,
            inverse_scale=1 / score.scale if score.scale >= _SMALLEST_SCALE else 0,
            deterministic=call.deterministic,
            elementwise=elements and elements.fields(fields, tiling, **sums),
            bias=elements and elements.bias_map(1, shape.tile_queries, TILE_KEYS),
        )


def snapshot_bytes(call: Spec) -> int:
    indices = call.sequences.index_tensors().values()
    return 4 * len(indices) * (call.batch + 1) * any(tensor is not None for tensor in indices)


def add_preprocess(
    program: Program,
    variant: Variant,
    problem: Problem,
    call: BackwardCall,
    gradients: Gradients,
    counters: Scratch,
    snapshot: Scratch,
    rows: Scratch | None = None,
    lists: Fields | None = None,
) -> None:
    """`call.dout` must be `readable`. The counters after the first `SCHEDULER_COUNTERS` become 0."""
    batch = 1 if call.forward.packed else call.forward.batch
    query_ctas, key_ctas = (-(-batch * tensor.shape[-3] // _CTA_TOKENS) for tensor in (problem.q, problem.k))
    width, height = query_ctas + key_ctas, -(-problem.q.shape[-2] // _HEADS_AT_ONCE)
    if width * height > _RESIDENT_CTAS * program.target.sms:  # starting a CTA then costs more than a second round
        height = min(-(-height // 2), _MAX_GRID_HEIGHT)
    program.add(
        preprocess_source(variant, problem.out.dtype),
        (max(program.target.sms, 2), 1) if variant.leaves_short else (width, height),
        problem=problem.fields(pools=False),
        out=heads(problem.out),
        dout=heads(call.dout),
        dlse=None if call.dlse is None else call.dlse.contiguous(),
        delta=gradients.delta,
        dq=gradients.dq,
        dk=gradients.dk,
        dv=gradients.dv,
        counters=counters,
        counter_count=counters.size // 4,
        snapshot=snapshot,
        query_ctas=query_ctas,
        dense_batch=batch,
        rows=rows,
        lists=lists,
    )


def sizes_of(call: Spec) -> Sizes:
    *_, queries, heads, head_dim = call.q.shape
    *_, keys, kv_heads, value_dim = call.v.shape
    return Sizes(
        call.packed,
        call.batch,
        queries,
        keys,
        heads,
        heads // kv_heads,
        head_dim,
        value_dim,
        elementwise.varies_by_head(call),
        call.masks_elements or min(call.mask.left, call.mask.right) < max(queries, keys),
    )


def _dq_accumulator(sizes: Sizes, shape: Pass) -> _Accumulator:
    lines, rows = sizes.heads if sizes.keys > TILE_KEYS else 0, sizes.queries * (1 if sizes.packed else sizes.sequences)
    group = _COLUMN_GROUP if shape.transposes_dq else _ROW_GROUP
    return _Accumulator.of(lines, rows, sizes.sequences, group, shape.tile_queries, shape.head_dim)


def _dkv_accumulator(sizes: Sizes, shape: Pass, whole_groups: int) -> _Accumulator:
    panels = sum(-(-dim // PANEL_COLUMNS) for dim in (sizes.head_dim, sizes.value_dim))
    kv_heads = sizes.heads // sizes.group
    groups = sizes.sequences * kv_heads - whole_groups
    if sizes.packed:
        lines, rows, sequences = kv_heads * panels, sizes.keys, sizes.sequences
    else:
        lines, rows, sequences = panels, groups * sizes.keys, groups
    return _Accumulator.of(groups and lines, rows, sequences, _ROW_GROUP, TILE_KEYS, shape.dkv_columns)


def rows_map(tensor: Tensor, tile_rows: int) -> Mapped | None:
    if tensor.dtype == torch.float32:
        return None
    return Mapped(tensor_maps.bounded_rows(Layout.of(tensor.shape, tensor.stride()), tile_rows), tensor)
