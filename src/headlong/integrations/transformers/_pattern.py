"""Reads the meaning of a mask function that transformers has composed from its own parts.

A part is known by its code object, and its parameters are read from its closure. Anything else is not recognised,
and costs a dense mask. The tests compare each known part with the mask that transformers itself builds from it.
"""

import contextlib
import inspect
from collections.abc import Callable
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import masking_utils

from headlong._core import torch_compat

# Without it, no closure can be read under `torch.compile`, which costs a dense mask and no more.
comptime = torch_compat.compile_time_hook()


class Pattern(NamedTuple):
    """Keys that pass all of these tests."""

    lefts: tuple[int, ...] = ()  # at most this far before the query
    rights: tuple[int, ...] = ()  # at most this far after it
    documents: tuple[Tensor, ...] = ()  # [B, S]; with the query's number here
    positions: tuple[Tensor, ...] = ()  # [B, S]; no test, but distances are measured in these and not in indices
    chunks: tuple[tuple[int, Tensor], ...] = ()  # in the query's chunk; the size, and each row's left padding

    def intersect(self, other: "Pattern") -> "Pattern":
        fields: list[Any] = [(*ours, *theirs) for ours, theirs in zip(self, other, strict=True)]
        return Pattern(*fields)


def recognise(function: Callable[..., Any]) -> Pattern | None:
    if function is masking_utils.causal_mask_function:
        return Pattern(rights=(0,))
    if function is masking_utils.bidirectional_mask_function:
        return Pattern()

    maker, cells = _read_closure(function)
    width = cells.get("sliding_window")
    if maker == "and_masks" and "mask_functions" in cells:
        return _intersect([recognise(part) for part in cells["mask_functions"]])
    if maker == "sliding_window_overlay" and isinstance(width, int) and width >= 1:
        return Pattern(lefts=(width - 1,))
    if maker == "sliding_window_bidirectional_overlay" and isinstance(width, int) and width >= 0:
        return Pattern(lefts=(width,), rights=(width,))
    if maker == "chunked_overlay" and isinstance(cells.get("chunk_size"), int) and "left_padding" in cells:
        return Pattern(chunks=((cells["chunk_size"], cells["left_padding"]),))
    if maker == "packed_sequence_mask_function" and isinstance(cells.get("packed_sequence_mask"), Tensor):
        return Pattern(documents=(cells["packed_sequence_mask"],))
    if maker == "remap_positions_for_packed_sequence" and isinstance(cells.get("position_ids"), Tensor):
        pattern = recognise(cells["mask_function"]) if "mask_function" in cells else None
        if pattern is not None and not pattern.documents and not pattern.positions:
            return Pattern(pattern.lefts, pattern.rights, (), (cells["position_ids"],), pattern.chunks)
    return None


def _intersect(parts: list[Pattern | None]) -> Pattern | None:
    whole = Pattern()
    for part in parts:
        if part is None:
            return None
        whole = whole.intersect(part)
    return whole


def _read_closure(function: Callable[..., Any]) -> tuple[str | None, dict[str, Any]]:
    """Return the name of the function in `masking_utils` that made this one, if any, and its closure's variables."""
    maker: str | None = None
    names: tuple[str, ...] = ()
    values: tuple[Any, ...] = ()
    if torch.compiler.is_dynamo_compiling():
        if comptime is not None:
            comptime(_fill_locals)
    elif inspect.isfunction(function) and (maker := _maker(function.__code__)) is not None:
        names, values = function.__code__.co_freevars, tuple(cell.cell_contents for cell in function.__closure__ or ())
    return maker, dict(zip(names, values, strict=True))


def _maker(code: CodeType) -> str | None:
    for name, candidate in vars(masking_utils).items():
        if inspect.isfunction(candidate) and code in candidate.__code__.co_consts:
            return name
    return None


def _fill_locals(context: Any) -> None:
    """Set the local variables of `_read_closure` from inside the compiler, which cannot trace `__closure__`."""
    with contextlib.suppress(Exception):
        code, values = torch_compat.traced_closure(context, "function")
        if maker := _maker(code):
            torch_compat.set_traced_locals(context, maker=maker, names=code.co_freevars, values=values)
