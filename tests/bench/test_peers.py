"""Peers that need a GPU are asked the right question. Here the `torch` back end answers in their place."""

import contextlib
import sys
import types

import pytest
import torch

import headlong
from headlong._bench import candidates
from headlong._bench.backward import FORWARDS, bind_backward
from headlong._bench.reference import Reference
from tests.bench.test_backward import draw
from tests.bench.test_checks import CPU, PROBLEMS, each_problem
from tests.bench.test_models import TRAIN

FLASH_ATTENTION_3 = ["flash_attn_interface", "fa3_fwd_interface"]


@pytest.fixture(autouse=True)
def _no_peers_and_no_need_of_a_gpu(monkeypatch, one_thread):
    monkeypatch.setattr(candidates, "require_gpu", lambda q: None)
    for name in FLASH_ATTENTION_3:
        monkeypatch.setitem(sys.modules, name, None)


def assert_right(name, problem):
    inputs = problem.draw(CPU, torch.float32)
    bound = candidates.CANDIDATES[name](problem, inputs)
    with bound.context():
        assert Reference(problem, inputs).check(bound.output(bound.call())) < 1e-5


def assert_backward_right(name, problem):
    inputs, dout, reference = draw(problem)
    bound = bind_backward(FORWARDS[name], problem, inputs, dout)
    with bound.context():
        assert max(reference.check(bound.call()) for _ in range(2)) < 1e-5


def flash_attn_func(q, k, v, *offsets, causal=False, window_size=(-1, -1), softcap=0.0):
    window = tuple(None if side < 0 else side for side in window_size)
    function = headlong.varlen_attention if offsets else headlong.attention
    return function(q, k, v, *offsets, causal=causal, window=window, softcap=softcap or None)


def flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, **options):
    assert cu_seqlens_q.dtype == torch.int32
    assert max_seqlen_q == max_seqlen_k == cu_seqlens_q.diff().max()
    return flash_attn_func(q, k, v, cu_seqlens_q, cu_seqlens_k, **options), "an LSE"


def install(name, monkeypatch):
    module = types.ModuleType(name)
    module.flash_attn_func, module.flash_attn_varlen_func = flash_attn_func, flash_attn_varlen_func
    monkeypatch.setitem(sys.modules, name, module)


@each_problem
@pytest.mark.parametrize("name", FLASH_ATTENTION_3)
def test_flash_attention_3_under_either_name(name, problem, monkeypatch):
    install(name, monkeypatch)
    assert_right("fa3", problem)


@each_problem
@pytest.mark.parametrize(("name", "module"), [("fa3", "flash_attn_interface"), ("fa4", "flash_attn.cute")])
def test_flash_attention_backward(name, module, problem, monkeypatch):
    install(module, monkeypatch)
    assert_backward_right(name, problem)


@pytest.mark.parametrize("name", ["fa3", "sdpa"])
@pytest.mark.parametrize("option", [option for option in TRAIN if option != "dropout_p"])
def test_a_peer_takes_each_option_or_is_unavailable(name, option, monkeypatch):
    install("flash_attn_interface", monkeypatch)
    if option in {"fa3": ("mask", "bias"), "sdpa": ("softcap",)}[name]:
        with pytest.raises(candidates.Unavailable, match=f"takes no {option}"):
            assert_right(name, TRAIN[option])
    else:
        assert_right(name, TRAIN[option])


@pytest.mark.filterwarnings("error")
def test_a_kernel_that_pytorch_does_not_have_for_the_call_is_unavailable():
    with pytest.raises(candidates.Unavailable, match="does not serve"):
        assert_right("efficient", PROBLEMS[0])


def test_the_memory_efficient_kernel_gets_a_kv_head_for_each_query_head(monkeypatch):
    monkeypatch.setattr(candidates, "sdpa_kernel", lambda kernel: contextlib.nullcontext())
    assert_right("efficient", PROBLEMS[0])
    assert_backward_right("efficient", PROBLEMS[0])


def test_a_forward_only_build_has_no_backward_to_time(monkeypatch):
    install("fa3_fwd_interface", monkeypatch)
    with pytest.raises(candidates.Unavailable, match="flash_attn_interface is not installed"):
        assert_backward_right("fa3", PROBLEMS[0])


def test_a_missing_peer_is_unavailable():
    with pytest.raises(candidates.Unavailable, match="is not installed"):
        assert_right("fa3", PROBLEMS[0])


@pytest.mark.parametrize("problem", PROBLEMS[:2])
def test_pytorch_flash_attention(problem):
    assert_right("fa2", problem)
    assert_backward_right("fa2", problem)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention(monkeypatch):
    compile = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda function, **options: compile(function, **options | {"backend": "eager"})
    )
    assert_right("flex", PROBLEMS[3])
