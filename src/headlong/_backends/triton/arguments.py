"""How a tensor travels to a kernel: its address and strides as one named tuple."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from headlong._core.spec import Scale

ALIGNMENT = 16  # bytes in the widest load

# A kernel sees each field of an argument as a Triton value, and the host sees it as a tensor or a number.
Value = Any


class Vector(NamedTuple):
    pointer: Value
    stride: Value


class View(NamedTuple):
    """A tensor as [batch, tokens, heads, columns]. Strides count elements, and are 0 where it broadcasts."""

    pointer: Value
    batch_stride: Value
    token_stride: Value
    head_stride: Value
    columns: Value
    column_stride: Value


class AlignedView(View):
    """A view whose rows are contiguous, and start and end on multiples of `ALIGNMENT`, so that loads can be wide."""

    __slots__ = ()


def vector(tensor: Tensor | None) -> Vector | None:
    return None if tensor is None else Vector(tensor, tensor.stride(0))


def row_view(tensor: Tensor) -> View:
    """View [B, S, H, D], or packed [T, H, D]."""
    return _view(tensor, _strides(tensor), tensor.shape[-1])


def score_view(tensor: Tensor | None, keys: int) -> View | None:
    """View a tensor that broadcasts to [B, H, Sq, Sk], with keys as its columns."""
    if tensor is None:
        return None
    batch, head, query, key = _strides(tensor)
    return _view(tensor, (batch, query, head, key), keys)


def lse_view(tensor: Tensor) -> View:
    """View [B, H, S] or packed [H, T], with one column."""
    _, batch, head, token = _strides(tensor)
    return View(tensor, batch, token, head, 1, 0)


def head_view(tensor: Tensor | None) -> View | None:
    """View [H] or [B, H], with one column."""
    if tensor is None:
        return None
    _, _, batch, head = _strides(tensor)
    return View(tensor, batch, 0, head, 1, 0)


def slot_view(tensor: Tensor) -> View:
    """View [S] or [B, S], with one head and one column."""
    _, _, batch, token = _strides(tensor)
    return View(tensor, batch, token, 0, 1, 0)


def scale_view(scale: Scale) -> View | None:
    """View an FP8 tensor's scale, with one column, unless it is dynamic."""
    if scale.tensor is None or scale.dynamic:
        return None
    batch, head = scale.strides()
    return View(scale.tensor, batch, 0, head, 1, 0)


def dynamic_scale_view(scale: Scale) -> View | None:
    """View a cache's dynamic scales as the cache is viewed, with one column."""
    if scale.tensor is None or not scale.dynamic:
        return None
    page, token, head, _ = _strides(scale.tensor)
    return View(scale.tensor, page, token, head, 1, 0)


def draft_view(tensor: Tensor | None) -> View | None:
    """View [B, S, S] or packed [T, W], with one head."""
    if tensor is None:
        return None
    _, batch, token, column = _strides(tensor)
    return View(tensor, batch, token, 0, tensor.shape[-1], column)


def alike(views: Sequence[View]) -> Sequence[View]:
    """Return the views, all aligned or all not, so that their mixtures need no compilations of their own."""
    return views if all(type(view) is AlignedView for view in views) else [View(*view) for view in views]


def tile_width(columns: int) -> int:
    """Return the width of a tile that holds these columns. `tl.dot` takes no less than 16 on any side."""
    return max(16, 1 << (columns - 1).bit_length())


def note_on_loads(aligned: bool) -> str:
    """Return what follows a kernel's name in its plan."""
    return "" if aligned else ", with narrow loads for rows that are not aligned"


def _strides(tensor: Tensor) -> list[int]:
    """Return four strides, with 0 for a missing leading dimension and for one that is never stepped along."""
    strides = [stride if size > 1 else 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    return [0] * (4 - len(strides)) + strides


def _view(tensor: Tensor, strides: Sequence[int], columns: int) -> View:
    batch, token, head, column = strides
    low_bits = tensor.data_ptr() | (batch | token | head | columns) * tensor.element_size()
    kind = AlignedView if column == 1 and low_bits % ALIGNMENT == 0 else View
    return kind(tensor, batch, token, head, columns, column)
