"""A small engine for Llama, Mistral, Qwen2 and Qwen3, built on Headlong's public API alone.

    decoder = Decoder(network)  # a transformers model; or Decoder.random(config, device, dtype)
    batch = Batch(decoder, Sampler(), rows=8, max_length=2048)
    for token in generate(batch, [Request(prompt, max_new_tokens=64) for prompt in prompts], stops={end_of_text}):
        ...

It is no server: all requests are known at the start, and each reserves the pages for its longest answer.
"""

from headlong._engine.batch import PAGE_SIZE, Batch, Request
from headlong._engine.decoder import Decoder, unsupported
from headlong._engine.sampler import NO_TOKEN, Sampler
from headlong._engine.scheduler import Token, generate

__all__ = [
    "NO_TOKEN",
    "PAGE_SIZE",
    "Batch",
    "Decoder",
    "Request",
    "Sampler",
    "Token",
    "generate",
    "unsupported",
]
