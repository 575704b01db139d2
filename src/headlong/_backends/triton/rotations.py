"""What `rotate`, `rotate_backward` and `step` share: a rotation as their kernels' arguments."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from headlong._backends.triton.arguments import AlignedView, View, alike, note_on_loads, row_view, slot_view
from headlong._backends.triton.kernels.rotation.rows import Heads, Tables, Tile
from headlong._backends.triton.kernels.tokens import Sizes
from headlong._backends.triton.tiles import power_of_two
from headlong._core.calls import Plan, Rotation

WARPS = 4
_TILE = 1024  # elements: eight for each thread, which also holds their partners, weights, cosines and sines


class Described(NamedTuple):
    q: Heads
    k: Heads
    tables: Tables
    others: Sequence[View]  # aligned if q and k are, and not otherwise
    tile: Tile

    def plan(self, kernel: str) -> Plan:
        kernel += note_on_loads(isinstance(self.q.source, AlignedView))
        return Plan(kernel, f"{self.tile.rows} rows × {self.tile.dims} columns")


def describe(q: Tensor, k: Tensor, rotation: Rotation, others: Sequence[View]) -> Described:
    """`others` are the kernel's other rows, which make the tile no narrower than theirs."""
    q_view, k_view, *others = alike([row_view(q), row_view(k), *others])
    small = iter(alike([row_view(tensor) for tensor in rotation.tensors()[:4] if tensor is not None]))
    q_weight, k_weight, cos, sin = (None if tensor is None else next(small) for tensor in rotation.tensors()[:4])
    tile_rows = _TILE // power_of_two(max(view.columns for view in (q_view, *others)))

    def heads(tensor: Tensor, view: View, weight: View | None) -> Heads:
        sizes = Sizes(tensor.shape[:-1].numel(), tensor.shape[-3], tensor.shape[-2])
        eps, offset = float(rotation.eps), float(rotation.weight_offset)
        return Heads(view, weight, eps, offset, sizes, -(-sizes.rows // tile_rows))

    tables = Tables()
    if rotation.cos is not None:
        positions = None if rotation.positions is None else slot_view(rotation.positions)
        tables = Tables(cos, sin, rotation.cos.shape[0], positions)
    tile = Tile(tile_rows, power_of_two(q.shape[-1]), cos is not None and rotation.interleaved)
    return Described(heads(q, q_view, q_weight), heads(k, k_view, k_weight), tables, others, tile)
