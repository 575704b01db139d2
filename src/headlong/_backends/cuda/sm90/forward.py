"""The launcher of both forward kernels. Its tile shapes are pure functions of a call's sizes, tuned once on Hopper."""

import functools
import itertools
from typing import NamedTuple

import torch

from headlong._backends.cuda import elementwise, registry
from headlong._backends.cuda.arguments import INT_MAX, RESIZING, Fields, Problem, scale_table, score_scale
from headlong._backends.cuda.jit import tensor_maps
from headlong._backends.cuda.jit.program import Counters, Mapped, Program, Scratch
from headlong._backends.cuda.jit.source import Source
from headlong._backends.cuda.jit.tensor_maps import PANEL_COLUMNS, Layout
from headlong._backends.cuda.jit.wgmma import fp8_wgmma_header, wgmma_header
from headlong._backends.cuda.sm90 import L2_BYTES, SHARED_BYTES, kv_splits, tile_heights, wide_kv
from headlong._core.calls import Plan, size_class
from headlong._core.limits import FP8_DTYPES, MAX_LENGTH, round_up
from headlong._core.spec import Spec

SMALLEST_SCALE = 1e-30
_WIDTH_STEP = 32  # between the widths that a Q tile's first KV tile may have; 16 loses more in code size than it saves
_MOST_GATHERED_KEYS = 96  # one for each lane of three warps
_MOST_STATIC_WAVES, _MOST_STATIC_KEYS = 3, 1024
_WARP_ROWS = 16
_WORK_STAGES = 4  # as in kernels/sm90/forward/work.cuh
_BOOKKEEPING_BYTES = 1024  # barriers and tile descriptions
_HEAD_MAX_BYTES = 2 * 192 * 4 + 32  # at most, for kernels/sm90/forward/head_max.cuh
_BIAS_BOOKKEEPING_BYTES = 256  # barriers and alignment

# (consumers, keys a KV tile) up to each value dim. A thread holds value_dim / 2 + 3 * keys / 4 registers of output,
# S and P. Three consumers may hold 128, and are used wherever that leaves a tile of 64 keys: with two, the
# tensor cores wait for the softmax. The widest outputs keep them busy by themselves.
_SHAPES = {64: (3, 128), 96: (3, 96), 128: (3, 80), 160: (3, 64), 192: (2, 96), 256: (2, 64)}


class Tiles(NamedTuple):
    """The fields are constants of `kernels/sm90/forward.cu`."""

    head_dim: int  # padded with zeros to whole steps of an MMA
    value_dim: int
    consumers: int  # warpgroups, of 64 rows each
    tile_keys: int
    q_stages: int
    kv_stages: int
    optional_bytes: int = 0  # of shared memory, for what only some variants have
    bias_bytes: int = 0  # of an element, if the bias goes through shared memory

    @property
    def rows(self) -> int:
        return 64 * self.consumers

    @property
    def widths(self) -> tuple[int, ...]:
        """The N of each of the kernel's GEMMs."""
        return (*range(_WIDTH_STEP, self.tile_keys, _WIDTH_STEP), self.tile_keys, self.value_dim)

    @property
    def shared_bytes(self) -> int:
        key_columns, value_columns = round_up(self.head_dim, PANEL_COLUMNS), round_up(self.value_dim, PANEL_COLUMNS)
        q_elements = self.q_stages * self.rows * max(key_columns, value_columns)
        kv_elements = self.kv_stages * self.tile_keys * (key_columns + value_columns)
        bias = (
            self.bias_bytes
            and elementwise.bias_tile_bytes(self.bias_bytes, self.rows, self.tile_keys) + _BIAS_BOOKKEEPING_BYTES
        )
        return 2 * (q_elements + kv_elements) + round_up(_BOOKKEEPING_BYTES + self.optional_bytes + bias, 1024)

    def constants(self) -> dict[str, int]:
        return _constants(self) | {"width_step": _WIDTH_STEP}


