"""Tiny random models of each family of attention, inside vLLM."""

import pytest
import torch
import transformers
from transformers.models.bloom import modeling_bloom
from transformers.models.llama.modeling_llama import eager_attention_forward

import headlong
from tests.integrations import pretrained, tiny
from tests.integrations.vllm.engine import assert_greedy, generate, prompts, saved, served_by, started

LLAMA, WINDOW = tiny.DECODERS["llama"], {"sliding_window": 20}
HYBRID = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
DECODERS = {
    "llama": {},
    "qwen3": {},
    "mistral": WINDOW,
    "gemma2": HYBRID,  # softcap
    "gemma3_text": HYBRID,
    "granite_swa": LLAMA | HYBRID | {"head_dim": 8, "attention_multiplier": 0.3},  # sinks
    "bloom": {"n_layer": 2},  # ALiBi
}
OTHER_LAYERS = {
    "llama4_text": {"attention_chunk_size": 32, "moe_layers": [], "interleave_moe_layer_step": 9},
    "gemma4_text": WINDOW  # shared caches
    | {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "layer_types": 2 * HYBRID["layer_types"]}
    | {"global_head_dim": 32, "hidden_size_per_layer_input": 0},
}


@pytest.mark.parametrize("kind", DECODERS)
def test_chunks_mixed_batches_and_a_cached_prefix(tmp_path, kind, monkeypatch):
    monkeypatch.setattr(modeling_bloom.BloomGelu, "forward", staticmethod(torch.nn.functional.gelu))  # as in vLLM
    monkeypatch.setitem(tiny.OTHERS, "granite_swa", {})
    model = saved(tmp_path, kind, **DECODERS[kind])
    first = prompts(3, 21, 50, 70)
    with started(tmp_path) as llm, served_by("store_kv", "paged_attention"):
        assert_greedy(generate(llm, first), model)
        turns = generate(llm, [prompt + more for prompt, more in zip(first[2:], prompts(1, 9, seed=1), strict=True)])
    assert [turn.num_cached_tokens for turn in turns] == [48, 64]
    assert_greedy(turns, model)


@pytest.mark.parametrize(
    ("name", "dtype", "scales"),
    [("fp8", torch.float8_e4m3fn, ([0.013], [0.7])), ("fp8_e5m2", torch.float8_e5m2, ([0.3, 0.011], [5.0, 0.7]))],
    ids=["e4m3", "e5m2_by_head"],
)
def test_an_fp8_cache_with_the_layers_scales(tmp_path, name, dtype, scales):
    k_scale, v_scale = map(torch.tensor, scales)

    def rounded(x, scale):
        scale = scale.view(-1, 1, 1)
        return (x / scale).clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype).float() * scale

    def attend(module, q, k, v, *arguments, **options):
        return eager_attention_forward(module, q, rounded(k, k_scale), rounded(v, v_scale), *arguments, **options)

    def calibrate(network):
        for layer in network.modules():
            if hasattr(layer, "_k_scale"):
                layer._k_scale, layer._v_scale = k_scale.squeeze(), v_scale.squeeze()

    transformers.AttentionInterface.register("rounded", attend)
    transformers.AttentionMaskInterface.register("rounded", transformers.masking_utils.eager_mask)
    model = saved(tmp_path, "llama")
    with started(tmp_path, kv_cache_dtype=name) as llm, served_by("store_kv", "paged_attention"):
        llm.apply_model(calibrate)
        results = generate(llm, prompts(3, 21, 50))
    with pytest.raises(AssertionError):
        assert_greedy(results, model)
    model.set_attn_implementation("rounded")
    assert_greedy(results, model)


@pytest.mark.parametrize(("kind", "changes"), [("bert", {}), ("modernbert", {"local_attention": 8})])
def test_encoders(tmp_path, kind, changes):
    model, texts = saved(tmp_path, kind, **changes), prompts(3, 21, 40)
    options = {"runner": "pooling", "max_num_batched_tokens": 128, "pooler_config": {"task": "token_embed"}}
    options |= {"skip_tokenizer_init": False, "tokenizer": pretrained.ENCODER}  # needed, though these are tokens
    with started(tmp_path, **options) as llm, served_by("varlen_attention"):
        results = llm.encode([{"prompt_token_ids": text} for text in texts], pooling_task="token_embed")
    for text, result in zip(texts, results, strict=True):
        expected = model(torch.tensor([text])).last_hidden_state[0].detach()
        found, expected = (torch.nn.functional.normalize(x, dim=1) for x in (result.outputs.data, expected))
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)


