"""Attention and its gradients in fp64. It shares no code with any candidate."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from headlong._bench.candidates import Unavailable
from headlong._bench.problems import Inputs, PagedProblem, Problem

SCORES_AT_ONCE = 2**26  # 512 MB
QUERIES_AT_ONCE = 128  # for gradients; their scores take 512 MB with 32 heads and 16k keys
EVENLY_SAMPLED_TOKENS = 512

# The largest relative L2 error allowed in any one row. Rounding P and the output costs a 16-bit kernel
# about half an epsilon; these are two. In fp32 the sums' own rounding counts for more.
ERROR_LIMITS = {torch.bfloat16: 2.0**-6, torch.float16: 2.0**-9, torch.float32: 2.0**-16}
# P in E4M3 costs a row 2 to 3%, and the worst of a million rows about 5%.
ERROR_LIMITS |= {torch.float8_e4m3fn: 0.08, torch.float8_e5m2: 2.0**-3}


class WrongOutput(Exception):
    """A candidate's output is not attention."""


class Reference:
    def __init__(self, problem: Problem | PagedProblem, inputs: Any) -> None:
        """`inputs` are what `problem.draw` gave."""
        self._shape, self._dtype = inputs.q.shape, inputs.q.dtype
        q = inputs.q.flatten(0, -3)
        self._expected = torch.empty_like(q, dtype=torch.float64)  # [tokens, H, D]
        for sequence, (first, end) in enumerate(pairwise(problem.starts)):
            k, v = (x.double() for x in problem.keys_and_values(inputs, sequence))
            step = max(SCORES_AT_ONCE // (problem.heads * len(k)), 1)
            for start in range(first, end, step):
                tokens = slice(start, min(start + step, end))
                keys, visible = pattern(problem, sequence, range(start - first, tokens.stop - first), q.device)
                self._expected[tokens] = attend(visible, q[tokens].double(), k[keys], v[keys])[0]

    def check(self, out: Tensor, precision: torch.dtype | None = None, name: str = "the output") -> float:
        """Return the relative error of the worst row, where a row is one head of one token."""
        check_shape(name, out, self._shape)
        return check_rows(name, out.flatten(0, -3), self._expected, ERROR_LIMITS[precision or self._dtype])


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
        check_shape_and_finite("the output", out, self._shape)
        error = float((out.flatten(0, -3)[self._tokens].double() - self._expected).norm() / self._expected.norm())
        if not math.isfinite(error):
            raise Unavailable("the right output is all zeros, so there is no relative error")
        return error


def check_shape(name: str, result: Tensor, shape: torch.Size) -> None:
    if result.shape != shape:
        raise WrongOutput(f"{name} has shape {list(result.shape)}, not {list(shape)}")


def check_shape_and_finite(name: str, result: Tensor, shape: torch.Size) -> None:
    check_shape(name, result, shape)
    if not result.isfinite().all():
        raise WrongOutput(f"{name} holds NaN or infinity")


def check_rows(name: str, result: Tensor, expected: Tensor, limit: float, sizes: Tensor | None = None) -> float:
    """Return the worst L2 error along the last dimension, relative to the row's norm or to its entry in `sizes`."""
    result = result.double()
    check_shape(name, result, expected.shape)
    errors = (result - expected).norm(dim=-1) / (expected.norm(dim=-1) if sizes is None else sizes)
    error = float(errors.max())
    if not error <= limit:
        row = [int(index) for index in torch.unravel_index(errors.argmax(), errors.shape)]
        raise WrongOutput(f"{name} is off by {error:.2g} of the size of row {row}; the limit is {limit:.2g}")
    return error


def pattern(
    problem: Problem | PagedProblem, sequence: int, queries: range, device: torch.device
) -> tuple[slice, Tensor]:
    """Return the keys of a sequence that any of these queries of it sees, and which of them each one sees."""
    ranges = [problem.seen_by(sequence, query) for query in queries]
    low, high = ranges[0].start, ranges[-1].stop
    bounds = torch.tensor([(keys.start, keys.stop) for keys in ranges], device=device)
    positions = torch.arange(low, high, device=device)
    return slice(low, high), (bounds[:, :1] <= positions) & (positions < bounds[:, 1:])


def attend(visible: Tensor, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Return the output `[queries, H, D]` and P `[Hkv, group, queries, keys]`."""
    grouped = q.unflatten(1, (k.shape[1], -1)) / math.sqrt(q.shape[-1])
    p = torch.einsum("ihgd,jhd->hgij", grouped, k).masked_fill(~visible, -math.inf).softmax(-1)
    return torch.einsum("hgij,jhd->ihgd", p, v).flatten(1, 2), p


class GradientReference:
    def __init__(self, problem: Problem, inputs: Inputs, dout: Tensor) -> None:
        """All the inputs' values, and `dout`'s, must be drawn from the standard normal distribution."""
        self._inputs = inputs[:3]
        q, k, v, dout = (x.flatten(0, -3) for x in (*self._inputs, dout))
        dq, dk, dv = (torch.zeros_like(x, dtype=torch.float64) for x in (q, k, v))
        query_squares, key_squares = dq.new_zeros(q.shape[:2]), dk.new_zeros(k.shape[:2])  # sums of squares of P
        for sequence, (first, end) in enumerate(pairwise(problem.starts)):
            for start in range(first, end, QUERIES_AT_ONCE):
                queries = slice(start, min(start + QUERIES_AT_ONCE, end))
                seen, visible = pattern(problem, sequence, range(start - first, queries.stop - first), q.device)
                keys = slice(first + seen.start, first + seen.stop)
                leaves = [x.double().requires_grad_() for x in (q[queries], k[keys], v[keys])]
                out, p = attend(visible, *leaves)
                parts = torch.autograd.grad(out, leaves, dout[queries].double())
                for total, rows, part in zip((dq, dk, dv), (queries, keys, keys), parts, strict=True):
                    total[rows] += part
                squares = p.detach().square()
                query_squares[queries] = squares.sum(-1).flatten(0, 1).T
                key_squares[keys] += squares.sum((1, 2)).T

        # A row's terms can cancel, to exactly 0 in a first query's dq, but their rounding errors do not. So an error
        # counts against no less than the norm that random inputs give a row on average.
        self._expected = dq, dk, dv
        self._sizes = [
            torch.maximum(gradient.norm(dim=-1), (problem.head_dim * squares).sqrt())
            for gradient, squares in zip(self._expected, (query_squares, key_squares, key_squares), strict=True)
        ]

    def check(self, gradients: Sequence[Tensor], precision: torch.dtype | None = None) -> float:
        """Return the relative error of the worst row of dq, dk and dv, where a row is one head of one token."""
        worst = 0.0
        for name, gradient, like, expected, sizes in zip(
            ("dq", "dk", "dv"), gradients, self._inputs, self._expected, self._sizes, strict=True
        ):
            check_shape(name, gradient, like.shape)
            limit = ERROR_LIMITS[precision or like.dtype]
            worst = max(worst, check_rows(name, gradient.flatten(0, -3), expected, limit, sizes))
        return worst
