"""Real models on real text."""

import pytest
import torch
import transformers

import headlong
from tests.integrations import pretrained, tiny
from tests.oracle import assert_matches, unit_in_last_place

pytestmark = [pytest.mark.model, pytest.mark.not_on("interpreter"), pytest.mark.usefixtures("registered")]

SENTENCES = [
    "A man is playing a guitar on the stage.",
    "The river flooded after three days of heavy rain, and the village had to be evacuated by boat.",
    "Yes.",
    "Someone performs music in front of an audience.",
    pretrained.prose()[:900],
    pretrained.prose()[3000:3400],
]


def test_encoder_embeds_a_padded_batch_as_eager_attention_does(backend):
    source = pretrained.encoder_source()
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    batch = tokenizer(SENTENCES, padding=True, return_tensors="pt").to(backend.device)
    real = batch.attention_mask.bool()
    assert real.sum(1).min() < 8 < 128 < real.sum(1).max()

    def run(implementation, dtype):
        # Through fp16, so that every run has the same weights.
        model = transformers.AutoModel.from_pretrained(source, dtype=torch.float16, attn_implementation=implementation)
        states = model.to(backend.device, dtype)(**batch).last_hidden_state.double() * real[..., None]
        return states, torch.nn.functional.normalize(states.sum(1), dim=1)

    exact, eager = run("eager", torch.float32), run("eager", torch.float16)
    ours = run("headlong", torch.float16)

    assert backend.runs == ["forward"] * 6  # one a layer
    for name, exact_part, eager_part, our_part in zip(("states", "embeddings"), exact, eager, ours, strict=True):
        error, eager_error = (our_part - exact_part).abs().max(), (eager_part - exact_part).abs().max()
        print(f"{name} on {backend.id}: error {error:.2e}; eager attention's is {eager_error:.2e}")
        assert error <= 2 * eager_error + 4 * unit_in_last_place(exact_part.abs().max(), torch.float16)
    assert (ours[1] * eager[1]).sum(1).min() > 0.9999
    assert (ours[1][1:] @ ours[1][0]).argmax() + 1 == 3  # the two sentences about music


@pytest.fixture(scope="module")
def activations():
    return pretrained.activations()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("queries", [pretrained.CAPTURED_TOKENS, 1], ids=["prefill", "decode"])
def test_real_activations_keep_the_accuracy_promise(backend, activations, dtype, queries):
    for layer in pretrained.CAPTURED_LAYERS:
        q, k, v = (tensor.to(backend.device, dtype).transpose(1, 2) for tensor in activations[layer])
        q = q[:, -queries:]
        assert_matches(headlong.attention(q, k, v, causal=True, return_lse=True), q, k, v, causal=True)


def test_decoder_logits_match_eager_attention(calls):
    tokenizer = transformers.AutoTokenizer.from_pretrained(pretrained.DECODER, padding_side="left")
    batch = tokenizer(SENTENCES[:3], padding=True, return_tensors="pt")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        pretrained.DECODER, dtype=torch.float32, attn_implementation="eager"
    )
    eager = model(**batch).logits
    model.set_attn_implementation("headlong")
    ours = model(**batch).logits

    assert len(calls) == model.config.num_hidden_layers
    real = batch.attention_mask.bool()
    torch.testing.assert_close(ours[real], eager[real], atol=1e-3, rtol=0)  # the logits reach about 30


def test_gpt2_continues_a_padded_batch_as_eager_attention_does(calls):
    tokenizer = transformers.AutoTokenizer.from_pretrained(pretrained.GPT2, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    batch = tokenizer(SENTENCES[:3], padding=True, return_tensors="pt")
    model = transformers.AutoModelForCausalLM.from_pretrained(pretrained.GPT2, attn_implementation="headlong")
    ours = tiny.generate(model, batch.input_ids, batch.attention_mask)
    model.set_attn_implementation("eager")
    eager = tiny.generate(model, batch.input_ids, batch.attention_mask)

    assert len(calls) == 8 * model.config.n_layer
    tiny.assert_no_dense_mask(calls)
    torch.testing.assert_close(ours, eager, atol=1e-3, rtol=0)  # the logits reach about 200


def test_whisper_transcribes_as_eager_attention_does(calls):
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(pretrained.WHISPER, attn_implementation="headlong")
    options = {"language": "en", "max_new_tokens": 4, "return_dict_in_generate": True, "output_logits": True}
    sound = pretrained.sound()[:1]
    ours = model.generate(sound, **options)
    model.set_attn_implementation("eager")
    eager = model.generate(sound, **options)

    assert len(calls) == 4 + 8 * len(ours.logits)  # the encoder once, then self- and cross-attention
    tiny.assert_no_dense_mask(calls)
    assert torch.equal(ours.sequences, eager.sequences)
    torch.testing.assert_close(ours.logits, eager.logits, atol=1e-3, rtol=0)
