"""The launcher of the forward kernel for latent, sparse and wide heads. Its shapes are pure functions of the sizes."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from headlong._backends.cuda import arguments, elementwise, registry
from headlong._backends.cuda.arguments import INT_MAX, RESIZING, Fields, Problem, readable, score_scale
from headlong._backends.cuda.jit import tensor_maps
from headlong._backends.cuda.jit.program import Counters, Mapped, Program, Scratch
from headlong._backends.cuda.jit.source import Source
from headlong._backends.cuda.jit.tensor_maps import PANEL_COLUMNS, Layout
from headlong._backends.cuda.jit.wgmma import wgmma_header
from headlong._backends.cuda.sm90 import L2_BYTES, SHARED_BYTES, forward, kv_splits
from headlong._core.calls import Plan, size_class
from headlong._core.latent import LAYOUTS
from headlong._core.limits import MAX_HEAD_DIM, MAX_LENGTH, MAX_VALUE_DIM, round_up
from headlong._core.sparse import LATENT_VALUE_DIM
from headlong._core.spec import Spec

_ROWS, _TILE_KEYS, _THREADS = 64, 64, 512
_FEW_HEADS = (16, 32)  # the rows of a transposed tile
_BOOKKEEPING_BYTES = 4096 + kv_splits.LIST_BYTES
_MANY_TILES = 8  # of one sequence's queries, so that a cluster's odd one out costs little


class Indexed(NamedTuple):
    """What a sparse call adds to a `Spec`, in which its tokens are one sequence and its rows a cache."""

    entries: int  # in each list
    tracks_max: bool


class Tiles(NamedTuple):
    """The fields are constants of `kernels/sm90/wide.cu`."""

    head_dim: int  # padded with zeros to whole steps of an MMA
    value_dim: int
    rope: bool  # whether the keys have one more panel
    latent: bool
    tile_rows: int
    key_stages: int
    value_stages: int

    @property
    def panel_stages(self) -> int:
        return 3 if self.tile_rows == _ROWS else 2

    @property
    def mma_columns(self) -> int:
        """Of P·V. The accumulator of one MMA must fit the 128 registers that a thread has at launch."""
        columns = _first_half(self.value_dim)
        return columns if columns < 256 else columns // 2

    @property
    def shared_bytes(self) -> int:
        keys, values = (_first_half(dim) // PANEL_COLUMNS for dim in self[:2])
        queries = -(-self.head_dim // PANEL_COLUMNS) + (-keys if self.tile_rows == _ROWS else self.rope)
        panels = self.key_stages * keys + self.value_stages * values + self.panel_stages
        return 2 * PANEL_COLUMNS * (panels * _TILE_KEYS + queries * self.tile_rows) + round_up(_BOOKKEEPING_BYTES, 1024)


def _first_half(columns: int) -> int:
    return round_up(columns, 2 * PANEL_COLUMNS) // 2


@functools.cache
def choose_tiles(head_dim: int, value_dim: int, aliased: bool, rows: int = _ROWS) -> Tiles:
    """`aliased` values are the keys' first columns. A stage is half a tile, and the halves of V take them in turn."""
    latent = aliased and value_dim % (2 * PANEL_COLUMNS) == 0 and head_dim - value_dim in (0, PANEL_COLUMNS)
    rope = head_dim > (value_dim if latent else MAX_VALUE_DIM)
    dims = round_up(head_dim - rope * PANEL_COLUMNS, 16), round_up(value_dim, 16)
    stages = [(keys, 0) for keys in range(8, 4, -1)] if latent else [(8, 4), (6, 4), (5, 4), (4, 4), (4, 2), (3, 2)]
    candidates = (Tiles(*dims, rope, latent, rows, *each) for each in stages)
    return next(tiles for tiles in candidates if tiles.shared_bytes <= SHARED_BYTES)


class Variant(NamedTuple):
    """All about a call that needs a kernel of its own."""

    input_format: torch.dtype
    cache_format: torch.dtype
    output_format: torch.dtype
    packed: bool
    paged: bool
    nonlinear: bool
    biased: bool  # with ALiBi, or a scale that the softmax cannot take as it is
    drafts: bool
    gathered: bool
    box_keys: int  # of one TMA load
    cluster: int
    indexed: bool
    tracks_max: bool
    max_of_heads: bool
    latent_bytes: int


