"""Strength reduction of a `score_mod`, where the compiler may not do it since it changes roundings.

Each instruction that every score takes costs a kernel a few percent of its time. So constants are folded along chains
of products, and the query less the key becomes a float as early as it can: the kernels have that for one addition.
"""

import ctypes
import functools
from typing import NamedTuple

from headlong._core.functions.graph import INPUTS, KEY, QUERY, SCORE, Builder, Graph, Term


class _Product(NamedTuple):
    factor: float
    term: Term | None  # None for the factor alone
    op: str = "constant"  # "number" once any of its factors is one


class _Distance(NamedTuple):
    """An integer node, as a float."""

    term: Term
    negated: bool


@functools.lru_cache(maxsize=256)
def simplify(graph: Graph, scale: float) -> Graph:
    """The result takes the score before `scale`. Its derivative is still by the scaled score."""
    rewriter = _Rewriter(graph, scale)
    outputs = [graph.result, *([] if graph.derivative is None else [graph.derivative])]
    for index in graph.needed([*outputs, *(each for pair in graph.partials for each in pair)]):
        if index >= len(INPUTS):
            rewriter.add(index)
    result, *derivative = (rewriter.term(each).index for each in outputs)
    partials = tuple((rewriter.term(load).index, rewriter.term(partial).index) for load, partial in graph.partials)
    return Graph(tuple(rewriter.builder.nodes), result, derivative[0] if derivative else None, partials)


def is_additive(graph: Graph) -> bool:
    """Say whether the function only adds terms to the score that do not depend on it."""
    readers, index = graph.readers(SCORE), graph.result
    while (node := graph.nodes[index]).op in ("add", "sub"):
        first, second = node.inputs
        if second in readers and (node.op == "sub" or first in readers):
            return False
        index = second if second in readers else first
    return index == SCORE


class _Rewriter:
    def __init__(self, graph: Graph, scale: float) -> None:
        self.nodes, self.exact, self.builder = graph.nodes, graph.must_be_exact(), Builder()
        self.terms = {index: Term(self.builder, index) for index in range(len(INPUTS))}
        self.products = {SCORE: _Product(scale, self.terms.pop(SCORE), "number")}
        self.distances: dict[int, _Distance] = {}

    def add(self, index: int) -> None:
        node = self.nodes[index]
        is_free = node.kind == "float" and index not in self.exact
        if node.kind == "float" and node.op in ("number", "constant"):
            self.products[index] = _Product(node.value, None, node.op)
        elif is_free and node.op in ("mul", "div") and (product := self._folded(node.op, *node.inputs)):
            self.products[index] = product
        elif is_free and node.op == "cast" and node.inputs[0] in self.distances:
            term, negated = self.distances[node.inputs[0]]
            self.terms[index] = 0 - term if negated else term  # a product with -1 would turn 0 into -0
        else:
            self.terms[index] = self.builder.add(node.op, node.kind, *map(self.term, node.inputs), value=node.value)
            if node.kind in ("int32", "int64") and (distance := self._as_distance(index)):
                self.distances[index] = distance

    def term(self, index: int) -> Term:
        if index not in self.terms:
            factor, term, op = self.products[index]
            if term is None or ctypes.c_float(factor).value != 1:
                number = self.builder.add(op, "float", value=factor)
                term = number if term is None else term * number
            self.terms[index] = term
        return self.terms[index]

    def _folded(self, op: str, *inputs: int) -> _Product | None:
        first, second = (self.products.get(each) or _Product(1.0, self.terms[each]) for each in inputs)
        if second.term and (op == "div" or first.term):
            return None
        if not all(2.0**-60 < abs(each.factor) < 2.0**60 for each in (first, second)):  # so that fp32 holds the result
            return None
        factor = first.factor * second.factor if op == "mul" else first.factor / second.factor
        return _Product(factor, first.term or second.term, "number" if "number" in (first.op, second.op) else first.op)

    def _as_distance(self, index: int) -> _Distance | None:
        op, _, inputs, _ = self.nodes[index]
        sources = [self.nodes[each].inputs[0] if self.nodes[each].op == "cast" else each for each in inputs]
        if op == "sub" and sorted(sources) == [QUERY, KEY]:
            return _Distance((self.terms[QUERY] - self.terms[KEY]).to("float"), sources[0] == KEY)
        if not inputs or inputs[0] not in self.distances:
            return None
        distance, last = self.distances[inputs[0]], self.nodes[inputs[-1]]
        if op == "mul" and (last.op, last.value) == ("constant", -1):
            return distance._replace(negated=not distance.negated)
        return _Distance(abs(distance.term), False) if op == "abs" else distance if op == "cast" else None
