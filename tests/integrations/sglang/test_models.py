"""Each family of models gives transformers' greedy tokens and logprobs."""

import copy
import json

import pytest
import torch
import transformers
from safetensors.torch import save_file
from sglang.srt.mem_cache import kv_cache_configurator, kv_cache_dtype
from sglang.srt.model_executor import model_runner
from transformers.models.llama import modeling_llama

from tests.integrations.sglang import engine, models

FIRST = models.prompts(5, 70, 23, 1, 41)
SECOND = [[*FIRST[1][:50], 9, 8, 7], [*FIRST[4], 5], *models.prompts(80, seed=1)]  # two have cached prefixes
CHUNKED = {"chunked_prefill_size": 32, "enable_mixed_chunk": True}


@pytest.mark.parametrize(
    ("kind", "page_size", "features"),
    [
        ("llama", 1, []),
        ("llama", 16, []),
        ("mistral", 1, []),
        ("qwen2", 2, []),
        ("qwen3", 4, []),
        ("qwen3_moe", 1, []),
        ("gpt2", 1, []),
        ("gemma2", 1, ["softcap"]),
        ("gemma3_text", 4, []),
        ("granite_swa", 1, ["sinks"]),
        ("olmo3", 8, []),
    ],
)
def test_chunks_mixed_batches_and_cached_prefixes(tmp_path, kind, page_size, features):
    model = models.build(tmp_path, kind)

    def work(server):  # the engine mixes no batch that asks for logprobs
        return engine.generate(FIRST, logprobs=False)(server) + engine.generate(SECOND)(server)

    answers, calls = engine.run(tmp_path, work, page_size=page_size, **CHUNKED)
    models.assert_greedy(model, answers)
    assert all(call.page_size == page_size and call.features == features for call in calls)
    assert any(max(call.queries) > 1 and (1, 6) in zip(call.queries, call.lengths, strict=True) for call in calls)
    assert any(answer.info["cached_tokens"] for answer in answers)
    pools = {call.pages for call in calls}
    assert len(pools) == (2 if "layer_types" in models.SETTINGS[kind] else 1)


def test_window_layers_lose_their_old_pages(tmp_path):
    """Their pool is too small for the sequences, so it gives away the slots that fall out of the window."""
    model = models.build(tmp_path, "granite_swa")
    work = engine.generate(models.prompts(150, 120), tokens=40)
    answers, calls = engine.run(tmp_path, work, page_size=4, swa_full_tokens_ratio=0.125, chunked_prefill_size=16)
    models.assert_greedy(model, answers)
    assert any(max(call.lengths) > call.pages * call.page_size for call in calls)


def test_windows_in_one_pool(tmp_path):
    model = models.build(tmp_path, "gemma2")
    answers, calls = engine.run(tmp_path, engine.generate(FIRST), disable_hybrid_swa_memory=True, **CHUNKED)
    models.assert_greedy(model, answers)
    assert len({call.pages for call in calls}) == 1
    assert len({call.mask for call in calls}) == 2


def test_layers_that_read_the_keys_of_others(tmp_path, monkeypatch):
    # The padding for a CPU's ranks takes no list of MLP sizes, which Gemma 3n has.
    monkeypatch.setattr(model_runner, "adjust_config_with_unaligned_cpu_tp", lambda config, *_, **__: config)
    models.build(tmp_path, "gemma3n_text")
    answers, calls = engine.run(tmp_path, engine.generate(FIRST), **CHUNKED)
    # For every back end, SGLang's Gemma 3n asks for one more key than the model's window has.
    models.assert_greedy(models.build(tmp_path, "gemma3n_text", sliding_window=models.WINDOW + 1), answers)
    assert calls


def test_attention_beside_recurrent_layers(tmp_path, monkeypatch):
    """SGLang wraps the back end and the pool, as it does for Mamba and linear attention."""
    monkeypatch.setenv("SGLANG_MAMBA_CONV_DTYPE", "float32")
    model = models.build(tmp_path, "lfm2")
    answers, calls = engine.run(tmp_path, engine.generate(FIRST[:3]), disable_radix_cache=True)
    models.assert_greedy(model, answers)
    assert calls