def test_a_draft_models_chains(tmp_path):
    """The draft is the model's first layer, so that some of its tokens are accepted and others are not."""
    model = saved(tmp_path / "target", "qwen3")
    transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "target", num_hidden_layers=1, layer_types=["full_attention"]
    ).save_pretrained(tmp_path / "draft")
    drafts = {"method": "draft_model", "model": str(tmp_path / "draft"), "num_speculative_tokens": 3}
    drafts["attention_backend"] = "HEADLONG"
    with started(tmp_path / "target", speculative_config=drafts, disable_log_stats=False) as llm:
        with served_by("paged_attention"):
            assert_greedy(generate(llm, prompts(3, 21, 50), tokens=16), model)
        counts = {metric.name: getattr(metric, "value", None) for metric in llm.get_metrics()}
    assert 0 < counts["vllm:spec_decode_num_accepted_tokens"] < counts["vllm:spec_decode_num_draft_tokens"]


def backends(network):
    impls = [layer.impl for layer in network.modules() if hasattr(layer, "impl")]
    return {(type(impl).__name__, impl.dcp_world_size) for impl in impls}


@pytest.mark.parametrize(
    ("kv_heads", "options"),
    [(2, {}), (1, {"decode_context_parallel_size": 2})],
    ids=["tensor_parallel", "decode_context_parallel"],
)
def test_two_ranks(tmp_path, kv_heads, options, monkeypatch):
    monkeypatch.setenv("VLLM_ALLOW_INSECURE_SERIALIZATION", "1")  # to send `backends` to the workers
    model = saved(tmp_path, "qwen3", num_key_value_heads=kv_heads)
    with started(tmp_path, tensor_parallel_size=2, **options) as llm:
        assert_greedy(generate(llm, prompts(1, 21, 70)), model)
        assert llm.apply_model(backends) == [{("HeadlongImpl", 2 // kv_heads)}] * 2


def test_batch_invariance_reaches_every_call(tmp_path, monkeypatch):
    seen = []

    def note(*arguments, original=headlong.paged_attention, **options):
        seen.append(options["batch_invariant"])
        return original(*arguments, **options)

    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    monkeypatch.setattr(headlong, "paged_attention", note)
    model = saved(tmp_path, "qwen3")
    options = {"enable_chunked_prefill": False, "enable_prefix_caching": False, "max_num_batched_tokens": 128}
    with started(tmp_path, **options) as llm:
        assert_greedy(generate(llm, prompts(3, 21, 50)), model)
    assert set(seen) == {True}


@pytest.mark.parametrize(("kind", "changes"), OTHER_LAYERS.items(), ids=OTHER_LAYERS)
def test_layers_of_other_kinds(tmp_path, kind, changes, monkeypatch):
    monkeypatch.setitem(tiny.OTHERS, kind, tiny.OTHERS.get(kind, LLAMA))
    model = saved(tmp_path, kind, **changes)
    with started(tmp_path, enable_prefix_caching=False) as llm, served_by("store_kv", "paged_attention"):
        assert_greedy(generate(llm, prompts(3, 21, 70)), model, tolerance=1e-3)


def test_local_chunks_after_a_cached_prefix(tmp_path):
    """vLLM makes a sequence of each chunk. Steps of 24 tokens start and end inside them."""
    layers = OTHER_LAYERS["llama4_text"] | {"num_hidden_layers": 4}  # the fourth sees all keys
    model, first = saved(tmp_path, "llama4_text", **layers), prompts(3, 50, 90)
    with started(tmp_path, max_num_batched_tokens=24) as llm:
        results = generate(llm, first)
        turns = generate(llm, [prompt + more for prompt, more in zip(first[1:], prompts(20, 9, seed=1), strict=True)])
    assert [turn.num_cached_tokens for turn in turns] == [48, 80]
    assert_greedy(results + turns, model, tolerance=1e-3)
