"""The backward kernel's tile shapes and slices of heads: pure functions of a call's sizes, tuned once on an H200."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from headlong._backends.cuda.elementwise import bias_tile_bytes
from headlong._backends.cuda.jit.tensor_maps import PANEL_COLUMNS
from headlong._backends.cuda.sm90 import L2_BYTES, SHARED_BYTES
from headlong._core.limits import round_up

TILE_KEYS = 128  # as in kernels/sm90/backward/scheduler.cuh

HEIGHTS = 128, 96, 64  # of a Q tile
_PADDED = 16, 32, 48, 80, 96  # the head dims that leave a quarter of their panels empty, or more
_SPLIT_QUERIES = 320  # that take as long as starting a Q split and adding up its dk and dv
_FEW_STEPS, _MANY_TILES = 8, 16  # of a work tile, and of a head's keys: see `choose_stagger`

_QUERY_BYTES = 2 * (16 + 4)  # two stages of terms and statistics
_BOOKKEEPING_BYTES = 512  # barriers and descriptions


class Pass(NamedTuple):
    """One launch. The fields are constants of `kernels/sm90/backward.cu`."""

    head_dim: int  # padded with zeros to whole steps of an MMA
    value_dim: int
    wants_dq_dk: bool
    wants_dv: bool
    tile_queries: int
    store_buffers: int
    dout_stages: int  # q has as many, but at least two
    bias_bytes: int = 0  # of an element, if the bias goes through shared memory

    @property
    def transposes_dq(self) -> bool:
        """Whether dq's MMAs have head dims for their 64 rows. They have queries if that spares much padding."""
        return not (self.wants_dv and self.wants_dq_dk and self.tile_queries % 64 == 0 and self.head_dim in _PADDED)

    @property
    def dkv_columns(self) -> int:
        """Those of the widest panel of dk and dv."""
        return min(PANEL_COLUMNS, max(self.head_dim, self.value_dim))

    @property
    def widths(self) -> tuple[int, ...]:
        """The N of each of the kernel's GEMMs."""
        return self.tile_queries, self.tile_queries // (1 + self._panels % 2), self.head_dim, self.value_dim

    @property
    def shared_bytes(self) -> int:
        key_row, value_row = (2 * round_up(dim, PANEL_COLUMNS) for dim in (self.head_dim, self.value_dim))
        queries = self.tile_queries
        tiles = TILE_KEYS * key_row + queries * (max(self.dout_stages, 2) * key_row + self.dout_stages * value_row)
        buffer = TILE_KEYS * max(4 * self.dkv_columns, 2 * PANEL_COLUMNS)
        if self.wants_dq_dk:  # the values, two stages of dS, and dq in fp32
            tiles += TILE_KEYS * (value_row + 4 * queries)
            buffer = max(buffer, 4 * queries * self.head_dim)
        return round_up(
            tiles
            + self.store_buffers * buffer
            + queries * _QUERY_BYTES
            + 2 * bias_tile_bytes(self.bias_bytes, queries, TILE_KEYS)
            + _BOOKKEEPING_BYTES,
            1024,
        )

    @property
    def accumulators(self) -> int:
        """The most registers that a thread's accumulators hold at once."""
        scores, sums = self.tile_queries // 2, (self.wants_dq_dk * self.head_dim + self.wants_dv * self.value_dim) // 2
        if not self.wants_dq_dk:
            return sums + scores * 3 // 2
        dq = self._panels * self.tile_queries // 4 if self.transposes_dq else self.head_dim // 2
        return sums + max(2 * scores, dq + (1 + self.wants_dv) * scores // 2)

    @property
    def _panels(self) -> int:
        return -(-self.head_dim // PANEL_COLUMNS)


def choose_height(queries: int) -> int:
    """Return the tallest Q tile that is worth having for dense sequences of so many queries."""
    least = min(round_up(queries, height) for height in HEIGHTS)
    return next(height for height in HEIGHTS if 8 * round_up(queries, height) <= 9 * least)


@functools.cache
def choose_passes(
    head_dim: int, value_dim: int, nonlinear: bool, bias_bytes: int = 0, tallest: int = HEIGHTS[0]
) -> tuple[Pass, ...]:
    """Return one pass if dk and dv fit the registers together, and otherwise two. A tall Q tile is worth most, then a
    second store buffer, then more stages of q and dout. A bias goes through shared memory only if one pass has room.
    Only heads of one panel heed `tallest`."""
    dims = round_up(head_dim, 16), round_up(value_dim, 16)

    def fits(shape: Pass) -> bool:
        # Of a consumer's 232 registers. The arithmetic on a tall Q tile needs more beside them, unless it is plain.
        plain = shape.tile_queries <= 64 or (max(dims) <= PANEL_COLUMNS and not nonlinear)
        most = 200 if shape.tile_queries == 32 and not nonlinear else 192 if plain else 160
        return shape.shared_bytes <= SHARED_BYTES and shape.accumulators <= most

    def fitting(wants_dq_dk: bool, wants_dv: bool, heights: tuple[int, ...], bias_bytes: int = 0) -> Iterator[Pass]:
        # dv holds its dout to the end of a step, so it needs the second stage.
        buffers = [*itertools.product((2, 1), (2,) if wants_dv else (2, 1))]
        third_stage = [(2, 3)] * (wants_dq_dk and wants_dv and max(dims) > PANEL_COLUMNS and not nonlinear)
        shapes = itertools.product(heights, third_stage + buffers)
        return filter(fits, (Pass(*dims, wants_dq_dk, wants_dv, height, *rest, bias_bytes) for height, rest in shapes))

    # With 32 queries a GEMM waits long for shared memory. That costs less than a second pass only if its S is wide.
    heights = HEIGHTS[HEIGHTS.index(tallest) if max(dims) <= PANEL_COLUMNS else 0 :]
    heights += (32,) * (dims[0] > 2 * PANEL_COLUMNS and not nonlinear)
    for staged in (bias_bytes, 0):
        if together := next(fitting(True, True, heights, staged), None):
            return (together,)
    return next(fitting(True, False, (64, 32))), next(fitting(False, True, HEIGHTS))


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
    masks_by_head: bool = False
    masked: bool = False  # in any way, so that the KV tiles differ in their work


class Slices(NamedTuple):
    """How query heads are shared among work tiles: the fields of `Schedule` in kernels/sm90/backward/scheduler.cuh."""

    heads_per_slice: int
    wide_slices: int
    max_q_splits: int
    section_queries: int


@functools.lru_cache(maxsize=256)
def choose_slices(sizes: Sizes, sms: int, deterministic: bool = False) -> Slices:
    """A wide slice spares loads of K and V, and sums of dk and dv. But its q, dout and sums of dq must stay in the L2
    cache from one tile to the next, and the work tiles must be many enough to end together."""
    packed, sequences, queries, keys, heads, group, head_dim, value_dim, masks_by_head, masked = sizes
    cached_queries = L2_BYTES // (6 * head_dim + 2 * value_dim)
    if packed:  # as if all had one length, between the mean and the longest that there may be
        queries, keys, sequences = (round(count / math.sqrt(sequences)) or 1 for count in (queries, keys, sequences))
    tiles = -(-keys // TILE_KEYS)
    # Neighbouring tiles run close enough behind each other for two heads at any length.
    cached_heads = max(cached_queries // queries, 2)
    most = min(cached_heads, sequences * heads * tiles // (2 * sms), 1 if masks_by_head else group)
    width = max(count for count in range(1, max(most, 1) + 1) if group % count == 0)
    # Single heads at the end fill the time that the last wide work tiles take.
    split = 0 if packed or width == 1 else min(3 * sms // (4 * tiles), sequences * heads // (2 * width))
    # Each split of the queries adds a term to dk and dv, which may have to wait for the one before.
    q_splits = max(min(sms // (sequences * heads * tiles), math.isqrt(queries // 64)), 1)
    if masks_by_head:  # the semaphores of dk and dv count on each head having as many splits
        q_splits = 1
    wide = 0 if q_splits > 1 else sizes.sequences * heads // width - split
    if width == 1 and not (packed or masked):
        wide, q_splits = _split_last_wave(sizes, sms, q_splits)
    # A section larger than the cache puts more time between a tile and the next, which may wait for it, and starts the
    # longest tiles sooner. That is worth its misses only to long sequences.
    section = min(max(tiles / 8, 0.7), 2 if masked or deterministic else 1.2)
    return Slices(width, wide, q_splits, round(section * cached_queries))


def ends_in_a_queue(sizes: Sizes, sms: int) -> bool:
    """Whether the work tiles are one wave that reaches dq's sums together, and short even with the lowest Q tile."""
    tiles = -(-sizes.keys // TILE_KEYS)
    one_wave = sizes.sequences * sizes.heads * tiles <= sms
    return one_wave and not sizes.masked and tiles > 1 and sizes.queries <= _FEW_STEPS * HEIGHTS[-1]


def choose_stagger(sizes: Sizes, shape: Pass, slices: Slices, sms: int) -> int:
    """Return `Schedule::stagger`. Staggered work tiles pay an atomic operation a step, which a second store buffer
    hides. A short call gains by it, since it would end in a queue for dq's sums. So do many work tiles that read the
    same queries, unless the Q tile is low or a third stage hides their late loads."""
    if sizes.packed or sizes.masked or not shape.wants_dv or shape.store_buffers == 1:
        return 0
    tiles = -(-sizes.keys // TILE_KEYS)
    steps = -(-sizes.queries // shape.tile_queries) * slices.heads_per_slice
    if slices.wide_slices == 0:
        steps = -(-steps // slices.max_q_splits)
    short = sizes.sequences * sizes.heads * tiles <= sms and steps <= _FEW_STEPS
    crowded = tiles >= _MANY_TILES and shape.tile_queries in HEIGHTS and shape.dout_stages == 2
    return max(min(steps // tiles, 2), 1) if short or crowded else 0


def _split_last_wave(sizes: Sizes, sms: int, q_splits: int) -> tuple[int, int]:
    """Equal work tiles run in waves, of which the last may leave SMs idle. Return how many heads come before that one,
    and the Q splits that let the others finish soonest."""
    heads, tiles = sizes.sequences * sizes.heads, -(-sizes.keys // TILE_KEYS)
    left = heads * tiles % sms
    last = round_up(-(-left // tiles), sizes.group)

    def queries_of_an_sm(splits: int) -> float:
        all_waves, split_waves = (-(-count * tiles * splits // sms) for count in (heads, last))
        return all_waves * sizes.queries / splits + (splits > 1) * split_waves * _SPLIT_QUERIES

    best = min((q_splits, *range(1, 9)), key=queries_of_an_sm)
    return heads - last * (best > 1), best
