"""The forward pass: from a call to launches of the forward kernel, and of the merge of its KV splits."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from headlong._backends.triton import devices, forward_tiles, launch, parts
from headlong._backends.triton.arguments import (
    AlignedView,
    View,
    alike,
    head_view,
    lse_view,
    note_on_loads,
    row_view,
    scale_view,
    score_view,
    tile_width,
)
from headlong._backends.triton.devices import Device
from headlong._backends.triton.forward_tiles import Shape, SplitLimits, Tiles
from headlong._backends.triton.kernels.formats import (
    PARTS,
    TRITON_DTYPES,
    fp8_format,
    p_dtype,
    p_scale,
    qk_dtype,
    raw_view,
)
from headlong._backends.triton.kernels.forward import Inputs, attention_forward
from headlong._backends.triton.kernels.gemm import choose_segment
from headlong._backends.triton.kernels.scores import Score, describe_dropout, describe_scores, score_unit
from headlong._backends.triton.kernels.sequences import Batch, Cache, Grid, describe_batch, row_tiles
from headlong._backends.triton.kernels.softmax import Results
from headlong._backends.triton.kernels.split_kv import SplitKV, balance_splits, merge_splits
from headlong._backends.triton.launch import Launch
from headlong._backends.triton.repeats import at_most, most, workspace
from headlong._core.calls import Plan, Repeat
from headlong._core.limits import sum_scale
from headlong._core.spec import Spec, head_maxima, new_lse

# A program of the merge loads at most this many splits, and this many partial sums, at a time.
_MERGE_SPLITS = 32
_MERGE_TILE = 2048

_MOST_LOADED = 16  # bytes for each score that are set aside for a `score_mod`, many of whose loads are for whole rows
_MANY_KEYS = 1024  # up to here, a second launch costs the host more time than a split saves


class ForwardPass(NamedTuple):
    """The forward kernel over a batch with one choice of tiles, and then the merge if keys are split."""

    call: Spec
    views: Sequence[View]  # of q, k, v and the output
    batch: Batch
    shape: Shape
    tiles: Tiles
    cache: Cache
    device: Device
    splits: SplitLimits | None = None

    def grid(self) -> tuple[Grid, int]:
        """Return the grid, and how many Q tiles it has in all."""
        tiles, repeats = row_tiles(self.batch, self.tiles.rows)
        kv_heads = self.call.k.shape[-2]
        return Grid(-(-self.shape.value_dim // self.tiles.values), tiles, kv_heads), tiles * kv_heads * repeats

    def programs(self) -> int:
        """Count the programs, before any split, at the largest sizes of their classes."""
        grid, tiles = self.grid()
        return most(grid.value_tiles * tiles)

    def split(self, keys: int) -> "ForwardPass":
        """Give every sequence the same bound on its KV splits. None sees more than `keys`."""
        return self._replace(splits=forward_tiles.choose_splits(self.programs(), self.tiles, keys, self.device))

    def balanced(self, queries: int, keys: int) -> "ForwardPass":
        """Let the device share the splits by length, among the sequences of up to `queries`, where that may pay."""
        programs = self._tiles_of(queries) * self.grid()[0].value_tiles
        sizes = most(self.batch.sequences), queries, programs, self.tiles, keys, self.device
        return self._replace(splits=forward_tiles.balance_splits(self.splits, *sizes))

    def _tiles_of(self, queries: int) -> int:
        """Count one sequence's Q tiles."""
        return int(-(-queries * self.batch.group // self.tiles.rows) * self.call.k.shape[-2])

    def plan(self) -> Plan:
        kernel = "attention_forward" + note_on_loads(self.shape.aligned)
        kernel = "split_rows, then " * self.shape.in_parts + kernel + note_on_precision(self.shape)
        tiles, copies = self.tiles, ("q, k and v, in bf16 parts",) * self.shape.in_parts
        text = (
            f"{tiles.rows} rows × {tiles.keys} keys, {tiles.dims} of the head dim and {tiles.values} of the "
            f"value dim at a time, {tiles.warps} warps, {tiles.stages} stages"
        )
        if self.splits is None:
            return Plan(kernel, text, copies)
        kernel, text = f"{kernel}, then merge_splits", f"{text}, at most {self.splits.max_splits} KV splits"
        if self.splits.shared:
            return Plan(f"balance_splits, then {kernel}", f"{text} of {self.splits.shared} that go by length", copies)
        return Plan(kernel, text, copies)

    def launches(self, lse: View | None, /, **numbers: Any) -> Iterator[Launch]:
        """`numbers` are more of each row's `Results`."""
        call, shape, tiles, scales = self.call, self.shape, self.tiles, self.call.scales
        q, k, v, out = self.views
        k_dtype = call.k.dtype if self.cache.rope is None else torch.float8_e4m3fn
        q_fp8, fp8, out_fp8 = (fp8_format(dtype, self.device) for dtype in (call.q.dtype, k_dtype, call.out_dtype))
        if shape.in_parts:
            splitting, (q, k, v) = parts.split(q, k, v)
            q_fp8 = fp8 = PARTS.value
            yield from splitting
        inputs = Inputs(q, k, v, scale_view(scales.q))
        divisors = None if out_fp8 is None else float(scales.out.factor), scale_view(scales.out)
        dropout, scale = describe_dropout(call), p_scale(call.q.dtype, call.v.dtype)
        unit = 1.0 if "largest" in numbers else score_unit(call)
        if scales.v.dynamic:  # the values may be of any size
            scale, shift = sum_scale(torch.float32), 0
        elif unit == 1 or call.out_dtype == torch.float32 != call.q.dtype:
            shift = 0  # which would cost the scores digits that natural units need, and that such an output shows
        else:
            scale, shift = 1.0, round(math.log2(scale))
        factors = dropout.rescale * scales.v.factor / scale, scale_view(scales.v)
        results = Results(out, lse, head_view(call.score.sinks), *factors, *divisors)
        results = results._replace(**numbers) if numbers else results
        grid, tile_count = self.grid()
        arguments = (inputs, results, self.batch, self._score(), dropout, grid, self.cache)
        stream_dims = shape.head_dim > tiles.dims
        segment = choose_segment(self.batch.most_seen(self.batch.keys), tiles.keys, call.q.dtype)
        dtypes = (TRITON_DTYPES[rule(call.q.dtype, call.k.dtype)] for rule in (qk_dtype, p_dtype))
        constants = (
            tiles.rows, tiles.keys, tiles.dims, tiles.values, tiles.loops, stream_dims, segment, unit, *dtypes, scale,
            shift, q_fp8, fp8, out_fp8, shape.precision,
        )  # fmt: skip

        def forward(programs: int, split_kv: SplitKV) -> Launch:
            programs *= grid.value_tiles
            return Launch(attention_forward, programs, (*arguments, split_kv), constants, tiles.warps, tiles.stages)

        if self.splits is None:
            yield forward(tile_count, SplitKV())
            return
        splits, values = self.splits, tile_width(shape.value_dim)
        rows = min(tiles.rows, (splits.queries or most(self.batch.longest())) * self.batch.group)
        merge_constants = (min(_MERGE_TILE // values, _MERGE_SPLITS), values, unit, out_fp8)

        def merge(merged_tiles: int, split_kv: SplitKV) -> Launch:
            merge_arguments = (results, self.batch, grid, split_kv, tiles.rows, rows)
            return Launch(merge_splits, merged_tiles * rows, merge_arguments, merge_constants, warps=2, stages=1)

        columns = -(-shape.value_dim // 4) * 4  # so that rows are aligned
        room = forward_tiles.MAX_WORKSPACE // (4 * rows * (columns + 2))  # for so many splits of a tile
        if splits.shared:
            own_tiles = self._tiles_of(splits.queries)
            shared = max(min(splits.shared, room // own_tiles), 1)
            shares = workspace(call.q, self.batch.sequences, 2, dtype=torch.int32)
            owners = workspace(call.q, shared, dtype=torch.int32)
            sums = self._workspace(own_tiles, shared, rows, columns)
            split_kv = SplitKV(*splits[:2], tile_count, own_tiles, *sums, shares, owners)
            yield Launch(balance_splits, 1, (self.batch, split_kv, shared, splits.queries), (), warps=4, stages=1)
            yield forward(tile_count + shared * own_tiles, split_kv)
            yield merge(self.batch.sequences * own_tiles, split_kv)
            return
        room = max(min(room // splits.max_splits, most(tile_count)), 1)
        sums = self._workspace(room, splits.max_splits, rows, columns)
        for first in range(0, most(tile_count), room):  # runs of Q tiles use the workspace in turn
            split_kv = SplitKV(*splits[:2], first, at_most(tile_count - at_most(tile_count, first), room), *sums)
            yield forward(split_kv.tiles * splits.max_splits, split_kv)
            yield merge(split_kv.tiles, split_kv)

    def _score(self) -> Score:
        score = describe_scores(self.call)
        if not self.call.batch_invariant:
            return score
        # Whether a mask or bias is aligned depends on the padding, so both count as not aligned.
        bias, mask = (view and View(*view) for view in (score.bias, score.mask))
        return score._replace(bias=bias, mask=mask)

    def _workspace(self, tiles: int, splits: int, rows: int, columns: int) -> tuple[View, View, View]:
        """Return `SplitKV`'s `acc`, `row_max` and `row_sum`."""
        acc = workspace(self.call.q, tiles, splits, rows, columns, dtype=torch.float32)
        stats = (workspace(self.call.q, tiles, rows, splits, dtype=torch.float32) for _ in range(2))
        row_max, row_sum = (View(part, rows * splits, 1, splits, 1, 0) for part in stats)
        return row_view(acc), row_max, row_sum


def decline(call: Spec) -> str | None:
    return devices.decline_attention(call.q, call.k)


def plan(call: Spec) -> Plan:
    out = torch.empty((*call.q.shape[:-1], call.v.shape[-1]), dtype=call.out_dtype, device="meta")
    return _choose_pass(call, out, devices.describe(call.device)).plan()


def run(call: Spec, out: Tensor, lse: Tensor | None, largest: Tensor | None = None) -> Repeat | None:
    rows = new_lse(call.q) if call.max_of == "head" else largest
    launches = prepare(call, out, lse, devices.describe(call.device), rows)
    repeat = launch.run(launches, call.device, holds=same_precision(call.q, call.k))
    if largest is not None and rows is not None and rows is not largest:
        largest.copy_(head_maxima(rows))
        return None
    return repeat


def prepare(
    call: Spec, out: Tensor, lse: Tensor | None, device: Device, largest: Tensor | None = None
) -> Iterator[Launch]:
    """`largest` takes each row's largest score."""
    numbers = {} if largest is None else {"largest": lse_view(largest)}
    return _choose_pass(call, out, device).launches(None if lse is None else lse_view(lse), **numbers)


def _choose_pass(call: Spec, out: Tensor, device: Device) -> ForwardPass:
    views = alike([raw_view(call.q), raw_view(call.k), raw_view(call.v), raw_view(out)])
    batch = describe_batch(call)
    queries, keys = usual_lengths(call)
    shape = describe_shape(call, queries, isinstance(views[0], AlignedView), device)
    if call.batch_invariant:  # neither the mean length nor the padding of a mask or bias may choose the tiles
        rows = forward_tiles.TALLEST if call.packed else shape.rows
        shape = shape._replace(rows=rows, aligned=shape.aligned and not shape.score_bytes)
    elif shape.precision == forward_tiles.SPLIT and call.q.dtype == call.k.dtype == torch.float32:
        few_keys = max(call.k.numel(), call.v.numel()) <= 2 * call.q.numel()  # so that the workspace follows q's size
        shape = shape._replace(in_parts=few_keys and forward_tiles.splits_ahead(queries * batch.group, shape, device))
    cache = Cache(k_scale=scale_view(call.scales.k))
    whole = ForwardPass(call, views, batch, shape, forward_tiles.choose(shape, device), cache, device)
    if call.batch_invariant:
        few = not call.packed and queries <= forward_tiles.FEW_QUERIES
        return whole._replace(splits=forward_tiles.invariant_splits(keys) if few else None)
    window = batch.window_left + queries + batch.window_right
    if min(keys, window) > max(_MANY_KEYS, 4 * queries):
        whole = whole.split(min(keys, window))
    # Packed sequences have no bound on their queries, so only a batch with at most one for each counts as decoding.
    decodes = queries <= (1 if call.packed else forward_tiles.FEW_QUERIES)
    if decodes and (call.packed or batch.key_start is not None or batch.key_end is not None):
        return whole.balanced(max(queries, 1), min(batch.keys, window))
    return whole


def same_precision(q: Tensor, k: Tensor) -> Callable[[], bool] | None:
    """Return a `Repeat`'s `holds`: `describe_shape` follows PyTorch's setting if either is fp32."""
    if torch.float32 not in (q.dtype, k.dtype):
        return None
    matmul = torch.backends.cuda.matmul
    setting = matmul.fp32_precision
    return lambda: bool(matmul.fp32_precision == setting)


def note_on_precision(shape: Shape) -> str:
    """Return what follows a kernel's name in its plan."""
    return ", with fp32 in bf16 parts" if shape.precision == forward_tiles.SPLIT else ""


def usual_lengths(call: Spec) -> tuple[int, int]:
    """Return a sequence's queries and keys. Only the device knows packed lengths, so their mean stands in."""
    sequences = max(call.batch, 1) if call.packed else 1
    return -(-call.q.shape[-3] // sequences), -(-call.k.shape[-3] // sequences)


def describe_shape(call: Spec, queries: int, aligned: bool, device: Device) -> Shape:
    *_, heads, head_dim = call.q.shape
    *_, keys, kv_heads, value_dim = call.v.shape
    per_score = [view for x in (call.mask.dense, call.score.bias) if (view := score_view(x, keys)) is not None]
    element_bytes = qk_dtype(call.q.dtype, call.k.dtype).itemsize
    precision = "ieee" if element_bytes == 2 else _precision(call, device)
    score_bytes = sum(view.pointer.element_size() for view in per_score)
    if precision == forward_tiles.SPLIT and (function := call.score.function) is not None:
        # Parts leave no shared memory to spare for what a `score_mod` loads.
        loads = sum(8 if node.kind == "int64" else 4 for node in function.nodes if node.op == "load")
        score_bytes += min(loads, _MOST_LOADED)
    return Shape(
        rows=forward_tiles.row_class(queries * heads // kv_heads),
        head_dim=head_dim,
        value_dim=value_dim,
        element_bytes=element_bytes,
        score_bytes=score_bytes,
        aligned=aligned and all(isinstance(view, AlignedView) for view in per_score),
        precision=precision,
        fp8_queries=call.q.element_size() == 1,
    )


def _precision(call: Spec, device: Device) -> str:
    """Choose how to multiply fp32 operands."""
    if device.capability < 80:
        return "ieee"
    # TF32 holds both fp16 and bf16.
    if torch.float32 not in (call.q.dtype, call.k.dtype) or torch.backends.cuda.matmul.fp32_precision == "tf32":
        return "tf32"
    return forward_tiles.SPLIT if devices.splits_fp32(device) else "ieee"