@functools.lru_cache(maxsize=1024)
def source(variant: Variant, tiles: Tiles) -> Source:
    constants: dict[str, Any] = variant._asdict() | tiles._asdict() | kv_splits.CONSTANTS
    constants |= {name: getattr(tiles, name) for name in ("panel_stages", "mma_columns", "shared_bytes")}
    # What the parts that it shares with the forward kernel ask.
    constants |= elementwise.PLAIN.constants() | dict(consumers=1, tile_keys=_TILE_KEYS, splits=True)
    constants |= dict(renormalise=False, leaves_short=False)
    # The four warpgroups share 512 registers a thread.
    producer = 48 if variant.gathered and not tiles.latent else 40
    constants |= dict(producer_registers=producer, score_registers=192 - producer, output_registers=160)
    instructions = wgmma_header((_TILE_KEYS, tiles.mma_columns, tiles.tile_rows), variant.input_format)
    return Source.of(
        registry.WIDE.path, constants, _THREADS, tiles.shared_bytes, instructions, elementwise.PLAIN.functions
    )


def is_wide(call: Spec) -> bool:
    """Say whether the heads are too wide for the other kernels, in either pass."""
    return max(call.head_dim, call.v.shape[-1]) > (registry.FORWARD.max_head_dim or 0)


def tiles_of(call: Spec, rows: int = _ROWS) -> Tiles:
    return choose_tiles(call.head_dim, _value_dim(call), arguments.starts_with(call.k, call.v), rows)


def _value_dim(call: Spec) -> int:
    return LATENT_VALUE_DIM if call.k.dtype == torch.uint8 else call.v.shape[-1]


def takes_pair(call: Spec) -> bool:
    """Say whether the kernel can read q's two parts where they lie."""
    tiles = None if _unfit_dims(call) else tiles_of(call)
    return tiles is not None and tiles.rope and call.q.shape[-1] == tiles.head_dim


def decline(call: Spec) -> str | None:
    return _unfit_dims(call) or arguments.decline(registry.WIDE, call)


def _unfit_dims(call: Spec) -> str | None:
    dims = call.head_dim, _value_dim(call)
    if min(dims) > PANEL_COLUMNS and not MAX_VALUE_DIM < dims[0] < MAX_HEAD_DIM:
        return None
    served = f"head dims over {PANEL_COLUMNS} up to {MAX_VALUE_DIM}, and keys of {MAX_HEAD_DIM}"
    return f"{registry.WIDE.name} serves {served}, not {dims[0]}/{dims[1]}"


class Shape(NamedTuple):
    variant: Variant
    tiles: Tiles
    heads_per_tile: int  # of one CTA
    work_heads: int  # of a work tile, which a cluster shares
    work_tokens: int
    ctas: int
    split_rows: int  # that the scratch has room for

    @property
    def tokens_per_tile(self) -> int:
        return self.tiles.tile_rows // self.heads_per_tile


