"""Reads a traced function. All that reaches a kernel's source comes through here, as a known operator or a number.

A line of the text is `operator dtype operand...`, and the last is the result. An operand is a number, or `%n` for the
nth value, counting the five inputs. The operators are those of `OPERATORS`, and these:

    to dtype x              a cast
    detach dtype x
    load dtype n index...   an element of captured tensor n
"""

import functools

import torch

from headlong._core.functions.graph import INPUTS, Builder, Graph, Kind, Term
from headlong._core.functions.operators import OPERATORS, Operand

KINDS: dict[torch.dtype, Kind] = {
    torch.bool: "bool",
    **dict.fromkeys((torch.uint8, torch.int8, torch.int16, torch.int32), "int32"),
    torch.int64: "int64",
    **dict.fromkeys((torch.bfloat16, torch.float16, torch.float32, torch.float64), "float"),
}
_DTYPES = {str(dtype): dtype for dtype in KINDS}
_ROUNDINGS = {torch.bfloat16: "round_bfloat16", torch.float16: "round_float16", torch.float32: "round_float32"}

_Value = tuple[Term, torch.dtype] | bool | int | float


@functools.lru_cache(maxsize=256)
def lower(text: str) -> Graph:
    """Floats of every dtype are computed in that of the scores, so only a cast rounds them."""
    builder = Builder()
    values: list[_Value] = [(Term(builder, index), torch.int32) for index in range(len(INPUTS))]
    values[0] = Term(builder, 0), torch.float32
    for line in text.splitlines():
        name, dtype_name, *words = line.split()
        operands = [values[int(word[1:])] if word[0] == "%" else _number(word) for word in words]
        term = _lower_line(builder, name, dtype := _DTYPES[dtype_name], operands)
        values.append((term, dtype))
    return Graph(tuple(builder.nodes), term.index)


def _number(word: str) -> bool | int | float:
    if word in ("True", "False"):
        return word == "True"
    return int(word) if word.lstrip("-").isdigit() else float(word)


def _lower_line(builder: Builder, name: str, dtype: torch.dtype, operands: list[_Value]) -> Term:
    def of_kind(value: _Value, kind: Kind) -> Term:
        if isinstance(value, tuple):
            return value[0].to(kind)
        if kind == "bool":
            return builder.add("constant", kind, value=int(bool(value)))
        half = 2**31 if kind == "int32" else 2**63
        return builder.add(
            "number", kind, value=float(value) if kind == "float" else (int(value) + half) % (2 * half) - half
        )

    if name == "load":
        slot, *indices = operands
        assert isinstance(slot, int)
        terms = [index[0] if isinstance(index, tuple) else of_kind(index, "int32") for index in indices]
        return builder.add("load", KINDS[dtype], *terms, value=slot)
    if name == "detach":
        return of_kind(operands[0], KINDS[dtype]).apply("detach")
    if name == "to":
        term = _wrapped(of_kind(operands[0], KINDS[dtype]), dtype)
        return term.apply(_ROUNDINGS[dtype]) if dtype in _ROUNDINGS else term

    operator = OPERATORS[name]
    types: list[Operand] = [value[1] if isinstance(value, tuple) else value for value in operands]
    kind = KINDS[operator.operand_dtype(types)]
    if kind == "bool" and operator.family in ("arithmetic", "comparison"):
        kind = "int32"
    if kind == "int32" and any(isinstance(each, int) and not -(2**31) <= each < 2**31 for each in types):
        kind = "int64"
    kinds: list[Kind] = ["bool" if operator.family == "selection" else kind, *[kind] * (len(operands) - 1)]
    return _wrapped(operator.lower(*map(of_kind, operands, kinds)).to(KINDS[dtype]), dtype)


def _wrapped(term: Term, dtype: torch.dtype) -> Term:
    """Bring an int32 into the range of a narrower dtype."""
    if KINDS[dtype] != "int32" or dtype == torch.int32:
        return term
    lowest, bits = torch.iinfo(dtype).min, (1 << 8 * dtype.itemsize) - 1
    return (term - lowest & bits) + lowest
