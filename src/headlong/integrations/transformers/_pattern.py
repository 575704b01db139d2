"""Reads the meaning of a mask function that transformers has composed from its own parts.

A part is known by its code object, and its parameters are read from its closure. Anything else is not recognised,
and costs a dense mask. The tests compare each known part with the mask that transformers itself builds from it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from transformers import masking_utils

from headlong.integrations.transformers._closures import look_into


class Pattern(NamedTuple):
    """Keys that pass all of these tests."""

    lefts: tuple[int, ...] = ()  # at most this far before the query
    rights: tuple[int, ...] = ()  # at most this far after it
    documents: tuple[Tensor, ...] = ()  # [B, S]; with the query's number here
    positions: tuple[Tensor, ...] = ()  # [B, S]; no test, but distances are measured in these and not in indices
    chunks: tuple[tuple[int, Tensor], ...] = ()  # in the query's chunk; the size, and each row's left padding

    def intersect(self, other: "Pattern") -> "Pattern":
        return Pattern(
            self.lefts + other.lefts,
            self.rights + other.rights,
            self.documents + other.documents,
            self.positions + other.positions,
            self.chunks + other.chunks,
        )


def recognise(function: Callable[..., Any]) -> Pattern | None:
    if function is masking_utils.causal_mask_function:
        return Pattern(rights=(0,))
    if function is masking_utils.bidirectional_mask_function:
        return Pattern()

    maker, cells = look_into(function)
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
