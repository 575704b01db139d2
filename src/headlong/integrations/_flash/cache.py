"""A cache as `flash_attn_with_kvcache` describes it, in the terms of `paged_attention`."""

from typing import NamedTuple

import torch
from torch import Tensor

from headlong._core import checks, torch_compat
from headlong._core.limits import INDEX_DTYPES, MAX_LENGTH
from headlong._core.spec import CACHE_LAYOUT
from headlong.integrations._flash import arguments


class Cache(NamedTuple):
    k: Tensor
    v: Tensor
    table: Tensor | None
    lengths: Tensor  # [B]: the keys held before the call, left padding included
    leftpad: Tensor | None

    @property
    def capacity(self) -> int:
        return _capacity(self.k, self.table)

    def slots(self, sequences: Tensor, places: Tensor) -> Tensor:
        """Where these places of these sequences lie in the pool, with a negative number past a sequence's room."""
        page_size, capacity = self.k.shape[1], self.capacity
        if capacity == 0:
            return torch.full_like(places, -1)
        inside = places.clamp(0, capacity - 1)
        pages = sequences if self.table is None else self.table[sequences, inside // page_size].long()
        return (pages * page_size + inside % page_size).masked_fill(inside != places, -1)

    def joined(self, q: Tensor, qv: Tensor) -> tuple[Tensor, Tensor]:
        """The queries and key cache whose dot product is `q·k + qv·v`, with no copy of the cache."""
        k, v = self.k, self.v
        # A view gives a dimension of size 1, such as MLA's one head, whatever stride it likes.
        aligned = all(k.shape[dim] == 1 or k.stride(dim) == v.stride(dim) for dim in range(3))
        if torch_compat.share_storage(k, v) and aligned and k.stride(3) == v.stride(3) == 1:
            for first, second, queries in ((v, k, (qv, q)), (k, v, (q, qv))):
                if first.storage_offset() + first.shape[3] == second.storage_offset():
                    return torch.cat(queries, -1), first.as_strided((*k.shape[:3], k.shape[3] + v.shape[3]), k.stride())
        raise ValueError(
            "qv is given, and k_cache and v_cache lie apart; they must be adjacent slices of one tensor's last "
            "dimension, such as pool[..., 512:] and pool[..., :512]"
        )


def describe_cache(
    q: Tensor,
    batch: int,
    k_cache: Tensor,
    v_cache: Tensor,
    cache_seqlens: int | Tensor | None,
    cache_batch_idx: Tensor | None,
    cache_leftpad: Tensor | None,
    table: Tensor | None,
    table_name: str,
) -> Cache:
    device = q.device
    for name, cache in (("k_cache", k_cache), ("v_cache", v_cache)):
        arguments.check_rank(name, cache, CACHE_LAYOUT)
    for name, values in (("cache_batch_idx", cache_batch_idx), ("cache_leftpad", cache_leftpad)):
        if values is not None:
            checks.check_per_sequence(name, values, batch, device)

    if table is not None:
        checks.check_tensor(table_name, table, INDEX_DTYPES, device)
        if table.dim() != 2 or (table.shape[0] != batch if cache_batch_idx is None else table.shape[0] == 0):
            raise ValueError(
                f"{table_name} has shape {list(table.shape)}; it must be [batch, max_pages], with a batch of {batch}"
            )
        if cache_batch_idx is not None:  # a row that does not exist has no pages, which is reported like any bad page
            rows = cache_batch_idx.clamp(0, table.shape[0] - 1)
            table = table[rows].masked_fill((rows != cache_batch_idx)[:, None], -1)
    elif cache_batch_idx is not None:
        table = cache_batch_idx[:, None]  # each row of the cache is one page
    elif k_cache.shape[0] > batch:
        k_cache, v_cache = k_cache[:batch], v_cache[:batch]
    elif k_cache.shape[0] < batch:
        raise ValueError(
            f"k_cache has shape {list(k_cache.shape)}; without {table_name} or cache_batch_idx it must have a row for "
            f"each of the {batch} sequences"
        )

    if isinstance(cache_seqlens, Tensor):
        checks.check_per_sequence("cache_seqlens", cache_seqlens, batch, device)
        return Cache(k_cache, v_cache, table, cache_seqlens, cache_leftpad)
    length = capacity = min(_capacity(k_cache, table), MAX_LENGTH)
    if cache_seqlens is not None:
        length = checks.check_integer("cache_seqlens", cache_seqlens, "an integer, a tensor of shape [batch] or None")
        if not 0 <= length <= capacity:
            raise ValueError(f"cache_seqlens is {length}; it must be from 0 to {capacity}, a sequence's capacity")
    return Cache(k_cache, v_cache, table, torch.full((batch,), length, dtype=torch.int32, device=device), cache_leftpad)


def _capacity(k_cache: Tensor, table: Tensor | None) -> int:
    return k_cache.shape[1] * (1 if table is None else table.shape[1])
