"""Print how far each kind of KV cache moves a real model's logits from those with an fp32 cache.

    python -m tests.engine.cache_error [MODEL]

The weights are in fp32, so the cache is the only source of error. Calibration sees the very text that is measured.
"""

import sys
from itertools import product
from typing import NamedTuple

import torch
import transformers

from headlong._engine import Decoder
from tests.integrations import pretrained
from tests.targets import FP8

KINDS = [*product(FP8, ("dynamic", "1", "calibrated")), (torch.bfloat16, "none")]


class Error(NamedTuple):
    logits: float  # the mean of each token's relative L2 error, with its logits centred, as the softmax sees them
    divergence: float  # the mean KL divergence, in nats
    same_token: float  # the share of tokens whose likeliest successor is the same


def load(name, length):
    """The model, and the first tokens of a text."""
    tokens = transformers.AutoTokenizer.from_pretrained(name)(pretrained.prose(), return_tensors="pt").input_ids
    return Decoder(transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)), tokens[:, :length]


@torch.no_grad()
def measure(decoder, tokens, kinds):
    """Yield the `Error` of each dtype and kind of scales."""
    length = tokens.shape[1]

    def new_cache(dtype, **options):
        cache = decoder.new_cache(dtype, max_sequences=1, max_length=length, page_size=length, **options)
        cache.add(length)
        return cache

    def run(cache):
        states = decoder.hidden_states(tokens, cache, cache.seq_lens, cache.block_table, decoder.new_rope(length))
        logits = decoder.logits(states)
        return logits.sub_(logits.mean(1, keepdim=True))

    exact = run(wide := new_cache(torch.float32))
    for dtype, scales in kinds:
        cache = new_cache(dtype, dynamic_scales=scales == "dynamic")
        if scales == "calibrated":
            for pool, values in zip((*cache.k, *cache.v), (*wide.k, *wide.v), strict=True):
                pool.scale.copy_(values.abs().amax((0, 1, 3))[:, None] / torch.finfo(dtype).max)
        rows = [_compare(*pair) for pair in zip(run(cache).split(64), exact.split(64), strict=True)]
        yield Error(*torch.cat(rows, 1).mean(1).tolist())


def _compare(found, exact):
    divergence = (exact.softmax(1) * (exact.log_softmax(1) - found.log_softmax(1))).sum(1)
    error = (found - exact).norm(dim=1) / exact.norm(dim=1)
    return torch.stack([error, divergence, found.argmax(1) == exact.argmax(1)])


if __name__ == "__main__":
    decoder, tokens = load(sys.argv[1] if len(sys.argv) > 1 else pretrained.DECODER, 2048)
    print(f"{tokens.shape[1]} tokens\n{'Cache':22}{'Scales':12}Logit error  KL divergence  Same top token")
    for (dtype, scales), error in zip(KINDS, measure(decoder, tokens, KINDS), strict=True):
        print(f"{dtype!s:22}{scales:12}{error.logits:11.2%}{error.divergence:15.5f}{error.same_token:16.1%}")
