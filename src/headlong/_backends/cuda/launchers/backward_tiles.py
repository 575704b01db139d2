"""The backward kernel's tile shapes and slices of heads: pure functions of a call's sizes, tuned once on an H200."""

import functools
import itertools
import math
from typing import NamedTuple

from headlong._backends.cuda.hardware import SHARED_BYTES
from headlong._backends.cuda.launchers.forward_tiles import round_up
from headlong._backends.cuda.runtime.tensor_maps import PANEL_COLUMNS

TILE_KEYS = 128  # as in kernels/backward_schedule.cuh

_ACCUMULATORS = 192  # of a consumer's 232 registers
_BOOKKEEPING_BYTES = 512  # barriers and descriptions
_CACHED_BYTES = 16 << 20  # as in the forward kernel


class Pass(NamedTuple):
    """One launch. The fields are constants of `kernels/backward.cu`."""

    head_dim: int  # padded with zeros to whole steps of a product
    value_dim: int
    wants_dq_dk: bool
    wants_dv: bool
    block_queries: int
    dout_stages: int
    slots: int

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
        if self.wants_dq_dk:
            tiles += TILE_KEYS * (value_row + 4 * queries)
            slot = max(slot, 2 * queries * key_row)
        return round_up(tiles + self.slots * slot + 40 * queries + _BOOKKEEPING_BYTES, 1024)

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
def choose_passes(head_dim: int, value_dim: int) -> tuple[Pass, ...]:
    """One pass if dk and dv fit the registers together, and otherwise two."""
    dims = round_up(head_dim, 16), round_up(value_dim, 16)

    def best(wants_dq_dk: bool, wants_dv: bool) -> Pass | None:
        # dv holds its dout to the end of a step, so it needs a second buffer.
        shapes = itertools.product((128, 96, 64, 32), (2, 1), (2,) if wants_dv else (2, 1))
        candidates = (Pass(*dims, wants_dq_dk, wants_dv, queries, stages, slots) for queries, slots, stages in shapes)
        fitting = (one for one in candidates if one.shared_bytes <= SHARED_BYTES and one.accumulators <= _ACCUMULATORS)
        return next(fitting, None)

    together = best(True, True)
    if together and together.block_queries >= 64:  # narrower products wait for shared memory
        return (together,)
    return tuple(filter(None, (best(True, False), best(False, True))))


class Slices(NamedTuple):
    """How query heads are shared among tickets. The fields are those of `Schedule` in kernels/backward_schedule.cuh."""

    heads_per_slice: int
    wide_slices: int
    cached_queries: int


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


@functools.lru_cache(maxsize=256)
def choose_slices(sizes: Sizes, multiprocessors: int) -> Slices:
    """A wide slice spares loads of K and V and sums of dk and dv. But its queries must stay in the L2 cache, and the
    tickets must be many enough to end together."""
    packed, sequences, queries, keys, heads, group, head_dim, value_dim = sizes
    cached_queries = _CACHED_BYTES // (6 * head_dim + 2 * value_dim)
    if packed:  # between the longest length that there may be and the mean
        queries, keys, sequences = (round(count / math.sqrt(sequences)) or 1 for count in (queries, keys, sequences))
    tiles = -(-keys // TILE_KEYS)
    most = min(cached_queries // queries, sequences * heads * tiles // (2 * multiprocessors), group)
    width = max(count for count in range(1, max(most, 1) + 1) if group % count == 0)
    # The single heads at the end fill the time that the last wide tickets take.
    single_heads = 0 if width == 1 else min(width * multiprocessors // tiles, sequences * heads // 2)
    return Slices(
        width, sizes.sequences * heads // width - (0 if packed else single_heads // width), 2 * cached_queries
    )
