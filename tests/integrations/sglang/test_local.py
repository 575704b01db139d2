"""Gemma 3's image spans, and Llama 4's chunked local attention."""

import pytest
import transformers
from sglang.srt.model_executor.model_runner import ModelRunner

from tests.integrations import tiny
from tests.integrations.sglang import engine, graphs, models
from tests.integrations.sglang.test_models import CHUNKED, FIRST, SECOND

pytestmark = pytest.mark.usefixtures("_llama4_without_rope")

PROMPTS = [tiny.illustrated(*parts) for parts in ([3], [5, "a", 4], [40, "b", 2, "c", 7], ["d", 1])]
IMAGES = {"enable_multimodal": True, "chunked_prefill_size": -1, "skip_tokenizer_init": False}
IMAGES |= {"mm_attention_backend": "sdpa"}


def gemma3(folder, window):
    return tiny.saved_gemma3(folder, window, hidden_act="quick_gelu")  # which SGLang uses whatever the model says


def ranged(calls):
    return [call for call in calls if "key_ranges" in call.features]


def ask(*batches):
    def work(server):
        sampling = {"temperature": 0, "max_new_tokens": 6, "ignore_eos": True}
        return [
            answer
            for batch in batches
            for answer in server.generate(
                [text for text, _ in batch], sampling, image_data=[images for _, images in batch], return_logprob=True
            )
        ]

    return work


def check(model, processor, prompts, answers, **options):
    for prompt, answer in zip(prompts, answers, strict=True):
        logprobs = [entry[0] for entry in answer["meta_info"]["output_token_logprobs"]]
        tiny.assert_greedy_with_images(model, processor, prompt, answer["output_ids"], logprobs, **options)


@pytest.mark.parametrize(("window", "page_size"), [(6, 1), (20, 16)])
def test_image_spans(tmp_path, window, page_size):
    """The first window is shorter than an image, and the second page ends inside one. Decodes replay graphs."""
    model, processor = gemma3(tmp_path, window)
    turn, text = [tiny.illustrated(5, "a", 3)], [tiny.illustrated(31)]
    options = IMAGES | {"page_size": page_size, "cuda_graph_bs_decode": [2, 4]}
    answers, calls = engine.run(tmp_path, ask(PROMPTS, turn, text), graphs.install, **options)
    check(model, processor, PROMPTS + turn + text, answers)
    with pytest.raises(AssertionError):
        check(model, processor, PROMPTS[1:2], answers[1:2], spans=False)
    assert page_size == 1 or answers[-2]["meta_info"]["cached_tokens"] == 16
    assert all(max(call.queries) > 1 and call.lengths != [31] for call in ranged(calls))


@pytest.mark.parametrize("page_size", [1, 16])
def test_local_chunks_in_mixed_batches_and_after_cached_prefixes(tmp_path, page_size):
    model = models.build(tmp_path, "llama4_text")

    def work(server):  # the engine mixes no batch that asks for logprobs
        return engine.generate(FIRST, logprobs=False)(server) + engine.generate(SECOND, models.prompts(7))(server)

    answers, calls = engine.run(tmp_path, work, page_size=page_size, **CHUNKED)
    models.assert_greedy(model, answers)
    assert any(answer.info["cached_tokens"] for answer in answers)
    assert any(1 in call.queries for call in ranged(calls))
    assert all(max(call.queries) > 1 and call.lengths != [7] for call in ranged(calls))


def test_chunked_layers_lose_their_old_pages(tmp_path):
    """The released Llama 4 keeps them in a pool of their own, which is too small for these sequences."""
    model = models.build(tmp_path, "llama4", transformers.AutoModelForImageTextToText)
    work = engine.generate(models.prompts(150, 120), tokens=20)
    answers, calls = engine.run(tmp_path, work, page_size=4, swa_full_tokens_ratio=0.125, chunked_prefill_size=20)
    models.assert_greedy(model, answers)
    assert any(max(call.lengths) > call.pages * call.page_size for call in ranged(calls))


def test_local_chunks_follow_a_graphs_replays(tmp_path):
    model = models.build(tmp_path, "llama4_text")
    answers, calls = engine.run(tmp_path, engine.generate(FIRST[:3]), graphs.install, cuda_graph_bs_decode=[4])
    models.assert_greedy(model, answers)
    assert any(call.queries == [1] * 4 and call.features == ["key_start"] for call in calls)


def test_local_chunks_with_chains_of_drafts_in_graphs(tmp_path):
    model = models.build(tmp_path / "target", "llama4_text")
    models.build(tmp_path / "draft", "llama")
    drafts = {"algorithm": "STANDALONE", "draft_model_path": str(tmp_path / "draft"), "eagle_topk": 1}
    drafts |= {"num_steps": 3, "num_draft_tokens": 4, "draft_attention_backend": "triton"}
    options = {f"speculative_{name}": value for name, value in drafts.items()}
    work = engine.generate(FIRST[:3], logprobs=False)
    answers, calls = engine.run(tmp_path / "target", work, graphs.install, cuda_graph_bs_decode=[4], **options)
    models.assert_greedy(model, answers)
    assert any(call.queries == [4] * 4 for call in ranged(calls))


def test_deterministic_mode_gives_ranges_to_every_prefill(tmp_path, monkeypatch):
    """Otherwise a neighbour's image, or its length, would choose a request's kernel."""
    monkeypatch.setattr(ModelRunner, "maybe_enable_batch_invariant_mode", lambda runner: None)  # matmuls for a GPU
    options = {"enable_deterministic_inference": True, "chunked_prefill_size": -1}
    model = models.build(tmp_path / "llama", "llama4_text")
    answers, calls = engine.run(tmp_path / "llama", engine.generate(models.prompts(3)), **options)
    models.assert_greedy(model, answers)
    assert [call.lengths for call in ranged(calls)] == [[3]] * 3

    model, processor = gemma3(tmp_path / "gemma", 20)
    answers, calls = engine.run(tmp_path / "gemma", ask(PROMPTS[:1]), **options | IMAGES)
    check(model, processor, PROMPTS[:1], answers)
    assert [call.lengths for call in ranged(calls)] == [[3]] * 2
