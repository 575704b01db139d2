"""Reads a call's signature: everything about its arguments but the tensors' addresses, of which the alignment counts,
and whether v starts where k does: a kernel may then read both from one tile.

A loop over the arguments would take a third of an eager call's host time. So a function with no loop is generated for
each structure: which arguments are given, and their types. Its source holds no value of the caller's. It reads
the tensors' layouts only if a guard fails to show that they are those of its latest call.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor

from headlong._core.calls import size_class
from headlong._core.checks import PLAIN_TYPES
from headlong._core.records import LatentCache, QKNorm, Quantized, Rope
from headlong._core.torch_compat import tensor_guard
from headlong._ops.library import SIMPLE_TYPES
from headlong._ops.resizing import first_sizes
from headlong._ops.templates import Template

Sizes = tuple[int, int, int]  # the first size of the tokens, the batch size and `max_seqlen_q`; zeros with no cache
Signature = tuple[tuple[object, ...], Sizes, tuple[Tensor, ...], list[int]]
# From the arguments to a key that has only the class of each of the `Sizes`, those, the tensors and their addresses.
# None for arguments of another structure.
Survey = Callable[[Iterable[Any]], Signature | None]

_MOST_TESTS = 256  # room for the most parts of a merge that one launch takes
_RECORDS = (Quantized, LatentCache, QKNorm, Rope)
_TYPE_NAMES = {kind: kind.__name__ for kind in (*SIMPLE_TYPES, Template, *_RECORDS, tuple, list)}


def survey_for(arguments: Any, shared: tuple[Any, ...] = ()) -> Survey | None:
    """`arguments` is a dict or a sequence. None if one of them is not understood here.

    In a sequence, `shared` has the places of k and v.
    """
    named: dict[Any, Any] = arguments if type(arguments) is dict else dict(enumerate(arguments))
    writer, (rows, batch, expected) = _Writer(), first_sizes(named)
    variables = {name: f"v{place}" for place, name in enumerate(named)}
    bound = variables["max_seqlen_q"] if expected and type(named.get("max_seqlen_q")) is int else "0"
    if not all(writer.add(variables[name], value, expected.get(name)) for name, value in named.items()):
        return None
    key = [part for part in writer.key if part != bound]
    shared = shared or (("k_cache", "v_cache") if "k_cache" in named else ("k", "v"))
    if None not in (both := [writer.firsts.get(variables.get(name, "")) for name in shared]):
        key.append("{}_at == {}_at".format(*both))
    sizes = "0, 0, 0"
    if expected:
        key += "size_class(rows)", "size_class(batch)", f"size_class({bound} if {bound} < rows else rows)"
        writer.steps.append(f"rows, batch = {writer.firsts[variables[rows]]}_0, {writer.firsts[variables[batch]]}_0")
        sizes = f"rows, batch, {bound}"
    lines = [
        f"{_listed(variables.values())} = values",
        f"if not ({' and '.join(writer.tests)}): return None",
        *writer.steps,
        f"tensors, layouts = ({_listed(writer.tensors)}), latest",
        f"if not layouts.guard({_listed(writer.tensors)}):",
        f"    latest = layouts = layouts.followed_by(tensors, {tuple(writer.resizable)}, {_listed(writer.layouts)})",
        f"key = survey, layouts, {_listed(key)}",
        f"return key, ({sizes}), tensors, [{_listed(f'{x}_at' for x in writer.tensors)}]",
    ]
    return _compiled("\n        ".join(lines))


class _Layouts:
    """Stands in a key for the tensors' shapes, strides, dtypes, devices and flags. It equals only itself."""

    def __init__(self, *layouts: object) -> None:
        self.guard: Callable[..., bool] = lambda *tensors: False  # true only for tensors that have these

    def followed_by(self, tensors: Sequence[Tensor], resizable: tuple[bool, ...], *layouts: object) -> "_Layouts":
        """A guard is slow to make, so layouts get one when they come twice in a row. It also fails if the thread's
        state has changed, as under autocast, and is then made anew."""
        if (found := _shared_layouts(resizable, *layouts)) is self:
            self.guard = _guard(tensors, resizable) or self.guard
        return found


_shared_layouts = functools.lru_cache(maxsize=1024)(_Layouts)


