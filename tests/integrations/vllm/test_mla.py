"""A tiny DeepSeek inside vLLM, with dense and with sparse MLA."""

from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file
from vllm.v1.attention.backends.mla import index_group

import headlong
from headlong._backends.cuda.jit.program import dry_run
from headlong.integrations import _engines
from headlong.integrations.vllm import _mla, _sparse
from tests.integrations import latent
from tests.integrations.vllm.engine import assert_greedy, generate, prompts, saved, served_by, started
from tests.integrations.vllm.indexer import Indexer

OPTIONS = {"max_model_len": 320, "max_num_batched_tokens": 48, "kv_cache_memory_bytes": 1 << 23}
MTP = {"method": "mtp", "num_speculative_tokens": 2, "attention_backend": "HEADLONG"}


@pytest.fixture(autouse=True)
def _small_steps(monkeypatch):
    """So few tokens are then enough for the expanded form."""
    monkeypatch.setattr(_mla.MLABuilder, "reorder_batch_threshold", 12)
    monkeypatch.setattr(_sparse, "_MOST_SPARSE_QUERIES", 12)


@pytest.fixture
def sparse(monkeypatch):
    """The CPU has no events, by which vLLM would let the indexer's layers overlap."""
    monkeypatch.setattr("vllm.model_executor.models.deepseek_v2.Indexer", Indexer)
    monkeypatch.setattr(index_group.SparseMLAIndexGroup, "set_logical_topk_ready", lambda group, layer: None)
    return latent.SPARSE


def deepseek(folder, **changes):
    model = saved(folder, "deepseek_v3", **latent.SIZES, **changes)
    if "index_topk" in changes:
        latent.make_sparse(model)
    return model


def test_chunks_mixed_batches_and_a_cached_prefix(tmp_path, monkeypatch):
    """The workspace is so small that earlier keys are expanded in several chunks."""
    monkeypatch.setattr(_mla.MLABuilder, "determine_chunked_prefill_workspace_size", lambda builder, config: 64)
    model, first = deepseek(tmp_path), prompts(3, 21, 50, 170)
    with started(tmp_path, **OPTIONS) as llm, served_by("store_kv", "paged_attention", "varlen_attention"):
        assert_greedy(generate(llm, first), model)
        turns = generate(llm, [prompt + more for prompt, more in zip(first[2:], prompts(1, 30, seed=1), strict=True)])
    assert [turn.num_cached_tokens for turn in turns] == [48, 160]
    assert_greedy(turns, model)


def test_a_prefill_back_end_that_the_user_names_is_kept(tmp_path):
    model = deepseek(tmp_path)
    options = OPTIONS | {"attention_config": {"mla_prefill_backend": "CPU"}}
    with started(tmp_path, **options) as llm, headlong.record() as calls:
        assert_greedy(generate(llm, prompts(21)), model)
    assert {call.function for call in calls} == {"store_kv", "paged_attention"}


def calibrate(network):
    for layer in network.modules():
        if hasattr(layer, "_k_scale"):
            layer._k_scale.fill_(0.013)


@pytest.mark.parametrize(("is_sparse", "cache"), [(False, "fp8"), (True, "fp8"), (True, "fp8_ds_mla")])
def test_fp8_rows(tmp_path, sparse, monkeypatch, is_sparse, cache):
    """Every token is absorbed, since only a GPU has the kernels by which vLLM widens FP8 rows to expand them."""
    monkeypatch.setattr(_mla.MLABuilder, "reorder_batch_threshold", 48)
    monkeypatch.setattr(_sparse, "_MOST_SPARSE_QUERIES", 48)
    model = deepseek(tmp_path, **sparse if is_sparse else {})
    with started(tmp_path, **OPTIONS, kv_cache_dtype=cache) as llm:
        llm.apply_model(calibrate)
        results = generate(llm, prompts(3, 21, 150))
    with pytest.raises(AssertionError):
        assert_greedy(results, model, tolerance=5e-3)
    parts = [partial(latent.in_e4m3, scale=0.013)] * 2 if cache == "fp8" else [latent.in_groups, torch.Tensor.bfloat16]
    latent.round_rows(model, monkeypatch, *parts)
    assert_greedy(results, model, tolerance=5e-3)


def test_sparse_chunks_mixed_batches_and_a_cached_prefix(tmp_path, sparse):
    """vLLM expands the chunks that end within the top-k."""
    model, first = deepseek(tmp_path, **sparse), prompts(3, 21, 125, 250)
    with started(tmp_path, **OPTIONS) as llm, served_by("store_kv", "sparse_attention", "varlen_attention"):
        assert_greedy(generate(llm, first), model)
        turns = generate(llm, [prompt + more for prompt, more in zip(first[2:], prompts(1, 30, seed=1), strict=True)])
    assert [turn.num_cached_tokens for turn in turns] == [112, 240]
    assert_greedy(turns, model)
    with pytest.raises(AssertionError):
        assert_greedy(turns, deepseek(tmp_path))


