"""Where the token count and batch size lie in the signature of a call against a cache.

An engine changes them at most steps. Two calls whose signatures differ only there, and whose sizes are of one
`size_class`, pass the same checks and get the same plan.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from headlong._core.calls import EXACT_SIZES, size_class
from headlong._core.records import Quantized, data_of
from headlong._core.spec import Arguments

BY_TOKEN = ("q", "k", "v", "out", "slots", "positions", "draft_mask")  # whose first size is that of the first argument
_BY_SEQUENCE = {"seq_lens": 0, "block_table": 0, "key_start": 0, "cu_seqlens_q": 1}  # and what each adds to the batch


class SizePlaces(NamedTuple):
    """Indices into a signature."""

    by_token: tuple[int, ...]  # of shapes
    by_sequence: tuple[tuple[int, int], ...]  # none unless the tokens are packed
    bound: int | None  # of `max_seqlen_q`

    @classmethod
    def of(cls, arguments: Arguments, starts: Mapping[str, int]) -> "SizePlaces | None":
        """`starts` says where each argument's part starts. None if any other argument was checked against the sizes."""
        given = {name for name, value in arguments.items() if value is not None}
        tokens, packed = data_of(next(iter(arguments.values()))), "cu_seqlens_q" in given
        if (
            ("seq_lens" in given and "block_table" not in given)
            or (packed and "draft_mask" in given)
            or ("alibi_slopes" in given and arguments["alibi_slopes"].dim() != 1)
            or any(_has_sequences(arguments[name]) for name in ("k_cache", "v_cache"))
            or not all(isinstance(arguments[name], Tensor) for name in BY_TOKEN if name in given)
            or ("positions" in given and arguments["positions"].shape != tokens.shape[:-2])
        ):
            return None
        by_token = tuple(starts[name] for name in BY_TOKEN if name in given)
        by_sequence = tuple((starts[name], more) for name, more in _BY_SEQUENCE.items() if name in given)
        if not packed:
            return cls(by_token + tuple(place for place, _ in by_sequence), (), None)
        return cls(by_token, by_sequence, starts["max_seqlen_q"] + 1 if "max_seqlen_q" in given else None)

    def split(self, signature: tuple[Any, ...]) -> tuple[tuple[object, ...], int, int] | None:
        """Return the signature with classes for its sizes, the first size and the batch; or None if those disagree."""
        general = list(signature)
        try:
            rows = batch = signature[self.by_token[0]][0]
            for place in self.by_token:
                if (shape := signature[place])[0] != rows:
                    return None
                general[place] = shape[1:]
            if self.by_sequence:
                batch = signature[self.by_sequence[0][0]][0]
            for place, more in self.by_sequence:
                if (shape := signature[place])[0] != batch + more:
                    return None
                general[place] = shape[1:]
            if self.bound is not None:
                general[self.bound] = min(signature[self.bound], EXACT_SIZES + 1)
            return (*general, self, size_class(rows), size_class(batch)), rows, batch
        except (TypeError, IndexError):  # a signature of the same length, with other things in those places
            return None


def _has_sequences(cache: Tensor | Quantized) -> bool:
    if not isinstance(cache, Quantized) or not isinstance(cache.scale, Tensor) or cache.dynamic:
        return False
    return cache.scale.dim() == 4 and cache.scale.numel() != 1
