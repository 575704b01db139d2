"""The models suite's rows of masks and score functions."""

import sys
import types

import pytest
import torch
from torch.nn.attention import flex_attention as flex

import headlong
from headlong._bench import backward, candidates, forward, models, patterns
from headlong._bench.problems import Problem
from headlong._bench.reference import GradientReference, Reference
from headlong._bench.results import Settings
from tests import oracle
from tests.bench.test_checks import CPU
from tests.inputs import randn

pytestmark = pytest.mark.usefixtures("one_thread")

ON_CPU, FULL = Settings(CPU, torch.float32, 1), Problem((48,) * 2, 4, 2, 32, causal=False)
TABLES = {table.name: table for table in models.tables(ON_CPU) if table.name.startswith(("mask-", "builtin-"))}
PICTURES = [
    (patterns.CAUSAL, "#... ##.. ###. ####"),
    (patterns.prefix_lm(2), "##.. ##.. ###. ####"),
    (patterns.shared_prompt(2, 2), "#..... ##.... ###... ####.. ##..#. ##..##"),
    (patterns.block_diffusion(4, 2), "##...... ##...... ..####.. ..####.. ....##.. ....##.. ....#### ....####"),
    (patterns.neighbourhood(3, 1), "##.##. ###### .##.## ##.##. ###### .##.##"),
]


@pytest.mark.parametrize(("pattern", "picture"), PICTURES)
def test_each_form_gives_the_same_mask(pattern, picture):
    expected = torch.tensor([[mark == "#" for mark in row] for row in picture.split()])
    zeros, identity = torch.zeros(1, length := len(expected), 1, 8), torch.eye(length)[None, :, None]
    for form in ("dense", "blocks", "ranges")[: 3 if pattern.ranges else 2]:
        weights = headlong.attention(zeros, zeros, identity, **pattern.options(form, length, CPU))
        assert torch.equal(weights[0, :, 0] > 0, expected), form


@pytest.mark.parametrize("changes", [{"pattern": patterns.block_diffusion(24, 4)}, {"alibi": True, "causal": True}])
def test_the_references_agree_with_the_oracle(changes, monkeypatch):
    monkeypatch.setattr("headlong._bench.reference.SCORES_AT_ONCE", 5000)
    monkeypatch.setattr("headlong._bench.reference.QUERIES_AT_ONCE", 32)
    problem = FULL._replace(**changes, form="dense")
    inputs = problem.draw(CPU, torch.float32)
    options = {"causal": problem.causal, **problem.options(inputs.q)}
    out = oracle.attention(*inputs, **options)[0]
    assert Reference(problem, inputs).check(out) < 1e-12
    gradients = oracle.gradients(dout := randn(*out.shape), *inputs, **options)
    assert GradientReference(problem, inputs, dout).check([gradients[name] for name in "qkv"]) < 1e-12


@pytest.mark.parametrize("name", TABLES)
def test_every_row_is_right(name):
    table = TABLES[name]
    for measure in table.rows.values():
        assert [result.status for result in measure(table.candidates).values()] == ["ok", "ok"]


@pytest.mark.parametrize("name", TABLES)
def test_a_back_end_that_is_named_is_forced(name):
    for measure in TABLES[name].rows.values():
        for result in measure(["cuda"]).values():
            assert result.status == "unavailable"
            assert "the 'cuda' back end cannot serve" in result.note


def test_what_each_side_of_a_comparison_is_given(monkeypatch):
    given, bind = [], candidates.CANDIDATES["torch"]

    def spy(problem, inputs):
        bound = bind(problem, inputs)
        given.append(
            " ".join(name for name, value in bound.call.keywords.items() if value is not None and value is not False)
        )
        return bound

    monkeypatch.setitem(candidates.CANDIDATES, "torch", spy)
    for name in ("builtin-forward", "mask-dense-forward"):
        for measure in TABLES[name].rows.values():
            measure(["torch"])
    assert list(zip(given[::2], given[1::2], strict=True)) == [
        ("key_ranges", "causal"),
        ("mask", "causal"),
        ("causal score_mod", "causal softcap"),
        ("causal score_mod", "causal alibi_slopes"),
        ("mask", ""),
    ]


@pytest.mark.parametrize("suite", [forward, backward], ids=["forward", "backward"])
def test_a_mask_that_is_one_key_off_gets_no_time(suite):
    pattern = patterns.prefix_lm(9)._replace(ranges=patterns.prefix_lm(10).ranges)
    assert (
        suite.measure(FULL._replace(pattern=pattern, form="ranges"), ON_CPU, float, ["torch"])["torch"].status
        == "wrong"
    )


@pytest.mark.usefixtures("fresh_compiler")
def test_flex_attention_is_compiled_for_every_row_on_the_back_end_named(monkeypatch):
    backends, compile = [], torch.compile

    def note_backend(graph, inputs):
        (node,) = (node for node in graph.graph.nodes if node.target is flex.flex_attention_hop)
        backends.append(node.args[6]["BACKEND"])
        return graph

    monkeypatch.setattr(candidates, "require_gpu", lambda q: None)
    monkeypatch.setitem(sys.modules, "flash_attn.cute", types.ModuleType("flash_attn.cute"))
    monkeypatch.setattr(
        torch, "compile", lambda function, **options: compile(function, **options, backend=note_backend)
    )
    for pattern, _ in PICTURES:
        problem = FULL._replace(pattern=pattern, form="ranges")
        inputs = problem.draw(CPU, torch.float32)
        for name in ("flex", "flex-fa4"):
            bound = candidates.CANDIDATES[name](problem, inputs)
            assert Reference(problem, inputs).check(bound.output(bound.call())) < 1e-5
    assert backends == ["TRITON", "FLASH"] * len(PICTURES)
