"""A function of one score as a list of primitives, each of which reads earlier ones.

| Primitive | Inputs | Meaning |
| --- | --- | --- |
| `number`, `constant` | | `value`. Kernels take a number as an argument, and have a constant in their source. |
| `load` | One index for each dimension | An element of captured tensor number `value` |
| `cast` | Any kind | To the node's kind, as in PyTorch |
| `detach` | Any kind | Itself, with no derivative |
| `round_bfloat16`, `round_float16`, `round_float32` | Float | To that format and back |
| `add`, `sub`, `mul`, `abs`, `min`, `max` | Not bool | Integers wrap, and NaN propagates |
| `div`, `floor`, `exp`, `exp2`, `log`, `log2`, `sqrt`, `tanh`, `erf`, `sin`, `cos` | Float | |
| `fmod` | Float | As in C. Kernels are exact for quotients below 2²⁴. |
| `floor_divide`, `remainder` | Integer | As in Python. Division by 0 gives any number. |
| `shift_left`, `shift_right` | Integer | By less than the width |
| `and`, `or`, `xor` | Not float | |
| `lt`, `le`, `eq`, `ne` | Not bool | |
| `where` | Bool, then two of the node's kind | |

The inputs of a primitive have one kind, unless the table says otherwise. A negative index counts from the end, and one
that is still out of range reads the last element.
"""

from collections.abc import Iterable
from typing import Literal, NamedTuple

Kind = Literal["bool", "int32", "int64", "float"]  # a float has the dtype of the LSE

INPUTS = ("score", "batch", "head", "query", "key")  # the first nodes of every graph
SCORE, BATCH, HEAD, QUERY, KEY = range(len(INPUTS))
MAX_NUMBERS = 32  # of one function; any others become constants


class Node(NamedTuple):
    op: str
    kind: Kind
    inputs: tuple[int, ...] = ()
    value: int | float = 0


class Graph(NamedTuple):
    nodes: tuple[Node, ...]
    result: int
    derivative: int | None = None  # of the result by the score
    partials: tuple[tuple[int, int], ...] = ()  # a load that needs a gradient, and the result's derivative by it

    def needed(self, outputs: Iterable[int]) -> list[int]:
        """List these nodes and all that they read, in order."""
        found = set(outputs)
        for index in reversed(range(len(self.nodes))):
            if index in found:
                found.update(self.nodes[index].inputs)
        return sorted(found)

    def readers(self, source: int) -> set[int]:
        """Return the node, and all that depend on it."""
        found = {source}
        for index, node in enumerate(self.nodes):
            if found.intersection(node.inputs):
                found.add(index)
        return found

    def reads(self, source: int) -> bool:
        return self.result in self.readers(source)

    def must_be_exact(self) -> set[int]:
        """Return the nodes that a kernel may not approximate, since a step follows them, as in T5's buckets, or a
        singularity does, as in `log(1 - distance / 10)`.

        The score has errors of its own, so what depends on it does not count.
        """
        steps = (
            index
            for index, node in enumerate(self.nodes)
            if node.op in ("floor", "fmod") or (node.kind != "float" and node.op in ("cast", "lt", "le", "eq", "ne"))
        )
        singular = (node.inputs[-1] for node in self.nodes if node.op in ("log", "log2", "sqrt", "div"))
        return set(self.needed([*steps, *singular])) - self.readers(SCORE)

    def without_numbers(self) -> tuple["Graph", tuple[int | float, ...]]:
        """Return a graph in which each number's `value` is its index, and the numbers. Only the first is compiled."""
        numbers: list[int | float] = []
        nodes = list(self.nodes)
        for index, node in enumerate(nodes):
            if node.op == "number" and len(numbers) == MAX_NUMBERS:
                nodes[index] = node._replace(op="constant")
            elif node.op == "number":
                nodes[index] = node._replace(value=len(numbers))
                numbers.append(node.value)
        return self._replace(nodes=tuple(nodes)), tuple(numbers)


class Builder:
    def __init__(self, nodes: Iterable[Node] = ()) -> None:
        self.nodes = list(nodes) or [Node(name, "float" if name == "score" else "int32") for name in INPUTS]

    def add(self, op: str, kind: Kind, *inputs: "Term", value: int | float = 0) -> "Term":
        self.nodes.append(Node(op, kind, tuple(each.index for each in inputs), value))
        return Term(self, len(self.nodes) - 1)


class Term:
    """A node of a graph that is being built. Python's numbers mix with it as constants of its kind."""

    def __init__(self, builder: Builder, index: int) -> None:
        self.builder, self.index = builder, index
        self.node = builder.nodes[index]
        self.kind = self.node.kind

    def like(self, other: "Term | float") -> "Term":
        if isinstance(other, Term):
            return other
        return self.builder.add("constant", self.kind, value=float(other) if self.kind == "float" else int(other))

    def apply(self, op: str, *others: "Term | float") -> "Term":
        kind = "bool" if op in ("lt", "le", "eq", "ne") else self.kind
        return self.builder.add(op, kind, self, *map(self.like, others))

    def to(self, kind: Kind) -> "Term":
        return self if kind == self.kind else self.builder.add("cast", kind, self)

    def where(self, condition: "Term", otherwise: "Term | float") -> "Term":
        return self.builder.add("where", self.kind, condition, self, self.like(otherwise))

    def unless(self, condition: "Term", instead: "Term | float") -> "Term":
        return self.like(instead).where(condition, self)

    def __add__(self, other: "Term | float") -> "Term":
        return self.apply("add", other)

    def __sub__(self, other: "Term | float") -> "Term":
        return self.apply("sub", other)

    def __rsub__(self, other: float) -> "Term":
        return self.like(other) - self

    def __mul__(self, other: "Term | float") -> "Term":
        return self.apply("mul", other)

    def __truediv__(self, other: "Term | float") -> "Term":
        return self.apply("div", other)

    def __rtruediv__(self, other: float) -> "Term":
        return self.like(other) / self

    def __neg__(self) -> "Term":
        return self * -1

    def __abs__(self) -> "Term":
        return self.apply("abs")

    def __and__(self, other: "Term | float") -> "Term":
        return self.apply("and", other)

    def __or__(self, other: "Term | float") -> "Term":
        return self.apply("or", other)

    def __xor__(self, other: "Term | float") -> "Term":
        return self.apply("xor", other)

    def __lt__(self, other: "Term | float") -> "Term":
        return self.apply("lt", other)

    def __le__(self, other: "Term | float") -> "Term":
        return self.apply("le", other)

    def __gt__(self, other: "Term | float") -> "Term":
        return self.like(other) < self

    def __ge__(self, other: "Term | float") -> "Term":
        return self.like(other) <= self

    def equals(self, other: "Term | float") -> "Term":
        return self.apply("eq", other)

    def differs(self, other: "Term | float") -> "Term":
        return self.apply("ne", other)

    def sign(self) -> "Term":
        return (self > 0).to(self.kind) - (self < 0).to(self.kind)
