"""A real model's text and logits."""

import pytest
import torch
import transformers

from headlong._engine import Batch, Decoder, Request, Sampler
from tests.engine.cache_error import load, measure
from tests.engine.networks import answers, logits_in_chunks
from tests.integrations import pretrained

STEPS = 20
PROMPTS = ["Once upon a time", "def fibonacci(n):\n", pretrained.prose()[:250]]


@pytest.mark.model
def test_greedy_text_equals_transformers_alone_and_batched():
    tokenizer = transformers.AutoTokenizer.from_pretrained(pretrained.DECODER, padding_side="left")
    network = transformers.AutoModelForCausalLM.from_pretrained(pretrained.DECODER, dtype=torch.float32)
    network.generation_config = transformers.GenerationConfig()  # with no end of text
    padded = tokenizer(PROMPTS, padding=True, return_tensors="pt")
    expected = network.generate(**padded, max_new_tokens=STEPS)[:, padded.input_ids.shape[1] :].tolist()
    assert [len(tokens) for tokens in expected] == [STEPS] * len(PROMPTS)

    decoder = Decoder(network)
    requests = [Request(tokenizer(prompt).input_ids, STEPS) for prompt in PROMPTS]
    for rows in (1, len(PROMPTS)):
        assert answers(Batch(decoder, Sampler(), rows=rows, max_length=160, chunk=24), requests) == expected


@pytest.mark.model
def test_dynamic_scales_are_as_accurate_as_calibrated_ones():
    kinds = [(torch.float8_e4m3fn, "calibrated"), (torch.float8_e4m3fn, "dynamic")]
    calibrated, dynamic = (error.logits for error in measure(*load(pretrained.DECODER, 128), kinds))
    assert 1e-3 < dynamic <= calibrated


@pytest.mark.model
@pytest.mark.only_on("cuda")
def test_16_bit_logits_are_as_accurate_as_eager_attentions(backend):
    tokenizer = transformers.AutoTokenizer.from_pretrained(pretrained.DECODER)
    exact = transformers.AutoModelForCausalLM.from_pretrained(
        pretrained.DECODER, dtype=torch.float32, attn_implementation="eager"
    ).to(backend.device)
    network = transformers.AutoModelForCausalLM.from_pretrained(
        pretrained.DECODER, dtype=torch.bfloat16, attn_implementation="eager"
    ).to(backend.device)
    tokens = torch.tensor(tokenizer(pretrained.prose()).input_ids[:640], device=backend.device).view(2, 320)
    ends = [150, 300, *range(301, 321)]  # a prompt in two chunks, and then decode
    wanted, eager = (model(tokens).logits[:, [end - 1 for end in ends]].float() for model in (exact, network))

    decoder = Decoder(network)
    ours = logits_in_chunks(decoder, tokens, ends).float()
    assert decoder.backends == {backend.name}
    # Each row's error varies with how its roundings fall, so each is held to eager attention's worst.
    errors, eager_errors = ((logits - wanted).norm(dim=-1) / wanted.norm(dim=-1) for logits in (ours, eager))
    print(f"worst row: {errors.max():.2e}; eager attention's is {eager_errors.max():.2e}")
    assert errors.max() <= 2 * eager_errors.max()
    assert errors.mean() <= 2 * eager_errors.mean()
