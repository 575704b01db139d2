"""Attention in fp64 for a sample of tokens. It shares no code with any candidate."""

import bisect
import math
import random

import torch
from torch import Tensor

from headlong._bench.problems import Inputs, Problem

SAMPLED_TOKENS = 96

# The largest relative L2 error allowed in any one row. Rounding the weights and the output costs a 16-bit kernel
# about half an epsilon; these are two. In fp32 the sums' own rounding counts for more.
ERROR_LIMITS = {torch.bfloat16: 2.0**-6, torch.float16: 2.0**-9, torch.float32: 2.0**-16}


class WrongOutput(Exception):
    """A candidate's output is not attention."""


class Reference:
    def __init__(self, problem: Problem, inputs: Inputs) -> None:
        self._shape = inputs.q.shape
        self._limit = ERROR_LIMITS[inputs.q.dtype]
        self._tokens = _sample_tokens(problem)
        self._expected = torch.stack([_attend(problem, inputs, token) for token in self._tokens])  # [tokens, H, D]

    def check(self, out: Tensor) -> float:
        """The relative error of the worst sampled row, where a row is one head of one token."""
        if out.shape != self._shape:
            raise WrongOutput(f"the output has shape {list(out.shape)}, not {list(self._shape)}")
        if not out.isfinite().all():
            raise WrongOutput("the output holds NaN or infinity")
        rows = out.flatten(0, -3)[self._tokens].double()
        errors = (rows - self._expected).norm(dim=-1) / self._expected.norm(dim=-1)
        error = float(errors.max())
        if error > self._limit:
            sample, head = divmod(int(errors.argmax()), errors.shape[1])
            raise WrongOutput(
                f"token {self._tokens[sample]}, head {head} has relative error {error:.2g}; the limit is "
                f"{self._limit:.2g}"
            )
        return error


def _sample_tokens(problem: Problem) -> list[int]:
    """Tokens counted across the batch: some on the edges of sequences, where masks go wrong, and some anywhere."""
    generator = random.Random(0)
    *firsts, total = problem.starts
    edges = [
        token for first, length in zip(firsts, problem.lengths, strict=True) for token in (first, first + length - 1)
    ]
    on_edges = generator.sample(edges, min(len(edges), SAMPLED_TOKENS // 3))
    anywhere = generator.sample(range(total), min(total, SAMPLED_TOKENS - len(on_edges)))
    return sorted({0, total - 1, *on_edges, *anywhere})


def _attend(problem: Problem, inputs: Inputs, token: int) -> Tensor:
    starts = problem.starts
    sequence = bisect.bisect_right(starts, token) - 1
    first = starts[sequence]
    visible = problem.visible_keys(token - first, problem.lengths[sequence])
    k, v = (x.flatten(0, -3)[first + visible.start : first + visible.stop].double() for x in (inputs.k, inputs.v))
    q = inputs.q.flatten(0, -3)[token].double().unflatten(0, (problem.kv_heads, -1))  # [Hkv, group, D]
    weights = (torch.einsum("hgd,jhd->hgj", q, k) / math.sqrt(problem.head_dim)).softmax(-1)
    return torch.einsum("hgj,jhd->hgd", weights, v).flatten(0, 1)