def choose_shape(call: Spec, indexed: Indexed | None = None) -> Shape:
    q, k, packed, paged = call.q, call.kv.k, call.packed, call.kv.paged
    (*_, tokens, heads, _), batch, sms = q.shape, 1 if indexed else call.batch, registry.target(q.device).sms
    if paged:
        tokens, batch = size_class(tokens) if q.dim() == 3 else tokens, size_class(batch)
    group, gathered = heads // k.shape[-2], bool(indexed) or forward.is_gathered(call)
    # With `batch_invariant` the sizes may not count, since a tile's tokens decide where its KV tiles start.
    sizes = (1, 0) if indexed else (MAX_LENGTH, 0) if call.batch_invariant else (tokens, batch * packed)
    work_heads = heads_per_tile = forward.choose_heads_per_tile(group, _ROWS, *sizes)
    work_tokens, cluster = 1 if indexed else _ROWS // heads_per_tile, 1

    def count_tiles() -> int:
        return heads // work_heads * forward.count_q_tiles(tokens, batch, packed, work_tokens)

    # A cluster takes 3 µs longer to start, which a few tiles over a latent cache would not win back.
    few = tiles_of(call).latent and 2 * count_tiles() <= sms
    if not gathered and not few and sms > 1:
        token_tiles = -(-sizes[0] // (work_tokens * max(sizes[1], 1)))
        if group // heads_per_tile % 2 == 0:
            work_heads, cluster = 2 * work_heads, 2
        elif not call.batch_invariant and (token_tiles >= _MANY_TILES or (token_tiles % 2 == 0 and not packed)):
            work_tokens, cluster = 2 * work_tokens, 2
    work_tiles, workers = count_tiles(), sms // cluster
    split_tiles = kv_splits.count_tiles(call, tokens, batch, work_tiles, workers, indexed and indexed.entries)
    latent_bytes = k.shape[-1] if k.dtype == torch.uint8 else 0
    whole_boxes = call.kv.block_table is None or k.shape[1] % _TILE_KEYS == 0
    variant = Variant(
        q.dtype,
        torch.float8_e4m3fn if latent_bytes else k.dtype,
        call.out_dtype,
        packed,
        paged,
        call.score.nonlinear,
        call.score.alibi_slopes is not None or score_scale(call) < forward.SMALLEST_SCALE,
        call.mask.draft is not None,
        gathered,
        _TILE_KEYS if whole_boxes or gathered else tensor_maps.BOX_ROWS,
        cluster,
        bool(indexed),
        indexed.tracks_max if indexed else call.max_of is not None,
        call.max_of == "head",
        latent_bytes,
    )
    ctas = cluster * (workers if split_tiles else min(work_tiles, workers))
    split_rows = split_tiles * min(tokens, work_tokens) * work_heads
    rows = min(rows for rows in (*_FEW_HEADS, _ROWS) if rows >= heads_per_tile) if indexed else _ROWS
    return Shape(variant, tiles_of(call, rows), heads_per_tile, work_heads, work_tokens, ctas, split_rows)


def plan(call: Spec, indexed: Indexed | None = None) -> Plan:
    variant, tiles, heads_per_tile, *_, split_rows = shape = choose_shape(call, indexed)
    dims = f"{tiles.head_dim + tiles.rope * PANEL_COLUMNS}/{tiles.value_dim}"
    merge = f", then {registry.MERGE_SPLITS}" if split_rows else ""
    rows = f"{tiles.tile_rows} rows ({min(shape.tokens_per_tile, shape.work_tokens)} tokens × {heads_per_tile} heads)"
    return Plan(
        kernel=f"{registry.WIDE} at head dims {dims}{', with V read from K' * tiles.latent}{merge}",
        tiles=f"{rows} × {_TILE_KEYS} keys{', in clusters of 2' * (variant.cluster > 1)}",
    )


def add(
    program: Program,
    problem: Problem,
    short_queries: int = 0,
    indexed: Indexed | None = None,
    indexed_keys: Fields | None = None,
    row_results: Fields | None = None,
) -> None:
    """Packed sequences in a cache that have at most `short_queries` are left to the decode kernel."""
    call = problem.call
    variant, tiles, heads_per_tile, work_heads, work_tokens, ctas, split_rows = shape = choose_shape(call, indexed)
    heads, kv_heads, value_dim = call.q.shape[-2], call.k.shape[-2], _value_dim(call)

    def q_map(tensor: Tensor) -> Mapped:
        layout = Layout.of(tensor.shape, tensor.stride())
        if variant.paged:  # so that the map serves the whole size class
            rows, batch = (size_class(layout.rows), 1) if tensor.dim() == 3 else (layout.rows, size_class(layout.batch))
            layout = layout._replace(rows=rows, batch=batch)
        return Mapped(tensor_maps.bounded_groups(layout, heads_per_tile, shape.tokens_per_tile), tensor)

    def kv_map(tensor: Tensor) -> Mapped:
        return Mapped(tensor_maps.bounded_rows(Layout.of(tensor.shape, tensor.stride()), variant.box_keys), tensor)

    def schedule(tile_heads: int, tokens: int) -> Fields:
        return dict(
            counter=Counters(),
            work_tiles=0,
            is_static=False,
            max_tiles=INT_MAX,
            heads_per_tile=tile_heads,
            tokens_per_tile=tokens,
            low_tiles=None,
            slices=heads // tile_heads,
            slices_per_kv_head=heads // kv_heads // tile_heads,
            cached_keys=L2_BYTES // (2 * (call.head_dim + value_dim * (not tiles.latent))),
            row_to_token=-(-(1 << 16) // tile_heads),
            long_tiles=None,
        )

    # Sparse queries that name fewer rows than there are, as when decoding, seldom name the same one.
    sharers = size_class(call.most_queries) * (indexed.entries / max(call.k.shape[:2].numel(), 1) if indexed else 1)
    read_once = sharers <= work_tokens and heads // kv_heads == work_heads
    fields = problem.fields(short_queries, pools=variant.paged, read_once=read_once)
    if indexed:
        fields["batch"] |= dict(sequences=1, key_rows=indexed.entries)
        fields["value_dim"] = value_dim
        if variant.latent_bytes:
            fields["cache"]["keys"]["row_stride"] = LAYOUTS[variant.latent_bytes].row_bytes
    splits = kv_splits.scratch(split_rows, value_dim, Scratch(0)) if split_rows else None
    program.add(
        source(variant, tiles),
        (ctas, 1),
        RESIZING,
        q=q_map(problem.q),
        q_rope=q_map(problem.q if call.q_rope is None else readable(call.q_rope)) if tiles.rope else None,
        k=None if variant.gathered else kv_map(problem.k),
        v=None if variant.gathered or tiles.latent else kv_map(problem.v),
        problem=fields,
        schedule=schedule(heads_per_tile, shape.tokens_per_tile),
        cluster_schedule=schedule(work_heads, work_tokens),
        splits=splits,
        q_rope_column=tiles.head_dim if call.q_rope is None else 0,
        indexed=indexed_keys,
        row_results=row_results,
        elementwise=None,
    )
    if splits:
        kv_splits.add_merge(program, problem, fields, splits, row_results)
