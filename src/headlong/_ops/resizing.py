"""Where the token count and batch size lie among the sizes of a call against a cache.

An engine changes them at most steps. Two calls that differ only there, and within one `size_class`, pass the same
checks and get the same plan.
"""

from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import Any

from torch import Tensor

from headlong._core.calls import size_class
from headlong._core.records import Quantized, data_of
from headlong._core.spec import Arguments

BY_TOKEN = ("q", "k", "v", "out", "slots", "positions", "draft_mask")  # whose first size is that of the first argument
_BY_SEQUENCE = ("seq_lens", "block_table", "key_start")


def is_resizable(arguments: Arguments) -> bool:
    """False if any other argument was checked against the two sizes."""
    given = {name for name, value in arguments.items() if value is not None}
    return not (
        ("seq_lens" in given and "block_table" not in given)
        or ("cu_seqlens_q" in given and "draft_mask" in given)
        or ("alibi_slopes" in given and arguments["alibi_slopes"].dim() != 1)
        or any(_has_sequences(arguments[name]) for name in ("k_cache", "v_cache"))
        or not all(isinstance(arguments[name], Tensor) for name in BY_TOKEN if name in given)
        or ("positions" in given and arguments["positions"].shape != data_of(arguments["q"]).shape[:-2])
    )


class SizePlaces:
    """`places` has the index of each argument that has a size, of `count` in all. The first argument's comes first."""

    def __init__(self, places: Mapping[str, int], count: int) -> None:
        packed = "cu_seqlens_q" in places
        # Each one's place in (rows, batch, batch + 1).
        roles = dict.fromkeys(BY_TOKEN, 0) | dict.fromkeys(_BY_SEQUENCE, int(packed)) | {"cu_seqlens_q": 2}
        varying = {places[name]: role for name, role in roles.items() if name in places}
        self._batch, self._bound = places["seq_lens"] if packed else 0, places.get("max_seqlen_q")
        self._varying, self._expected = itemgetter(*varying), itemgetter(*varying.values())
        self._others = itemgetter(*(place for place in range(count) if place not in varying and place != self._bound))

    def split(self, sizes: Sequence[Any]) -> tuple[tuple[object, ...], int, int] | None:
        """Return what all of a class of sizes share, the first size and the batch; or None if the sizes disagree."""
        firsts, shared = [], [self._others(sizes)]
        for first, *others in self._varying(sizes):
            firsts.append(first)
            shared += others
        rows, batch = firsts[0], sizes[self._batch][0]
        if tuple(firsts) != self._expected((rows, batch, batch + 1)):
            return None
        bound = self._bound and size_class(min(sizes[self._bound], rows))
        return (*shared, size_class(rows), size_class(batch), bound), rows, batch


def _has_sequences(cache: Tensor | Quantized) -> bool:
    if not isinstance(cache, Quantized) or not isinstance(cache.scale, Tensor) or cache.dynamic:
        return False
    return cache.scale.dim() == 4 and cache.scale.numel() != 1
