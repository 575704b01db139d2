"""Starts vLLM on Headlong, and compares its answers with those of transformers' eager attention."""

import contextlib
import copy
import random

import torch
import transformers
from vllm import LLM, SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory

import headlong
from tests.integrations import tiny

# A step has so few tokens that the longer prompts come in chunks, beside other requests' decodes.
OPTIONS = {
    "attention_backend": "HEADLONG",
    "dtype": "float32",
    "enforce_eager": True,
    "max_model_len": 128,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 32,
    "block_size": 16,
    "kv_cache_memory_bytes": 1 << 22,
    "skip_tokenizer_init": True,
    "compilation_config": {"custom_ops": ["none"]},
    "kernel_config": {"enable_jit_warmup": False},
}
NEW_TOKENS = 6


def saved(folder, kind, **changes):
    """Returns transformers' model."""
    model = tiny.build(kind, "eager", **{"max_position_embeddings": 2048} | changes)
    for name, parameter in model.named_parameters():
        if "sinks" in name:
            parameter.data.copy_(torch.linspace(-1, 3, len(parameter)))
    model.save_pretrained(folder)
    return model


@contextlib.contextmanager
def started(model, **options):
    with contextlib.ExitStack() as stack:
        stack.callback(cleanup_dist_env_and_memory)
        llm = LLM(str(model), **copy.deepcopy(OPTIONS | options))
        stack.callback(llm.llm_engine.engine_core.shutdown)
        yield llm


def prompts(*lengths, seed=0):
    draw = random.Random(seed)
    return [[draw.randrange(3, tiny.VOCABULARY) for _ in range(length)] for length in lengths]


def generate(llm, prompts, tokens=NEW_TOKENS):
    sampling = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False, logprobs=0)
    return llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], sampling, use_tqdm=False)


def logprobs(result):
    (answer,) = result.outputs
    return [step[token].logprob for token, step in zip(answer.token_ids, answer.logprobs, strict=True)]


@torch.no_grad()
def assert_greedy(results, model: transformers.PreTrainedModel, tolerance=2e-4):
    """Each token is the model's likeliest after those before it, and has the same log-probability."""
    for result in results:
        prompt, answer = list(result.prompt_token_ids), list(result.outputs[0].token_ids)
        logits = model(torch.tensor([prompt + answer[:-1]]), use_cache=False).logits[0, len(prompt) - 1 :]
        expected, tokens = logits.log_softmax(1).max(1)
        assert answer == tokens.tolist()
        torch.testing.assert_close(torch.tensor(logprobs(result)), expected, rtol=0, atol=tolerance)


@contextlib.contextmanager
def served_by(*functions):
    """These must be called inside, in this process."""
    with headlong.record() as calls:
        yield
    assert {call.function for call in calls} >= set(functions)
