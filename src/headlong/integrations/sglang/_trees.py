"""SGLang's masks for trees of drafts, as Headlong's `draft_mask`."""

from typing import Any

import torch
from sglang.kernels.ops.speculative.spec_tree import TreeMaskMode
from sglang.srt.runtime_context import get_spec
from sglang.srt.speculative.eagle_utils import default_tree_mask_mode
from torch import Tensor


def verifies_trees(runner: Any) -> bool:
    """Otherwise the drafts are chains, for which the causal mask is right and SGLang may leave its own unwritten."""
    algorithm = runner.spec_algorithm
    return bool(algorithm.is_ngram() or (algorithm.is_speculative() and (get_spec().speculative_eagle_topk or 1) > 1))


def chains(sequences: int, drafts: int, device: torch.device) -> Tensor:
    """A packed mask, `[sequences * drafts, drafts]`, in which each draft follows the one before it."""
    return torch.ones(drafts, drafts, dtype=torch.bool, device=device).tril().repeat(sequences, 1)


def copy_trees(out: Tensor, mask: Tensor | None, prefixes: Tensor) -> None:
    """Fill the first rows of a packed mask from SGLang's flat one, for sequences with `prefixes` earlier tokens.

    On a GPU, each draft's row there starts with a column for every earlier token.
    """
    if mask is None or not mask.numel():  # an idle rank of data parallelism has only padding
        return
    drafts = out.shape[1]
    full = default_tree_mask_mode() == TreeMaskMode.FULL_MASK
    widths = (prefixes if full else torch.zeros_like(prefixes)) + drafts
    ends = widths[:, None].expand(-1, drafts).flatten().cumsum(0)  # of each row
    places = ends[:, None] + torch.arange(-drafts, 0, device=out.device)
    out[: len(ends)] = mask.flatten()[places.clamp_(max=mask.numel() - 1)]  # the mask has no rows for padding
