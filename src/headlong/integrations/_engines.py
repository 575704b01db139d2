"""What the plug-ins for vLLM and SGLang share."""

from collections.abc import Callable, Iterable, Sequence
from importlib.metadata import version
from itertools import product
from typing import Any

import torch
from torch import Tensor

from headlong import record, varlen_attention

# A sequence's queries choose the kernels: each height of the decode kernel's tiles and of Triton's, and a long prefill.
_QUERIES = (*range(1, 10), 17, 65, 1024)
_BATCHES = (1, 4096)  # Triton has other kernels for a batch that fills the GPU with no KV splits
_SPARSE_TOKENS = (1, 1024)  # with KV splits, and without
_EXPANDED_KEYS = (1024, 1)  # likewise

# The most queries of a sequence that attend to MLA's latent rows. Each costs 3.4 times what it would over expanded
# keys, but expanding a key costs as much as several hundred queries do.
MOST_LATENT_QUERIES = 512


def check_version(engine: str, supported: str) -> None:
    """Refuse any other minor version, since a field of its metadata that is ignored would give a wrong answer."""
    if not (found := version(engine)).startswith(f"{supported}."):
        raise RuntimeError(f"Headlong's attention back end supports {engine} {supported}, and {found} is installed")


def warm_up(attend: Callable[..., Any], token: Tensor, block_table: Tensor, counts: Iterable[int] = _QUERIES) -> None:
    """Compile and load the kernels that a layer needs for packed batches of any size, by calls that read no key.

    `attend` takes q, and then `paged_attention`'s four arguments for the batch by name. `token` is like one query,
    `[heads, head_dim]`, and `block_table` has the engine's dtype and greatest width.
    `counts` are the numbers of queries.
    """
    table = torch.zeros_like(block_table[:1])
    for queries, size in product(counts, _BATCHES):
        lengths = token.new_zeros(size, dtype=torch.int32)
        offsets = torch.nn.functional.pad(lengths + queries, (1, 0))  # the first sequence has all the queries
        batch = {"seq_lens": lengths, "block_table": table.expand(size, -1), "cu_seqlens_q": offsets}
        attend(token.new_zeros(queries, *token.shape), **batch, max_seqlen_q=queries)


def warm_up_ranges(attend: Callable[..., Any], token: Tensor, block_table: Tensor) -> None:
    """Like `warm_up`, for calls with one range of keys a query. `attend` also takes `key_ranges`."""

    def ranged(q: Tensor, **batch: Any) -> None:
        attend(q, **batch, key_ranges=q.new_zeros(len(q), 1, 2, dtype=torch.int32))

    # Off the CPU the torch back end cannot read the lengths. It would compute the whole table for every sequence and
    # the most queries, and one step could take hours.
    if not token.is_cpu:
        zeros = token.new_zeros(2, dtype=torch.int32)
        empty = {"seq_lens": zeros[:1], "block_table": torch.zeros_like(block_table[:1, :1]), "cu_seqlens_q": zeros}
        with record() as calls:
            ranged(token.new_zeros(1, *token.shape), **empty, max_seqlen_q=1)
        if slow := [call for call in calls if call.backend == "torch"]:
            raise NotImplementedError(f"Headlong has no kernel here for image spans or chunked attention:\n{slow[0]}")
    warm_up(ranged, token, block_table)


def warm_up_sparse(attend: Callable[[Tensor, Tensor, Tensor], Any], token: Tensor, top_k: int) -> None:
    """Like `warm_up`, for `sparse_attention`. `attend` takes q, the indices and the counts."""
    for tokens in _SPARSE_TOKENS:
        indices = token.new_full((tokens, top_k), -1, dtype=torch.int32)
        attend(token.new_zeros(tokens, *token.shape), indices, indices.new_zeros(tokens))


def warm_up_expanded(token: Tensor, value_dim: int, **options: Any) -> None:
    """Likewise for `varlen_attention`, over MLA's expanded keys."""
    for keys in _EXPANDED_KEYS:
        k, v = (token.new_zeros(keys, len(token), dim) for dim in (token.shape[1], value_dim))
        varlen_attention(k[:1], k, v, *token.new_tensor([[0, 1], [0, keys]], dtype=torch.int32), **options)


def positions(seq_lens: Tensor, offsets: Tensor, tokens: int) -> Tensor:
    """Each packed query's place among its sequence's keys. Under speculation, only the device knows the lengths."""
    rows = torch.arange(tokens, dtype=torch.int32, device=offsets.device)
    return rows + (seq_lens - offsets[1:])[torch.bucketize(rows, offsets[1:-1], right=True)]


def span_rows(spans: Iterable[Sequence[int]], row: int, queries: int, length: int) -> list[tuple[slice, int]]:
    """Find a sequence's queries that see later keys, each run of them with the end of its keys.

    `spans` have the first and the last position of tokens that see each other. The sequence has `length` keys, and its
    `queries` start at `row` of the batch. A span's last query sees what the causal mask shows it, so decodes have none.
    """
    before = length - queries
    parts = ((max(first, before), min(last, length - 1)) for first, last in spans)
    return [(slice(row + first - before, row + last - before), last + 1) for first, last in parts if first < last]


def span_ranges(rows: Iterable[tuple[slice, int]], seq_lens: Tensor, offsets: Tensor, tokens: int) -> Tensor:
    """The `key_ranges` that are causal but for `span_rows`. They go with `span_options`."""
    ends = torch.zeros(tokens, dtype=torch.int32, device="cpu", pin_memory=offsets.is_cuda)
    for run, end in rows:
        ends[run] = end
    ends = ends.to(offsets.device, non_blocking=True).maximum(positions(seq_lens, offsets, tokens).int() + 1)
    return torch.nn.functional.pad(ends[:, None, None], (1, 0))


def span_options(left: int | None) -> dict[str, Any]:
    """A window hides a span's earlier keys, whose pages may be gone, and none of its later ones."""
    return {"causal": False, "window": None if left is None else (left, None)}
