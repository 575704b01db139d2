"""Evaluates a `score_mod` or `mask_mod` on a whole tile, one primitive at a time."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from headlong._core.functions.graph import INPUTS, Graph
from headlong._core.limits import lse_dtype
from headlong._core.spec import Spec


class Indices(NamedTuple):
    """int32 tensors that broadcast to [batch, heads, rows, keys]."""

    batch: Tensor
    head: Tensor
    query: Tensor
    key: Tensor


def _safe(divisor: Tensor) -> Tensor:
    """A CPU traps on a division by 0, and on that of the lowest integer by -1."""
    return divisor.masked_fill((divisor == 0) | (divisor == -1), 1)


def _rounding(dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    return lambda x: x.to(dtype).to(x.dtype)


_SAME_NAMES = "add sub mul div fmod abs floor exp exp2 log log2 sqrt tanh erf sin cos lt le eq ne where detach"
_PRIMITIVES: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name) for name in _SAME_NAMES.split()},
    **{name: getattr(torch, f"bitwise_{name}") for name in ("and", "or", "xor")},
    **{f"round_{name}": _rounding(getattr(torch, name)) for name in ("bfloat16", "float16", "float32")},
    "min": torch.minimum,
    "max": torch.maximum,
    "shift_left": torch.bitwise_left_shift,
    "shift_right": torch.bitwise_right_shift,
    "floor_divide": lambda x, y: torch.where(y == -1, -x, x // _safe(y)),
    "remainder": lambda x, y: x % _safe(y),
}


def evaluate(
    graph: Graph, outputs: Sequence[int], call: Spec, indices: Indices, scores: Tensor | None = None
) -> list[Tensor]:
    """Return the values of these nodes. Each has only the dimensions along which it varies."""
    dtypes = {"bool": torch.bool, "int32": torch.int32, "int64": torch.int64, "float": lse_dtype(call.q.dtype)}
    order, values = graph.needed(outputs), dict(enumerate(indices, 1)) | ({} if scores is None else {0: scores})
    last_reader = {source: index for index in order for source in graph.nodes[index].inputs}
    for index in order:
        if index < len(INPUTS):
            continue
        op, kind, sources, value = graph.nodes[index]
        inputs = [values[source] for source in sources]
        if op in ("number", "constant"):
            values[index] = torch.full(
                (), value, dtype=torch.float64 if kind == "float" else dtypes[kind], device=call.device
            ).to(dtypes[kind])
        elif op == "load":
            tensor = call.captured.tensors()[int(value)]
            values[index] = tensor[tuple(_in_range(tensor, inputs))].to(dtypes[kind])
        else:
            values[index] = inputs[0].to(dtypes[kind]) if op == "cast" else _PRIMITIVES[op](*inputs)
        for source in {source for source in sources if last_reader[source] == index} - set(outputs):
            del values[source]  # each may be as large as the tile
    return [values[index] for index in outputs]


def _in_range(tensor: Tensor, indices: Sequence[Tensor]) -> list[Tensor]:
    """With a dimension each, since PyTorch reads an index that has none back to the host."""
    return [
        torch.atleast_1d((index % size).where((-size <= index) & (index < size), size - 1)).long()
        for index, size in zip(indices, tensor.shape, strict=True)
    ]


def chain_rule(
    graph: Graph, call: Spec, indices: Indices, scores: Tensor, ds: Tensor, dcaptured: Mapping[int, Tensor]
) -> Tensor:
    """Turn the gradient of the function's result into that of `scores`, and add to those of the captured tensors.

    Where `ds` is 0 the derivatives do not count. For a hidden key they may be NaN.
    """
    assert graph.derivative is not None
    wanted = [
        graph.derivative,
        *(each for load, partial in graph.partials for each in (partial, *graph.nodes[load].inputs)),
    ]
    values, unused = dict(zip(wanted, evaluate(graph, wanted, call, indices, scores), strict=True)), ds == 0
    for load, partial in graph.partials:
        number = int(graph.nodes[load].value)
        tensor, place = call.captured.tensors()[number], ds.new_zeros(1, dtype=torch.int64)
        for index, size in zip(
            _in_range(tensor, [values[each] for each in graph.nodes[load].inputs]), tensor.shape, strict=True
        ):
            place = place * size + index
        terms = (ds * values[partial]).masked_fill_(unused, 0).sum_to_size(place.shape).flatten()
        # Each of these adds in a fixed order on its own kind of device.
        if terms.is_cpu:
            dcaptured[number].index_add_(0, place.flatten(), terms)
        else:
            dcaptured[number].index_put_((place.flatten(),), terms, accumulate=True)
    return ds.mul_(values[graph.derivative]).masked_fill_(unused, 0)
