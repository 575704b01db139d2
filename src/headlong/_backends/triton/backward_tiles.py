"""The backward kernels' tiles, and how finely their sums are cut: pure functions of the call's shape and the device."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from headlong._backends.triton.devices import Device
from headlong._backends.triton.tiles import Shape, power_of_two

_WAVES = 4  # of programs, which even out their unequal lengths
_FEWEST_STEPS = 16  # in a piece, to repay its start and its fp32 result


class Tiles(NamedTuple):
    held: int  # the rows of dq, or the keys of dk and dv, that a program sums
    step: int  # the keys, or the rows, that it adds at a time
    dims: int  # columns of dq or dk that it sums
    values: int  # likewise of dv
    depth: int  # 0 if those are whole rows. Or else the scores' operands stream through, this many columns at a time
    warps: int
    stages: int
    loops: int = 1  # a second, with no masks, for the inner tiles is faster but takes longer to compile


class Choice(NamedTuple):
    queries: Tiles
    keys: Tiles
    bias: Tiles  # which holds rows, and always streams
    apart: bool  # whether dk and dv have a launch each, because their sums do not fit in registers together


@functools.cache
def choose(shape: Shape, device: Device) -> Choice:
    """For each kernel the fastest tiles, or the first smaller ones that fit the device's shared memory."""
    queries, keys, bias = (_fit(tiles, shape, device) for tiles in _fastest(shape, device))
    sums = keys.held * (keys.dims + keys.values) // (32 * keys.warps)  # registers of each thread's 255
    return Choice(queries, keys, bias, apart=sums > 256 // shape.element_bytes)


def shared_memory(tiles: Tiles, shape: Shape) -> int:
    """An upper bound on the bytes that Triton allots, on any target."""
    row = (tiles.dims + tiles.values) * shape.element_bytes
    scores = tiles.held * tiles.step
    if tiles.depth:
        loads = tiles.stages * (tiles.held + tiles.step) * tiles.depth * shape.element_bytes + tiles.step * row
    else:
        loads = (tiles.held + tiles.stages * tiles.step) * row
    loads += tiles.stages * (scores * shape.score_bytes + tiles.step * 16)
    # Weights, masks and biases change layout through shared memory. So do the sums, once the loop is done.
    weights = scores * (4 if shape.score_bytes else shape.element_bytes)
    barriers = 1024
    return max(loads + weights, tiles.held * max(tiles.dims, tiles.values) * 4) + barriers


def count_pieces(programs: int, steps: int, device: Device) -> int:
    """Into how many pieces to cut each sum, for a grid of `programs` whose loops have at most `steps`."""
    return max(min(_WAVES * device.multiprocessors // programs, steps // _FEWEST_STEPS), 1)


def band(lanes: int, programs: int, device: Device) -> int:
    """How many lanes, each of `programs`, take turns: enough for a few waves, in bands of equal width."""
    bands = max(lanes * programs // (_WAVES * device.multiprocessors), 1)
    return -(-lanes // bands)


def _fastest(shape: Shape, device: Device) -> tuple[Tiles, Tiles, Tiles]:
    dims, values = power_of_two(shape.head_dim), power_of_two(shape.value_dim)
    width = max(dims, values)
    if not shape.tensor_cores:
        # Each thread holds its rows and columns of both operands in registers, so the products must be shallow.
        tiles = Tiles(64 if width <= 64 else 32, 32, min(dims, 128), min(values, 128), min(width, 32), 8, stages=2)
        return tiles, tiles, tiles._replace(dims=0, values=0)
    bias = Tiles(64, 64, 0, 0, depth=min(width, 128 // shape.element_bytes), warps=4, stages=2)
    stages = 3 if device.backend == "cuda" else 2
    if width > 256 or shape.element_bytes == 4:
        widest = 512 // shape.element_bytes
        tiles = Tiles(128, 32, min(dims, widest), min(values, widest), bias.depth, warps=8, stages=stages)
        return tiles, tiles, bias
    step = 64 if width <= 128 and shape.aligned else 32
    held, warps = (64, 4) if width <= 64 else (128, 8)
    tiles = Tiles(held, step, dims, values, 0, warps, stages, loops=1 if shape.score_bytes else 2)
    return tiles, tiles, bias


def _fit(fastest: Tiles, shape: Shape, device: Device) -> Tiles:
    return next(tiles for tiles in _shrinking(fastest) if shared_memory(tiles, shape) <= device.shared_memory)


def _shrinking(tiles: Tiles) -> Iterator[Tiles]:
    """Gives up first what costs the least speed."""
    yield tiles
    yield (tiles := tiles._replace(stages=min(tiles.stages, 2)))
    yield (tiles := tiles._replace(step=min(tiles.step, 32)))
    yield (tiles := tiles._replace(held=min(tiles.held, 64), warps=4))
    yield tiles._replace(step=16)
    yield (tiles := tiles._replace(depth=32, loops=1))
    yield (tiles := tiles._replace(dims=min(tiles.dims, 128), values=min(tiles.values, 128)))
    yield tiles._replace(step=16)
