"""The decode kernel's tile shapes and grid: pure functions of a call's sizes."""

import functools
from typing import NamedTuple

from headlong._backends.cuda.hardware import SHARED_BYTES
from headlong._backends.cuda.launchers.forward_tiles import round_up

MAX_HEAD_DIM = 512
MAX_QUERIES = 8  # a sequence; more fill the forward kernel's tiles well enough
GRANULE_KEYS = 16  # as in kernels/decode/shares.cuh

_ROW_REGISTERS = 96  # for queries and output, of the 216 that a thread of 8 consumer warps can have
_MOST_STAGES = 8

# A block's loads at any time: just enough to fill the memory's latency. With more, the blocks queue for bandwidth and
# get uneven shares of it, and every other load of theirs waits longer.
_BYTES_UNDER_WAY = 64 << 10

_BOOKKEEPING_BYTES = 2048  # barriers, pieces, and each warp's sums


class Tiles(NamedTuple):
    """The fields are constants of `kernels/decode.cu`."""

    head_dim: int  # padded with zeros to whole loads
    value_dim: int
    cache_bytes: int  # an element
    fragments: int  # of 8 rows, in each warp
    consumer_warps: int
    row_warps: int
    key_warps: int
    stages: int
    step: bool  # whether the kernel also normalises, rotates and stores

    @property
    def rows(self) -> int:
        return 8 * self.fragments * self.row_warps

    @property
    def stage_keys(self) -> int:
        return GRANULE_KEYS * self.key_warps

    @property
    def granule_bytes(self) -> int:
        return GRANULE_KEYS * (self.head_dim + self.value_dim) * self.cache_bytes

    @property
    def gathers_ahead(self) -> int:
        """How many of a loader's gathers, each a stage's keys or its values, may be under way when it starts one."""
        return min(max(2 * _BYTES_UNDER_WAY // (self.key_warps * self.granule_bytes) - 1, 2), 2 * self.stages)

    @property
    def output_sets(self) -> int:
        """One for each set of row warps, or as many as hold a step's queries and new tokens."""
        queries = self.rows * (self.head_dim + 16 // self.cache_bytes) * 2
        tokens = MAX_QUERIES * self.granule_bytes // GRANULE_KEYS
        return max(self.row_warps, -(-self.step * (queries + tokens) // self._output_set_bytes))

    @property
    def shared_bytes(self) -> int:
        row_bytes = sum(round_up(dim * self.cache_bytes, 128) for dim in (self.head_dim, self.value_dim))
        outputs = self.output_sets * self._output_set_bytes
        return round_up(self.stages * self.stage_keys * row_bytes + outputs + _BOOKKEEPING_BYTES, 1024)

    @property
    def _output_set_bytes(self) -> int:
        return self.key_warps * 8 * (self.value_dim + 4) * 4


@functools.cache
def choose_tiles(head_dim: int, value_dim: int, cache_bytes: int, rows: int, step: bool = False) -> Tiles:
    """For `rows` queries of one KV head, or as many of them as a tile can hold.

    A warp takes as many rows as its registers allow, since each set of warps reads and widens the keys anew. The warps
    that are left over take more keys, as far as shared memory goes.
    """
    head_dim, value_dim = round_up(head_dim, 32), round_up(value_dim, 32)
    registers = head_dim // 8 + value_dim // 4  # a fragment
    fragments = 2 if rows > 8 and 2 * registers <= _ROW_REGISTERS else 1
    warps = 8 if registers <= _ROW_REGISTERS else 4
    row_warps = next((count for count in (1, 2) if 8 * fragments * count >= rows), warps // 2)
    candidates = (
        Tiles(head_dim, value_dim, cache_bytes, fragments, warps, row_warps, key_warps, stages, step)
        for key_warps in (8, 4, 2, 1)
        if key_warps * row_warps <= warps
        # Four warps with many small stages keep the memory busier than eight with few large ones.
        for stages in range(_MOST_STAGES, 5 if key_warps == 8 else 2, -1)
    )
    return next(tiles for tiles in candidates if tiles.shared_bytes <= SHARED_BYTES)


@functools.cache
def choose_lanes(slices: int, multiprocessors: int) -> int:
    """How many slices run side by side: the most that leave no more than a tenth of the chip idle."""
    return next(
        lanes
        for lanes in range(min(slices, multiprocessors), 0, -1)
        if slices % lanes == 0 and multiprocessors % lanes <= multiprocessors // 10
    )
