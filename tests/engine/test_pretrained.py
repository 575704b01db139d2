"""A real model's text."""

import pytest
import torch
import transformers

from headlong._engine import Batch, Decoder, Request, Sampler
from tests.engine.networks import answers
from tests.integrations import pretrained

STEPS = 64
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
