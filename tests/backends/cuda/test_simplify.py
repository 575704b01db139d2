"""Strength reduction keeps a function's value and derivatives."""

import pytest
import torch

from headlong._backends.cuda.simplify import is_additive, simplify
from headlong._backends.torch.functions import Indices, evaluate
from headlong._core.functions.derivatives import differentiate
from headlong._core.functions.graph import SCORE
from headlong._core.functions.lowering import lower
from tests.core.test_functions import INDICES, SHAPE, traced
from tests.expressions import ROOTS, Expression
from tests.inputs import randn

QK = randn(*SHAPE, dtype=torch.float64)


def outputs(graph):
    return [graph.result, graph.derivative, *(each for pair in graph.partials for each in pair)]


def assert_same(function, scale, dtype=torch.float64):
    text, call = traced(function, dtype=dtype)
    graph, qk = differentiate(lower(text), 255), QK.to(dtype)
    simple = simplify(graph, scale)
    found = evaluate(simple, outputs(simple), call, Indices(*INDICES), qk)
    expected = evaluate(graph, outputs(graph), call, Indices(*INDICES), qk * scale)
    for ours, right in zip(found, expected, strict=True):
        torch.testing.assert_close(ours.expand(SHAPE), right.expand(SHAPE), rtol=1e-5, atol=1e-5, equal_nan=True)
    return simple


def test_random_functions():
    for seed in range(3 * ROOTS["score_mod"]):
        assert_same(Expression(seed, "score_mod", dtype=torch.float64).function, 0.25)


@pytest.mark.parametrize("scale", [0.0, 1.0, -0.3, 1e-30])
def test_products_that_fp32_would_not_hold_stay_apart(scale):
    assert_same(lambda s, b, h, i, j: s * 1e-30 * 1e-30 * 1e30 * 1e30 + (s * 0) * 1e30 * 1e30, scale, torch.float32)


def test_a_softcap_takes_two_products_and_one_more_for_its_derivative():
    graph = assert_same(lambda s, *_: 7 * torch.tanh(s / 7), 0.3)
    ops = [graph.nodes[index].op for index in sorted(graph.readers(SCORE) & set(graph.needed(outputs(graph))))]
    assert sorted(ops) == ["mul", "mul", "mul", "score", "sub", "tanh"]


def test_a_distance_is_a_float_before_its_size_is_taken():
    graph = assert_same(lambda s, b, h, i, j: s - 0.1 * (j.long() - i).abs(), 0.3)
    assert [graph.nodes[index].kind for index in graph.needed([graph.result]) if graph.nodes[index].op == "abs"] == [
        "float"
    ]


@pytest.mark.parametrize(
    ("function", "additive"),
    [
        (lambda s, b, h, i, j: i / 2 + s - h, True),
        (lambda s, b, h, i, j: h - s, False),
        (lambda s, b, h, i, j: s + s.floor(), False),
        (lambda s, b, h, i, j: s.where(i > j, -1e4) + h, False),
        (lambda s, b, h, i, j: i / 2 + j, False),
    ],
)
def test_which_functions_only_add_to_the_score(function, additive):
    assert is_additive(lower(traced(function)[0])) == additive
