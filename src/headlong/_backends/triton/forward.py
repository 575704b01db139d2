"""The forward pass: from a call to a sweep of the forward kernel."""

from collections.abc import Iterator

import torch
from torch import Tensor

from headlong._backends.triton import devices, launch, splits, tiles
from headlong._backends.triton.arguments import AlignedView, alike, scale_view, score_view
from headlong._backends.triton.kernels.formats import product_dtype, raw_view
from headlong._backends.triton.kernels.pages import Cache
from headlong._backends.triton.kernels.sequences import describe_batch
from headlong._backends.triton.sweeps import Sweep
from headlong._core.calls import Plan
from headlong._core.spec import Spec

_MANY_KEYS = 1024  # up to here, a second launch costs the host more time than a split saves


def decline(call: Spec) -> str | None:
    return devices.decline_attention(call.q, call.k)


def plan(call: Spec) -> Plan:
    out = torch.empty((*call.q.shape[:-1], call.v.shape[-1]), dtype=call.out_dtype, device="meta")
    return _sweep(call, out, devices.describe(call.device)).plan()


def run(call: Spec, out: Tensor, lse: Tensor | None) -> None:
    for step in prepare(call, out, lse, devices.describe(call.device)):
        launch.start(step, call.device)


def prepare(call: Spec, out: Tensor, lse: Tensor | None, device: devices.Device) -> Iterator[launch.Launch]:
    return _sweep(call, out, device).launches(lse)


def _sweep(call: Spec, out: Tensor, device: devices.Device) -> Sweep:
    views = alike([raw_view(call.q), raw_view(call.k), raw_view(call.v), raw_view(out)])
    batch = describe_batch(call)
    queries, keys = usual_lengths(call)
    shape = describe_shape(call, queries, isinstance(views[0], AlignedView), device)
    if call.batch_invariant:  # neither the mean length nor the padding of a mask or bias may choose the tiles
        rows = tiles.TALLEST if call.packed else shape.rows
        shape = shape._replace(rows=rows, aligned=shape.aligned and not shape.score_bytes)
    cache = Cache(k_scale=scale_view(call.scales.k))
    sweep = Sweep(call, views, batch, shape, tiles.choose(shape, device), cache, device)
    if call.batch_invariant:
        few = not call.packed and queries <= splits.FEW_QUERIES
        return sweep._replace(pieces=splits.invariant(keys) if few else None)
    keys = min(keys, batch.window_left + queries + batch.window_right)
    if keys <= max(_MANY_KEYS, 4 * queries):
        return sweep
    return sweep._replace(pieces=splits.choose(sweep.programs(), sweep.tiles, keys, device))


def usual_lengths(call: Spec) -> tuple[int, int]:
    """A sequence's queries and keys. Only the device knows the lengths of packed ones, so their mean stands in."""
    sequences = max(call.batch, 1) if call.packed else 1
    return -(-call.q.shape[-3] // sequences), -(-call.k.shape[-3] // sequences)


def describe_shape(call: Spec, queries: int, aligned: bool, device: devices.Device) -> tiles.Shape:
    *_, heads, head_dim = call.q.shape
    *_, keys, kv_heads, value_dim = call.v.shape
    per_score = [
        view for tensor in (call.mask.dense, call.score.bias) if (view := score_view(tensor, keys)) is not None
    ]
    element_bytes = product_dtype(call.q.dtype, call.k.dtype).itemsize
    # TF32 holds both fp16 and bf16.
    tf32 = torch.float32 not in (call.q.dtype, call.k.dtype) or torch.backends.cuda.matmul.fp32_precision == "tf32"
    return tiles.Shape(
        rows=tiles.row_class(queries * heads // kv_heads),
        head_dim=head_dim,
        value_dim=value_dim,
        element_bytes=element_bytes,
        score_bytes=sum(view.pointer.element_size() for view in per_score),
        aligned=aligned and all(isinstance(view, AlignedView) for view in per_score),
        tensor_cores=element_bytes == 2 or (tf32 and device.capability >= 80),
        fp8_queries=call.q.element_size() == 1,
    )
