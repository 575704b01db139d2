"""What the plug-ins for vLLM and SGLang share."""

from collections.abc import Callable, Iterable
from importlib.metadata import version
from itertools import product
from typing import Any

import torch
from torch import Tensor

# A sequence's queries choose the kernels: each height of the decode kernel's tiles and of Triton's, and a long prefill.
_QUERIES = (*range(1, 10), 17, 65, 1024)
_BATCHES = (1, 4096)  # Triton has other kernels for a batch that fills the GPU with no KV splits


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