def _guard(tensors: Sequence[Tensor], resizable: Sequence[bool]) -> Callable[..., bool] | None:
    places, twins = places_of(tensors)
    fixed = {id(tensor) for tensor, free in zip(tensors, resizable, strict=True) if not free}
    distinct = [tensors[place] for place in places.values()]
    guard = tensor_guard(distinct, [[*x.shape] if id(x) in fixed else [None, *x.shape[1:]] for x in distinct])
    if guard is None or not twins:
        return guard
    firsts = list(places.values())

    def with_twins(*given: Tensor) -> bool:
        return are_twins(given, twins) and guard(*[given[place] for place in firsts])

    return with_twins


def places_of(inputs: Sequence[Tensor], outputs: Sequence[Any] = ()) -> tuple[dict[int, int], list[tuple[int, int]]]:
    """Return each tensor's first place, by its id, and the pairs of places at which the inputs are one tensor."""
    places: dict[int, int] = {}
    firsts = [places.setdefault(id(tensor), place) for place, tensor in enumerate((*inputs, *outputs))]
    return places, [(first, place) for place, first in enumerate(firsts[: len(inputs)]) if first != place]


def are_twins(tensors: Sequence[Tensor], twins: Iterable[tuple[int, int]]) -> bool:
    for one, other in twins:  # noqa: SIM110, since `all` takes twice the time
        if tensors[one] is not tensors[other]:
            return False
    return True


class _Writer:
    def __init__(self) -> None:
        self.tests: list[str] = []  # of the structure
        self.steps: list[str] = []
        self.key: list[str] = []
        self.tensors: list[str] = []
        self.layouts: list[str] = []
        self.resizable: list[bool] = []  # whether each tensor's first size is left out of those
        self.firsts: dict[str, str] = {}  # the first tensor of each value that has one

    def add(self, name: str, value: Any, first_size: str | None = None) -> bool:
        """Of a tensor that should have a `first_size`, the key holds only how far it is from that."""
        if value is None:
            self.tests.append(f"{name} is None")
        elif (kind := type(value)) in PLAIN_TYPES:
            self.tests.append(f"type({name}) in PLAIN_TYPES and not {name}.is_nested")
            if not value.dim():  # so has no first size, and a tensor that has one must not take its place
                self.tests.append(f"not {name}.dim()")
            self.tensors.append(name)
            self.firsts[name] = name
            self.steps.append(f"{name}_at = {name}.data_ptr()")
            self.layouts += [f"{name}.{each}" for each in ("stride()", "dtype", "device", "requires_grad", "is_neg()")]
            self.key.append(f"{name}_at & 15")
            self.resizable.append(first_size is not None)
            if first_size is None:
                self.layouts.append(f"{name}.shape")
            else:
                self.steps.append(f"{name}_0 = {name}.shape[0]")
                self.layouts.append(f"{name}.shape[1:]")
                self.key.append(f"{name}_0 - {first_size}")
        elif kind not in _TYPE_NAMES or len(self.tests) > _MOST_TESTS:
            return False
        else:
            self.tests.append(f"type({name}) is {_TYPE_NAMES[kind]}")  # since 1.0 and True are equal
            if kind in SIMPLE_TYPES or kind is Template:
                self.key.append(name)
                return True
            if kind in _RECORDS:
                parts = {f".{field}": getattr(value, field) for field in kind.__dataclass_fields__}
            else:
                self.tests.append(f"len({name}) == {len(value)}")
                parts = {f"[{index}]": part for index, part in enumerate(value)}
            for place, (path, part) in enumerate(parts.items()):
                self.tests.append(f"({name}p{place} := {name}{path}) is not ...")  # which only names it
                if not self.add(f"{name}p{place}", part, first_size):
                    return False
            if f"{name}p0" in self.firsts:
                self.firsts[name] = self.firsts[f"{name}p0"]
        return True


def _listed(names: Iterable[str]) -> str:
    return "".join(f"{name}, " for name in names)


@functools.lru_cache(maxsize=256)
def _compiled(body: str) -> Survey:
    """A tensor with no first size raises the first error, other arguments the second, and a sparse tensor the third."""
    scope: dict[str, Any] = {name: kind for kind, name in _TYPE_NAMES.items()}
    scope |= {"PLAIN_TYPES": PLAIN_TYPES, "size_class": size_class, "latest": _Layouts()}
    errors = "IndexError, ValueError, RuntimeError"
    exec(f"def survey(values):\n    global latest\n    try:\n        {body}\n    except ({errors}): return None", scope)
    survey: Survey = scope["survey"]
    return survey
