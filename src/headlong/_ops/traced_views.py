"""Views inside a compiled function, which PyTorch may misplace when they are written, or copy when they are read."""

from itertools import pairwise
from typing import Any

from torch import Tensor

from headlong._core import torch_compat
from headlong._ops.overlap import first_column


def base_and_place(name: str, tensor: Tensor) -> tuple[Tensor, list[int]]:
    """Return a traced view's base, and its offset in that, sizes and strides. Another tensor gets no place."""
    if (base := torch_compat.traced_base(tensor)) is None:
        return tensor, []
    if base.dtype != tensor.dtype or not torch_compat.owns_its_writes(base):
        raise ValueError(
            f"{name} is detached or viewed as another dtype inside a compiled function, where PyTorch may lose writes "
            "to it; do that outside the function"
        )
    if base is tensor:
        return tensor, []
    # `int` fixes the offset in the graph, under a guard.
    return base, [int(tensor.storage_offset() - base.storage_offset()), *tensor.shape, *tensor.stride()]


def view_at(base: Tensor, place: list[int]) -> Tensor:
    rank = len(place) // 2
    return base.as_strided(place[1 : 1 + rank], place[1 + rank :], base.storage_offset() + place[0])


def traced_column(part: Tensor, whole: Tensor) -> int | None:
    """Find `first_column` for views that the traced function takes. No guard holds two inputs to one storage."""
    if (base := torch_compat.traced_base(part)) is None or base is not torch_compat.traced_base(whole):
        return None
    distance: Any = (part.storage_offset() - whole.storage_offset()) * whole.itemsize  # may be symbolic
    return first_column(part, whole, distance)


def refuse_shared_input(name: str, written: Tensor) -> None:
    """PyTorch joins the inputs of a compiled function that share a storage, if one is written and it cannot tell that
    all lie apart. It then keeps the first call's offsets with no guard, and so would write the next layer's tokens to
    this layer. That holds whoever reads the other inputs, so the check waits until Dynamo has the whole graph. The
    later stages would not do, since a hit in their caches skips them."""
    torch_compat.check_graph_inputs(written, lambda shared: _check_inputs(name, shared))


def _check_inputs(name: str, shared: list[Tensor]) -> None:
    shared.sort(key=lambda real: real.storage_offset() * real.itemsize)
    if not all(_lies_before(first, second) for first, second in pairwise(shared)):
        raise ValueError(
            f"{name} and another input enter a compiled function as strided or overlapping views of one tensor, where "
            "PyTorch may misplace writes to them; pass in that tensor, and take the views inside, after any graph break"
        )


def _lies_before(first: Tensor, second: Tensor) -> bool:
    end = (first.storage_offset() + first.numel()) * first.itemsize
    return first.is_contiguous() and second.is_contiguous() and bool(end <= second.storage_offset() * second.itemsize)
