"""A kernel's arguments, packed by name from the one list of their fields: its `struct Arguments` in C++.

The fields of such a struct, and of those inside it, come first in it and end at a blank line. The compiler checks each
offset that is worked out here. An `Optional` field of `Arguments` is there if the constant that it names is true.
"""

import functools
import re
import struct
from collections.abc import Callable, Iterator, Mapping
from operator import itemgetter
from typing import Any

import torch

from headlong._backends.cuda.jit.source import Source, included

FORMATS = {torch.bfloat16: 0, torch.float16: 1, torch.float32: 2, torch.float64: 3}  # `Format` in kernels/common.cuh
FORMATS |= {torch.float8_e4m3fn: 4, torch.float8_e5m2: 5}


class Type:
    """A number, which has a `struct` code; an address or a tensor map; or a struct or array, which has members."""

    def __init__(self, name: str, size: int = 0, code: str = "", members: Mapping[Any, "Type"] = {}) -> None:
        self.name, self.code = name, code
        self.alignment: int = max([member.alignment for member in members.values()] or [min(size, 64)])
        self.members: dict[Any, tuple[int, Type]] = {}  # with their offsets, by name or by index
        codes = "="
        for key, member in members.items():
            padding = -size % member.alignment
            self.members[key] = size + padding, member
            size += padding + member.size
            codes += f"{padding}x{member.code or f'{member.size}x'}"
        self.size: int = size + -size % self.alignment
        # One call writes all the numbers, and zeros between them.
        numbers = [key for key, member in members.items() if member.code]
        self._numbers = itemgetter(*numbers) if len(numbers) > 1 else lambda value: [value[key] for key in numbers]
        self._pack_numbers = struct.Struct(codes).pack_into
        self._others = [(key, *self.members[key]) for key, member in members.items() if not member.code]

    def pack(self, value: Any, buffer: bytearray, start: int, addresses: list[tuple[int, Any]]) -> None:
        """Write a dict that names every field of a struct, or a sequence of an array's elements, at `start`.

        A struct or an address that is None, and the structs that a sequence leaves out, are zeros. What stands for an
        address is not written, but added to `addresses` with its offset.
        """
        others = self._others
        if len(value) != len(self.members):
            if type(value) is dict or len(value) > len(others):
                raise TypeError(f"{self.name} has the fields {list(self.members)}, and was given {list(value)}")
            others = others[: len(value)]
        self._pack_numbers(buffer, start, *self._numbers(value))
        for name, offset, member in others:
            if (item := value[name]) is None:
                continue
            if member.members:
                member.pack(item, buffer, start + offset, addresses)
            else:
                addresses.append((start + offset, item))


_POINTER = Type("pointer", 8)
_CODES = {"int": "i", "u32": "I", "i64": "q", "u64": "Q", "float": "f", "Format": "i"}
_SIMPLE = {name: Type(name, struct.calcsize(code), code) for name, code in _CODES.items()}
_SIMPLE["TensorMap"] = Type("TensorMap", 128)  # aligned to 64 bytes
_SIMPLE["Absent"] = Type("Absent", 1)


def arguments_of(source: Source) -> Type:
    return _arguments(source.path, source.constants)


@functools.lru_cache(maxsize=1024)
def _arguments(path: str, constants: str) -> Type:
    flags = re.findall(r"Optional<(\w+)", _body(path, "Arguments"))
    return _read(path, "Arguments", tuple(flag for flag in flags if f" {flag} = true;" in constants))


@functools.cache
def locate_pair(path: str, field: str) -> tuple[Callable[..., None], int]:
    """Return what writes two like numbers in a kernel's arguments, and their offset, from the first's dotted name."""
    start, kind = 0, _read(path, "Arguments")
    for name in field.split("."):
        offset, kind = kind.members[name]
        start += offset
    return struct.Struct(f"={2 * kind.code}").pack_into, start


def assertions(kind: Type) -> Iterator[str]:
    """Yield C++ that fails to compile unless the layout is the compiler's."""
    if 0 in kind.members:
        yield from assertions(kind.members[0][1])
    elif kind.members:
        yield f"static_assert(sizeof({kind.name}) == {kind.size});"
        for name, (offset, member) in kind.members.items():
            yield f"static_assert(__INTADDR__(&(({kind.name}*)0)->{name}) == {offset});"  # NVRTC has no offsetof
            yield from assertions(member)


@functools.cache
def _body(path: str, name: str) -> str:
    return re.sub(
        r"//.*|\bconst\b", "", re.split(r"\n\n|\n};", _text(path).split(f"\nstruct {name} {{")[1], maxsplit=1)[0]
    )


@functools.cache
def _read(path: str, name: str, flags: tuple[str, ...] = ()) -> Type:
    if name in _SIMPLE:
        return _SIMPLE[name]
    body = re.sub(
        r"Optional<(\w+), (\w+)>", lambda found: found[2] if found[1] in flags else "Absent", _body(path, name)
    )
    members = {}
    for base, declarators in re.findall(r"(\w+)([^;]+);", body):
        for star, field, count in re.findall(r"(\*?)\s*(\w+)(?:\[(\d+)\])?", declarators):
            kind = _POINTER if star else _read(path, base)
            members[field] = Type(f"{base}[]", members=dict.fromkeys(range(int(count)), kind)) if count else kind
    return Type(name, members=members)


@functools.cache
def _text(path: str) -> str:
    return "\n".join(included(f"{path}.cu").values())
