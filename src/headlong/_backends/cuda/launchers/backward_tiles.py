"""The backward kernel's tile shapes and slices of heads: pure functions of a call's sizes, tuned once on an H200."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from headlong._backends.cuda.hardware import CACHED_BYTES, SHARED_BYTES
from headlong._backends.cuda.launchers.forward_tiles import round_up
from headlong._backends.cuda.runtime.tensor_maps import PANEL_COLUMNS

TILE_KEYS = 128  # as in kernels/backward/schedule.cuh

_QUERY_BYTES = 2 * (16 + 4)  # two stages of terms and notes
_BOOKKEEPING_BYTES = 512  # barriers and descriptions


class Pass(NamedTuple):
    """One launch. The fields are constants of `kernels/backward.cu`."""

    head_dim: int  # padded with zeros to whole steps of a product
    value_dim: int
    wants_dq_dk: bool
    wants_dv: bool
    block_queries: int
    slots: int
    dout_stages: int

    @property
    def widths(self) -> tuple[int, ...]:
        """Of all the kernel's products."""
        return self.block_queries, self._own_queries, self.head_dim, self.value_dim

    @property
    def shared_bytes(self) -> int:
        key_row, value_row = (2 * round_up(dim, PANEL_COLUMNS) for dim in (self.head_dim, self.value_dim))
        queries = self.block_queries
        tiles = TILE_KEYS * key_row + queries * (2 * key_row + self.dout_stages * value_row)
        slot = 4 * TILE_KEYS * PANEL_COLUMNS
        if self.wants_dq_dk:  # the values, two stages of the scores' gradients, and dq in fp32
            tiles += TILE_KEYS * (value_row + 4 * queries)
            slot = max(slot, 2 * queries * key_row)
        return round_up(tiles + self.slots * slot + queries * _QUERY_BYTES + _BOOKKEEPING_BYTES, 1024)

    @property
    def accumulators(self) -> int:
        """The most registers that a thread's products hold at once."""
        scores, sums = self.block_queries // 2, (self.wants_dq_dk * self.head_dim + self.wants_dv * self.value_dim) // 2
        if not self.wants_dq_dk:
            return sums + scores * 3 // 2
        dq = -(-self.head_dim // (2 * PANEL_COLUMNS)) * self._own_queries // 2
        return sums + max(2 * scores, dq + (1 + self.wants_dv) * scores // 2)

    @property
    def _own_queries(self) -> int:
        return self.block_queries // 2 if self.head_dim <= PANEL_COLUMNS else self.block_queries


@functools.cache
def choose_passes(head_dim: int, value_dim: int, softcap: bool) -> tuple[Pass, ...]:
    """One pass if dk and dv fit the registers together, and otherwise two. A wide block of queries is worth most, then
    a second slot, then a second buffer of dout."""
    dims = round_up(head_dim, 16), round_up(value_dim, 16)

    def fits(shape: Pass) -> bool:
        # Of a consumer's 232 registers. The arithmetic on a wide block needs more beside them, unless it is plain.
        plain = shape.block_queries <= 64 or (max(dims) <= PANEL_COLUMNS and not softcap)
        return shape.shared_bytes <= SHARED_BYTES and shape.accumulators <= (192 if plain else 160)

    def fitting(wants_dq_dk: bool, wants_dv: bool, blocks: tuple[int, ...]) -> Iterator[Pass]:
        # dv holds its dout to the end of a step, so it needs the second buffer.
        shapes = itertools.product(blocks, (2, 1), (2,) if wants_dv else (2, 1))
        return filter(fits, (Pass(*dims, wants_dq_dk, wants_dv, *shape) for shape in shapes))

    # With 32 queries a product waits for shared memory so long that a second pass costs less.
    if together := next(fitting(True, True, (128, 96, 64)), None):
        return (together,)
    return next(fitting(True, False, (64, 32))), next(fitting(False, True, (128, 96, 64)))


class Sizes(NamedTuple):
    """`queries` and `keys` are those of one dense sequence, or of all packed ones."""

    packed: bool
    sequences: int
    queries: int
    keys: int
    heads: int
    group: int
    head_dim: int
    value_dim: int


class Slices(NamedTuple):
    """How query heads are shared among tickets: the fields of `Schedule` in kernels/backward/schedule.cuh."""

    heads_per_slice: int
    wide_slices: int
    most_stretches: int
    section_queries: int


@functools.lru_cache(maxsize=256)
def choose_slices(sizes: Sizes, multiprocessors: int) -> Slices:
    """A wide slice spares loads of K and V, and sums of dk and dv. But its q, dout and sums of dq must stay in the L2
    cache from one tile to the next, and the tickets must be many enough to end together."""
    packed, sequences, queries, keys, heads, group, head_dim, value_dim = sizes
    cached_queries = CACHED_BYTES // (6 * head_dim + 2 * value_dim)
    if packed:  # as if all had one length, between the mean and the longest that there may be
        queries, keys, sequences = (round(count / math.sqrt(sequences)) or 1 for count in (queries, keys, sequences))
    tiles = -(-keys // TILE_KEYS)
    # Neighbouring tiles run close enough behind each other for two heads at any length.
    cached_heads = max(cached_queries // queries, 2)
    most = min(cached_heads, sequences * heads * tiles // (2 * multiprocessors), group)
    width = max(count for count in range(1, max(most, 1) + 1) if group % count == 0)
    # Single heads at the end fill the time that the last wide tickets take.
    split = 0 if packed or width == 1 else min(3 * multiprocessors // (4 * tiles), sequences * heads // (2 * width))
    # Each stretch of queries adds a term to dk and dv, which may have to wait for the one before.
    stretches = max(min(multiprocessors // (sequences * heads * tiles), math.isqrt(queries // 64)), 1)
    # Sections are larger than the cache, since that puts more time between a tile and the next, which may wait for it.
    return Slices(width, sizes.sequences * heads // width - split, stretches, 2 * cached_queries)
