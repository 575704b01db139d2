"""Small models with random weights, and transformers' answers for them."""

import copy
import random

import torch
import transformers
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

VOCABULARY = 64
WINDOW = 6
FILES = ["*.json", "*.txt", "model.safetensors"]  # of a pretrained model

# Large weights, so that attention is far from uniform and a wrong mask or scale shows.
COMMON = {
    **{"vocab_size": VOCABULARY, "initializer_range": 0.2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2},
    **{"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "max_position_embeddings": 256},
    "num_attention_heads": 4,
}
GROUPED = {**COMMON, "num_key_value_heads": 2, "head_dim": 16, "tie_word_embeddings": False}
HYBRID = {**GROUPED, "sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA = {**HYBRID, "query_pre_attn_scalar": 4, "tie_word_embeddings": True}
SETTINGS = {
    "llama": GROUPED,
    "mistral": {**GROUPED, "sliding_window": None},
    "qwen2": GROUPED,
    "qwen3": GROUPED,
    "qwen3_moe": {**GROUPED, "num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "gpt2": {"vocab_size": VOCABULARY, "initializer_range": 0.2, "n_embd": 64, "n_layer": 2, "n_head": 4},
    "gemma2": {**GEMMA, "attn_logit_softcapping": 1.0, "hidden_act": "gelu_pytorch_tanh"},
    "gemma3_text": GEMMA,
    "gemma3n_text": {
        **HYBRID,
        **{"num_hidden_layers": 4, "layer_types": HYBRID["layer_types"] * 2, "num_kv_shared_layers": 2},
        **{"vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 16, "tie_word_embeddings": True},
        "activation_sparsity_pattern": [0.0] * 4,
    },
    "granite_swa": {**HYBRID, "attention_multiplier": 0.2},  # sinks
    "olmo3": {**HYBRID, "rope_parameters": {name: {"rope_theta": 1e4} for name in HYBRID["layer_types"]}},
    "lfm2": {**GROUPED, "layer_types": ["conv", "full_attention"]},
    "bert": {**COMMON, "position_embedding_type": "absolute"},
    "deepseek_v3": {
        **COMMON,
        **{"num_key_value_heads": 4, "q_lora_rank": 16, "first_k_dense_replace": 2, "moe_layer_freq": 1},
        "rope_parameters": {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 128},
    },
    "llama4_text": {
        **GROUPED,
        **{"attention_chunk_size": 8, "intermediate_size_mlp": 64, "num_local_experts": 2, "num_hidden_layers": 4},
        **{"moe_layers": [], "interleave_moe_layer_step": 9},
        "attn_temperature_tuning": False,  # which SGLang compiles
        "use_qk_norm": False,  # which SGLang rounds to bf16
    },
    "gemma3": {
        "text_config": GEMMA,
        "vision_config": {**COMMON, "image_size": 16, "patch_size": 8},
        "mm_tokens_per_image": 4,
    },
}
SETTINGS["llama4"] = {
    "text_config": SETTINGS["llama4_text"],
    "vision_config": {**COMMON, "image_size": 16, "patch_size": 8, "vision_output_dim": 64}
    | {"projector_input_dim": 64, "projector_output_dim": 64},
}


def build(folder, kind, maker=transformers.AutoModelForCausalLM, **changes):
    """Save a model for the engine, and return it with transformers' plain attention."""
    torch.manual_seed(0)
    # By name, since SGLang puts classes of its own into AutoConfig.
    config = getattr(transformers, CONFIG_MAPPING_NAMES[kind])(**copy.deepcopy({**SETTINGS[kind], **changes}))
    model = maker.from_config(config, attn_implementation="eager").eval().requires_grad_(False)
    for name, weight in model.named_parameters():
        if name.endswith("sinks"):
            weight.copy_(torch.randn_like(weight).bfloat16() * 2)  # the engine keeps them in bf16
    model.save_pretrained(folder)
    return model


def prompts(*lengths, seed=0):
    draw = random.Random(seed)
    return [[draw.randrange(3, VOCABULARY) for _ in range(length)] for length in lengths]


@torch.no_grad()
def assert_greedy(model, answers, tolerance=2e-4, **inputs):
    """Each token is transformers' choice after the tokens before it, and has its logprob if that was asked for."""
    assert answers
    for answer in answers:
        tokens = torch.tensor([answer.prompt + answer.tokens[:-1]])
        name = "decoder_input_ids" if model.config.is_encoder_decoder else "input_ids"
        best = model(**{name: tokens}, **inputs).logits[0, len(answer.prompt) - 1 :].log_softmax(-1).max(-1)
        assert answer.tokens == best.indices.tolist()
        if answer.logprobs:
            torch.testing.assert_close(torch.tensor(answer.logprobs), best.values, atol=tolerance, rtol=0)
