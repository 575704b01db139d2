"""The forward pass: from a call to a launch of `kernels.forward`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from headlong._backends.triton import devices, launch, tiles
from headlong._backends.triton.arguments import (
    AlignedView,
    View,
    alike,
    head_view,
    lse_view,
    row_view,
    score_view,
)
from headlong._backends.triton.kernels.dropout import describe_dropout
from headlong._backends.triton.kernels.forward import Grid, Tensors, attention_forward
from headlong._backends.triton.kernels.scores import describe_scores
from headlong._backends.triton.kernels.sequences import describe_batch, row_tiles
from headlong._core.calls import AttentionCall, Plan


def decline(call: AttentionCall) -> str | None:
    if call.q.dtype == torch.float64:
        return "it has no fp64 kernels"
    if devices.INTERPRETED and call.q.dtype == torch.bfloat16:
        return "Triton's interpreter multiplies bf16 wrongly"
    return devices.decline(call.device)


def plan(call: AttentionCall) -> Plan:
    device = devices.describe(call.device)
    out = torch.empty((*call.q.shape[:-1], call.v.shape[-1]), dtype=call.out_dtype, device="meta")
    shape = _shape(call, _row_views(call, out)[0], device)
    chosen = tiles.choose(shape, device)
    return Plan(
        kernel="attention_forward" + ("" if shape.aligned else ", with narrow loads for rows that are not aligned"),
        tiles=f"{chosen.rows} rows × {chosen.keys} keys, {chosen.dims} of the head dim and {chosen.values} of the "
        f"value dim at a time, {chosen.warps} warps, {chosen.stages} stages",
    )


def run(call: AttentionCall, out: Tensor, lse: Tensor | None) -> None:
    launch.start(prepare(call, out, lse, devices.describe(call.device)), call.device)


def prepare(call: AttentionCall, out: Tensor, lse: Tensor | None, device: devices.Device) -> launch.Launch:
    q, k, v, out_view = _row_views(call, out)
    shape = _shape(call, q, device)
    chosen = tiles.choose(shape, device)
    kv_heads = call.k.shape[-2]
    grid = Grid(-(-shape.value_dim // chosen.values), row_tiles(call, chosen.rows), kv_heads)
    arguments = (
        Tensors(q, k, v, out_view, None if lse is None else lse_view(lse), head_view(call.sinks)),
        describe_batch(call),
        describe_scores(call),
        describe_dropout(call),
        grid,
    )
    stream_dims = shape.head_dim > chosen.dims
    precision = "tf32" if shape.tensor_cores and shape.element_bytes == 4 else "ieee"
    return launch.Launch(
        kernel=attention_forward,
        programs=grid.value_tiles * grid.row_tiles * kv_heads * (1 if call.packed else call.batch),
        arguments=arguments,
        constants=(chosen.rows, chosen.keys, chosen.dims, chosen.values, chosen.loops, stream_dims, precision),
        warps=chosen.warps,
        stages=chosen.stages,
    )


def _row_views(call: AttentionCall, out: Tensor) -> Sequence[View]:
    return alike([row_view(call.q), row_view(call.k), row_view(call.v), row_view(out)])


def _shape(call: AttentionCall, q: View, device: devices.Device) -> tiles.Shape:
    *_, queries, heads, head_dim = call.q.shape
    *_, keys, kv_heads, value_dim = call.v.shape
    if call.packed:
        queries = -(-queries // max(call.batch, 1))  # only the device knows the lengths, so their mean stands in
    per_score = [view for tensor in (call.mask, call.bias) if (view := score_view(tensor, keys)) is not None]
    return tiles.Shape(
        rows=tiles.row_class(queries * heads // kv_heads),
        head_dim=head_dim,
        value_dim=value_dim,
        element_bytes=call.q.element_size(),
        score_bytes=sum(view.pointer.element_size() for view in per_score),
        aligned=all(isinstance(view, AlignedView) for view in (q, *per_score)),
        tensor_cores=call.q.dtype != torch.float32
        or (device.capability >= 80 and torch.backends.cuda.matmul.fp32_precision == "tf32"),
    )
