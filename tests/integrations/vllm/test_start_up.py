"""What happens as vLLM starts: registration, refusals, and the kernels' compilation."""

import importlib
import sys
from functools import partial

import pytest
import torch
from vllm.v1.attention.backends import registry

import headlong
from headlong._backends.cuda.jit.program import dry_run
from headlong.integrations import _engines
from headlong.integrations.vllm import register
from tests.integrations.vllm.engine import generate, prompts, saved, started

BACKEND = "headlong.integrations.vllm._backend"


def test_registering_twice_imports_no_back_end(monkeypatch):
    monkeypatch.delitem(sys.modules, BACKEND, raising=False)
    register(), register()
    assert registry.AttentionBackendEnum["HEADLONG"].get_path() == f"{BACKEND}.for_this_model"
    assert BACKEND not in sys.modules


def test_a_vllm_with_another_registry_still_starts(monkeypatch, caplog):
    monkeypatch.delattr(registry, "register_backend")
    with caplog.at_level("INFO"):
        register()
    assert "cannot take Headlong's" in caplog.text


def test_another_version_is_refused_once_the_back_end_is_chosen(monkeypatch):
    monkeypatch.delitem(sys.modules, BACKEND, raising=False)
    monkeypatch.setattr(_engines, "version", lambda name: "0.37.0")
    register()
    with pytest.raises(RuntimeError, match=r"supports vllm 0\.36, and 0\.37\.0 is installed"):
        importlib.import_module(BACKEND)


@pytest.mark.parametrize(
    ("kind", "options", "words"),
    [
        ("qwen3", {"kv_cache_dtype": "int8_per_token_head"}, "kv_cache_dtype not supported"),
        ("qwen3", {"block_size": 8}, "block_size not supported"),
        ("deepseek_v3", {}, "head_size not supported"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_served_is_refused_by_name(tmp_path, kind, options, words):
    saved(tmp_path, kind)
    with pytest.raises(ValueError, match=words), started(tmp_path, **options):
        pass


def test_batch_invariance_is_refused_where_other_requests_cut_a_prompt(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    saved(tmp_path, "qwen3")
    with pytest.raises(NotImplementedError, match=r"chunked prefill.*prefix caching"), started(tmp_path):
        pass


@pytest.mark.parametrize("cache", ["auto", "fp8"])
def test_requests_need_no_kernel_that_the_start_did_not(tmp_path, cache, monkeypatch):
    """Each call is also made as a dry run for Hopper, which names its kernels."""
    kernels = set()

    def call(function, *arguments, **options):
        with dry_run() as sources, headlong.use_backend("cuda"):
            function(*arguments, **options)
        kernels.update(sources)
        return function(*arguments, **options)

    for name in ("paged_attention", "store_kv"):
        monkeypatch.setattr(headlong, name, partial(call, getattr(headlong, name)))
    layers = {"sliding_window": 300, "layer_types": ["sliding_attention", "full_attention"]}
    saved(tmp_path, "gemma3_text", num_attention_heads=16, head_dim=32, **layers)
    options = {"dtype": torch.bfloat16, "kv_cache_dtype": cache, "max_model_len": 1024, "max_num_batched_tokens": 160}
    with started(tmp_path, **options) as llm:
        llm.collective_rpc(lambda worker: worker.model_runner.profile_run())  # as a GPU's worker always does
        warm, _ = set(kernels), kernels.clear()
        for lengths in ([1], [2], [3], [5], [8], [9, 2], [140, 3]):
            generate(llm, prompts(*lengths, seed=sum(lengths)), tokens=2)
    assert kernels <= warm
    stems = {"scatter", "decode", "forward", "merge_splits", *["widen_kv"] * (cache == "fp8")}
    assert {source.stem for source in kernels} == stems
