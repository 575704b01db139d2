"""Every gradient of a problem in fp64. It shares no code with any candidate."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from headlong._bench.problems import Inputs, Problem
from headlong._bench.reference import ERROR_LIMITS, WrongOutput, check_form

QUERIES_AT_ONCE = 128  # their scores take 512 MB with 32 heads and 16k keys


class GradientReference:
    def __init__(self, problem: Problem, inputs: Inputs, dout: Tensor) -> None:
        """All the inputs' values, and `dout`'s, must be drawn from the standard normal distribution."""
        self._inputs = inputs[:3]
        q, k, v, dout = (x.flatten(0, -3) for x in (*self._inputs, dout))
        dq, dk, dv = (torch.zeros_like(x, dtype=torch.float64) for x in (q, k, v))
        query_squares, key_squares = dq.new_zeros(q.shape[:2]), dk.new_zeros(k.shape[:2])  # sums of squared weights
        for first, end in pairwise(problem.starts):
            for start in range(first, end, QUERIES_AT_ONCE):
                queries = slice(start, min(start + QUERIES_AT_ONCE, end))
                keys, visible = _pattern(problem, queries, first, end, q.device)
                leaves = [x.double().requires_grad_() for x in (q[queries], k[keys], v[keys])]
                out, weights = _attend(visible, *leaves)
                parts = torch.autograd.grad(out, leaves, dout[queries].double())
                for total, rows, part in zip((dq, dk, dv), (queries, keys, keys), parts, strict=True):
                    total[rows] += part
                squares = weights.detach().square()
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
        """The relative error of the worst row of dq, dk and dv, where a row is one head of one token."""
        worst = 0.0
        for name, gradient, like, expected, sizes in zip(
            ("dq", "dk", "dv"), gradients, self._inputs, self._expected, self._sizes, strict=True
        ):
            check_form(name, gradient, like.shape)
            errors = (gradient.flatten(0, -3) - expected).norm(dim=-1) / sizes
            error = float(errors.max())
            if error > (limit := ERROR_LIMITS[precision or like.dtype]):
                token, head = divmod(int(errors.argmax()), errors.shape[1])
                raise WrongOutput(
                    f"{name} of token {token}, head {head} has relative error {error:.2g}; the limit is {limit:.2g}"
                )
            worst = max(worst, error)
        return worst


def _pattern(problem: Problem, queries: slice, first: int, end: int, device: torch.device) -> tuple[slice, Tensor]:
    """The keys that any of `queries` sees in the sequence from `first` to `end`, and which of them each one sees."""
    ranges = [problem.visible_keys(token - first, end - first) for token in range(queries.start, queries.stop)]
    low, high = ranges[0].start, ranges[-1].stop
    bounds = torch.tensor([(keys.start, keys.stop) for keys in ranges], device=device)
    positions = torch.arange(low, high, device=device)
    return slice(first + low, first + high), (bounds[:, :1] <= positions) & (positions < bounds[:, 1:])


def _attend(visible: Tensor, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """The output `[queries, H, D]` and the weights `[Hkv, group, queries, keys]`."""
    grouped = q.unflatten(1, (k.shape[1], -1)) / math.sqrt(q.shape[-1])
    weights = torch.einsum("ihgd,jhd->hgij", grouped, k).masked_fill(~visible, -math.inf).softmax(-1)
    return torch.einsum("hgij,jhd->ihgd", weights, v).flatten(1, 2), weights
