"""Turns a `score_mod` or `mask_mod` into a Triton function. Its source holds primitives and constants, and no more."""

import functools
import hashlib
import linecache
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import triton
from torch import Tensor

from headlong._backends.triton.arguments import Value
from headlong._backends.triton.kernels import primitives
from headlong._core.flex import Captured
from headlong._core.functions.graph import HEAD, INPUTS, KEY, QUERY, Graph, Node

_DTYPES = {"bool": "tl.int1", "int32": "tl.int32", "int64": "tl.int64", "float": "tl.float32"}
_SIGNS = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "and": "&",
    "or": "|",
    "xor": "^",
    "shift_left": "<<",
    "shift_right": ">>",
}
_SIGNS |= {"lt": "<", "le": "<=", "eq": "=="}
_EXPRESSIONS = {
    **{op: f"{{0}} {sign} {{1}}" for op, sign in _SIGNS.items()},
    **{op: f"tl.{op}({{0}})" for op in ("abs", "floor", "exp", "exp2", "log", "log2", "erf", "sin", "cos")},
    **{op: f"{op}({{0}}, {{1}})" for op in ("floor_divide", "remainder", "fmod")},
    **dict.fromkeys(("detach", "round_float32"), "{0}"),
    "ne": "~({0} == {1})",  # Triton's own is false for NaN
    "div": "divide({0}, {1})",
    "sqrt": "tl.sqrt_rn({0})",
    "tanh": "tanh({0})",
    "min": "tl.where(({0} < {1}) | ~({0} == {0}), {0}, {1})",
    "max": "tl.where(({0} > {1}) | ~({0} == {0}), {0}, {1})",
    "where": "tl.where({0}, {1}, {2})",
    "round_bfloat16": "round_bfloat16({0})",
    "round_float16": "{0}.to(tl.float16).to(tl.float32)",
}


class Function(NamedTuple):
    """A function as a kernel's argument. The first two are compiled into the kernel."""

    apply: Value  # (arguments, score, batch, head, query, key) -> the result
    chain_rule: Value  # (..., ds, counted) -> dscore. Adds to the captured tensors' gradients where `counted`
    arguments: Value  # the numbers, then each tensor with its sizes and strides, then its gradient if it has one
    end: None = None


def describe(graph: Graph | None, captured: Captured, gradients: Mapping[int, Tensor] = {}) -> Function:
    """`gradients` are the vectors of those tensors that the graph has partial derivatives for."""
    if graph is None:
        return Function(None, None, None)
    structure, numbers = graph.without_numbers()
    arguments: list[Any] = [0, *numbers]  # Triton cannot take an empty tuple
    places = []
    for number, tensor in enumerate(captured.tensors()):
        places.append(len(arguments))
        arguments += tensor, *tensor.shape, *tensor.stride(), *([gradients[number]] if number in gradients else ())
    return Function(*_compile(structure, tuple(places)), tuple(arguments))


@functools.lru_cache(maxsize=256)
def _compile(graph: Graph, places: tuple[int, ...]) -> tuple[Any, Any]:
    parameters = f"arguments, {', '.join(f'x{index}' for index in range(len(INPUTS)))}"
    apply = _define(parameters, [*_lines(graph, [graph.result], places), f"return x{graph.result}"])
    if graph.derivative is None:
        return apply, None
    outputs = [graph.derivative, *(x for load, partial in graph.partials for x in (partial, *graph.nodes[load].inputs))]
    lines = [*_lines(graph, outputs, places)]
    for load, partial in graph.partials:
        lines += _add_to_gradient(graph, load, partial, places)
    lines.append(f"return tl.where(ds == 0, 0.0, ds * x{graph.derivative})")  # a hidden key's derivative may be NaN
    return apply, _define(f"{parameters}, ds, counted", lines)


def _lines(graph: Graph, outputs: Sequence[int], places: Sequence[int]) -> Iterator[str]:
    for index in graph.needed(outputs):
        if index >= len(INPUTS):
            yield f"x{index} = {_expression(graph.nodes[index], places)}"


def _expression(node: Node, places: Sequence[int]) -> str:
    inputs, dtype = [f"x{index}" for index in node.inputs], _DTYPES[node.kind]
    if node.op == "number":
        return f"tl.full([], arguments[{1 + node.value}], {dtype})"
    if node.op == "constant":
        return (
            f"tl.full([], {node.value!r}, {dtype})"
            if math.isfinite(node.value)
            else f"tl.full([], float('{node.value}'), {dtype})"
        )
    if node.op == "load":
        first, rank = places[int(node.value)], len(inputs)
        terms = (
            f" + in_range({x}, arguments[{first + 1 + axis}]) * arguments[{first + 1 + rank + axis}]"
            for axis, x in enumerate(inputs)
        )
        inputs = [f"tl.load(arguments[{first}]{''.join(terms)})"]
    if node.op in ("cast", "load"):
        return f"~({inputs[0]} == 0)" if node.kind == "bool" else f"{inputs[0]}.to({dtype})"
    return _EXPRESSIONS[node.op].format(*inputs)


def _add_to_gradient(graph: Graph, load: int, partial: int, places: Sequence[int]) -> Iterator[str]:
    """`ds` is [rows, keys]. Terms that share an element are summed first, as far as whole axes do."""
    indices = graph.nodes[load].inputs
    first = places[int(graph.nodes[load].value)]
    yield f"terms{load} = tl.where(counted & ~(ds == 0), ds * x{partial}, 0.0)"
    for axis, sources in ((1, (0, KEY)), (0, (0, HEAD, QUERY))):
        if not any(load in graph.readers(source) for source in sources):
            yield f"terms{load} = tl.sum(terms{load}, {axis}, keep_dims=True)"
    yield f"place{load} = tl.zeros(terms{load}.shape, tl.int64)"
    for axis, index in enumerate(indices):
        size = f"arguments[{first + 1 + axis}]"
        yield f"place{load} = place{load} * {size} + in_range(x{index}, {size})"
    gradient = f"arguments[{first + 1 + 2 * len(indices)}]"
    yield f"tl.atomic_add({gradient} + place{load}, terms{load}, ~(terms{load} == 0), sem='relaxed')"


def _define(parameters: str, lines: Sequence[str]) -> Any:
    """Triton reads a function's source as `inspect` does, which looks in `linecache`."""
    body = "".join(f"    {line}\n" for line in lines)
    name = f"function_{hashlib.sha256(body.encode()).hexdigest()[:24]}"
    source, path = f"def {name}({parameters}):\n{body}", f"<headlong {name}>"
    linecache.cache[path] = len(source), None, source.splitlines(keepends=True), path
    scope = dict(vars(primitives))
    exec(compile(source, path, "exec"), scope)
    return triton.jit(scope[name])
