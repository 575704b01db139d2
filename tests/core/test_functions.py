"""Tracing and lowering a `score_mod` or `mask_mod`, against eager PyTorch."""

import math
import re
from types import SimpleNamespace

import pytest
import torch

from headlong._backends.torch.functions import Indices, chain_rule, evaluate
from headlong._core.flex import Captured
from headlong._core.functions.derivatives import differentiate
from headlong._core.functions.lowering import lower
from headlong._core.functions.operators import OPERATORS
from headlong._core.functions.tracing import trace
from tests.expressions import HEADS, LEARNED, ROOTS, Expression, indices
from tests.inputs import randn

CPU, SHAPE = torch.device("cpu"), (2, HEADS, 13, 17)
INDICES = indices(*SHAPE)


def traced(function, kind="score_mod", dtype=torch.float64):
    captured = []
    text = trace(kind, function, dtype, CPU, captured)
    return text, SimpleNamespace(q=torch.empty(0, dtype=dtype), device=CPU, captured=Captured(*captured))


def run(function, scores=None, dtype=torch.float64):
    text, call = traced(function, "mask_mod" if scores is None else "score_mod", dtype)
    return evaluate(lower(text), [lower(text).result], call, Indices(*INDICES), scores)[0].expand(SHAPE)


def test_random_masks():
    for seed in range(6 * ROOTS["mask_mod"]):
        drawn = Expression(seed, "mask_mod")
        assert torch.equal(run(drawn.function), drawn.function(*INDICES).expand(SHAPE)), drawn.source


def test_random_scores_and_their_derivatives():
    scores, upstream = (randn(*SHAPE, dtype=torch.float64, seed=seed) for seed in (0, 1))
    for seed in range(6 * ROOTS["score_mod"]):
        drawn = Expression(seed, "score_mod", dtype=torch.float64)
        leaves = [scores.clone().requires_grad_(), *(drawn.tensors[name].requires_grad_() for name in LEARNED)]
        expected = drawn.function(leaves[0], *(index.expand(SHAPE) for index in INDICES))
        gradients = torch.autograd.grad(expected, leaves, upstream, materialize_grads=True)
        close = {"rtol": 1e-5, "atol": 1e-5, "msg": lambda text, drawn=drawn: f"{drawn.source}\n{text}"}
        with torch.no_grad():  # PyTorch divides integers in fp32, hence the tolerance
            torch.testing.assert_close(run(drawn.function, scores), expected, **close)
            text, call = traced(drawn.function)
            sums = {
                number: torch.zeros(x.numel(), dtype=torch.float64) for number, x in enumerate(call.captured.tensors())
            }
            ds = chain_rule(differentiate(lower(text), 255), call, Indices(*INDICES), scores, upstream.clone(), sums)
        torch.testing.assert_close(ds, gradients[0], **close)
        for leaf, gradient in zip(leaves[1:], gradients[1:], strict=True):
            found = [sums[number] for number, tensor in enumerate(call.captured) if tensor is leaf]
            torch.testing.assert_close(
                sum(found, torch.zeros_like(leaf).flatten()), gradient.flatten(), **close | {"atol": 1e-3}
            )


def test_the_random_functions_reach_every_operator():
    texts = [traced(Expression(seed, kind).function, kind)[0] for kind in ROOTS for seed in range(ROOTS[kind])]
    assert {line.split()[0] for text in texts for line in text.splitlines()} >= OPERATORS.keys()


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("kind", ROOTS)
def test_dynamo_traces_the_same_function(kind):
    for seed in range(0, ROOTS[kind], 4):
        drawn = Expression(seed, kind)

        def text_and_tensors(x, function=drawn.function):
            captured = []
            return trace(kind, function, torch.float64, CPU, captured), captured, x + 1

        torch.compiler.reset()
        text, tensors, _ = torch.compile(text_and_tensors, fullgraph=True, backend="eager")(torch.ones(1))
        call = SimpleNamespace(q=torch.empty(0, dtype=torch.float64), device=CPU, captured=Captured(*tensors))
        scores = randn(*SHAPE, dtype=torch.float64) if kind == "score_mod" else None
        (found,) = evaluate(lower(text), [lower(text).result], call, Indices(*INDICES), scores)
        assert torch.equal(found.expand(SHAPE), run(drawn.function, scores)), drawn.source


@pytest.mark.usefixtures("fresh_compiler")
def test_dynamo_traces_pythons_abs():
    def text(x):
        return trace("mask_mod", lambda b, h, i, j: abs(abs(i - j)) < abs(h), torch.float64, CPU, []), x + 1

    graph = lower(torch.compile(text, fullgraph=True, backend="eager")(torch.ones(1))[0])
    (found,) = evaluate(graph, [graph.result], traced(lambda s, *_: s)[1], Indices(*INDICES))
    assert torch.equal(found, (INDICES[2] - INDICES[3]).abs() < INDICES[1])


def test_an_operator_in_place_changes_every_name_of_its_tensor():
    def function(s, b, h, i, j):
        alias, step = s, i - j
        s += step
        step //= 2
        s.mul_(step).clamp_(max=3)
        return alias

    scores = randn(*SHAPE, dtype=torch.float64)
    assert torch.equal(run(function, scores), function(scores.clone(), *INDICES))


