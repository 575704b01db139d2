"""Every gradient of a problem in fp64. It shares no code with any candidate."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from headlong._bench.problems import Inputs, Problem
from headlong._bench.reference import ERROR_LIMITS, attend, check_rows, check_shape, pattern

QUERIES_AT_ONCE = 128  # their scores take 512 MB with 32 heads and 16k keys


class GradientReference:
    def __init__(self, problem: Problem, inputs: Inputs, dout: Tensor) -> None:
        """All the inputs' values, and `dout`'s, must be drawn from the standard normal distribution."""
        self._inputs = inputs[:3]
        q, k, v, dout = (x.flatten(0, -3) for x in (*self._inputs, dout))
        dq, dk, dv = (torch.zeros_like(x, dtype=torch.float64) for x in (q, k, v))
        query_squares, key_squares = dq.new_zeros(q.shape[:2]), dk.new_zeros(k.shape[:2])  # sums of squared weights
        for sequence, (first, end) in enumerate(pairwise(problem.starts)):
            for start in range(first, end, QUERIES_AT_ONCE):
                queries = slice(start, min(start + QUERIES_AT_ONCE, end))
                seen, visible = pattern(problem, sequence, range(start - first, queries.stop - first), q.device)
                keys = slice(first + seen.start, first + seen.stop)
                leaves = [x.double().requires_grad_() for x in (q[queries], k[keys], v[keys])]
                out, weights = attend(visible, *leaves)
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
            check_shape(name, gradient, like.shape)
            limit = ERROR_LIMITS[precision or like.dtype]
            worst = max(worst, check_rows(name, gradient.flatten(0, -3), expected, limit, sizes))
        return worst
