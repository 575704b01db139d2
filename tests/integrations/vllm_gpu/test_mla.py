"""A tiny DeepSeek inside vLLM on Hopper, with dense and with sparse MLA."""

import pytest
import torch

from tests.integrations import latent
from tests.integrations.vllm.engine import generate, prompts
from tests.integrations.vllm.indexer import Indexer
from tests.integrations.vllm.test_mla import MTP, deepseek, with_mtp
from tests.integrations.vllm_gpu.test_models import assert_close, serving

pytestmark = pytest.mark.gpu

# Steps are long enough for the expanded form. Smaller weights keep so wide a head's scores in bf16's reach.
OPTIONS = {"max_num_batched_tokens": 640, "kv_cache_memory_bytes": 1 << 26}
MODEL = {"num_attention_heads": 16, "num_key_value_heads": 16, "initializer_range": 0.1}
# vLLM does not compile its sparse models.
UNCOMPILED = {
    "compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": [1, 2, 4, 8]}
}


def chat(llm):
    """Chunks of both forms beside decodes, and then turns on the cached prompts."""
    first = prompts(3, 21, 70, 700, 1500)
    turns = [prompt + more for prompt, more in zip(first[2:], prompts(1, 9, 200, seed=1), strict=True)]
    return generate(llm, first, tokens=24) + generate(llm, turns, tokens=24)


@pytest.mark.parametrize(
    ("kind", "cache"), [("dense", "auto"), ("dense", "fp8"), ("sparse", "auto"), ("sparse", "fp8_ds_mla")]
)
def test_each_kind_of_rows(tmp_path, kind, cache, monkeypatch):
    monkeypatch.setattr("vllm.model_executor.models.deepseek_v2.Indexer", Indexer)
    model = deepseek(tmp_path, **MODEL, **latent.SPARSE if kind == "sparse" else {})
    with serving(tmp_path, **OPTIONS, **UNCOMPILED if kind == "sparse" else {}, kv_cache_dtype=cache) as llm:
        results = chat(llm)
    if cache != "auto":
        parts = [latent.in_e4m3] * 2 if cache == "fp8" else [latent.in_groups, torch.Tensor.bfloat16]
        latent.round_rows(model, monkeypatch, *parts)
    assert_close(results, model)


def test_multi_token_prediction(tmp_path):
    model = with_mtp(tmp_path, **MODEL)
    with serving(tmp_path, **OPTIONS, speculative_config=MTP, disable_log_stats=False) as llm:
        results = chat(llm)
        counts = {metric.name: getattr(metric, "value", None) for metric in llm.get_metrics()}
    assert 0 < counts["vllm:spec_decode_num_accepted_tokens"] < counts["vllm:spec_decode_num_draft_tokens"]
    assert_close(results, model)
