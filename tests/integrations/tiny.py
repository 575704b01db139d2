"""Small transformers models with random weights."""

import copy

import torch
import transformers

VOCABULARY = 50

# Large weights, so that attention is far from uniform and a wrong mask shows.
_COMMON = {"vocab_size": VOCABULARY, "initializer_range": 0.2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_LAYERS = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
_GROUPED = {**_LAYERS, "num_key_value_heads": 2, "head_dim": 16}
_SEQUENCE_TO_SEQUENCE = {"d_model": 32, "decoder_start_token_id": 0}

DECODERS = {
    "llama": _GROUPED,
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "scale_attn_by_inverse_layer_idx": True},
    "mistral": {**_GROUPED, "sliding_window": 3},
    "gemma2": {**_GROUPED, "sliding_window": 3, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 4},
    "gpt_oss": {**_GROUPED, "sliding_window": 3, "num_local_experts": 2, "num_experts_per_tok": 2},  # sinks
}
ENCODERS = {
    "bert": _LAYERS,
    "modernbert": {**_LAYERS, "local_attention": 4, "cls_token_id": 1, "sep_token_id": 2},
}
OTHERS = {
    "bart": {
        **_SEQUENCE_TO_SEQUENCE,
        "init_std": 0.2,
        **{
            f"{side}_{name}": size
            for side in ("encoder", "decoder")
            for name, size in (("layers", 1), ("attention_heads", 4), ("ffn_dim", 32))
        },
    },
    "t5": {**_SEQUENCE_TO_SEQUENCE, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 4},  # a position bias
    "llama4_text": {**_GROUPED, "attention_chunk_size": 3, "intermediate_size_mlp": 32, "num_local_experts": 2},
    "bloom": {"hidden_size": 32, "n_layer": 1, "n_head": 4},  # attention code of its own
}


def build(kind, implementation="headlong", **changes):
    """Models of one kind have the same weights."""
    settings = copy.deepcopy({**_COMMON, **{**DECODERS, **ENCODERS, **OTHERS}[kind], **changes})
    config = transformers.AutoConfig.for_model(kind, **settings)
    if config.is_encoder_decoder:
        maker = transformers.AutoModelForSeq2SeqLM
    else:
        maker = transformers.AutoModel if kind in ENCODERS else transformers.AutoModelForCausalLM
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return maker.from_config(config, attn_implementation=implementation).eval()


def tokens(*shape):
    return torch.randint(3, VOCABULARY, shape)


def mask(*rows):
    return torch.tensor([[int(digit) for digit in row] for row in rows])
