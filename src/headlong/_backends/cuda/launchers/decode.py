"""The launcher of `kernels/decode.cu`."""

import functools
import struct
from typing import Any, NamedTuple

import torch

from headlong._backends.cuda import hardware
from headlong._backends.cuda.launchers import rotation
from headlong._backends.cuda.launchers.decode_tiles import GRANULE_KEYS, MAX_QUERIES, Tiles, choose_lanes, choose_tiles
from headlong._backends.cuda.launchers.problem import PROBLEM, Problem, key_capacity
from headlong._backends.cuda.runtime.arguments import DIVISOR, FLOAT_FORMATS, divisor
from headlong._backends.cuda.runtime.counters import COUNTERS, DECODE_START
from headlong._backends.cuda.runtime.program import Counters, Program, Scratch
from headlong._backends.cuda.runtime.source import Source
from headlong._core.calls import Plan, StepCall
from headlong._core.spec import Spec

# The problem; Sharing and the row tiles; Workspace; q and the output's format; and a step's new tokens, or zeros.
_FIELDS = f"{PROBLEM} 2i{DIVISOR}4i {DIVISOR} PPP2i P3q i0P"
_STEP_ARGUMENTS = struct.Struct(f"{_FIELDS} {rotation.NEW_TOKENS}")
_ARGUMENTS = struct.Struct(f"{_FIELDS} {struct.calcsize(rotation.NEW_TOKENS)}x")

# In bytes of keys and values, which one multiprocessor reads at about 32 a nanosecond.
_SET_UP_BYTES = 48 << 10
_STEP_BYTES = 32 << 10  # more, for norm, RoPE and store
_LEAST_SHARE_BYTES = 16 << 10

_LEAST_FIXED_KEYS = 1024  # in a piece, with `batch_invariant`

_WARP_ROWS = 16  # that cost little more than one; beyond them fewer warps take keys

_MAX_GRANULES = 2**30  # on the line that the blocks share
_MAX_CTAS = 160  # that the merges' counters have room for; Hopper has at most 144 SMs


class Shape(NamedTuple):
    tiles: Tiles
    queries: int  # the most that a sequence of this kernel's has
    row_tiles: int  # a KV head


@functools.cache
def source(
    input_format: torch.dtype,
    cache_format: torch.dtype,
    packed: bool,
    tiles: Tiles,
    step: rotation.Variant | None = None,
) -> Source:
    constants: dict[str, Any] = (
        tiles._asdict()
        | (step or rotation.Variant())._asdict()
        | {
            "output_sets": tiles.output_sets,
            "input_format": input_format,
            "cache_format": cache_format,
            "packed": packed,
            "max_queries": MAX_QUERIES,
            "max_ctas": _MAX_CTAS,
            "counter_bytes": 4 * (COUNTERS - DECODE_START),
            "gathers_ahead": tiles.gathers_ahead,
            "most_fixed_pieces": _most_fixed_pieces(tiles),
            "least_fixed_keys": _LEAST_FIXED_KEYS,
            "shared_bytes": tiles.shared_bytes,
            "argument_bytes": _ARGUMENTS.size,
        }
    )
    return Source.of("decode", constants, 32 * (tiles.consumer_warps + 4), tiles.shared_bytes)


def choose_shape(call: Spec, queries: int | None, step: bool = False) -> Shape:
    """For sequences of at most `queries`, or with None for as many as fit one tile of rows.

    With `batch_invariant` the tiles follow from the heads and dims alone.
    """
    *_, heads, head_dim = call.q.shape
    group = heads // call.k.shape[-2]
    rows = max(group, _WARP_ROWS) if queries is None or call.batch_invariant else group * queries
    tiles = choose_tiles(head_dim, call.v.shape[-1], call.k.itemsize, rows, step)
    if queries is None:
        queries = min(max(tiles.rows // group, 1), MAX_QUERIES)
    return Shape(tiles, queries, -(-group * queries // tiles.rows))


def too_long(call: Spec, shape: Shape) -> bool:
    """Whether the sequences at their longest might overflow the kernel's 32-bit line."""
    granules = key_capacity(call) // GRANULE_KEYS + 1 + _set_up_granules(shape.tiles)
    return call.batch * _grid(call, shape)[2] * granules > _MAX_GRANULES


def plan(call: Spec, shape: Shape) -> Plan:
    tiles, (lanes, workers, _) = shape.tiles, _grid(call, shape)
    return Plan(
        kernel=f"headlong_decode (split keys, merged in the kernel, head dims {tiles.head_dim}/{tiles.value_dim})",
        tiles=f"{tiles.rows} rows × {tiles.stage_keys} keys, in {lanes} × {workers} blocks",
    )


def add(program: Program, problem: Problem, shape: Shape, alone: bool, step: StepCall | None = None) -> None:
    """If not `alone`, the longer sequences and the rows outside the offsets are left to the forward kernel."""
    call, q, tiles = problem.call, problem.q, shape.tiles
    lanes, workers, rounds = _grid(call, shape)
    invariant = call.batch_invariant
    slots_per_set = min(key_capacity(call) // _LEAST_FIXED_KEYS + 1, _most_fixed_pieces(tiles)) if invariant else 1
    rows = min(q.shape[-2] // call.k.shape[-2] * shape.queries, tiles.rows)
    all_rows = lanes * workers * 2 * slots_per_set * rows
    partials = Scratch(all_rows * tiles.value_dim * 4)
    fields: tuple[Any, ...] = (
        *problem.fields(shape.queries),
        *(lanes, rounds, *divisor(workers), max(_LEAST_SHARE_BYTES // tiles.granule_bytes, 4), _set_up_granules(tiles)),
        *(invariant, alone, *divisor(shape.row_tiles)),
        *(partials, partials.then(all_rows * 8), Counters(DECODE_START), rows, slots_per_set),
        *(q, *(0, *q.stride())[-4:-1], FLOAT_FORMATS[call.out_dtype]),
        *(() if step is None else rotation.new_token_fields(step)),
    )
    variant = None if step is None else rotation.Variant.of(step.rotation, q.shape[-1])
    kernel = source(q.dtype, problem.k.dtype, call.packed, tiles, variant)
    program.add(kernel, (lanes, workers), _ARGUMENTS if step is None else _STEP_ARGUMENTS, fields)


def _grid(call: Spec, shape: Shape) -> tuple[int, int, int]:
    """Lanes, workers and rounds."""
    slices = call.k.shape[-2] * shape.row_tiles
    multiprocessors = min(hardware.multiprocessors(call.q.get_device()), _MAX_CTAS)
    lanes = choose_lanes(slices, multiprocessors)
    return lanes, multiprocessors // lanes, slices // lanes


def _most_fixed_pieces(tiles: Tiles) -> int:
    """With 8 KV heads, 64 make the longest sequence's pieces a quarter of a share. Tall tiles get fewer, since each
    piece takes a tile of scratch in every block."""
    return 64 if tiles.rows * tiles.value_dim <= 16 * 128 else 32


def _set_up_granules(tiles: Tiles) -> int:
    """What starting and ending a piece costs. With many rows, that is mostly their queries and their merge."""
    plain = max(_SET_UP_BYTES // tiles.granule_bytes, tiles.rows * 3 // 4)
    return plain + tiles.step * _STEP_BYTES // tiles.granule_bytes
