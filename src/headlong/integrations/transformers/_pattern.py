"""Reads the meaning of a mask function that transformers has composed from its own parts.

A part is known by its code object, and its parameters are read from its closure. Anything else is not recognised,
and costs a dense mask. The tests compare each known part with the mask that transformers itself builds from it.
"""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import masking_utils


class Pattern(NamedTuple):
    """Keys that pass all of these tests."""

    lefts: tuple[int, ...] = ()  # at most this far before the query
    rights: tuple[int, ...] = ()  # at most this far after it
    documents: tuple[Tensor, ...] = ()  # [B, S]; with the query's number here
    positions: tuple[Tensor, ...] = ()  # [B, S]; no test, but distances are measured in these and not in indices

    def __and__(self, other: "Pattern") -> "Pattern":
        return Pattern(
            self.lefts + other.lefts,
            self.rights + other.rights,
            self.documents + other.documents,
            self.positions + other.positions,
        )


def recognise(function: Callable[..., Any]) -> Pattern | None:
    if function is masking_utils.causal_mask_function:
        return Pattern(rights=(0,))
    if function is masking_utils.bidirectional_mask_function:
        return Pattern()
    if torch.compiler.is_compiling() or not inspect.isfunction(function):  # the compiler cannot look into a closure
        return None

    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    match _maker(function), {name: cell.cell_contents for name, cell in cells}:
        case "and_masks", {"mask_functions": parts}:
            return _intersect([recognise(part) for part in parts])
        case "sliding_window_overlay", {"sliding_window": int(width)} if width >= 1:
            return Pattern(lefts=(width - 1,))
        case "sliding_window_bidirectional_overlay", {"sliding_window": int(reach)} if reach >= 0:
            return Pattern(lefts=(reach,), rights=(reach,))
        case "packed_sequence_mask_function", {"packed_sequence_mask": Tensor() as documents}:
            return Pattern(documents=(documents,))
        case "remap_positions_for_packed_sequence", {"mask_function": inner, "position_ids": Tensor() as positions}:
            pattern = recognise(inner)
            if pattern is not None and not pattern.documents and not pattern.positions:
                return pattern._replace(positions=(positions,))
    return None


def _maker(function: Callable[..., Any]) -> str | None:
    """The name of the function in `masking_utils` that made this one."""
    name = function.__qualname__.partition(".")[0]
    code = getattr(getattr(masking_utils, name, None), "__code__", None)
    return name if code is not None and function.__code__ in code.co_consts else None


def _intersect(parts: list[Pattern | None]) -> Pattern | None:
    whole = Pattern()
    for part in parts:
        if part is None:
            return None
        whole &= part
    return whole
