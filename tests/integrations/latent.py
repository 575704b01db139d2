"""A tiny DeepSeek for the engines, what its latent rows become in FP8, and a stand-in for its indexer."""

import torch
from transformers.models.deepseek_v3 import modeling_deepseek_v3

# The engines and the kernels know only DeepSeek's own sizes of a head.
SIZES = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
TOP_K = 128
SPARSE = {"index_topk": TOP_K, "index_n_heads": 2, "index_head_dim": 128}
E4M3 = torch.float8_e4m3fn


def chosen_keys(positions):
    """`[tokens, TOP_K]` positions, evenly spaced up to each query's own. One with fewer keys has all, and then -1."""
    places, lengths = torch.arange(TOP_K, device=positions.device), positions[:, None] + 1
    spaced = (places + 1) * lengths // TOP_K - 1
    return torch.where(lengths >= TOP_K, spaced, torch.where(places < lengths, places, -1)).int()


def make_sparse(model):
    """Let each query of transformers' model see only its chosen keys."""

    def hide(attention, arguments, keywords):
        length = keywords["hidden_states"].shape[1]
        mask = keywords["hidden_states"].new_full((length, length + 1), -torch.inf)
        mask.scatter_(1, chosen_keys(torch.arange(length)).long() % (length + 1), 0)
        return arguments, keywords | {"attention_mask": mask[None, None, :, :length]}

    for layer in model.model.layers:
        layer.self_attn.register_forward_pre_hook(hide, with_kwargs=True)


def round_rows(model, monkeypatch, latent, rope):
    """Pass the two parts of each row of transformers' model through these functions."""
    for layer in model.model.layers:
        layer.self_attn.kv_a_layernorm.register_forward_hook(lambda norm, inputs, rows: latent(rows).to(rows.dtype))
    rotate = modeling_deepseek_v3.apply_rotary_pos_emb_interleave

    def rotate_and_round(*arguments):
        q, k = rotate(*arguments)
        return q, rope(k).to(k.dtype)

    monkeypatch.setattr(modeling_deepseek_v3, "apply_rotary_pos_emb_interleave", rotate_and_round)


def in_e4m3(x, scale=1.0):
    return (x.float() / scale).clamp(-448, 448).to(E4M3).float() * scale


def in_groups(latent):
    """As DeepSeek-V3.2's rows of 656 bytes hold it, with scales that are powers of two."""
    groups = latent.float().unflatten(-1, (-1, 128))
    scales = groups.abs().amax(-1, keepdim=True).clamp(min=1e-4) / 448  # the padding token has rows of 0
    return in_e4m3(groups, scales.log2().ceil().exp2()).flatten(-2)
