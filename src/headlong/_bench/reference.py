"""Attention and its gradients in fp64. It shares no code with any candidate."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from headlong._bench.candidates import Unavailable
from headlong._bench.problems import LATENT_DIM, Inputs, PagedProblem, Problem, SparseInputs, SparseProblem

SCORES_AT_ONCE = 2**26  # 512 MB
QUERIES_AT_ONCE = 128  # for gradients; their scores take 512 MB with 32 heads and 16k keys
EVENLY_SAMPLED_TOKENS = 512
SAMPLED_QUERIES = 16  # of each sequence, roughly
SAMPLED_SPARSE_TOKENS = 64  # roughly
SPARSE_TOKENS_AT_ONCE = 8  # their keys take 75 MB with a top-k of 2048

# The largest relative L2 error allowed in any one row. Rounding P and the output costs a 16-bit kernel
# about half an epsilon; these are two. In fp32 the sums' own rounding counts for more.
ERROR_LIMITS = {torch.bfloat16: 2.0**-6, torch.float16: 2.0**-9, torch.float32: 2.0**-16}
# P in E4M3 costs a row 2 to 3%, and the worst of a million rows about 5%.
ERROR_LIMITS |= {torch.float8_e4m3fn: 0.08, torch.float8_e5m2: 2.0**-3}
# With dropout, how far the part of a result along its mean, and the size of the rest, may be from fp64's.
MEAN_LIMIT, SPREAD_LIMIT = 0.02, 0.1


class WrongOutput(Exception):
    """A candidate's output is not attention."""


