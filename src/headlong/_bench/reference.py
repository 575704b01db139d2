"""Attention in fp64 for a sample of tokens. It shares no code with any candidate."""

import bisect
import math
import random
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from headlong._bench.candidates import Unavailable
from headlong._bench.paged_problems import PagedProblem
from headlong._bench.problems import Inputs, Problem

SAMPLED_TOKENS = 96
EVENLY_SAMPLED_TOKENS = 512

# The largest relative L2 error allowed in any one row. Rounding the weights and the output costs a 16-bit kernel
# about half an epsilon; these are two. In fp32 the sums' own rounding counts for more.
ERROR_LIMITS = {torch.bfloat16: 2.0**-6, torch.float16: 2.0**-9, torch.float32: 2.0**-16}
ERROR_LIMITS[torch.float8_e4m3fn] = 2.0**-3  # where the weights are rounded to FP8, and perhaps q


class WrongOutput(Exception):
    """A candidate's output is not attention."""


class Reference:
    def __init__(self, problem: Problem | PagedProblem, inputs: Any) -> None:
        """`inputs` are what `problem.draw` gave."""
        self._shape, self._dtype = inputs.q.shape, inputs.q.dtype
        self._tokens = _sample_tokens(problem)
        self._expected = torch.stack([_attend(problem, inputs, token) for token in self._tokens])  # [tokens, H, D]

    def check(self, out: Tensor, precision: torch.dtype | None = None) -> float:
        """The relative error of the worst sampled row, where a row is one head of one token."""
        check_form("the output", out, self._shape)
        rows = out.flatten(0, -3)[self._tokens].double()
        errors = (rows - self._expected).norm(dim=-1) / self._expected.norm(dim=-1)
        error = float(errors.max())
        if error > (limit := ERROR_LIMITS[precision or self._dtype]):
            sample, head = divmod(int(errors.argmax()), errors.shape[1])
            raise WrongOutput(
                f"token {self._tokens[sample]}, head {head} has relative error {error:.2g}; the limit is {limit:.2g}"
            )
        return error


class WholeError:
    """Estimates an output's relative L2 error from evenly spaced tokens. The problem has no window."""

    def __init__(self, problem: Problem, inputs: Inputs) -> None:
        self._shape, total = inputs.q.shape, problem.starts[-1]
        step = total // EVENLY_SAMPLED_TOKENS | 1  # odd, so that the tokens fall all over a kernel's tiles
        places = torch.arange(total, device=inputs.q.device)
        self._tokens = places[step // 2 :: step]
        q, k, v = (x.flatten(0, -3) for x in inputs[:3])
        parts = []
        for first, end in pairwise(problem.starts):
            tokens = self._tokens[(first <= self._tokens) & (self._tokens < end)]
            queries = q[tokens].double().unflatten(1, (problem.kv_heads, -1)) / math.sqrt(problem.head_dim)
            scores = torch.einsum("ihgd,jhd->hgij", queries, k[first:end].double())
            if problem.causal:
                scores.masked_fill_(places[first:end] > tokens[:, None], -math.inf)
            parts.append(torch.einsum("hgij,jhd->ihgd", scores.softmax(-1), v[first:end].double()).flatten(1, 2))
        self._expected = torch.cat(parts)  # [tokens, H, D]

    def __call__(self, out: Tensor) -> float:
        check_form("the output", out, self._shape)
        error = float((out.flatten(0, -3)[self._tokens].double() - self._expected).norm() / self._expected.norm())
        if not math.isfinite(error):
            raise Unavailable("the right output is all zeros, so there is no relative error")
        return error


def check_form(name: str, result: Tensor, shape: torch.Size) -> None:
    if result.shape != shape:
        raise WrongOutput(f"{name} has shape {list(result.shape)}, not {list(shape)}")
    if not result.isfinite().all():
        raise WrongOutput(f"{name} holds NaN or infinity")


def check_rows(name: str, result: Tensor, expected: Tensor, limit: float) -> float:
    """The relative error of the worst of all rows, along the last dimension."""
    result = result.double()
    check_form(name, result, expected.shape)
    error = float(((result - expected).norm(dim=-1) / expected.norm(dim=-1)).max())
    if not error <= limit:
        raise WrongOutput(f"a row of {name} has relative error {error:.2g}; the limit is {limit:.2g}")
    return error


def _sample_tokens(problem: Problem | PagedProblem) -> list[int]:
    """Tokens counted across the batch: some on the edges of sequences, where masks go wrong, and some anywhere."""
    generator = random.Random(0)
    total = problem.starts[-1]
    edges = [token for first, end in pairwise(problem.starts) for token in (first, end - 1)]
    on_edges = generator.sample(edges, min(len(edges), SAMPLED_TOKENS // 3))
    anywhere = generator.sample(range(total), min(total, SAMPLED_TOKENS - len(on_edges)))
    return sorted({0, total - 1, *on_edges, *anywhere})


def _attend(problem: Problem | PagedProblem, inputs: Any, token: int) -> Tensor:
    starts = problem.starts
    sequence = bisect.bisect_right(starts, token) - 1
    k, v = (x.double() for x in problem.seen_by(inputs, sequence, token - starts[sequence]))
    q = inputs.q.flatten(0, -3)[token].double().unflatten(0, (problem.kv_heads, -1))  # [Hkv, group, D]
    weights = (torch.einsum("hgd,jhd->hgj", q, k) / math.sqrt(problem.head_dim)).softmax(-1)
    return torch.einsum("hgj,jhd->hgd", weights, v).flatten(0, 1)
