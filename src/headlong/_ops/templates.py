"""A flattened record less its tensors, which is what autograd keeps beside them."""

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from headlong._ops.library import SIMPLE_TYPES


class Template:
    """It equals only itself, so one comparison in a signature stands for all its values."""

    def __init__(self, places: tuple[int, ...], *values: Any) -> None:
        self.places, self.values = places, values

    def filled(self, tensors: Sequence[Tensor]) -> list[Any]:
        values = list(self.values)
        for place, tensor in zip(self.places, tensors, strict=True):
            values[place] = tensor
        return values


shared_template = functools.lru_cache(maxsize=512, typed=True)(Template)  # for eager calls, whose values have hashes


def split(values: Sequence[Any]) -> tuple[tuple[Tensor, ...], tuple[int, ...], list[Any]]:
    """Return the tensors, their places, and the values with None there."""
    others, tensors = list(values), {}
    for place, value in enumerate(values):
        if value is not None and type(value) not in SIMPLE_TYPES and isinstance(value, Tensor):  # the last is slow
            others[place], tensors[place] = None, value
    return tuple(tensors.values()), tuple(tensors), others
