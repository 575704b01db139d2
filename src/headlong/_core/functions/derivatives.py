"""Reverse-mode derivatives of a graph, with PyTorch 2.11's choices at ties and corners."""

import functools
import math
from collections.abc import Callable

from headlong._core.functions.graph import SCORE, Builder, Graph, Term


def _share(first: Term, second: Term) -> Term:
    """Return 1 if `first` is the larger, 0 if it is the smaller, and a half at a tie."""
    return first.like(0.5).where(first.equals(second), (first > second).to("float"))


# From the gradient, the node's own value and its inputs, to each input's gradient. None is zero.
_RULES: dict[str, Callable[..., tuple[Term | None, ...]]] = {
    **dict.fromkeys(("round_bfloat16", "round_float16", "round_float32"), lambda g, y, x: (g,)),
    "add": lambda g, y, a, b: (g, g),
    "sub": lambda g, y, a, b: (g, -g),
    "mul": lambda g, y, a, b: (g * b, g * a),
    "div": lambda g, y, a, b: (g / b, -g * y / b),
    "fmod": lambda g, y, a, b: (g, g * (y - a) / b),
    "max": lambda g, y, a, b: (g * _share(a, b), g * _share(b, a)),
    "min": lambda g, y, a, b: (g * _share(b, a), g * _share(a, b)),
    "where": lambda g, y, condition, a, b: (None, g.where(condition, 0), g.unless(condition, 0)),
    "abs": lambda g, y, x: (g * x.sign(),),
    "exp": lambda g, y, x: (g * y,),
    "exp2": lambda g, y, x: (g * y * math.log(2),),
    "log": lambda g, y, x: (g / x,),
    "log2": lambda g, y, x: (g / (x * math.log(2)),),
    "sqrt": lambda g, y, x: (g * 0.5 / y,),
    "tanh": lambda g, y, x: (g * (1 - y * y),),
    "erf": lambda g, y, x: (g * (-x * x).apply("exp") * (2 / math.sqrt(math.pi)),),
    "sin": lambda g, y, x: (g * x.apply("cos"),),
    "cos": lambda g, y, x: (-g * x.apply("sin"),),
}


@functools.lru_cache(maxsize=256)
def differentiate(graph: Graph, wanted: int = 0) -> Graph:
    """Add the derivative by the score, and by each load from a captured tensor whose bit is set in `wanted`."""
    builder = Builder(graph.nodes)
    result = Term(builder, graph.result)
    gradients = {graph.result: result.like(1)}
    for index in reversed(range(len(graph.nodes))):
        node = graph.nodes[index]
        if index in gradients and node.op in _RULES:
            terms = [Term(builder, each) for each in (index, *node.inputs)]
            for source, part in zip(node.inputs, _RULES[node.op](gradients[index], *terms), strict=True):
                if part is not None:
                    gradients[source] = gradients[source] + part if source in gradients else part
    partials = tuple(
        (index, gradients[index].index)
        for index, node in enumerate(graph.nodes)
        if node.op == "load" and wanted >> int(node.value) & 1 and index in gradients
    )
    derivative = gradients[SCORE] if SCORE in gradients else result.like(0)
    return Graph(tuple(builder.nodes), graph.result, derivative.index, partials)
