"""A tensor of any shape as [batch, tokens, heads, columns], for the kernels that quantise it."""

import functools
import math
from typing import NamedTuple

_WIDEST = 4096  # columns, where the choice is free


class Folded(NamedTuple):
    """A view that visits the elements in the order of the tensor's own indices."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]  # in elements; 0 for a batch, token or head dimension of size 1


@functools.lru_cache(maxsize=1024)
def fold(shape: tuple[int, ...], strides: tuple[int, ...], keep_heads: bool) -> Folded | None:
    """Fold a tensor with no size of 0, or return None if four dimensions are too few.

    With `keep_heads`, the last two stay as they are.
    """
    dimensions = list(zip(shape, strides, strict=True))
    if keep_heads:
        *outer, heads, columns = dimensions
        outer = _merged(outer)
    else:
        *outer, (size, stride) = _merged(dimensions) or [(1, 1)]
        width = size if size <= _WIDEST or len(outer) == 3 else math.gcd(size, _WIDEST)
        outer, columns = _merged([*outer, (size // width, stride * width)]), (width, stride)
        heads = outer.pop() if len(outer) > 2 else (1, 0)
    if len(outer) > 2:
        return None
    rows = [(size, stride if size > 1 else 0) for size, stride in [(1, 0), (1, 0), *outer, heads][-3:]]
    return Folded(*zip(*rows, columns, strict=True))


def _merged(dimensions: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Return the fewest (size, stride) pairs that give the same addresses."""
    merged: list[tuple[int, int]] = []
    for size, stride in dimensions:
        if merged and merged[-1][1] == size * stride:
            merged[-1] = (merged[-1][0] * size, stride)
        elif size > 1:
            merged.append((size, stride))
    return merged
