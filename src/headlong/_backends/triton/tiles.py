"""The forward kernel's tiles: a pure function of the call's shape and the device."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from headlong._backends.triton.devices import Device

SMALLEST = 16  # the least that `tl.dot` takes on any side


class Shape(NamedTuple):
    """All that the choice depends on."""

    rows: int  # from `row_class`
    head_dim: int
    value_dim: int
    element_bytes: int
    score_bytes: int  # of mask and bias, for each score
    aligned: bool  # whether every load and store can be 16 bytes wide
    tensor_cores: bool  # false for products with fp32 accuracy


class Tiles(NamedTuple):
    rows: int
    keys: int
    dims: int  # of the head dim. If that is wider, Q and K stream through in pieces
    values: int  # of the value dim. If that is wider, several programs share a row tile and each finds its scores
    warps: int
    stages: int
    registers: int | None = None  # a cap for each thread, which lets more blocks share a multiprocessor


def row_class(rows: int) -> int:
    """One of three sizes for a sequence's queries times a group's heads, so that lengths choose among few kernels."""
    return 16 if rows <= 16 else 64 if rows <= 64 else 128


def power_of_two(size: int) -> int:
    return max(SMALLEST, 1 << (size - 1).bit_length())


@functools.cache
def choose(shape: Shape, device: Device) -> Tiles:
    """The fastest tiles, or the first smaller ones that fit the device's shared memory."""
    for tiles in _shrinking(_fastest(shape, device)):
        if shared_memory(tiles, shape) <= device.shared_memory:
            break
    return tiles


def shared_memory(tiles: Tiles, shape: Shape) -> int:
    """An upper bound on the bytes that Triton allots, on any target."""
    q = tiles.rows * tiles.dims * shape.element_bytes
    k = tiles.keys * tiles.dims * shape.element_bytes
    v = tiles.keys * tiles.values * shape.element_bytes
    scores = tiles.rows * tiles.keys
    loads = q + tiles.stages * (k + v + scores * shape.score_bytes)
    if shape.head_dim > tiles.dims:
        loads += (tiles.stages - 1) * q
    # Weights, masks and biases change layout through shared memory. So does the output, once the loop is done.
    weights = scores * (4 if shape.score_bytes else shape.element_bytes)
    barriers = 1024
    return max(loads + weights, tiles.rows * tiles.values * 4) + barriers


def _fastest(shape: Shape, device: Device) -> Tiles:
    dims, values = power_of_two(shape.head_dim), power_of_two(shape.value_dim)
    if not shape.tensor_cores:
        # Each thread holds its rows and columns of both operands in registers, so the products must be shallow.
        return Tiles(min(shape.rows, 64), 16, min(dims, 32), min(values, 128), warps=4, stages=2)
    if dims > 256:
        dims = 64
    values = min(values, 256)  # the accumulator then takes half of a thread's registers
    width = max(dims, values) * shape.element_bytes  # bytes in a row of K or V
    if not shape.aligned:
        # Narrow loads go through registers, with an address for each element.
        return Tiles(min(shape.rows, 64), 32 if width <= 256 else 16, dims, values, warps=4, stages=1)
    stages = 3 if device.backend == "cuda" and width <= 256 else 2
    keys = 64 if width <= 256 or device.capability == 90 else 32
    if shape.rows < 128 or shape.score_bytes:
        return Tiles(min(shape.rows, 64), keys, dims, values, warps=4, stages=stages)
    return Tiles(128, keys, dims, values, warps=8, stages=stages)


def _shrinking(tiles: Tiles) -> Iterator[Tiles]:
    """Ever smaller tiles, giving up first what costs the least speed."""
    yield tiles
    steps = (("stages", 2), ("keys", 32), ("rows", 64), ("keys", 16), ("dims", 128), ("values", 128), ("rows", 16))
    for field, limit in steps:
        tiles = tiles._replace(**{field: min(getattr(tiles, field), limit)})
        yield tiles if tiles.rows > 64 else tiles._replace(warps=4)
