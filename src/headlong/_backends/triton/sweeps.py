"""A *sweep* runs the forward kernel over a batch with one choice of tiles, and merges its pieces if keys are split."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from headlong._backends.triton import splits
from headlong._backends.triton.arguments import View, head_view, lse_view, note_on_loads, row_view, scale_view
from headlong._backends.triton.devices import Device
from headlong._backends.triton.kernels.dropout import describe_dropout
from headlong._backends.triton.kernels.formats import TRITON_DTYPES, fp8_format, p_dtype, p_scale, product_dtype
from headlong._backends.triton.kernels.forward import Inputs, attention_forward
from headlong._backends.triton.kernels.pages import Cache
from headlong._backends.triton.kernels.pieces import Split, merge_pieces
from headlong._backends.triton.kernels.results import Results
from headlong._backends.triton.kernels.scores import Modifiers, describe_scores, score_unit
from headlong._backends.triton.kernels.sequences import Batch, Grid, row_tiles
from headlong._backends.triton.kernels.stretches import choose_stretch
from headlong._backends.triton.launch import Launch
from headlong._backends.triton.tiles import Shape, Tiles, power_of_two
from headlong._core.calls import Plan
from headlong._core.spec import Spec

# A program of the merge loads at most this many pieces, and this many partial sums, at a time.
_MERGE_PIECES = 32
_MERGE_TILE = 2048


class Sweep(NamedTuple):
    call: Spec
    views: Sequence[View]  # of q, k, v and the output
    batch: Batch
    shape: Shape
    tiles: Tiles
    cache: Cache
    device: Device
    pieces: splits.Pieces | None = None

    def grid(self) -> tuple[Grid, int]:
        """The grid, and how many tiles of rows it has in all."""
        tiles, repeats = row_tiles(self.batch, self.tiles.rows)
        kv_heads = self.call.k.shape[-2]
        return Grid(-(-self.shape.value_dim // self.tiles.values), tiles, kv_heads), tiles * kv_heads * repeats

    def programs(self) -> int:
        """Before any split."""
        grid, tiles = self.grid()
        return int(grid.value_tiles * tiles)

    def plan(self) -> Plan:
        kernel = "attention_forward" + note_on_loads(self.shape.aligned)
        tiles = self.tiles
        text = (
            f"{tiles.rows} rows × {tiles.keys} keys, {tiles.dims} of the head dim and {tiles.values} of the "
            f"value dim at a time, {tiles.warps} warps, {tiles.stages} stages"
        )
        if self.pieces is None:
            return Plan(kernel, text)
        return Plan(f"{kernel}, then merge_pieces", f"{text}, keys split into at most {self.pieces.most} pieces")

    def launches(self, lse: Tensor | None) -> Iterator[Launch]:
        call, shape, tiles = self.call, self.shape, self.tiles
        q, k, v, out = self.views
        q_fp8, fp8, out_fp8 = (fp8_format(dtype, self.device) for dtype in (call.q.dtype, call.k.dtype, call.out_dtype))
        inputs = Inputs(q, k, v, scale_view(call.scales.q))
        divisors = None if out_fp8 is None else float(call.scales.out.factor), scale_view(call.scales.out)
        dropout, unit, scale = describe_dropout(call), score_unit(call), p_scale(call.q.dtype, call.v.dtype)
        # Scores in natural units need all their digits, which a shift would cost them.
        scale, shift = (scale, 0) if unit == 1 else (1.0, round(math.log2(scale)))
        factors = dropout.gain * call.scales.v.factor / scale, scale_view(call.scales.v)
        results = Results(out, None if lse is None else lse_view(lse), head_view(call.score.sinks), *factors, *divisors)
        grid, tile_count = self.grid()
        modifiers = self._modifiers()
        arguments = (inputs, results, self.batch, modifiers, dropout, grid, self.cache)
        stream_dims = shape.head_dim > tiles.dims
        stretch = choose_stretch(self.batch.widest_reach(self.batch.keys), tiles.keys, call.q.dtype)
        dtypes = (TRITON_DTYPES[rule(call.q.dtype, call.k.dtype)] for rule in (product_dtype, p_dtype))
        constants = (
            tiles.rows, tiles.keys, tiles.dims, tiles.values, tiles.loops, stream_dims, stretch, unit, *dtypes, scale,
            shift, q_fp8, fp8, out_fp8, shape.precision,
        )  # fmt: skip

        def forward(programs: int, split: Split) -> Launch:
            programs *= grid.value_tiles
            return Launch(attention_forward, programs, (*arguments, split), constants, tiles.warps, tiles.stages)

        if self.pieces is None:
            yield forward(tile_count, Split())
            return
        rows = min(tiles.rows, self.batch.longest() * self.batch.group)
        values = power_of_two(shape.value_dim)
        merge_constants = (min(_MERGE_TILE // values, _MERGE_PIECES), values, unit, out_fp8)
        for split in self._rounds(self.pieces, tile_count, rows):
            yield forward(split.tiles * split.most_pieces, split)
            merge_arguments = (results, self.batch, grid, split, tiles.rows, rows)
            yield Launch(merge_pieces, split.tiles * rows, merge_arguments, merge_constants, warps=2, stages=1)

    def _modifiers(self) -> Modifiers:
        modifiers = describe_scores(self.call)
        if not self.call.batch_invariant:
            return modifiers
        # Whether a mask or bias is aligned depends on the padding, so both count as not aligned.
        bias, mask = (view and View(*view) for view in (modifiers.bias, modifiers.mask))
        return modifiers._replace(bias=bias, mask=mask)

    def _rounds(self, pieces: splits.Pieces, tile_count: int, rows: int) -> Iterator[Split]:
        """Runs of tiles that take turns in one workspace."""
        columns = -(-self.shape.value_dim // 4) * 4  # so that rows are aligned
        room = max(min(splits.MAX_WORKSPACE // (4 * pieces.most * rows * (columns + 2)), tile_count), 1)
        sums = self.call.q.new_empty(room, pieces.most, rows, columns, dtype=torch.float32)
        tops, totals = (
            View(part, rows * pieces.most, 1, pieces.most, 1, 0) for part in sums.new_empty(2, room, rows, pieces.most)
        )
        for first in range(0, tile_count, room):
            yield Split(*pieces, first, min(room, tile_count - first), row_view(sums), tops, totals)