def test_head_major_pool(tmp_path, monkeypatch):
    monkeypatch.setenv("SGLANG_USE_HND_KVCACHE", "1")
    model = models.build(tmp_path, "llama")
    answers, calls = engine.run(tmp_path, engine.generate(FIRST, SECOND), page_size=4, **CHUNKED)
    models.assert_greedy(model, answers)
    assert calls
    assert all(call.head_major for call in calls)


def test_tables_have_few_widths(tmp_path):
    model = models.build(tmp_path, "llama", max_position_embeddings=40000)
    work = engine.generate(models.prompts(4090, 9), tokens=12)
    answers, calls = engine.run(tmp_path, work, page_size=16, max_total_tokens=8192, chunked_prefill_size=1024)
    models.assert_greedy(model, answers, tolerance=1e-3)
    assert {call.width * 16 for call in calls} == {4096, 32768}


def test_model_that_runs_on_transformers_code(tmp_path):
    model = models.build(tmp_path, "llama")
    answers, calls = engine.run(tmp_path, engine.generate(FIRST), model_impl="transformers", **CHUNKED)
    models.assert_greedy(model, answers)
    assert calls


@pytest.mark.parametrize(
    ("kind", "arguments", "heads"),
    [
        ("granite_swa", {"tp_size": 2}, 2),
        ("qwen3", {"tp_size": 2, "attn_dp_size": 2}, 4),
        ("qwen3", {"pp_size": 2}, 4),
    ],
    ids=["tensor", "data", "pipeline"],
)
def test_parallelism(tmp_path, monkeypatch, kind, arguments, heads):
    monkeypatch.setenv("SGLANG_CPU_OMP_THREADS_BIND", "0|0")
    monkeypatch.setenv("SGLANG_NCCL_SO_PATH", str(tmp_path / "absent"))  # so the ranks talk through Gloo
    model = models.build(tmp_path, kind)
    answers, calls = engine.run(tmp_path, engine.generate(FIRST), **arguments)
    models.assert_greedy(model, answers)
    assert len({call.process for call in calls}) == 2
    assert {call.heads for call in calls} == {heads}


def test_deterministic_mode(tmp_path, monkeypatch):
    # This would put in matmuls that need a GPU.
    monkeypatch.setattr(model_runner.ModelRunner, "maybe_enable_batch_invariant_mode", lambda runner: None)
    model = models.build(tmp_path, "llama")
    work = engine.generate(FIRST)
    answers, calls = engine.run(tmp_path, work, enable_deterministic_inference=True, chunked_prefill_size=-1)
    models.assert_greedy(model, answers)
    assert calls
    assert all(call.batch_invariant for call in calls)


def attend_with(model, change):
    """Give a Llama plain attention, over the keys, values and mask that `change(layer, k, v, mask)` returns."""

    def attend(module, q, k, v, mask, **keywords):
        mask = torch.full((1, 1, q.shape[2], q.shape[2]), -torch.inf).triu(1)
        return modeling_llama.eager_attention_forward(module, q, *change(module.layer_idx, k, v, mask), **keywords)

    transformers.AttentionInterface.register("changed", attend)
    model.set_attn_implementation("changed")