class Reference:
    def __init__(self, problem: Problem | PagedProblem, inputs: Any, sampled: bool = False) -> None:
        """`inputs` are what `problem.draw` gave. If `sampled`, most queries of a long sequence need only be finite."""
        q, starts, attention = inputs.q.flatten(0, -3), problem.starts, _Attention(problem, inputs.q)
        parts, tokens = [], []
        for sequences in _batches(problem):
            k, v = (x.double() for x in problem.keys_and_values(inputs, sequences))
            own = q[starts[sequences.start] : starts[sequences.stop]].unflatten(0, (len(sequences), -1))
            queries: Sequence[int] = range(count := own.shape[1])
            if sampled:  # an odd step, so that they fall all over a kernel's tiles
                queries = sorted({*range(0, count, count // SAMPLED_QUERIES | 1), count - 1})
                tokens += [starts[sequence] + query for sequence in sequences for query in queries]
            step, outs = max(SCORES_AT_ONCE // (problem.heads * k.shape[:2].numel()), 1), []
            for start in range(0, len(queries), step):
                chosen = list(queries[start : start + step])
                keys = attention.keys(sequences, chosen)
                outs.append(attention(sequences, chosen, own[:, chosen].double(), k[:, keys], v[:, keys])[0])
            parts.append(torch.cat(outs, 1).flatten(0, 1))
        self.expected = {"the output": torch.cat(parts)}  # [tokens, H, Dv]
        self._shape, self._dtype = (*inputs.q.shape[:-1], parts[0].shape[-1]), q.dtype
        self._tokens = torch.tensor(tokens, device=q.device) if sampled else None

    def check(self, out: Tensor, precision: torch.dtype | None = None, name: str = "the output") -> float:
        """Return the relative error of the worst row, where a row is one head of one token."""
        check_shape(name, out, self._shape)
        rows = out.flatten(0, -3)
        if self._tokens is not None:
            check_shape_and_finite(name, out, self._shape)
            name, rows = f"the sample of {name}", rows[self._tokens]
        return check_rows(name, rows, self.expected["the output"], ERROR_LIMITS[precision or self._dtype])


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


def check_shape(name: str, result: Tensor, shape: tuple[int, ...]) -> None:
    if result.shape != shape:
        raise WrongOutput(f"{name} has shape {list(result.shape)}, not {list(shape)}")


def check_shape_and_finite(name: str, result: Tensor, shape: tuple[int, ...]) -> None:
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


def _batches(problem: Problem | PagedProblem) -> Iterator[range]:
    """Yield the sequences to compute at once. Thousands of short ones would take long one by one."""
    count, step = len(problem.lengths), 1
    if isinstance(problem, Problem) and not problem.packed:
        longest = max(problem.lengths[0], problem.keys or 0, problem.head_dim)
        step = max(SCORES_AT_ONCE // (problem.heads * longest**2), 1)
    return (range(first, min(first + step, count)) for first in range(0, count, step))


class _Attention:
    """A problem's attention, for some queries, in rising order, of sequences that are alike."""

    def __init__(self, problem: Problem | PagedProblem, q: Tensor) -> None:
        self._pattern = None
        if isinstance(problem, Problem):  # the form in which a candidate gets an option makes no difference here
            self._pattern, problem = problem.pattern, problem._replace(pattern=None, as_score_mod=False)
        self._problem, self._options = problem, problem.options(q)
        self._generator = torch.Generator(q.device).manual_seed(5)

    def keys(self, sequences: range, queries: Sequence[int]) -> slice:
        """Return the keys that any of the queries sees."""
        first, last = (self._problem.seen_by(sequences.start, query) for query in (queries[0], queries[-1]))
        return slice(first.start, last.stop)

    def __call__(self, sequences: range, queries: list[int], q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Given those keys alone, return the output `[B, queries, H, Dv]` and P `[B, Hkv, group, queries, keys]`."""
        problem, options, keys = self._problem, self._options, self.keys(sequences, queries)
        ranges = [problem.seen_by(sequences.start, query) for query in queries]
        bounds = torch.tensor([(seen.start, seen.stop) for seen in ranges], device=q.device)
        positions = torch.arange(keys.start, keys.stop, device=q.device)
        visible = (bounds[:, :1] <= positions) & (positions < bounds[:, 1:])
        if self._pattern:
            visible &= self._pattern.sees(positions.new_tensor(queries)[:, None], positions)
        if "mask" in options:
            visible &= options["mask"][0, 0, :, keys]
        if "draft_mask" in options:
            drafts = queries[-1] + 1
            visible[:, -drafts:] &= options["draft_mask"][sequences.start, queries, :drafts]

        groups = k.shape[2], -1
        scores = torch.einsum("bihgd,bjhd->bhgij", q.unflatten(2, groups) / math.sqrt(q.shape[-1]), k)
        if "softcap" in options:
            scores = options["softcap"] * (scores / options["softcap"]).tanh()
        if "alibi_slopes" in options:
            distances = (positions.new_tensor(queries)[:, None] - positions).abs()
            scores = scores - options["alibi_slopes"].double().view(*groups, 1, 1) * distances
        if "bias" in options:
            scores = scores + options["bias"][:, :, queries, keys].unflatten(1, groups)
        p = scores.masked_fill(~visible, -math.inf).softmax(-1)
        if "dropout_p" in options:
            kept = 1 - options["dropout_p"]
            p = p * torch.empty_like(p).bernoulli_(kept, generator=self._generator) / kept
        return torch.einsum("bhgij,bjhd->bihgd", p, v).flatten(2, 3), p


class GradientReference:
    def __init__(self, problem: Problem, inputs: Inputs, dout: Tensor) -> None:
        """All the inputs' values, and `dout`'s, must be drawn from the standard normal distribution."""
        self._inputs, starts, attention = inputs[:3], problem.starts, _Attention(problem, inputs.q)
        dq, dk, dv = (x.new_zeros(x.shape, dtype=torch.float64) for x in self._inputs)
        q_squares, k_squares = (x.new_zeros(*x.shape[:-1], 1) for x in (dq, dk))  # sums of squares of P
        gradients, squares = Inputs(dq, dk, dv, None), Inputs(q_squares, k_squares, k_squares, None)
        for sequences in _batches(problem):
            tokens = slice(starts[sequences.start], starts[sequences.stop])
            q, dq, own_dout, q_squares = (
                x.flatten(0, -3)[tokens].unflatten(0, (len(sequences), -1))
                for x in (inputs.q, gradients.q, dout, squares.q)
            )
            (k, v), (dk, dv), (k_squares, _) = (
                problem.keys_and_values(each, sequences) for each in (inputs, gradients, squares)
            )
            for start in range(0, q.shape[1], QUERIES_AT_ONCE):
                queries = slice(start, start + QUERIES_AT_ONCE)
                keys = attention.keys(sequences, chosen := list(range(q.shape[1])[queries]))
                leaves = [x.double().requires_grad_() for x in (q[:, queries], k[:, keys], v[:, keys])]
                out, p = attention(sequences, chosen, *leaves)
                parts = torch.autograd.grad(out, leaves, own_dout[:, queries].double())
                for total, rows, part in zip((dq, dk, dv), (queries, keys, keys), parts, strict=True):
                    total[:, rows] += part
                p = p.detach().square()
                q_squares[:, queries, :, 0] = p.sum(-1).flatten(1, 2).mT
                k_squares[:, keys, :, 0] += p.sum((2, 3)).mT

        # A row's terms can cancel, to exactly 0 in a first query's dq, but their rounding errors do not. So an error
        # counts against no less than the norm that random inputs give a row on average. A hidden key's rows must be 0.
        self.expected = {f"d{name}": x.flatten(0, -3) for name, x in zip("qkv", gradients[:3], strict=True)}
        self._sizes = [
            gradient.norm(dim=-1).maximum((dout.shape[-1] * sums.flatten(0, -3)[..., 0]).sqrt()).clamp(min=1e-300)
            for gradient, sums in zip(self.expected.values(), squares[:3], strict=True)
        ]

    def check(self, gradients: Sequence[Tensor], precision: torch.dtype | None = None) -> float:
        """Return the relative error of the worst row of dq, dk and dv, where a row is one head of one token."""
        worst = 0.0
        for (name, expected), gradient, like, sizes in zip(
            self.expected.items(), gradients, self._inputs, self._sizes, strict=True
        ):
            check_shape(name, gradient, like.shape)
            limit = ERROR_LIMITS[precision or like.dtype]
            worst = max(worst, check_rows(name, gradient.flatten(0, -3), expected, limit, sizes))
        return worst


class DropoutReference:
    """Each candidate drops other weights, so only a result's statistics are known.

    Its mean is the result without dropout, and it lies about as far from that as an fp64 result with dropout does.
    """

    def __init__(self, problem: Problem, build: Callable[[Problem], Reference | GradientReference]) -> None:
        self._means, dropped = build(problem._replace(dropout_p=0.0)).expected, build(problem).expected
        self._spreads = {name: (dropped[name] - mean).norm() for name, mean in self._means.items()}

    def check(self, results: Tensor | Sequence[Tensor], precision: torch.dtype | None = None) -> float:
        """Return the worst relative error along the mean."""
        worst, tensors = 0.0, [results] if isinstance(results, Tensor) else results
        for (name, mean), tensor in zip(self._means.items(), tensors, strict=True):
            check_shape(name, rows := tensor.flatten(0, -3), mean.shape)
            noise = rows.double() - mean
            error = abs(float((noise * mean).sum() / mean.square().sum()))
            spread = float(noise.norm() / self._spreads[name])
            if not (error <= MEAN_LIMIT and abs(spread - 1) <= SPREAD_LIMIT):
                raise WrongOutput(f"{name} is off by {error:.2g} of its mean, and has {spread:.2g} times the spread")
            worst = max(worst, error)
        return worst


class SparseReference:
    """Compares a sample of the tokens, and the others need only be finite. With `dout` it checks dq and all of dk."""

    def __init__(self, problem: SparseProblem, inputs: SparseInputs, dout: Tensor | None = None) -> None:
        tokens = torch.arange(problem.tokens, device=inputs.q.device)
        # An odd step, so that the tokens fall all over a kernel's tiles.
        self._sampled = (tokens % (problem.tokens // SAMPLED_SPARSE_TOKENS | 1) == 0) | (tokens == problem.tokens - 1)
        self._dk = None if dout is None else torch.zeros_like(inputs.caches[0], dtype=torch.float64)
        self._dtype, parts = inputs.q.dtype, []
        for chosen in (tokens[self._sampled] if dout is None else tokens).split(SPARSE_TOKENS_AT_ONCE):
            q, k = (
                x.requires_grad_(dout is not None) for x in (inputs.q[chosen].double(), problem.rows(inputs, chosen))
            )
            result = (q @ k.mT / math.sqrt(q.shape[-1])).softmax(-1) @ k[..., :LATENT_DIM]
            if dout is not None and self._dk is not None:
                result, dk = torch.autograd.grad(result, (q, k), dout[chosen].double())
                self._dk[:, 0].index_add_(0, inputs.indices[chosen].flatten(), dk.flatten(0, 1))
            parts.append(result[self._sampled[chosen]])
        self._expected = torch.cat(parts)  # of the output, or of dq

    def check(self, results: Any, precision: torch.dtype | None = None) -> float:
        """Return the relative error of the worst row of the output, or of `(dq, dk)`. Unnamed keys' dk must be 0."""
        limit = ERROR_LIMITS[precision or self._dtype]
        name, rows = ("the output", results) if self._dk is None else ("dq", results[0])
        check_shape_and_finite(name, rows, (len(self._sampled), *self._expected.shape[1:]))
        error = check_rows(f"the sample of {name}", rows[self._sampled], self._expected, limit)
        if self._dk is None:
            return error
        return max(error, check_rows("dk", results[1], self._dk, limit, self._dk.norm(dim=-1).clamp(min=1e-300)))
