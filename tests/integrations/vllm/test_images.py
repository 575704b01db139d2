"""Gemma 3 with images, whose tokens see each other."""

from functools import partial

import pytest
import torch
from vllm import SamplingParams
from vllm.v1.attention.backend import AttentionCGSupport

import headlong
from headlong._backends.cuda.jit.program import dry_run
from tests.integrations import tiny
from tests.integrations.vllm.engine import logprobs, started

# A GPU's platform keeps images whole by itself.
OPTIONS = {"skip_tokenizer_init": False, "disable_chunked_mm_input": True, "limit_mm_per_prompt": {"image": 2}}
OPTIONS |= {"max_num_batched_tokens": 48}
PROMPTS = [tiny.illustrated(*parts) for parts in ([3], [5, "a", 4], [40, "b", 2, "c", 7], ["d", 1])]
TURN = tiny.illustrated(5, "a", 3)


def ask(llm, prompts):
    sampling = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logprobs=0, logit_bias={5: -100})
    requests = [{"prompt": text, "multi_modal_data": {"image": images} if images else {}} for text, images in prompts]
    return llm.generate(requests, sampling, use_tqdm=False)


def check(model, processor, prompts, results, **options):
    for prompt, result in zip(prompts, results, strict=True):
        answer = list(result.outputs[0].token_ids)
        tiny.assert_greedy_with_images(model, processor, prompt, answer, logprobs(result), **options)


@pytest.fixture
def calls(monkeypatch):
    """The keywords of each call that reads keys."""
    seen = []

    def note(q, k_cache, v_cache, seq_lens, *arguments, original=headlong.paged_attention, **options):
        if seq_lens.any():
            seen.append({**options, "counts": options["cu_seqlens_q"].diff().tolist(), "lengths": seq_lens.tolist()})
        return original(q, k_cache, v_cache, seq_lens, *arguments, **options)

    monkeypatch.setattr(headlong, "paged_attention", note)
    return seen


def test_chunks_mixed_batches_and_a_prefix_that_ends_in_an_image(tmp_path, calls):
    model, processor = tiny.saved_gemma3(tmp_path, window=20)
    with started(tmp_path, **OPTIONS) as llm:
        results = ask(llm, PROMPTS) + ask(llm, [TURN])
        ranged = [call for call in calls if "key_ranges" in call]
        calls.clear()
        ask(llm, [tiny.illustrated(30)])
    check(model, processor, [*PROMPTS, TURN], results)
    with pytest.raises(AssertionError):
        check(model, processor, PROMPTS[1:2], results[1:2], spans=False)
    assert results[-1].num_cached_tokens == 16
    assert any(1 in call["counts"] for call in ranged)
    assert all(call["max_seqlen_q"] > 1 for call in ranged)
    assert {call["window"] for call in ranged} == {None, (19, None)}
    assert calls
    assert not any("key_ranges" in call for call in calls)


def test_spans_longer_than_the_window_are_causal_as_in_vllms_own_back_ends(tmp_path):
    model, processor = tiny.saved_gemma3(tmp_path, window=8)
    with started(tmp_path, **OPTIONS) as llm:
        check(model, processor, PROMPTS[1:2], ask(llm, PROMPTS[1:2]), spans=False)


def test_layers_that_cut_spans_to_their_window_beside_causal_ones(tmp_path, monkeypatch):
    """These are Gemma 4's settings, and its masks."""
    from transformers.models.gemma3 import modeling_gemma3
    from vllm.model_executor.models import gemma3, gemma3_mm

    def layer(*arguments, original=gemma3.Attention, **options):
        slides = options["per_layer_sliding_window"] is not None
        return original(*arguments, **options, use_mm_prefix=slides, mm_prefix_clamp_sliding_window=slides)

    def masks(original=modeling_gemma3.create_masks_for_vision_model, **options):
        causal = original(**options | {"block_sequence_ids": torch.full_like(options["block_sequence_ids"], -1)})
        return original(**options) | {"full_attention": causal["full_attention"]}

    model, processor = tiny.saved_gemma3(tmp_path, window=8)
    monkeypatch.setattr(gemma3, "Attention", layer)
    monkeypatch.setattr(gemma3_mm.Gemma3ForConditionalGeneration, "mm_prefix_clamp_sliding_window", True, raising=False)
    monkeypatch.setattr(modeling_gemma3, "create_masks_for_vision_model", masks)
    with started(tmp_path, **OPTIONS) as llm:
        check(model, processor, PROMPTS, ask(llm, PROMPTS))


@pytest.mark.parametrize(("text_only", "support"), [(False, "UNIFORM_BATCH"), (True, "ALWAYS")])
def test_full_graphs_hold_no_step_with_an_image(tmp_path, text_only, support):
    from vllm import EngineArgs

    from headlong.integrations.vllm._metadata import HeadlongBuilder

    tiny.saved_gemma3(tmp_path, window=20)
    config = EngineArgs(str(tmp_path), language_model_only=text_only).create_engine_config()
    assert HeadlongBuilder.get_cudagraph_support(config, None) == AttentionCGSupport[support]


def test_batch_invariance_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    tiny.saved_gemma3(tmp_path, window=20)
    with pytest.raises(NotImplementedError, match="invariance with image spans"), started(tmp_path, **OPTIONS):
        pass


def test_spans_that_reach_behind_a_window_are_refused(tmp_path):
    tiny.saved_gemma3(tmp_path, window=8)
    options = OPTIONS | {"hf_overrides": {"text_config": {"mm_prefix_clamp_sliding_window": True}}}
    with pytest.raises(NotImplementedError, match="behind a sliding window"), started(tmp_path, **options) as llm:
        llm.collective_rpc(lambda worker: worker.model_runner.profile_run())  # as a GPU's worker always does


def test_requests_need_no_kernel_that_the_start_did_not(tmp_path, monkeypatch):
    """Each call is also made as a dry run for Hopper, which names its kernels."""
    kernels, ranged = set(), set()

    def call(function, *arguments, **options):
        with dry_run() as sources, headlong.use_backend("cuda"):
            function(*arguments, **options)
        kernels.update(sources)
        ranged.update(sources if "key_ranges" in options else ())
        return function(*arguments, **options)

    monkeypatch.setattr(headlong, "paged_attention", partial(call, headlong.paged_attention))
    tiny.saved_gemma3(tmp_path, window=20)
    with started(tmp_path, **OPTIONS, dtype=torch.bfloat16) as llm:
        llm.collective_rpc(lambda worker: worker.model_runner.profile_run())
        warm, _, _ = set(kernels), kernels.clear(), ranged.clear()
        ask(llm, PROMPTS)
    assert ranged
    assert kernels <= warm