@pytest.mark.parametrize(
    ("name", "dtype", "scales"),
    [("fp8_e4m3", torch.float8_e4m3fn, [0.007, 0.3]), ("fp8_e5m2", torch.float8_e5m2, None)],
)
def test_fp8_cache(tmp_path, monkeypatch, name, dtype, scales):
    """The first layer's scale clips its largest keys."""
    for module in (kv_cache_configurator, kv_cache_dtype):  # which keep a GPU's FP8 pools from a CPU
        platform = copy.copy(module.current_platform)
        platform.is_cpu = lambda: False
        monkeypatch.setattr(module, "current_platform", platform)
    model = models.build(tmp_path, "llama")
    most = torch.finfo(dtype).max

    def rounded(layer, k, v, mask):
        scale = scales[layer] if scales else 1
        return *((x / scale).clamp(-most, most).to(dtype).float() * scale for x in (k, v)), mask

    attend_with(model, rounded)
    arguments = {"kv_cache_dtype": name, **CHUNKED}
    if scales:
        cache = {"dtype": "float8_e4m3fn", "scaling_factor": {0: dict(enumerate(scales))}}
        (path := tmp_path / "scales.json").write_text(json.dumps({"model_type": "llama", "kv_cache": cache}))
        arguments["quantization_param_path"] = str(path)
    answers, calls = engine.run(tmp_path, engine.generate(FIRST), **arguments)
    models.assert_greedy(model, answers, tolerance=5e-3)  # a value near a tie may round either way
    assert {call.dtype for call in calls} == {str(dtype)}


def test_alibi(tmp_path, monkeypatch):
    """Baichuan-13B is a Llama with ALiBi in place of RoPE, and with one matrix for q, k and v."""
    model = models.build(tmp_path, "llama", num_key_value_heads=4)
    weights = model.state_dict()
    for layer in (f"model.layers.{index}.self_attn" for index in range(2)):
        weights[f"{layer}.W_pack.weight"] = torch.cat([weights.pop(f"{layer}.{name}_proj.weight") for name in "qkv"])
    save_file(weights, tmp_path / "model.safetensors")
    model.config.architectures = ["BaichuanForCausalLM"]
    model.config.save_pretrained(tmp_path)

    def slopes_on_the_cpu():
        tensor = torch.tensor
        torch.tensor = lambda *values, device=None, **rest: tensor(*values, **rest)

    answers, calls = engine.run(tmp_path, engine.generate(FIRST, SECOND), slopes_on_the_cpu, **CHUNKED)
    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", lambda q, k, *_: (q, k))
    slopes = 0.25 ** torch.arange(1, 5)[:, None, None]
    attend_with(model, lambda layer, k, v, mask: (k, v, mask + slopes * torch.arange(k.shape[2])))
    models.assert_greedy(model, answers)
    assert {tuple(call.features) for call in calls} == {("alibi_slopes",)}


@pytest.mark.parametrize(
    "arguments",
    [{"page_size": 1}, {"page_size": 64}, {"speculative_algorithm": "NGRAM"}],
    ids=["tokens", "pages", "trees"],
)
def test_hopper_would_run_its_own_kernels_and_copy_nothing(tmp_path, arguments):
    models.build(tmp_path, "granite_swa", head_dim=128, hidden_size=512)
    work = engine.generate(models.prompts(5, 200, 23), tokens=3)
    _, calls = engine.run(tmp_path, work, dtype="bfloat16", **arguments)
    explanations = {text for call in calls for text in call.on_hopper}
    assert any("draft" in call.features for call in calls) == ("speculative_algorithm" in arguments)
    assert any("headlong_scatter" in text for text in explanations)
    assert all("back end: cuda" in text and "copies: none" in text for text in explanations), explanations


@pytest.mark.parametrize(
    ("kind", "changes", "pool"),
    [
        ("bert", {}, lambda states: states[0]),
        ("gemma3_text", {"use_bidirectional_attention": True}, lambda states: states.mean(0)),  # a window on both sides
    ],
    ids=["bert", "embedding_gemma"],
)
def test_encoder(tmp_path, kind, changes, pool):
    model = models.build(tmp_path, kind, transformers.AutoModel, **changes)
    whole = {"is_embedding": True, "disable_radix_cache": True, "chunked_prefill_size": -1}
    answers, calls = engine.run(tmp_path, lambda server: server.encode(input_ids=FIRST), **whole)
    expected = torch.stack([pool(model(torch.tensor([prompt])).last_hidden_state[0]) for prompt in FIRST])
    embeddings = torch.tensor([answer["embedding"] for answer in answers])
    torch.testing.assert_close(embeddings, torch.nn.functional.normalize(expected), atol=1e-5, rtol=0)
    assert any(len(call.queries) > 1 for call in calls)