class Fp8Tiles(NamedTuple):
    """The fields are constants of `kernels/sm90/forward_fp8.cu`."""

    head_dim: int
    value_dim: int
    consumers: int
    tile_keys: int
    q_stages: int
    kv_stages: int
    v_load_stages: int  # of values that are yet to be transposed
    part_columns: int  # of the output, in one GEMM
    parts_at_once: int
    optional_bytes: int = 0  # of shared memory; every shape leaves 2 KB

    @property
    def rows(self) -> int:
        return 64 * self.consumers

    @property
    def widths(self) -> tuple[int, ...]:
        """The N of each of the kernel's GEMMs."""
        return self.tile_keys // 2, self.tile_keys, self.part_columns

    @property
    def shared_bytes(self) -> int:
        key_row, value_row, transposed_row = (round_up(size, 128) for size in (*self[:2], self.tile_keys))
        return (
            (self.q_stages * self.rows + self.kv_stages * self.tile_keys) * key_row
            + self.v_load_stages * self.tile_keys * value_row
            + self.kv_stages * self.value_dim * transposed_row
            + round_up(_BOOKKEEPING_BYTES + self.optional_bytes, 1024)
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


@functools.cache
def choose_tiles(
    head_dim: int, value_dim: int, optional_bytes: int = 0, gathered: bool = False, bias_bytes: int = 0
) -> Tiles:
    """Return the best shape that fits shared memory. A second stage of Q is worth most, then a wide KV tile, then a
    third stage of K and V. A bias goes through shared memory if any shape has room for it."""
    dims = round_up(head_dim, 16), round_up(value_dim, 16)
    consumers, most_keys = next(shape for limit, shape in _SHAPES.items() if value_dim <= limit)
    widths = range(min(most_keys, _MOST_GATHERED_KEYS) if gathered else most_keys, 63, -16)
    candidates = (
        Tiles(*dims, consumers, keys, q_stages, kv_stages, optional_bytes, staged)
        for staged, q_stages, keys, kv_stages in itertools.product((bias_bytes, 0), (2, 1), widths, (3, 2))
    )
    return next(tiles for tiles in candidates if tiles.shared_bytes <= SHARED_BYTES)


@functools.cache
def choose_fp8_tiles(head_dim: int, value_dim: int) -> Fp8Tiles:
    """A thread holds value_dim / 2 registers of output, and 64 of scores or of two parts' results."""
    dims = round_up(head_dim, 32), round_up(value_dim, 64)
    candidates = (
        Fp8Tiles(*dims, 3 if value_dim <= 128 else 2, 128, q_stages, kv_stages, 2, 64, min(dims[1] // 64, 2))
        for q_stages, kv_stages in itertools.product((2, 1), (3, 2))
    )
    return next(tiles for tiles in candidates if tiles.shared_bytes <= SHARED_BYTES)


@functools.lru_cache(maxsize=256)
def choose_heads_per_tile(group: int, rows: int, tokens: int, packed_sequences: int) -> int:
    """Choose how many of a KV head's `group` query heads share a tile of `rows`: that of the fewest tiles.

    `tokens` is the length of one dense sequence, or of all packed ones. Among equals the most heads win: the tile then
    spans the fewest tokens, so the least of its work lies beyond a causal mask or a window.
    """

    def tiles(heads: int) -> float:
        tokens_per_tile = rows // heads
        if packed_sequences:  # on average each ends half a tile early, but none takes less than one
            return max(tokens / tokens_per_tile + packed_sequences / 2, packed_sequences) / heads
        return -(-tokens // tokens_per_tile) / heads

    return min((heads for heads in range(min(group, rows), 0, -1) if group % heads == 0), key=tiles)


class Variant(NamedTuple):
    """All about a call that needs a kernel of its own."""

    input_format: torch.dtype
    cache_format: torch.dtype
    output_format: torch.dtype
    packed: bool
    paged: bool
    nonlinear: bool
    biased: bool  # with a bias, or a scale that the softmax cannot take as it is
    splits: bool = False  # as with any cache
    drafts: bool = False
    dynamic_scales: bool = False
    gathered: bool = False
    elements: elementwise.Variant = elementwise.PLAIN
    renormalise: bool = False
    tracks_max: bool = False
    max_of_heads: bool = False
    leaves_short: bool = False  # the short sequences of a packed batch, to their own kernel

    @property
    def widens_plainly(self) -> bool:
        options = self.nonlinear, self.biased, self.drafts, self.elements.listed
        return self.cache_format != self.input_format and self.gathered and not any(options)

    def tiles(self, head_dim: int, value_dim: int, bias_bytes: int = 0) -> Tiles | Fp8Tiles:
        optional_bytes = self.max_of_heads * _HEAD_MAX_BYTES
        if self.input_format in FP8_DTYPES:
            return choose_fp8_tiles(head_dim, value_dim)._replace(optional_bytes=optional_bytes)
        # At most: a branch or dropout's words for each of 192 rows, and two scales for each key in 4 stages.
        optional_bytes += self.splits * kv_splits.LIST_BYTES + (self.drafts or self.elements.dropout) * 192 * 8
        optional_bytes += self.dynamic_scales * 4 * _MOST_GATHERED_KEYS * 8
        return choose_tiles(head_dim, value_dim, optional_bytes, self.gathered, bias_bytes)


@functools.lru_cache(maxsize=1024)
def source(variant: Variant, tiles: Tiles | Fp8Tiles) -> Source:
    if isinstance(tiles, Fp8Tiles):
        kernel, instructions = registry.FORWARD_FP8, fp8_wgmma_header(tiles.widths, *variant[:2])
    else:
        kernel, instructions = registry.FORWARD, wgmma_header(tiles.widths, variant.input_format)
    constants = variant._asdict() | variant.elements.constants() | tiles.constants() | kv_splits.CONSTANTS
    constants["cluster"] = 1
    del constants["elements"]
    if variant.widens_plainly and tiles.consumers == 3 and tiles.value_dim <= 128:  # whose consumers can spare some
        constants |= {"producer_registers": 56, "consumer_registers": 152}
    return Source.of(
        kernel.path,
        constants,
        128 * (1 + tiles.consumers),
        tiles.shared_bytes,
        instructions,
        variant.elements.functions,
    )


def kernel(call: Spec) -> registry.Kernel:
    return registry.FORWARD_FP8 if call.q.dtype in FP8_DTYPES else registry.FORWARD


class Shape(NamedTuple):
    variant: Variant
    tiles: Tiles | Fp8Tiles
    heads_per_tile: int
    heights: tile_heights.Heights
    ctas: int
    split_rows: int  # that the scratch has room for
    wide: wide_kv.Room | None


def count_q_tiles(tokens: int, batch: int, packed: bool, tokens_per_tile: int) -> int:
    """For one slice of heads. Packed ones count as in `tiles_before` in kernels/sm90/forward/scheduler.cuh."""
    if packed:
        return (tokens + (batch + 2) * (tokens_per_tile - 1)) // tokens_per_tile
    return batch * -(-tokens // tokens_per_tile)


def is_gathered(call: Spec) -> bool:
    """Say whether the keys are in a cache from which TMA cannot load most boxes as they are."""
    kv = call.kv
    starts_anywhere = call.mask.left < kv.capacity or call.sequences.key_start is not None
    crosses_pages = kv.block_table is not None and (starts_anywhere or kv.k.shape[1] % tensor_maps.BOX_ROWS != 0)
    return kv.paged and (crosses_pages or kv.k.dtype != call.q.dtype)


def choose_shape(call: Spec) -> Shape:
    q, k, batch, packed, paged = call.q, call.kv.k, call.batch, call.packed, call.kv.paged
    (*_, tokens, heads, head_dim), fp8, sms = q.shape, q.dtype in FP8_DTYPES, registry.target(q.device).sms
    if paged:
        tokens, batch = size_class(tokens) if packed else tokens, size_class(batch)
    dims = head_dim, call.v.shape[-1]
    rows = (choose_fp8_tiles if fp8 else choose_tiles)(*dims).rows
    # With `batch_invariant` the sizes may not count, since a tile's tokens decide where its KV tiles start.
    sizes = (MAX_LENGTH, 0) if call.batch_invariant else (tokens, batch * packed)
    group = 1 if elementwise.varies_by_head(call) else heads // k.shape[-2]  # of heads that visit the same tiles
    heads_per_tile = choose_heads_per_tile(group, rows, *sizes)
    slices, tokens_per_tile = heads // heads_per_tile, rows // heads_per_tile
    work_tiles = slices * count_q_tiles(tokens, batch, packed, tokens_per_tile)
    split_tiles = 0 if fp8 else kv_splits.count_tiles(call, tokens, batch, work_tiles, sms)
    heights = tile_heights.Heights(tokens_per_tile)
    if not (packed or paged or split_tiles or call.batch_invariant):  # with splits, the kernel chooses the height
        keys = call.kv.capacity
        causal_keys = keys if call.mask.right < keys <= call.mask.left + 1 else None
        heights = tile_heights.choose(rows // 64, heads_per_tile, tokens, batch * slices, sms, causal_keys)
        work_tiles = slices * count_q_tiles(tokens + heights.left_out, batch, packed, heights.tokens)

    biased = call.score.alibi_slopes is not None or (
        not (fp8 or call.score.unbounded) and score_scale(call) < SMALLEST_SCALE
    )
    optional = paged or split_tiles > 0, call.mask.draft is not None, call.scales.k.dynamic, is_gathered(call)
    variant = Variant(
        q.dtype,
        k.dtype,
        call.out_dtype,
        packed,
        paged,
        call.score.nonlinear,
        biased,
        *optional,
        elementwise.Variant.of(call),
        tracks_max=call.max_of is not None,
        max_of_heads=call.max_of == "head",
    )
    split_rows = split_tiles * min(tokens, tokens_per_tile) * heads_per_tile
    # The way that the keys are loaded follows from the pages and the capacity, which may not change the bits either.
    sized = variant._replace(gathered=True) if paged and call.batch_invariant else variant
    tiles = sized.tiles(*dims, elementwise.staged_bias_bytes(call))
    ctas = sms if split_rows else min(work_tiles, sms)
    return Shape(
        variant,
        tiles,
        heads_per_tile,
        heights,
        ctas,
        split_rows,
        wide_kv.choose_room(call, tokens, batch) if variant.gathered and not call.masks_elements else None,
    )


def _has_few_known_tiles(call: Spec, waves: int, cached_keys: int) -> bool:
    """Say whether to deal the work tiles out to the CTAs in a fixed order.

    A CTA fetches the next tile some KV tiles ahead, so with short ones all fetch at once, whatever they have left. The
    fixed order does better if the tiles come longest first, as they do in one section of the L2 cache.
    """
    sequences, keys = call.sequences, call.kv.capacity
    ragged = call.packed or sequences.key_start is not None or sequences.key_end is not None or call.masks_elements
    few = waves <= _MOST_STATIC_WAVES and keys <= _MOST_STATIC_KEYS
    return few and not ragged and call.batch * call.k.shape[-2] * keys <= cached_keys


def plan(call: Spec) -> Plan:
    tiles = (shape := choose_shape(call)).tiles
    earlier = f"{registry.WIDEN_KV}, then " if shape.wide else elementwise.kernels(call)
    merge = f", then {registry.MERGE_SPLITS}" if shape.split_rows else ""
    rows = f"{tiles.rows} rows ({shape.heights} tokens × {shape.heads_per_tile} heads)"
    return Plan(
        kernel=f"{earlier}{kernel(call)} at head dims {tiles.head_dim}/{tiles.value_dim}{merge}",
        tiles=f"{rows} × {tiles.tile_keys} keys",
    )


def add(
    program: Program,
    problem: Problem,
    short_queries: int = 0,
    renormalising: tuple[elementwise.Elementwise, Fields] | None = None,
    listed: Fields | None = None,
) -> None:
    """Packed sequences in a cache that have at most `short_queries` are left to the decode kernel.

    A backward pass that is `renormalising` gives its own launcher's part, and the fields for the results. Where an
    earlier launch has `listed` the long sequences' tiles, those are the schedule's `long_tiles` and `counter`.
    """
    call, scales = problem.call, problem.call.scales
    variant, tiles, heads_per_tile, heights, ctas, split_rows, wide = choose_shape(call)
    variant = variant._replace(renormalise=True) if renormalising else variant
    variant = variant._replace(leaves_short=True) if listed else variant
    paged, fp8 = variant.paged, isinstance(tiles, Fp8Tiles)
    layouts = (Layout.of(tensor.shape, tensor.stride()) for tensor in (problem.q, problem.k, problem.v))
    q, k, v = (layout.in_pairs() if fp8 else layout for layout in layouts)
    slices, packed = q.heads // heads_per_tile, variant.packed
    if paged:  # so that the maps serve the whole size class
        q = q._replace(rows=size_class(q.rows)) if packed else q._replace(batch=size_class(q.batch))
    row = q.heads * v.columns
    out = Layout(*q[:3], v.columns, 0 if packed else q.rows * row, row, v.columns)
    q_view, out_view = (tensor_maps.bounded_groups(layout, heads_per_tile, heights.tokens) for layout in (q, out))
    q_tiles = count_q_tiles(q.rows + heights.left_out, call.batch, packed, heights.tokens)
    work_tiles = 0 if variant.splits else slices * q_tiles

    def kv_map(layout: Layout, tensor: torch.Tensor, widened: Scratch | None) -> Mapped | None:
        if wide is not None and widened is not None:
            strides = 0, layout.heads * layout.columns, layout.columns
            return Mapped(
                tensor_maps.bounded_rows(Layout(1, wide.rows, *layout[2:4], *strides), tiles.tile_keys), widened
            )
        if variant.gathered:
            return None
        view = tensor_maps.page_rows(layout) if paged else tensor_maps.bounded_rows(layout, tiles.tile_keys)
        return Mapped(view, tensor)

    own: Fields
    if fp8:
        own = dict(query_scales=scale_table(scales.q), output_scales=scale_table(scales.out))
        own |= dict(query_factor=scales.q.factor, output_factor=scales.out.factor)
    else:
        splits = kv_splits.scratch(split_rows, v.columns, wide.runs if wide else Scratch(0)) if split_rows else None
        own = dict(
            out=None if renormalising else Mapped(out_view, problem.out),
            splits=splits,
            wide=wide and wide.fields(),
            bias=None,
        )
    read_once = size_class(call.most_queries) * (q.heads // k.heads) <= tiles.rows
    fields = problem.fields(short_queries, pools=paged or fp8, read_once=read_once)
    waves, cached_keys = -(-work_tiles // ctas), L2_BYTES // (2 * (k.columns + v.columns))
    is_static = not variant.splits and (waves == 1 or _has_few_known_tiles(call, waves, cached_keys))
    schedule = dict(
        counter=Counters() if variant.max_of_heads or not is_static else None,
        is_static=is_static,
        work_tiles=work_tiles,
        max_tiles=INT_MAX,
        heads_per_tile=heads_per_tile,
        tokens_per_tile=heights.tokens,
        low_tiles=heights.low_tiles() if heights.lower else None,
        slices=slices,
        slices_per_kv_head=slices // k.heads,
        cached_keys=cached_keys,
        row_to_token=-(-(1 << 16) // heads_per_tile),
        long_tiles=None,
    )
    own["elementwise"] = None
    if variant.elements != elementwise.PLAIN:
        end = own["splits"]["list"] if split_rows else Scratch(0)
        elements, more = renormalising or (elementwise.Elementwise(program, call, end), {})
        tiling = elementwise.Tiling(elementwise.FORWARD_GROUP, tiles.tile_keys, ctas * (_WORK_STAGES + 1))
        own["elementwise"] = elements.fields(fields, tiling, **more)
        if not fp8 and heads_per_tile.bit_count() == 1:  # so that each warp's rows are one box
            heads = min(heads_per_tile, _WARP_ROWS)
            own["bias"] = elements.bias_map(heads, _WARP_ROWS // heads, tiles.tile_keys)
    if wide:
        wide_kv.add(program, call, fields, wide)
    program.add(
        source(variant, tiles),
        (ctas, 1),
        RESIZING,
        q=Mapped(q_view, problem.q),
        k=kv_map(k, problem.k, wide and wide.keys),
        v=kv_map(v, problem.v, wide and wide.values),
        problem=fields,
        schedule=schedule | (listed or {}),
        **own,
    )
    if split_rows:
        kv_splits.add_merge(program, problem, fields, own["splits"])