def test_a_tensor_made_on_the_scores_device_is_captured():
    def function(s, b, h, i, j):
        slopes = torch.arange(HEADS, device=s.device).to(h.device, s.dtype)
        return torch.where(i >= j, s * slopes[h], torch.tensor(-math.inf, device=s.device))

    scores = randn(*SHAPE, dtype=torch.float64)
    assert torch.equal(run(function, scores), function(scores, *INDICES))


def test_an_index_out_of_range_reads_the_last_element():
    values = torch.tensor([1.0, 2.0, 3.0])
    found = run(lambda s, b, h, i, j: values[j - 8], randn(*SHAPE))
    assert found[0, 0, 0].tolist() == [3] * 5 + [1, 2, 3] * 2 + [3] * 6


def test_a_tensor_may_be_indexed_in_steps():
    table, scores = randn(HEADS, 2, 17, dtype=torch.float64), randn(*SHAPE)
    found = run(lambda s, b, h, i, j: table[h][b][j] + table[0][b, j] + table[h, 1][-1], scores)
    b, h, _, j = INDICES
    assert torch.equal(found, (table[h, b, j] + table[0, b, j] + table[h, 1, -1]).expand(SHAPE))


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("compiled", [False, True])
def test_other_ways_to_read_a_tensor(compiled):
    places, slopes, scores = (randn(*shape, dtype=torch.float64) for shape in ((17, 2), (HEADS, 1, 1), SHAPE))
    embedding = torch.nn.Embedding(17, HEADS, dtype=torch.float64).requires_grad_(False)

    def function(s, b, h, i, j):
        return places[i][..., 1] * slopes[h].squeeze() + embedding(j)[h] + s.new_tensor(0.25)

    def text_and_tensors(x):
        captured = []
        return trace("score_mod", function, torch.float64, CPU, captured), captured, x + 1

    tracer = torch.compile(text_and_tensors, fullgraph=True, backend="eager") if compiled else text_and_tensors
    text, tensors, _ = tracer(scores)
    call = SimpleNamespace(q=scores, device=CPU, captured=Captured(*tensors))
    (found,) = evaluate(lower(text), [lower(text).result], call, Indices(*INDICES), scores)
    _, h, i, j = INDICES
    expected = places[i, 1] * slopes[h, 0, 0] + embedding.weight[j, h] + 0.25
    torch.testing.assert_close(found.expand(SHAPE), expected.expand(SHAPE))