def with_mtp(folder, **changes):
    """The layer that drafts is the model's first, so that some of its tokens are accepted and others are not."""
    model = deepseek(folder, num_nextn_predict_layers=1, first_k_dense_replace=3, **changes)
    weights, ones = load_file(file := folder / "model.safetensors"), torch.ones(model.config.hidden_size)
    own = {name.removeprefix("model.layers.0."): x for name, x in weights.items() if name.startswith("model.layers.0.")}
    own |= {f"{name}.weight": ones for name in ("enorm", "hnorm", "shared_head.norm")}
    own |= {
        "eh_proj.weight": 0.2 * torch.eye(len(ones), 2 * len(ones)),
        "shared_head.head.weight": weights["lm_head.weight"],
    }
    own["embed_tokens.weight"] = weights["model.embed_tokens.weight"]
    save_file(weights | {f"model.layers.2.{name}": x.clone() for name, x in own.items()}, file)
    return model


def test_multi_token_prediction(tmp_path):
    model = with_mtp(tmp_path)
    with started(tmp_path, **OPTIONS, speculative_config=MTP, disable_log_stats=False) as llm:
        assert_greedy(generate(llm, prompts(3, 21, 50), tokens=16), model)
        counts = {metric.name: getattr(metric, "value", None) for metric in llm.get_metrics()}
    assert 0 < counts["vllm:spec_decode_num_accepted_tokens"] < counts["vllm:spec_decode_num_draft_tokens"]


@pytest.mark.parametrize("ranks", [1, 2], ids=["tensor_parallel", "decode_context_parallel"])
def test_two_ranks(tmp_path, ranks):
    """No prompt is cut, since only a GPU has the kernel by which vLLM gathers earlier keys from the ranks."""
    model = deepseek(tmp_path)
    options = {"max_num_batched_tokens": 320, "tensor_parallel_size": 2, "decode_context_parallel_size": ranks}
    with started(tmp_path, **OPTIONS | options) as llm:
        assert_greedy(generate(llm, prompts(1, 21, 70)), model)


@pytest.mark.parametrize(
    ("is_sparse", "options", "words"),
    [
        (False, {"kv_cache_dtype": "fp8_e5m2"}, "kv_cache_dtype not supported"),
        (False, {"kv_cache_dtype": "fp8_ds_mla"}, "kv_cache_dtype not supported"),
        (True, {"kv_cache_dtype": "nvfp4_ds_mla"}, "kv_cache_dtype not supported"),
    ],
    ids=lambda value: value.get("kv_cache_dtype") if isinstance(value, dict) else "",
)
def test_other_rows_are_refused(tmp_path, sparse, is_sparse, options, words):
    deepseek(tmp_path, **sparse if is_sparse else {})
    with pytest.raises(ValueError, match=words), started(tmp_path, **OPTIONS | options):
        pass


def test_batch_invariance_is_refused(tmp_path, monkeypatch):
    """Other requests decide which form a request's tokens take."""
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    deepseek(tmp_path)
    with pytest.raises(ValueError, match="batch invariance not supported"), started(tmp_path, **OPTIONS):
        pass


@pytest.mark.parametrize(
    ("is_sparse", "cache"), [(False, "auto"), (False, "fp8"), (True, "auto"), (True, "fp8_ds_mla")]
)
def test_requests_need_no_kernel_that_the_start_did_not(tmp_path, sparse, monkeypatch, is_sparse, cache):
    """Each call is also made as a dry run for Hopper, which names its kernels."""
    kernels = set()

    def call(function, *arguments, **options):
        with dry_run() as sources, headlong.use_backend("cuda"):
            function(*arguments, **options)
        kernels.update(sources)
        return function(*arguments, **options)

    for name in ("paged_attention", "sparse_attention", "varlen_attention", "store_kv"):
        monkeypatch.setattr(headlong, name, partial(call, getattr(headlong, name)))
    monkeypatch.setattr(_engines, "varlen_attention", headlong.varlen_attention)
    monkeypatch.setattr(_mla.MLABuilder, "reorder_batch_threshold", 48)
    deepseek(tmp_path, num_attention_heads=16, num_key_value_heads=16, **sparse if is_sparse else {})
    options = {"dtype": torch.bfloat16, "kv_cache_dtype": cache, "max_num_batched_tokens": 160}
    with started(tmp_path, **OPTIONS | options) as llm:
        warm, _ = set(kernels), kernels.clear()
        for lengths in ([1], [2], [3], [5], [9, 2], [40], [140, 3], *[[200]] * (cache == "auto")):
            generate(llm, prompts(*lengths, seed=sum(lengths)), tokens=2)
    assert kernels
    assert kernels <= warm
