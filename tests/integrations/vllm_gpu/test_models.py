"""Tiny random models inside vLLM on Hopper, in bf16, with torch.compile and CUDA graphs."""

import contextlib
import copy

import pytest
import torch
import transformers
from transformers.models.bloom import modeling_bloom
from transformers.models.llama.modeling_llama import eager_attention_forward

import headlong
from headlong._backends.cuda.jit import program
from tests.integrations import pretrained, tiny
from tests.integrations.vllm import test_images
from tests.integrations.vllm.engine import generate, logprobs, prompts, saved, started
from tests.integrations.vllm.test_models import DECODERS, OTHER_LAYERS

pytestmark = pytest.mark.gpu

OPTIONS = {
    **{"dtype": "bfloat16", "enforce_eager": False, "max_model_len": 2048, "max_num_batched_tokens": 512},
    **{"max_num_seqs": 8, "kv_cache_memory_bytes": 1 << 25, "gpu_memory_utilization": 0.01},
    "compilation_config": {"cudagraph_capture_sizes": [1, 2, 4, 8, 16, 32, 64]},
}


@contextlib.contextmanager
def serving(folder, **options):
    """Requests must replay graphs, and load no kernel. Any call that `cuda` does not serve raises."""
    replays = []

    def replay(graph, original=torch.cuda.CUDAGraph.replay):
        replays.append(graph)
        original(graph)

    with (
        headlong.use_backend("cuda"),
        started(folder, **OPTIONS | options) as llm,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setattr(torch.cuda.CUDAGraph, "replay", replay)
        loaded = program.loaded.cache_info().misses
        yield llm
        assert program.loaded.cache_info().misses == loaded > 0
    assert replays


def chat(llm):
    """Chunks beside decodes, enough keys to split, and then short turns on the cached prompts."""
    first = prompts(3, 21, 70, 700, 1500)
    turns = [prompt + more for prompt, more in zip(first[2:], prompts(1, 9, 20, seed=1), strict=True)]
    return generate(llm, first, tokens=24) + generate(llm, turns, tokens=24)


@torch.no_grad()
def assert_close(results, model):
    """Each request's log-probabilities are about as near fp32's as those of transformers' own bf16 are."""
    coarse, gaps = copy.deepcopy(model).bfloat16(), []
    for result in results:
        prompt, answer = list(result.prompt_token_ids), list(result.outputs[0].token_ids)
        exact, rounded = (
            each(torch.tensor([prompt + answer[:-1]]), use_cache=False).logits[0, len(prompt) - 1 :].float()
            .log_softmax(1)[range(len(answer)), answer]
            for each in (model, coarse)
        )  # fmt: skip
        gaps.append([(found - exact).abs().mean() for found in (torch.tensor(logprobs(result)), rounded)])
    ours, theirs = torch.tensor(gaps).T
    print("mean gaps", ours, theirs)
    assert (ours <= 3 * theirs.maximum(theirs.mean())).all()


@pytest.mark.parametrize("kind", DECODERS | OTHER_LAYERS)
def test_each_family(tmp_path, kind, monkeypatch):
    monkeypatch.setattr(modeling_bloom.BloomGelu, "forward", staticmethod(torch.nn.functional.gelu))  # as in vLLM
    monkeypatch.setitem(tiny.OTHERS, kind, tiny.OTHERS.get(kind, tiny.DECODERS.get(kind, tiny.DECODERS["llama"])))
    model = saved(tmp_path, kind, **(DECODERS | OTHER_LAYERS)[kind])
    with serving(tmp_path) as llm:
        results = chat(llm)
    assert_close(results, model)


def test_image_spans(tmp_path):
    model, processor = tiny.saved_gemma3(tmp_path, window=20)
    options = {"max_model_len": 256, "max_num_batched_tokens": 64, "mm_encoder_attn_backend": "TORCH_SDPA"}
    with serving(tmp_path, **test_images.OPTIONS | options) as llm:
        results = test_images.ask(llm, test_images.PROMPTS)
    coarse, gaps = copy.deepcopy(model).bfloat16(), []
    for prompt, result in zip(test_images.PROMPTS, results, strict=True):
        answer = list(result.outputs[0].token_ids)
        exact, rounded = (
            tiny.logprobs_with_images(each, processor, prompt, answer)[range(len(answer)), answer]
            for each in (model, coarse)
        )
        gaps.append([(found - exact).abs().mean() for found in (torch.tensor(logprobs(result)), rounded)])
    ours, theirs = torch.tensor(gaps).T
    assert (ours <= 3 * theirs.maximum(theirs.mean())).all()


def test_an_fp8_cache(tmp_path):
    def attend(module, q, k, v, *arguments, **options):
        k, v = (x.to(torch.float8_e4m3fn).to(x.dtype) for x in (k, v))
        return eager_attention_forward(module, q, k, v, *arguments, **options)

    transformers.AttentionInterface.register("rounded", attend)
    transformers.AttentionMaskInterface.register("rounded", transformers.masking_utils.eager_mask)
    model = saved(tmp_path, "llama")
    with serving(tmp_path, kv_cache_dtype="fp8") as llm:
        results = chat(llm)
    model.set_attn_implementation("rounded")
    assert_close(results, model)


def test_a_draft_models_chains(tmp_path):
    model = saved(tmp_path / "target", "qwen3")
    transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "target", num_hidden_layers=1, layer_types=["full_attention"]
    ).save_pretrained(tmp_path / "draft")
    drafts = {"method": "draft_model", "model": str(tmp_path / "draft"), "num_speculative_tokens": 3}
    options = {"speculative_config": drafts | {"attention_backend": "HEADLONG"}, "disable_log_stats": False}
    with serving(tmp_path / "target", **options) as llm:
        results = chat(llm)
        counts = {metric.name: getattr(metric, "value", None) for metric in llm.get_metrics()}
    assert 0 < counts["vllm:spec_decode_num_accepted_tokens"] < counts["vllm:spec_decode_num_draft_tokens"]
    assert_close(results, model)


def test_batch_invariance(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    model, texts = saved(tmp_path, "qwen3"), prompts(1500, 3, 70, 700)
    options = {"enable_chunked_prefill": False, "enable_prefix_caching": False, "max_num_batched_tokens": 2048}
    with serving(tmp_path, **options) as llm:
        together, alone = generate(llm, texts, tokens=24), [generate(llm, [text], tokens=24)[0] for text in texts]
    assert list(map(logprobs, together)) == list(map(logprobs, alone))
    assert_close(together, model)


@pytest.mark.parametrize(("kind", "changes"), [("bert", {}), ("modernbert", {"local_attention": 8})])
def test_encoders(tmp_path, kind, changes):
    model, texts = saved(tmp_path, kind, **changes), prompts(3, 21, 40)
    options = {"runner": "pooling", "pooler_config": {"task": "token_embed"}, "dtype": "float16", "max_model_len": 128}
    with serving(tmp_path, **options, skip_tokenizer_init=False, tokenizer=pretrained.encoder_source()) as llm:
        results = llm.encode([{"prompt_token_ids": text} for text in texts], pooling_task="token_embed")
    for text, result in zip(texts, results, strict=True):
        expected = model(torch.tensor([text])).last_hidden_state[0].detach()
        found, expected = (torch.nn.functional.normalize(x.float(), dim=1) for x in (result.outputs.data, expected))
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-2)
