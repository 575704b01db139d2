"""Where the token count and batch size lie among the arguments of a call against a cache, or a sparse one.

An engine changes them at most steps. Two calls that differ only there, and within one `size_class`, pass the same
checks and get the same plan.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from headlong._core.checks import PLAIN_TYPES
from headlong._core.records import Quantized, data_of
from headlong._core.spec import Arguments

# The arguments whose first size is that of the first one.
_BY_TOKEN = ("q", "k", "v", "out", "slots", "positions", "draft_mask")
_BY_SPARSE_TOKEN = ("q", "indices", "counts", "out")
_BY_SEQUENCE = ("seq_lens", "block_table", "key_start")


def by_token(arguments: Mapping[Any, Any]) -> tuple[str, ...]:
    return _BY_SPARSE_TOKEN if "indices" in arguments else _BY_TOKEN if "k_cache" in arguments else ()


def is_resizable(arguments: Arguments) -> bool:
    """False if any other argument was checked against the two sizes."""
    if "indices" in arguments:
        return True
    given = {name for name, value in arguments.items() if value is not None}
    return not (
        ("seq_lens" in given and "block_table" not in given)
        or ("cu_seqlens_q" in given and "draft_mask" in given)
        or "key_ranges" in given
        or ("alibi_slopes" in given and arguments["alibi_slopes"].dim() != 1)
        or any(_has_sequences(arguments[name]) for name in ("k_cache", "v_cache"))
        or not all(_has_rows(arguments[name]) for name in _BY_TOKEN if name in given)
        or ("positions" in given and arguments["positions"].shape != data_of(arguments["q"]).shape[:-2])
    )


def first_sizes(arguments: Mapping[Any, Any]) -> tuple[str, str, dict[str, str]]:
    """Name the arguments whose first sizes are `rows` and `batch`, and say in those what each first size should be.

    The arguments are yet to be checked. For a call of another kind, the dict is empty.
    """
    rows, packed = next(iter(arguments)), arguments.get("cu_seqlens_q") is not None
    batch = "seq_lens" if packed else rows
    sizes = dict.fromkeys(by_token(arguments), "rows") | dict.fromkeys((*_BY_SEQUENCE, "cu_seqlens_q"), "batch")
    sizes = {name: size for name, size in sizes.items() if _has_rows(arguments.get(name))}
    return rows, batch, sizes if by_token(arguments) and rows in sizes and batch in sizes else {}


def _has_rows(value: Any) -> bool:
    if type(value) in (tuple, list):  # q as a pair
        return len(value) == 2 and all(type(part) in PLAIN_TYPES and part.dim() > 0 for part in value)
    return type(value) in PLAIN_TYPES and value.dim() > 0


def _has_sequences(cache: object) -> bool:
    if not isinstance(cache, Quantized) or not isinstance(cache.scale, Tensor) or cache.dynamic:
        return False
    return cache.scale.dim() == 4 and cache.scale.numel() != 1
