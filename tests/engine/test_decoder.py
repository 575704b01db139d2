"""The engine's logits beside transformers'."""

import copy

import pytest
import torch

from headlong._engine import Decoder, unsupported
from tests.engine.networks import build, configure, draw_tokens, logits_in_chunks

ENDS = [15, 16, 17, 18, 37, 38]  # prefill, decode across the end of a page, prefill again, decode
TOKENS = torch.tensor([draw_tokens(ENDS[-1], seed) for seed in range(2)])
SLIDING = {"use_sliding_window": True, "sliding_window": 5}


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, "factor": 4.0, **settings}}


SERVED = {
    "llama": ("llama", {}),
    "llama_biases": ("llama", {"attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.01}),
    "llama_tied": ("llama", {"tie_word_embeddings": True, "head_dim": 24, "num_key_value_heads": 4}),
    "llama_linear": ("llama", rope("linear")),
    "llama_3": (
        "llama",
        rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=32),
    ),
    "mistral": ("mistral", {"sliding_window": None, "head_dim": 16}),
    "mistral_window": ("mistral", {"sliding_window": 5}),
    "qwen2": ("qwen2", {"sliding_window": 5, "max_window_layers": 0}),  # without use_sliding_window, it is unused
    "qwen2_window": ("qwen2", {**SLIDING, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 16, "rms_norm_eps": 0.1}),
    "qwen3_layer_types": ("qwen3", {**SLIDING, "layer_types": ["sliding_attention", "full_attention"]}),
    "qwen3_yarn": ("qwen3", {"head_dim": 16, **rope("yarn", original_max_position_embeddings=32)}),
}


def expected_logits(network, tokens, ends):
    return network(tokens).logits[:, [end - 1 for end in ends]]


@pytest.mark.parametrize("name", SERVED)
def test_logits_match(name):
    kind, changes = SERVED[name]
    network = build(kind, **changes)
    expected = expected_logits(network, TOKENS, ENDS)
    decoder = Decoder(network)
    torch.testing.assert_close(logits_in_chunks(decoder, TOKENS, ENDS), expected, atol=5e-5, rtol=0)
    assert decoder.backends == {"torch"}


@pytest.mark.parametrize(
    ("kind", "changes", "words"),
    [
        ("gemma", {}, "gemma architecture"),
        ("llama", rope("dynamic"), "dynamic RoPE"),
        ("llama", rope("longrope", short_factor=[1.0] * 4, long_factor=[2.0] * 4), "longrope"),
        ("llama", rope("linear", partial_rotary_factor=0.5), "partial_rotary_factor"),
        ("llama", {"hidden_act": "gelu"}, "gelu"),
        ("llama", {"quantization_config": {"quant_method": "fp8"}}, "quantised"),
        ("llama", {"is_causal": False}, "not causal"),
        ("llama", {"sliding_window": 5}, "sliding_window"),
        ("qwen3", {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        ("qwen3", {"layer_types": ["full_attention", "chunked_attention"]}, "chunked_attention"),
    ],
)
def test_features_that_it_lacks_are_refused(kind, changes, words):
    with pytest.raises(ValueError, match=words):
        Decoder(build(kind, **changes))


def test_a_wrapped_projection_is_refused():
    network = build("llama")
    mlp = network.model.layers[1].mlp
    mlp.up_proj = torch.nn.Sequential(mlp.up_proj)
    assert "layers.1.mlp.up_proj" in unsupported(network)


def test_the_model_shares_its_weights_and_still_runs():
    network = build("qwen2")
    before = network(TOKENS).logits
    Decoder(network)
    attention = network.model.layers[0].self_attn
    assert attention.q_proj.weight.untyped_storage().data_ptr() == attention.v_proj.weight.untyped_storage().data_ptr()
    torch.testing.assert_close(network(TOKENS).logits, before)


def test_random_weights():
    decoder = Decoder.random(configure("qwen3"), "cpu", torch.bfloat16)
    logits = logits_in_chunks(decoder, TOKENS, ENDS)
    assert logits.dtype == torch.bfloat16
    assert 0.5 < logits.std() < 2  # 32 normalised values, times weights of 0.2


def test_casting_the_model_does_not_round_the_angles():
    exact, cast = (Decoder(build("llama").to(dtype)).new_rope(128) for dtype in (torch.float32, torch.bfloat16))
    assert cast.cos.equal(exact.cos)


def test_an_fp8_cache_costs_only_its_rounding():
    network = build("qwen3", head_dim=16)
    expected = expected_logits(network, TOKENS, ENDS)
    error = logits_in_chunks(Decoder(network), TOKENS, ENDS, torch.float8_e4m3fn) - expected
    assert 1e-3 < error.norm() / expected.norm() < 2**-3  # the spacing of E4M3


@pytest.mark.parametrize("factor", [2.0**20, 2.0**-20])
def test_an_fp8_cache_needs_no_calibration(factor):
    network = build("qwen3", head_dim=16)
    expected = logits_in_chunks(Decoder(network), TOKENS, ENDS, torch.float8_e4m3fn)
    for layer in network.model.layers:  # the same model, with keys and values of another size
        attention = layer.self_attn
        for grown, shrunk in ((attention.v_proj, attention.o_proj), (attention.k_norm, attention.q_norm)):
            grown.weight.data *= factor
            shrunk.weight.data /= factor
    assert logits_in_chunks(Decoder(network), TOKENS, ENDS, torch.float8_e4m3fn).equal(expected)


@pytest.mark.only_on("cuda")
def test_qwen3_on_hopper(backend):
    """Against transformers in fp32 on the same weights, it errs at most twice as much as transformers in bf16."""
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 8, "head_dim": 128}
    exact = build("qwen3", **sizes, initializer_range=0.05, max_position_embeddings=512).cuda()
    network = copy.deepcopy(exact)
    for kept, rounded in zip(exact.parameters(), network.parameters(), strict=True):  # not RoPE's frequencies
        rounded.data = rounded.data.bfloat16()
        kept.data = rounded.data.float()
    ends = [250, *range(251, 275), 400, 401]
    tokens = torch.tensor([draw_tokens(ends[-1], seed) for seed in range(2)], device="cuda")
    expected, theirs = expected_logits(exact, tokens, ends), expected_logits(network, tokens, ends)

    decoder = Decoder(network)
    ours = logits_in_chunks(decoder, tokens, ends)
    assert decoder.backends == {"cuda"}
    error, their_error = (ours - expected).abs().max(), (theirs - expected).abs().max()
    print(f"largest error {error:.4f}; transformers' is {their_error:.4f}, in logits up to {expected.abs().max():.2f}")
    assert error <= 2 * their_error < 0.1 * expected.abs().max()
