"""Reads a call's signature: everything about its arguments but the tensors' addresses, of which the alignment counts,
and whether v starts where k does: a kernel may then read both from one tile.

A loop over the arguments would take a third of an eager call's host time. So a function with no loop is generated for
each structure: which arguments are given, and their types. Its source holds no value of the caller's.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from headlong._core.calls import size_class
from headlong._core.checks import PLAIN_TYPES
from headlong._core.records import LatentCache, QKNorm, Quantized, Rope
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
        f"key = survey, {_listed(key)}",
        f"return key, ({sizes}), ({_listed(writer.tensors)}), [{_listed(f'{x}_at' for x in writer.tensors)}]",
    ]
    return _compiled("\n        ".join(lines))


class _Writer:
    def __init__(self) -> None:
        self.tests: list[str] = []  # of the structure
        self.steps: list[str] = []
        self.key: list[str] = []
        self.tensors: list[str] = []
        self.firsts: dict[str, str] = {}  # the first tensor of each value that has one

    def add(self, name: str, value: Any, first_size: str | None = None) -> bool:
        """Of a tensor that should have a `first_size`, the key holds only how far it is from that."""
        if value is None:
            self.tests.append(f"{name} is None")
        elif (kind := type(value)) in PLAIN_TYPES:
            self.tests.append(f"type({name}) in PLAIN_TYPES")
            if not value.dim():  # so has no first size, and a tensor that has one must not take its place
                self.tests.append(f"not {name}.dim()")
            self.tensors.append(name)
            self.firsts[name] = name
            self.steps.append(f"{name}_at = {name}.data_ptr()")
            self.key += [f"{name}.{each}" for each in ("stride()", "dtype", "device", "requires_grad", "is_neg()")]
            self.key.append(f"{name}_at & 15")
            if first_size is None:
                self.key.append(f"{name}.shape")
            else:
                first, *others = shape = [f"{name}_{axis}" for axis in range(value.dim())]
                self.steps.append(f"{_listed(shape)} = {name}.shape")
                self.key += f"{first} - {first_size}", *others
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
    """A tensor of another rank raises the first error, and a sparse or nested one the second."""
    scope: dict[str, Any] = {name: kind for kind, name in _TYPE_NAMES.items()}
    scope |= {"PLAIN_TYPES": PLAIN_TYPES, "size_class": size_class}
    exec(f"def survey(values):\n    try:\n        {body}\n    except (ValueError, RuntimeError): return None", scope)
    survey: Survey = scope["survey"]
    return survey
