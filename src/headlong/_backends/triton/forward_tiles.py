"""The forward kernel's tiles and KV splits: pure functions of the call's shape and the device."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from headlong._backends.triton.arguments import tile_width
from headlong._backends.triton.devices import Device

TALLEST = 128
FEW_QUERIES = 8  # a sequence with no more than these is decoding, or checking drafts
MAX_WORKSPACE = 2**26  # bytes. Tiles that would need more go in several rounds
SPLIT_STEP = 128  # keys. A KV split is a whole number of these, and so of any KV tile
_MAX_SPLITS = 128

# Limits to apply in turn, giving up first what costs the least speed.
_SHRINKING = (
    ("keys", 64),
    ("stages", 2),
    ("keys", 32),
    ("rows", 64),
    ("keys", 16),
    ("dims", 128),
    ("values", 128),
    ("rows", 16),
)


class Shape(NamedTuple):
    """All that the choice depends on."""

    rows: int  # from `row_class`
    head_dim: int
    value_dim: int
    element_bytes: int  # of the GEMMs' operands
    score_bytes: int  # of mask and bias, for each score
    aligned: bool  # whether every load and store can be 16 bytes wide
    tensor_cores: bool  # false for GEMMs with fp32 accuracy
    fp8_queries: bool = False

    @property
    def precision(self) -> str:
        """The GEMMs' precision, as `tl.dot` names it."""
        return "tf32" if self.tensor_cores and self.element_bytes == 4 else "ieee"


class Tiles(NamedTuple):
    rows: int
    keys: int
    dims: int  # of the head dim. If that is wider, Q and K stream through in chunks
    values: int  # of the value dim. If that is wider, several programs share a Q tile and each finds its scores
    warps: int
    stages: int
    loops: int = 1  # over keys. A second, with no masks, for the full tiles is faster but takes longer to compile


def row_class(rows: int) -> int:
    """Round a sequence's queries times a group's heads to one of three sizes, so lengths choose among few kernels."""
    return 16 if rows <= 16 else 64 if rows <= 64 else TALLEST


@functools.cache
def choose(shape: Shape, device: Device) -> Tiles:
    """Return the fastest tiles, or the first smaller ones that fit the device's shared memory."""
    for tiles in _shrinking(_fastest(shape, device)):
        if shared_memory(tiles, shape) <= device.shared_memory:
            break
    return tiles


def shared_memory(tiles: Tiles, shape: Shape) -> int:
    """Return an upper bound on the bytes that Triton allots, on any target."""
    q = tiles.rows * tiles.dims * shape.element_bytes
    k = tiles.keys * tiles.dims * shape.element_bytes
    v = tiles.keys * tiles.values * shape.element_bytes
    scores = tiles.rows * tiles.keys
    loads = q + tiles.stages * (k + v + scores * shape.score_bytes)
    if shape.head_dim > tiles.dims:
        loads += (tiles.stages - 1) * q
    # P, masks and biases change layout through shared memory. So does the output, once the loop is done.
    p = scores * (4 if shape.score_bytes else shape.element_bytes)
    barriers = 1024
    return max(loads + p, tiles.rows * tiles.values * 4) + barriers


def _fastest(shape: Shape, device: Device) -> Tiles:
    dims, values = tile_width(shape.head_dim), tile_width(shape.value_dim)
    if not shape.tensor_cores:
        # Each thread holds its rows and columns of both operands in registers, so the GEMMs must be shallow.
        if shape.rows == 16 or not shape.aligned:
            return Tiles(min(shape.rows, 64), 16, min(dims, 32), min(values, 128), warps=4, stages=2)
        return Tiles(64, 64, min(dims, 32), min(values, 128), warps=8, stages=2)
    if dims > 256:
        dims = 64
    values = min(values, 256)  # the accumulator then takes half of a thread's registers
    width = max(dims, values) * shape.element_bytes  # bytes in a row of K or V
    if not shape.aligned:
        # Narrow loads go through registers, with an address for each element.
        return Tiles(min(shape.rows, 64), 32 if width <= 256 else 16, dims, values, warps=4, stages=1)
    hopper = device.capability == 90
    keys = 64 if width <= 256 or hopper else 32
    stages = 3 if device.backend == "cuda" else 2
    if shape.rows == 16:
        # Memory sets the pace, and few programs may be running, so each keeps many bytes in flight.
        return Tiles(16, 128 if width <= 256 else keys, dims, values, warps=4, stages=stages)
    if shape.fp8_queries and width > 256:
        keys = 32  # widened queries go through registers, which leaves fewer for keys
    loops = 2 if shape.element_bytes == 2 and shape.head_dim <= dims else 1
    if shape.score_bytes:
        # A third stage of wide rows would leave no room for a second CTA on the SM.
        return Tiles(64, keys, dims, values, warps=4, stages=stages if width <= 128 else 2, loops=loops)
    if shape.rows == 64 or (hopper and width <= 256):
        # Hopper holds two or more of these CTAs, so that one's softmax runs under another's GEMMs.
        return Tiles(64, keys, dims, values, warps=4, stages=stages, loops=loops)
    return Tiles(128, keys, dims, values, warps=8, stages=stages, loops=loops)


def _shrinking(tiles: Tiles) -> Iterator[Tiles]:
    yield tiles
    for field, limit in _SHRINKING:
        tiles = tiles._replace(**{field: min(getattr(tiles, field), limit)})
        yield tiles if tiles.rows > 64 else tiles._replace(warps=4)


class SplitLimits(NamedTuple):
    """The device gives each sequence as many KV splits as these limits allow."""

    max_splits: int
    min_keys: int


def choose_splits(programs: int, tiles: Tiles, keys: int, device: Device) -> SplitLimits | None:
    """Split a grid of `programs`, each of which sees at most `keys` keys. Return None if not splitting is best."""
    # Several waves of programs even out sequences of unequal length. Tall tiles pay more for each partial result.
    waves = 16 if tiles.rows <= 16 else 4
    # The fuller the GPU is already, the longer a split must be to repay its start and its merge.
    steps = min(max(16 * programs // device.sms, 2), 16)
    min_keys = max(steps * tiles.keys, 4 * tiles.rows, SPLIT_STEP)
    max_splits = min(waves * device.sms // max(programs, 1), -(-keys // min_keys), _MAX_SPLITS)
    return SplitLimits(max_splits, min_keys) if max_splits > 1 else None


def invariant_splits(capacity: int) -> SplitLimits:
    """Split by a sequence's own keys alone: the capacity only drops splits that none could have."""
    min_keys = 1024
    return SplitLimits(min(max(-(-capacity // min_keys), 1), 16), min_keys)
