"""The forward kernels' tile shapes: pure functions of a call's sizes, tuned once on an H100 or H200."""

import functools
import itertools
from typing import NamedTuple

from headlong._backends.cuda.hardware import SHARED_BYTES
from headlong._backends.cuda.runtime.tensor_maps import PANEL_COLUMNS

MAX_HEAD_DIM = 256  # the widest wgmma, and with it half of a thread's registers

_WIDTH_STEP = 32  # between the widths that a tile's first block may have; 16 loses more in code size than it saves
_BOOKKEEPING_BYTES = 1024  # barriers and tile descriptions

# (consumers, keys a block) up to each value dim. A thread holds value_dim / 2 + 3 * keys / 4 registers of output,
# scores and weights. Three consumers may hold 128, and are used wherever that leaves a block of 64 keys: with two, the
# tensor cores wait for the softmax. The widest outputs keep them busy by themselves.
_SHAPES = {64: (3, 128), 96: (3, 96), 128: (3, 80), 160: (3, 64), 192: (2, 96), 256: (2, 64)}


class Tiles(NamedTuple):
    """The fields are constants of `kernels/forward.cu`."""

    head_dim: int  # padded with zeros to whole steps of a product
    value_dim: int
    consumers: int  # warpgroups, of 64 rows each
    block_keys: int
    row_stages: int
    block_stages: int

    @property
    def rows(self) -> int:
        return 64 * self.consumers

    @property
    def widths(self) -> tuple[int, ...]:
        """Of all the kernel's products."""
        return (*range(_WIDTH_STEP, self.block_keys, _WIDTH_STEP), self.block_keys, self.value_dim)

    @property
    def shared_bytes(self) -> int:
        key_columns, value_columns = round_up(self.head_dim, PANEL_COLUMNS), round_up(self.value_dim, PANEL_COLUMNS)
        row_elements = self.row_stages * self.rows * max(key_columns, value_columns)
        block_elements = self.block_stages * self.block_keys * (key_columns + value_columns)
        return 2 * (row_elements + block_elements) + _BOOKKEEPING_BYTES

    def constants(self) -> dict[str, int]:
        return _constants(self) | {"width_step": _WIDTH_STEP}


class Fp8Tiles(NamedTuple):
    """The fields are constants of `kernels/forward_fp8.cu`."""

    head_dim: int
    value_dim: int
    consumers: int
    block_keys: int
    row_stages: int
    block_stages: int
    arrival_stages: int  # of values that are yet to be transposed
    part_columns: int  # of the output, in one product
    parts_at_once: int

    @property
    def rows(self) -> int:
        return 64 * self.consumers

    @property
    def widths(self) -> tuple[int, ...]:
        """Of all the kernel's products."""
        return self.block_keys // 2, self.block_keys, self.part_columns

    @property
    def shared_bytes(self) -> int:
        key_row, value_row, transposed_row = (round_up(size, 128) for size in (*self[:2], self.block_keys))
        return (
            (self.row_stages * self.rows + self.block_stages * self.block_keys) * key_row
            + self.arrival_stages * self.block_keys * value_row
            + self.block_stages * self.value_dim * transposed_row
            + _BOOKKEEPING_BYTES
        )

    def constants(self) -> dict[str, int]:
        return _constants(self)


def _constants(tiles: Tiles | Fp8Tiles) -> dict[str, int]:
    # The warpgroups share 512 registers a thread, less what rounding at launch leaves out.
    producer, consumer = (40, 232) if tiles.consumers == 2 else (32, 160)
    return tiles._asdict() | {
        "producer_registers": producer,
        "consumer_registers": consumer,
        "shared_bytes": tiles.shared_bytes,
    }


def round_up(value: int, step: int) -> int:
    return -(-value // step) * step


@functools.cache
def choose_tiles(head_dim: int, value_dim: int) -> Tiles:
    """The best shape that fits shared memory. A second buffer of rows is worth most, then a wide block, then a third
    buffer of keys and values."""
    dims = round_up(head_dim, 16), round_up(value_dim, 16)
    consumers, most_keys = next(shape for limit, shape in _SHAPES.items() if value_dim <= limit)
    candidates = (
        Tiles(*dims, consumers, keys, row_stages, block_stages)
        for row_stages, keys, block_stages in itertools.product((2, 1), range(most_keys, 63, -16), (3, 2))
    )
    return next(tiles for tiles in candidates if tiles.shared_bytes <= SHARED_BYTES)


@functools.cache
def choose_fp8_tiles(head_dim: int, value_dim: int) -> Fp8Tiles:
    """A thread holds value_dim / 2 registers of output, and 64 of scores or of two parts' products."""
    dims = round_up(head_dim, 32), round_up(value_dim, 64)
    candidates = (
        Fp8Tiles(*dims, 3 if value_dim <= 128 else 2, 128, row_stages, block_stages, 2, 64, min(dims[1] // 64, 2))
        for row_stages, block_stages in itertools.product((2, 1), (3, 2))
    )
    return next(tiles for tiles in candidates if tiles.shared_bytes <= SHARED_BYTES)


@functools.lru_cache(maxsize=256)
def choose_heads_per_tile(group: int, rows: int, tokens: int, packed_sequences: int) -> int:
    """How many of a KV head's `group` query heads share a tile of `rows`: whatever makes the fewest tiles.

    `tokens` is the length of one dense sequence, or of all packed ones. Among equals the most heads win: the tile then
    spans the fewest tokens, so the least of its work lies beyond a causal mask or a window.
    """

    def tiles(heads: int) -> float:
        tokens_per_tile = rows // heads
        if packed_sequences:  # on average each ends half a tile early, but none takes less than one
            return max(tokens / tokens_per_tile + packed_sequences / 2, packed_sequences) / heads
        return -(-tokens // tokens_per_tile) / heads

    return min((heads for heads in range(min(group, rows), 0, -1) if group % heads == 0), key=tiles)
