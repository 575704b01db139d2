"""`attn_implementation="headlong"` against eager attention."""

import subprocess
import sys

import pytest
import torch
import transformers

from tests.integrations import tiny
from tests.oracle import unit_in_last_place

# The newest transformers calls it `cache`, which the oldest does not know.
pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")

PADDINGS = {
    "none": None,
    "ones": tiny.mask("11111111", "11111111"),
    "left": tiny.mask("00011111", "11111111", "00000001"),
    "right": tiny.mask("11111000", "11111111", "10000000"),
    "both": tiny.mask("00111100", "01111111", "00000000"),
    "holes": tiny.mask("11001110", "11111111"),
}


def assert_close(ours, eager):
    torch.testing.assert_close(ours, eager, atol=5e-5, rtol=0)


def assert_no_dense_mask(calls):
    """So the `cuda` back end would serve them."""
    assert calls
    assert all(call.mask is None and call.bias is None for call in calls)


def generate(model, tokens, mask, **options):
    """The logits of 8 greedy steps, [B, 8, vocabulary]."""
    options = {"disable_compile": True, "do_sample": False, "eos_token_id": None, **options}
    result = model.generate(
        tokens, attention_mask=mask, max_new_tokens=8, output_logits=True, return_dict_in_generate=True, **options
    )
    return torch.stack(result.logits, 1)


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("kind", [*tiny.DECODERS, *tiny.ENCODERS])
def test_padded_batch(kind, padding, calls):
    mask = PADDINGS[padding]
    real = torch.ones(2, 8, dtype=torch.bool) if mask is None else mask.bool()
    tokens = tiny.tokens(*real.shape)
    ours, eager = (tiny.build(kind, name)(tokens, attention_mask=mask)[0] for name in ("headlong", "eager"))
    assert_close(ours[real], eager[real])
    assert ours.isfinite().all()
    assert len(calls) == 2
    if padding != "holes":
        assert_no_dense_mask(calls)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("kind", tiny.DECODERS)
def test_left_padded_prompts_generate_as_when_alone(kind, cache, calls):
    tokens, mask = tiny.tokens(2, 5), tiny.mask("00011", "11111")
    ours = generate(tiny.build(kind), tokens, mask, cache_implementation=cache)
    assert_no_dense_mask(calls)
    eager = tiny.build(kind, "eager")
    assert_close(ours[:1], generate(eager, tokens[:1, 3:], mask[:1, 3:]))
    assert_close(ours[1:], generate(eager, tokens[1:], mask[1:]))


def in_chunks(model, tokens, mask, cache):
    """The logits of 12 tokens that come a few at a time."""
    if cache == "static":
        cache = transformers.StaticCache(model.config, max_cache_len=16)
    else:
        cache = transformers.DynamicCache(config=model.config)
    logits = [
        model(tokens[:, start:end], attention_mask=None if mask is None else mask[:, :end], past_key_values=cache)[0]
        for start, end in ((0, 2), (2, 7), (7, 8), (8, 11), (11, 12))
    ]
    return torch.cat(logits, 1)


