"""A kernel's arguments, packed by name from the one list of their fields: its `struct Arguments` in C++.

The fields of such a struct, and of those inside it, come first in it and end at a blank line. The compiler checks each
offset that is worked out here.
"""

import functools
import re
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from headlong._backends.cuda.jit.source import Source, included

_FORMATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)  # the first of `Format` in kernels/common.cuh
_NUMBERS = frozenset((int, float, bool))


class Type(NamedTuple):
    name: str
    size: int
    alignment: int
    code: str = ""  # `struct`'s, for a number or an address
    members: dict[Any, tuple[int, "Type"]] | None = None  # offsets and types, by name or, in an array, by index


_POINTER = Type("pointer", 8, 8, "Q")
_SIMPLE = {
    **{name: Type(name, 4, 4, code) for name, code in (("int", "i"), ("u32", "I"), ("float", "f"), ("Format", "i"))},
    **{name: Type(name, 8, 8, code) for name, code in (("i64", "q"), ("u64", "Q"))},
    "TensorMap": Type("TensorMap", 128, 64),
}


def arguments_of(source: Source) -> Type:
    return _read(source.path, "Arguments")


def pack(kind: Type, value: Any, buffer: bytearray, start: int, addresses: list[tuple[int, Any]]) -> None:
    """Write a dict that names every field of a struct, or a sequence of an array's first elements, at `start`.

    None leaves zeros. What stands for an address is not written, but added to `addresses` with its offset.
    """
    assert kind.members is not None
    if type(value) is dict and value.keys() != kind.members.keys():
        raise TypeError(f"{kind.name} has the fields {list(kind.members)}, and was given {list(value)}")
    for name, item in value.items() if type(value) is dict else enumerate(value):
        offset, member = kind.members[name]
        if type(item) in _NUMBERS:
            struct.pack_into(member.code, buffer, start + offset, item)
        elif item is None:
            continue
        elif member.members is not None:
            pack(member, item, buffer, start + offset, addresses)
        elif type(item) is torch.dtype:
            struct.pack_into(member.code, buffer, start + offset, _FORMATS.index(item))
        else:
            addresses.append((start + offset, item))


def assertions(kind: Type) -> Iterator[str]:
    """Yield C++ that fails to compile unless the layout is the compiler's."""
    if kind.members is not None and 0 in kind.members:
        yield from assertions(kind.members[0][1])
    elif kind.members is not None:
        yield f"static_assert(sizeof({kind.name}) == {kind.size});"
        for name, (offset, member) in kind.members.items():
            yield f"static_assert(__INTADDR__(&(({kind.name}*)0)->{name}) == {offset});"  # NVRTC has no offsetof
            yield from assertions(member)


@functools.cache
def _read(path: str, name: str) -> Type:
    if name in _SIMPLE:
        return _SIMPLE[name]
    body = re.sub(
        r"//.*|\bconst\b", "", re.split(r"\n\n|\n};", _text(path).split(f"\nstruct {name} {{")[1], maxsplit=1)[0]
    )
    members = {}
    for base, declarators in re.findall(r"(\w+)([^;]+);", body):
        for star, field, count in re.findall(r"(\*?)\s*(\w+)(?:\[(\d+)\])?", declarators):
            kind = _POINTER if star else _read(path, base)
            members[field] = _laid_out(f"{base}[]", dict.fromkeys(range(int(count)), kind)) if count else kind
    return _laid_out(name, members)


@functools.cache
def _text(path: str) -> str:
    return "\n".join(included(f"{path}.cu").values())


def _laid_out(name: str, kinds: dict[Any, Type]) -> Type:
    members, end, alignment = {}, 0, max(kind.alignment for kind in kinds.values())
    for key, kind in kinds.items():
        end += -end % kind.alignment
        members[key] = end, kind
        end += kind.size
    return Type(name, end + -end % alignment, alignment, members=members)
