"""The launcher of `kernels/backward.cu`."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from headlong._backends.cuda import hardware
from headlong._backends.cuda.alignment import readable
from headlong._backends.cuda.launchers import prepare
from headlong._backends.cuda.launchers.backward_tiles import TILE_KEYS, Pass, Sizes, choose_passes, choose_slices
from headlong._backends.cuda.launchers.forward_tiles import round_up
from headlong._backends.cuda.launchers.problem import PROBLEM, Problem, index_tensors
from headlong._backends.cuda.runtime import tensor_maps
from headlong._backends.cuda.runtime.instructions import wgmma_header
from headlong._backends.cuda.runtime.program import Field, Mapped, Program, Scratch
from headlong._backends.cuda.runtime.source import Source
from headlong._backends.cuda.runtime.tensor_maps import PANEL_COLUMNS, Layout
from headlong._core.calls import BackwardCall, Gradients, Plan
from headlong._core.spec import Spec

_LEDGER = "PP3q"
# The problem; the schedule; two ledgers; the row dots and the gradients; the scale, its inverse and `deterministic`.
_ARGUMENTS = tensor_maps.layout_with_maps(7, f"{PROBLEM} P6i {_LEDGER * 2} 4P 2fi")

_THREADS = 384
_QUERY_GROUP, _KEY_GROUP = 8, 16  # as in kernels/backward/sums.cuh

# Below this an LSE divided by the scale may overflow, and a negative scale would undo the term of an empty row.
_SMALLEST_SCALE = 1e-20


class Variant(NamedTuple):
    """All about a call that needs a kernel of its own."""

    input_format: torch.dtype
    gradient_format: torch.dtype
    packed: bool
    softcap: bool
    alibi: bool


class _Ledger(NamedTuple):
    """The sizes of a `Ledger` in kernels/backward/sums.cuh. A ledger for sums of one term each has no lines."""

    groups: int
    pieces: int
    counters: int
    floats: int

    @classmethod
    def of(cls, lines: int, rows: int, sequences: int, group: int, piece: int, columns: int) -> "_Ledger":
        groups, pieces = ((rows + sequences * (run - 1)) // run for run in (group, piece))
        # The last piece is read whole, however few its rows.
        return cls(groups, pieces, lines * pieces, lines and (lines * groups * group + piece) * columns)


@functools.cache
def source(variant: Variant, shape: Pass) -> Source:
    sizes = {"argument_bytes": _ARGUMENTS.size, "shared_bytes": shape.shared_bytes}
    constants = variant._asdict() | shape._asdict() | sizes
    instructions = wgmma_header(shape.widths, variant.input_format)
    return Source.of("backward", constants, _THREADS, shape.shared_bytes, instructions)


def plan(call: Spec) -> Plan:
    first, *others = choose_passes(call.q.shape[-1], call.v.shape[-1], call.score.softcap is not None)
    slices = choose_slices(_sizes(call), hardware.multiprocessors(call.device.index))
    return Plan(
        kernel=f"headlong_backward (persistent, TMA and wgmma, head dims {first.head_dim}/{first.value_dim}"
        f"{', with a second launch for dv' if others else ''}), after headlong_prepare",
        tiles=f"{TILE_KEYS} keys × {first.block_queries} queries, for {slices.heads_per_slice} heads in turn",
    )


def key_tiles(call: Spec) -> int:
    """Of one head in the whole batch; packed ones as `Schedule::find` counts them."""
    keys = call.k.shape[-3]
    return (keys + call.batch * (TILE_KEYS - 1)) // TILE_KEYS if call.packed else call.batch * -(-keys // TILE_KEYS)


def add(program: Program, call: BackwardCall, gradients: Gradients) -> None:
    forward, device, sizes = call.forward, call.device.index, _sizes(call.forward)
    problem, dout = Problem.of(forward, readable(call.out), call.lse.contiguous()), readable(call.dout)
    passes = choose_passes(sizes.head_dim, sizes.value_dim, forward.score.softcap is not None)
    slices = choose_slices(sizes, hardware.multiprocessors(device))
    single_heads = sizes.sequences * sizes.heads - slices.wide_slices * slices.heads_per_slice
    tickets = key_tiles(forward) * (slices.wide_slices + single_heads) // sizes.sequences * slices.most_stretches

    # A sequence whose every group is one ticket a tile has no sums of dk and dv.
    whole = slices.heads_per_slice == sizes.group and slices.most_stretches == 1
    first_split = slices.wide_slices * slices.heads_per_slice // sizes.heads if whole else 0
    queries, keys = _query_ledger(sizes, passes[0]), _key_ledger(sizes, sizes.sequences - first_split)
    counters = Scratch(4 * (prepare.TICKET_COUNTERS + queries.counters + keys.counters))
    query_counters = Scratch(4 * queries.counters, 4 * prepare.TICKET_COUNTERS)
    key_counters = Scratch(4 * keys.counters, query_counters.start + query_counters.size)
    indices = index_tensors(problem.call)
    snapshot = counters.then(4 * len(indices) * (sizes.sequences + 1) * any(tensor is not None for tensor in indices))
    query_sums = snapshot.then(4 * queries.floats)
    key_sums = query_sums.then(4 * keys.floats)
    dlse = None if call.dlse is None else call.dlse.contiguous()
    prepare.add(program, problem, dout, dlse, gradients, counters, snapshot)

    options = forward.packed, forward.score.softcap is not None, forward.score.alibi_slopes is not None
    variant = Variant(forward.q.dtype, call.grad_dtype, *options)
    for index, shape in enumerate(passes):
        rows = shape.block_queries
        fields = (
            *(_map(problem.q, rows), _map(problem.k, TILE_KEYS), _map(problem.v, TILE_KEYS), _map(dout, rows)),
            *(_map(gradients.dq, rows), _map(gradients.dk, TILE_KEYS), _map(gradients.dv, TILE_KEYS)),
            *problem.fields(0, snapshot),
            *(Scratch(4, 4 * index), tickets, 2**31 - 1, *slices),
            *(query_sums, query_counters, queries.groups, queries.pieces, 0),
            *(key_sums, key_counters, keys.groups, keys.pieces, first_split),
            *(gradients.delta, gradients.dq, gradients.dk, gradients.dv),
            *(
                forward.score.scale,
                1 / forward.score.scale if forward.score.scale >= _SMALLEST_SCALE else 0,
                call.deterministic,
            ),
        )
        blocks = min(tickets, hardware.multiprocessors(device))
        program.add(source(variant, shape), (blocks, 1), _ARGUMENTS, fields)


def _sizes(call: Spec) -> Sizes:
    *_, queries, heads, head_dim = call.q.shape
    *_, keys, kv_heads, value_dim = call.v.shape
    return Sizes(call.packed, call.batch, queries, keys, heads, heads // kv_heads, head_dim, value_dim)


def _query_ledger(sizes: Sizes, shape: Pass) -> _Ledger:
    lines, rows = sizes.heads if sizes.keys > TILE_KEYS else 0, sizes.queries * (1 if sizes.packed else sizes.sequences)
    columns = round_up(sizes.head_dim, PANEL_COLUMNS)
    return _Ledger.of(lines, rows, sizes.sequences, _QUERY_GROUP, shape.block_queries, columns)


def _key_ledger(sizes: Sizes, sequences: int) -> _Ledger:
    panels = sum(-(-dim // PANEL_COLUMNS) for dim in (sizes.head_dim, sizes.value_dim))
    lines, rows = sequences and sizes.heads // sizes.group * panels, sizes.keys * (1 if sizes.packed else sequences)
    return _Ledger.of(lines, rows, sequences, _KEY_GROUP, TILE_KEYS, PANEL_COLUMNS)


def _map(tensor: Tensor, tile_rows: int) -> Field:
    if tensor.dtype == torch.float32:
        return b""
    return Mapped(tensor_maps.bounded_rows(Layout.of(tensor.shape, tensor.stride()), tile_rows), tensor)