@pytest.mark.parametrize("mask", [None, tiny.mask("000111111111", "111111111111")], ids=["plain", "padded"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_chunks_after_a_cache(kind, cache, mask, calls):
    tokens = tiny.tokens(2, 12)
    ours, eager = in_chunks(tiny.build(kind), tokens, mask, cache), tiny.build(kind, "eager")(tokens, mask).logits
    real = slice(None) if mask is None else mask.bool()
    assert_close(ours[real], eager[real])
    assert_no_dense_mask(calls)


@pytest.mark.not_on("interpreter")
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_each_back_end_serves_a_padded_decoder(backend, cache):
    tokens, mask = tiny.tokens(2, 12).to(backend.device), tiny.mask("000111111111", "111111111111").to(backend.device)

    def logits(implementation, dtype):
        model = tiny.build("mistral", implementation, head_dim=64, sliding_window=6).half()
        return in_chunks(model.to(backend.device, dtype), tokens, mask, cache)[mask.bool()].float()

    exact = logits("eager", torch.float32)
    eager_error = (logits("eager", torch.float16) - exact).abs().max()
    error = (logits("headlong", torch.float16) - exact).abs().max()
    assert len(backend.runs) == 10
    assert error <= 2 * eager_error + 4 * unit_in_last_place(exact.abs().max(), torch.float16)


# A sliding cache counts its tokens in a Python integer, which takes a second compilation to become symbolic.
@pytest.mark.parametrize(("kind", "changes", "compilations"), [("llama", {}, 1), ("gemma2", {"sliding_window": 32}, 2)])
def test_compiled_steps_keep_the_key_range(kind, changes, compilations, calls):
    graphs = []

    def compiler(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    config = transformers.CompileConfig(fullgraph=True, backend=compiler, mode=None)
    config._compile_all_devices = True
    tokens, mask = tiny.tokens(2, 5), tiny.mask("00011", "11111")
    options = {"cache_implementation": "static", "compile_config": config, "disable_compile": False}
    ours = generate(tiny.build(kind, **changes), tokens, mask, **options)
    assert_close(ours, generate(tiny.build(kind, "eager", **changes), tokens, mask))
    assert 1 <= len(graphs) <= compilations
    assert_no_dense_mask(calls)


@pytest.mark.parametrize("padding", ["none", "left", "holes"])
def test_a_whole_forward_pass_compiles(padding, calls):
    torch.compiler.reset()
    mask = PADDINGS[padding]
    tokens = tiny.tokens(2 if mask is None else len(mask), 8)
    ours = torch.compile(tiny.build("llama"), fullgraph=True, backend="eager")(tokens, attention_mask=mask).logits
    real = slice(None) if mask is None else mask.bool()
    assert_close(ours[real], tiny.build("llama", "eager")(tokens, attention_mask=mask).logits[real])
    assert len(calls) == 2


def separately(kind, tokens, lengths):
    eager = tiny.build(kind, "eager")
    documents = [document for row, own in zip(tokens, lengths, strict=True) for document in row.split(own)]
    return torch.cat([eager(document[None]).logits[0] for document in documents]).unflatten(0, tokens.shape)


@pytest.mark.parametrize("lengths", [[[3, 2]], [[1, 6, 2], [9], [4, 5]]], ids=["one-row", "three-rows"])
@pytest.mark.parametrize("use_cache", [True, False])
@pytest.mark.parametrize("kind", tiny.DECODERS)
def test_position_ids_keep_packed_documents_apart(kind, use_cache, lengths, calls):
    positions = torch.tensor([[position for length in row for position in range(length)] for row in lengths])
    tokens = tiny.tokens(*positions.shape)
    ours = tiny.build(kind)(tokens, position_ids=positions, use_cache=use_cache).logits
    assert_close(ours, separately(kind, tokens, lengths))
    assert_no_dense_mask(calls)


def test_packed_documents_fill_a_static_cache():
    model, tokens = tiny.build("llama"), tiny.tokens(1, 5)
    cache = transformers.StaticCache(model.config, max_cache_len=9)
    ours = model(tokens, position_ids=torch.tensor([[0, 1, 2, 0, 1]]), past_key_values=cache).logits
    assert_close(ours, separately("llama", tokens, [[3, 2]]))


def test_the_flattening_collator(calls):
    tokens = tiny.tokens(1, 9)
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    batch = collate([{"input_ids": document.tolist()} for document in tokens[0].split([4, 5])])
    assert_close(tiny.build("mistral")(**batch).logits, separately("mistral", tokens, [[4, 5]]))
    assert [call.cu_seqlens_q.tolist() for call in calls] == [[0, 4, 9]] * 2


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("kind", ["bart", "t5"])
def test_encoder_decoder(kind, cache, calls):
    tokens, mask = tiny.tokens(3, 8), PADDINGS["right"]
    ours = generate(tiny.build(kind), tokens, mask, cache_implementation=cache)
    assert_close(ours, generate(tiny.build(kind, "eager"), tokens, mask))
    assert calls
    assert all(call.mask is None for call in calls)


def test_an_unknown_pattern_becomes_a_dense_mask(calls):
    tokens, mask = tiny.tokens(3, 8), PADDINGS["left"]
    ours, eager = (generate(tiny.build("llama4_text", name), tokens, mask) for name in ("headlong", "eager"))
    assert_close(ours, eager)
    assert any(call.mask is not None for call in calls)


@pytest.mark.parametrize("boolean", [True, False])
def test_a_four_dimensional_mask_is_the_whole_truth(boolean):
    tokens = tiny.tokens(2, 6)
    kept = (torch.rand(2, 1, 6, 6) < 0.5) | torch.eye(6, dtype=torch.bool)  # not causal
    added = torch.where(kept, 0, torch.finfo(torch.float32).min)
    ours = tiny.build("llama")(tokens, attention_mask=kept if boolean else added).logits
    assert_close(ours, tiny.build("llama", "eager")(tokens, attention_mask=added).logits)


def test_dropout_is_for_training_only(calls):
    model = tiny.build("llama", attention_dropout=0.25, num_hidden_layers=1)
    model(tiny.tokens(1, 4))
    model.train()(tiny.tokens(1, 4))
    assert [call.dropout_p for call in calls] == [0, 0.25]


def assert_same_gradients(ours, eager):
    """Of two models' parameters."""
    gradients = [{name: weight.grad for name, weight in model.named_parameters()} for model in (ours, eager)]
    assert any(gradient is not None for gradient in gradients[1].values())
    torch.testing.assert_close(*gradients, atol=1e-6, rtol=1e-5)  # some weights' gradients are near 1e-3


def train(model, tokens, mask=None, **arguments):
    """Fill the gradients, from a loss on the real tokens."""
    with torch.enable_grad():
        result = model(tokens, attention_mask=mask, **arguments)[0]
        real = result if mask is None or "decoder_input_ids" in arguments else result[mask.bool()]
        real.sin().mean().backward()
    return model


@pytest.mark.parametrize(
    ("kind", "padding"), [*((kind, "left") for kind in (*tiny.DECODERS, *tiny.ENCODERS, "t5")), ("llama", "holes")]
)
def test_gradients(kind, padding, calls):
    mask = PADDINGS[padding]
    tokens = tiny.tokens(*mask.shape)
    arguments = {"decoder_input_ids": tokens[:, :5]} if kind == "t5" else {}
    assert_same_gradients(*(train(tiny.build(kind, name), tokens, mask, **arguments) for name in ("headlong", "eager")))
    assert calls


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradients_of_packed_documents_with_checkpoints(reentrant, calls):
    tokens, positions = tiny.tokens(2, 5), torch.tensor([[0, 1, 2, 0, 1], [0, 0, 1, 2, 3]])
    ours, eager = (tiny.build("llama", name).train() for name in ("headlong", "eager"))
    ours.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same_gradients(*(train(model, tokens, position_ids=positions, use_cache=False) for model in (ours, eager)))
    assert [call.packed for call in calls] == [True] * 4


_OFFSETS = {name: torch.tensor([0, 2, 4], dtype=torch.int32) for name in ("cu_seq_lens_q", "cu_seq_lens_k")}


@pytest.mark.parametrize(
    ("rows", "arguments", "error", "words"),
    [
        (1, {"output_attentions": True}, ValueError, "cannot honour output_attentions"),
        (1, {"head_mask": torch.ones(4)}, ValueError, "cannot honour head_mask"),
        (2, _OFFSETS, ValueError, "cu_seq_lens_q only for one row"),
        (1, {**_OFFSETS, "attention_mask": tiny.mask("0111")}, ValueError, "cannot combine packed documents"),
        (1, {"attention_mask": torch.ones(1, 1, 4, 4, dtype=torch.long)}, TypeError, "attention_mask .* torch.int64"),
        (1, {"attention_mask": torch.ones(1, 4, 4)}, ValueError, "attention_mask has shape"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(rows, arguments, error, words):
    with pytest.raises(error, match=words):
        tiny.build("llama")(tiny.tokens(rows, 4), **arguments)


def test_a_model_with_attention_of_its_own_is_refused():
    with pytest.raises((ValueError, AttributeError), match="headlong"):
        tiny.build("bloom")(tiny.tokens(3, 8), attention_mask=PADDINGS["left"])


def test_other_implementations_are_untouched(calls):
    tiny.build("llama", "sdpa")(tiny.tokens(1, 4))
    assert not calls


def test_the_package_does_not_import_transformers():
    program = "import sys, headlong, headlong._cli; sys.exit('transformers' in sys.modules)"
    subprocess.run([sys.executable, "-c", f"import sys; sys.path[:] = {sys.path!r}; {program}"], check=True)