PLACES = torch.arange(17) * 0.1
NARROW = PLACES.bfloat16()
WIDE = PLACES.double() + 1.7e9
ON_AN_EDGE = {
    "fp32": lambda b, h, i, j: ((PLACES[i] - PLACES[j]).abs() <= 0.5) ^ (j * 0.1 <= i * 0.3),
    "bf16": lambda b, h, i, j: (NARROW[j] <= 0.3) ^ (NARROW[i] * 3 < NARROW[j]) ^ (NARROW[i] + 256 >= j + 250),
    "floor_divide": lambda b, h, i, j: (i // 1.6 == j // 1.6) ^ (-i // 0.2 < -5 * i),
    "remainder": lambda b, h, i, j: (
        (j % 0.2 < 0.1) ^ (i % math.inf < 3) ^ (i % -0.3 > -0.1) ^ (torch.fmod(-j, 0.1) < -0.05)
    ),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("name", ON_AN_EDGE)
def test_a_mask_has_pytorchs_roundings(name, dtype):
    assert torch.equal(run(ON_AN_EDGE[name], dtype=dtype), ON_AN_EDGE[name](*INDICES).expand(SHAPE))


@pytest.mark.parametrize("function", [lambda b, h, i, j: WIDE[i] >= WIDE[j], lambda b, h, i, j: i.double() + 2e9 > j])
def test_fp64_is_refused_where_it_would_be_rounded(function):
    with pytest.raises(NotImplementedError, match="float64 with q in another dtype"):
        run(function, dtype=torch.float32)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("function", [torch.log1p, torch.expm1, lambda x: torch.nn.functional.softplus(x - 20)])
def test_small_values_keep_their_digits(function, dtype):
    scores = (randn(*SHAPE).tanh() * torch.logspace(-8, 0, SHAPE[3]) / 2).to(dtype)
    found = run(lambda s, *_: function(s), scores, dtype)
    torch.testing.assert_close(found, function(scores), rtol=32 * torch.finfo(dtype).eps, atol=0)


@pytest.mark.parametrize(
    "function",
    [
        lambda s, b, h, i, j: (s * (i > 5)) ** (j % 3) + (s - s.detach()) ** (j % 3),
        lambda s, b, h, i, j: s % (s.abs() / 3.3 + 0.1) + torch.fmod(7 * s, s.exp()),
        lambda s, b, h, i, j: s * torch.clamp(input=s, min=0.1).where(condition=i > j, other=torch.tanh(input=s)),
    ],
    ids=["power_of_zero", "remainders", "keywords"],
)
def test_derivatives_that_are_easy_to_miss(function):
    scores = randn(*SHAPE, dtype=torch.float64).requires_grad_()
    (expected,) = torch.autograd.grad(function(scores, *INDICES).sum(), scores)
    text, call = traced(function)
    found = chain_rule(
        differentiate(lower(text)), call, Indices(*INDICES), scores.detach(), torch.ones_like(scores), {}
    )
    torch.testing.assert_close(found, expected)


def test_a_cast_that_changes_nothing_is_no_copy_and_new_tensor_detaches():
    assert run(lambda s, *_: (s.double().mul_(2), s)[1], torch.ones(SHAPE)).eq(2).all()
    text, call = traced(lambda s, *_: s + s.new_tensor(s))
    assert chain_rule(differentiate(lower(text)), call, Indices(*INDICES), *torch.ones(2, *SHAPE), {}).eq(1).all()


def test_a_division_by_zero_does_not_trap():
    assert run(lambda b, h, i, j: (i * 0 - 2**31) // (j - 1) % (j - 2) * 0 == 0).all()


def test_numbers_are_arguments_but_divisors_are_not():
    def structure(cap, width, block):
        text, _ = traced(lambda s, b, h, i, j: torch.where((i - j) // block < width, cap * torch.tanh(s / cap), 0.0))
        return lower(text).without_numbers()[0]

    assert structure(50.0, 4, 8) == structure(30.0, 9, 8) != structure(50.0, 4, 16)


TABLE = torch.zeros(4, 9)
MANY = [torch.zeros(2) for _ in range(9)]


def _long(s, b, h, i, j):
    for _ in range(600):
        s = s + 1
    return s


@pytest.mark.parametrize(
    ("function", "kind", "message"),
    [
        (lambda s, b, h, i, j: torch.lgamma(s), NotImplementedError, "score_mod uses lgamma"),
        (lambda s, b, h, i, j: torch.rand_like(s), NotImplementedError, "uses rand_like"),
        (lambda s, b, h, i, j: s.sum(), NotImplementedError, "uses sum"),
        (lambda s, b, h, i, j: s.max(), NotImplementedError, "uses maximum with 1 operands"),
        (lambda s, b, h, i, j: s.max(0), NotImplementedError, "uses maximum along a dimension"),
        (lambda s, b, h, i, j: torch.add(s, i, alpha=2), NotImplementedError, "uses add with alpha"),
        (lambda s, b, h, i, j: s.round(decimals=1), NotImplementedError, "uses round with decimals"),
        (lambda s, b, h, i, j: s + TABLE[:, i], NotImplementedError, "uses a slice"),
        (lambda s, b, h, i, j: torch.nn.functional.embedding(h, TABLE, 0)[j], NotImplementedError, "uses embedding"),
        (lambda s, b, h, i, j: s + TABLE[h], NotImplementedError, "uses a row of shape [9] in add"),
        (lambda s, b, h, i, j: s + TABLE, NotImplementedError, "uses a whole tensor of shape [4, 9] in add"),
        (lambda s, b, h, i, j: TABLE.add_(s), NotImplementedError, "add_ on a tensor that it captures"),
        (lambda s, b, h, i, j: s.to(torch.complex64), NotImplementedError, "uses torch.complex64"),
        (lambda s, b, h, i, j: s if i > j else -s, TypeError, "asks for the value of a score or an index"),
        (lambda s, b, h, i, j: s + math.log(i), TypeError, "asks for the value"),
        (lambda s, b, h, i, j: s + [1, 2][h], TypeError, "asks for the value"),
        (lambda s, b, h, i, j: s & 1, TypeError, "applies bitwise_and to torch.float64"),
        (lambda s, b, h, i, j: TABLE[h, s], TypeError, "has an index that is not torch.int32 or torch.int64"),
        (lambda s, b, h, i, j: torch.where(i, s, s), TypeError, "a condition that is not torch.bool"),
        (lambda s, b, h, i, j: "s); evil(", TypeError, "has type str; it must be a tensor or a number"),
        (lambda s, b, h, i, j: TABLE[h, i, j], IndexError, "too many indices"),
        (lambda s, b, h, i, j: s.data, ValueError, "a tensor that score_mod captures is on meta"),
        (lambda s, b, h, i, j: TABLE[0, :0][i], ValueError, "has shape [0]"),
        (lambda s, b, h, i, j: sum(each[b] for each in MANY), ValueError, "captures too many tensors"),
        (_long, ValueError, "has too many operators"),
        ("s", TypeError, "score_mod has type str; it must be a function"),
    ],
)
def test_refusals(function, kind, message):
    with pytest.raises(kind, match=re.escape(message)):
        traced(function)


def test_a_mask_must_be_boolean():
    with pytest.raises(TypeError, match=re.escape("mask_mod gives torch.int32; it must give torch.bool")):
        traced(lambda b, h, i, j: i - j, "mask_mod")


@pytest.mark.parametrize("line", ["evil() torch.float32 %0", "add float %0 1", "add torch.float32 %0 'evil()'"])
def test_only_known_operators_and_numbers_are_read(line):
    with pytest.raises((KeyError, ValueError)):
        lower(line)
