"""Storing tokens in a cache: from a call to a launch of `store_tokens`."""

from headlong._backends.triton import devices, launch
from headlong._backends.triton.arguments import AlignedView, View, alike, note_on_loads, row_view, slot_view, tile_width
from headlong._backends.triton.kernels.append_kv import Pool, describe_move, store_tokens
from headlong._backends.triton.kernels.formats import fp8_format, raw_view
from headlong._backends.triton.kernels.memory import Sizes
from headlong._core.calls import Plan, StoreCall

_TILE = 2048  # elements: one 16-byte store of FP8 for each thread


def decline(call: StoreCall) -> str | None:
    if call.v is None:
        return "it does not store latent rows"
    return devices.decline(call.device, call.k, call.cache.k)


def plan(call: StoreCall) -> Plan:
    rows, dims, values = _tile(call)
    aligned = isinstance(_views(call)[0], AlignedView)
    return Plan("store_tokens" + note_on_loads(aligned), f"{rows} rows × {dims} columns of K and {values} of V")


def run(call: StoreCall) -> None:
    if call.cache.k.numel():
        launch.start(prepare(call, devices.describe(call.device)), call.device)


def prepare(call: StoreCall, device: devices.Device) -> launch.Launch:
    k, v, k_cache, v_cache = _views(call)
    rows, dims, values = _tile(call)
    pages, page_size, heads, _ = call.cache.k.shape
    sizes = Sizes(call.slots.numel() * heads, call.slots.shape[-1], heads)
    moves = describe_move(k, k_cache, call.scales.k), describe_move(v, v_cache, call.scales.v)
    arguments = (*moves, slot_view(call.slots), sizes, Pool(page_size, pages * page_size))
    constants = (rows, dims, values, fp8_format(call.cache.k.dtype, device))
    return launch.Launch(store_tokens, -(-sizes.rows // rows), arguments, constants, warps=4, stages=1)


def _views(call: StoreCall) -> list[View]:
    return [*alike([row_view(call.k), row_view(call.v), raw_view(call.cache.k), raw_view(call.cache.v)])]


def _tile(call: StoreCall) -> tuple[int, int, int]:
    dims, values = tile_width(call.k.shape[-1]), tile_width(call.v.shape[-1])
    return _TILE // max(dims, values), dims, values
