"""Views inside a compiled function, which PyTorch may misplace when they are written, or copy when they are read."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops.auto_functionalize import get_base
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

from headlong._ops.overlap import first_column


def base_and_place(name: str, tensor: Tensor) -> tuple[Tensor, list[int]]:
    """For a view that is being traced, its base, and its offset in that, sizes and strides. Otherwise no place."""
    if not isinstance(tensor, FunctionalTensor):
        return tensor, []
    base = _base(tensor)
    if base.dtype != tensor.dtype or not torch._is_functional_tensor_base(base.elem):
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
    """`first_column` for views that the traced function takes itself. No guard holds two inputs to one storage."""
    if not (isinstance(part, FunctionalTensor) and isinstance(whole, FunctionalTensor)):
        return None
    if _base(part) is not _base(whole):
        return None
    distance: Any = (part.storage_offset() - whole.storage_offset()) * whole.itemsize  # may be symbolic
    return first_column(part, whole, distance)


def refuse_shared_input(name: str, written: Tensor) -> None:
    """PyTorch joins the inputs of a compiled function that share a storage, if one is written and it cannot tell that
    all lie apart. It then keeps the first call's offsets with no guard, and so would write the next layer's tokens to
    this layer. That holds whoever reads the other inputs, so the check waits until Dynamo has the whole graph. The
    later stages would not do, since a hit in their caches skips them."""
    if not isinstance(written, FakeTensor):
        return
    from torch._dynamo.symbolic_convert import tls  # slow to import, but a compiler has done that

    if (tracer := getattr(tls, "current_tx", None)) is not None and not tracer.output.export:
        graph = tracer.output
        graph.add_graph_finalizer(lambda _: _check_inputs(name, written, graph.graphargs))


def _check_inputs(name: str, written: FakeTensor, inputs: list[Any]) -> None:
    aliases = torch._C._is_alias_of  # type: ignore[attr-defined]
    shared = [x.example for x in inputs if isinstance(x.fake_tensor, FakeTensor) and aliases(x.fake_tensor, written)]
    shared.sort(key=lambda real: real.storage_offset() * real.itemsize)
    if not all(_lies_before(first, second) for first, second in pairwise(shared)):
        raise ValueError(
            f"{name} and another input enter a compiled function as strided or overlapping views of one tensor, where "
            "PyTorch may misplace writes to them; pass in that tensor, and take the views inside, after any graph break"
        )


def _lies_before(first: Tensor, second: Tensor) -> bool:
    end = (first.storage_offset() + first.numel()) * first.itemsize
    return first.is_contiguous() and second.is_contiguous() and bool(end <= second.storage_offset() * second.itemsize)


def _base(tensor: FunctionalTensor) -> Any:
    return tensor if (base := get_base(tensor)) is None else base
