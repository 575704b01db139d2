"""Small decoders with random weights, and ways to run them."""

import copy

import torch
import transformers

from headlong._engine import generate

VOCABULARY = 50

# Large weights, so that attention is far from uniform and a wrong position or window shows.
SMALL = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "initializer_range": 0.2,
}


def configure(kind, **changes):
    return transformers.AutoConfig.for_model(kind, **copy.deepcopy(SMALL | changes))


def build(kind, **changes):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        network = transformers.AutoModelForCausalLM.from_config(configure(kind, **changes), attn_implementation="eager")
        for parameter in network.parameters():
            if parameter.dim() == 1:  # biases start at 0 and norms at 1, which would hide a mix-up
                parameter.data += 0.3 * torch.randn_like(parameter)
    return network.eval()


def draw_tokens(count, seed=0):
    return torch.randint(VOCABULARY, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


def logits_in_chunks(decoder, tokens, ends, kv_dtype=None, **options):
    """The logits after each of `ends` tokens of [B, S], as [B, len(ends), vocabulary]."""
    cache = decoder.new_cache(kv_dtype, max_sequences=len(tokens), max_length=ends[-1], **options)
    rope, rows, logits = decoder.new_rope(ends[-1]), [cache.add() for _ in tokens], []
    for start, end in zip([0, *ends], ends, strict=False):
        cache.grow(rows, end - start)
        logits.append(decoder(tokens[:, start:end], cache, cache.seq_lens, cache.block_table, rope))
    return torch.stack(logits, dim=1)


def answers(batch, requests, stops=(), **options):
    """Each request's tokens."""
    found, ended = [[] for _ in requests], []
    for token in generate(batch, requests, stops, **options):
        assert token.request not in ended
        found[token.request].append(token.value)
        ended += [token.request] * token.last
    assert sorted(ended) == list(range(len(requests)))
    return found
