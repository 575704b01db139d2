"""Quantising: from a call to the two launches of `kernels.quantize`."""

import torch
from torch import Tensor

from headlong._backends.folding import Folded, fold
from headlong._backends.triton import devices, launch
from headlong._backends.triton.arguments import AlignedView, View, alike, note_on_loads, row_view, tile_width
from headlong._backends.triton.kernels.formats import fp8_format, raw_view
from headlong._backends.triton.kernels.quantize import Tiling, find_largest, scale_to_fp8
from headlong._core.calls import Plan, QuantizeCall

_TILE = 4096  # elements: one 16-byte store of FP8 for each thread
_WARPS = 8
_WIDEST = 128  # columns
_PROGRAMS_PER_SM = 8  # of the first kernel, where each ends with an atomic


def decline(call: QuantizeCall) -> str | None:
    return devices.decline(call.device, call.x)


def plan(call: QuantizeCall) -> Plan:
    data = torch.empty(call.x.shape, dtype=call.dtype, device="meta")
    copied = _fold(call, call.x) is None
    x, _ = _views(_folded(call, torch.empty_like(data, dtype=call.x.dtype) if copied else call.x), data)
    kernel = "find_largest, then scale_to_fp8" + note_on_loads(isinstance(x, AlignedView))
    copies = ("x, which has more than four dimensions that its strides keep apart",) if copied else ()
    return Plan(kernel, "{} rows × {} columns".format(*_tile(x)), copies)


def run(call: QuantizeCall, data: Tensor, scale: Tensor) -> None:
    for step in prepare(call, data, scale, devices.describe(call.device)):
        launch.start(step, call.device)


def prepare(call: QuantizeCall, data: Tensor, scale: Tensor, device: devices.Device) -> list[launch.Launch]:
    folded = _folded(call, call.x)
    batch, tokens, heads, width = folded.shape
    x, data_view = _views(folded, data)
    rows, columns = _tile(x)
    column_tiles, token_tiles = -(-width // columns), -(-tokens // rows)
    tiles = batch * token_tiles * column_tiles
    tiling = Tiling(heads, tokens, column_tiles, token_tiles, tiles, scale.numel())
    per_head = min(-(-_PROGRAMS_PER_SM * device.sms // heads), tiles)
    shared = x, tiling, scale.new_zeros(scale.numel(), dtype=torch.int32)
    constants = rows, columns, fp8_format(call.dtype, device)
    return [
        launch.Launch(find_largest, heads * per_head, (*shared, per_head), (rows, columns), _WARPS, stages=1),
        launch.Launch(scale_to_fp8, heads * tiles, (*shared, data_view, scale), constants, _WARPS, stages=1),
    ]


def _fold(call: QuantizeCall, x: Tensor) -> Folded | None:
    return fold(x.shape, x.stride(), call.per_head)


def _folded(call: QuantizeCall, x: Tensor) -> Tensor:
    """View x as [batch, tokens, heads, columns]."""
    folded = _fold(call, x)
    return _folded(call, x.contiguous()) if folded is None else x.as_strided(*folded)


def _views(folded: Tensor, data: Tensor) -> list[View]:
    return [*alike([row_view(folded), raw_view(data.view(folded.shape))])]


def _tile(x: View) -> tuple[int, int]:
    columns = min(tile_width(x.columns), _WIDEST)
    return _TILE // columns, columns
