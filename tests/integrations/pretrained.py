"""Real models and real activations for tests.

They come from the Hugging Face Hub, or from the folder that HEADLONG_TEST_MODELS names. For a machine with no network,
`python -m tests.integrations.pretrained FOLDER` fills such a folder, with about 57 MiB. With `--shrunken` it
writes the first layers of GPT-2 and Whisper instead, about 47 MiB.
"""

import os
import sys
from pathlib import Path

import pytest
import torch
import transformers
from transformers.integrations.sdpa_attention import sdpa_attention_forward

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
DECODER = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
WHISPER = "openai/whisper-tiny"

# Several tiles of queries and of keys, and a ragged last one.
CAPTURED_TOKENS = 421
CAPTURED_LAYERS = (0, 1, 3, 8, 14, 20, 26, 29)


def prose():
    """The project's licence: ten thousand characters of real English."""
    return " ".join((Path(__file__).parents[2] / "LICENSE").read_text(encoding="utf-8").split())


def encoder_source():
    folder = os.environ.get("HEADLONG_TEST_MODELS")
    return os.path.join(folder, "encoder") if folder else ENCODER


def activations():
    """The decoder's q, k and v after RoPE, by layer, as bf16 [1, H, S, D]."""
    folder = os.environ.get("HEADLONG_TEST_MODELS")
    return torch.load(Path(folder, "activations.pt")) if folder else _capture()


@torch.no_grad()
def _capture():
    captured = {}

    def capture(module, q, k, v, *arguments, **keywords):
        if module.layer_idx in CAPTURED_LAYERS:
            captured[module.layer_idx] = tuple(tensor.bfloat16() for tensor in (q, k, v))
        return sdpa_attention_forward(module, q, k, v, *arguments, **keywords)

    transformers.AttentionInterface.register("capture", capture)
    model = transformers.AutoModel.from_pretrained(DECODER, dtype=torch.float32, attn_implementation="capture")
    tokens = transformers.AutoTokenizer.from_pretrained(DECODER)(prose(), return_tensors="pt").input_ids
    model(tokens[:, :CAPTURED_TOKENS], use_cache=False)
    return captured


def sound():
    """Whisper's input for two clips of gliding tones, [2, 80, 3000]."""
    time = torch.arange(48000) / 16000
    clips = [(torch.sin(pitch * time * (1 + time)) * torch.sin(9 * time)).numpy() for pitch in (900, 2500)]
    return transformers.WhisperFeatureExtractor()(clips, sampling_rate=16000, return_tensors="pt").input_features


def shrunken(name):
    """GPT-2 or Whisper in fp16, cut to two layers and to the words of a text; and that text as tokens, [2, 150]."""
    if not (folder := os.environ.get("HEADLONG_TEST_MODELS")):
        return _shrink(name)
    if not (source := Path(folder, Path(name).name)).exists():
        pytest.skip("HEADLONG_TEST_MODELS names a folder that was not filled with --shrunken")
    return transformers.AutoModel.from_pretrained(source, dtype=torch.float16), torch.load(source / "tokens.pt")


def _shrink(name):
    layers = {"n_layer": 2} if name == GPT2 else {"encoder_layers": 2, "decoder_layers": 2}
    model = transformers.AutoModel.from_pretrained(name, dtype=torch.float16, **layers)
    text = transformers.AutoTokenizer.from_pretrained(name)(prose()[:3000], return_tensors="pt").input_ids
    words, tokens = text[0, :300].view(2, 150).unique(return_inverse=True)
    model.set_input_embeddings(torch.nn.Embedding.from_pretrained(model.get_input_embeddings().weight.data[words]))
    model.config.update({"vocab_size": len(words), "pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0})
    return model, tokens


def _save_shrunken(folder):
    for name in (GPT2, WHISPER):
        model, tokens = _shrink(name)
        model.save_pretrained(folder / Path(name).name)
        torch.save(tokens, folder / Path(name).name / "tokens.pt")


def _save(folder):
    transformers.AutoModel.from_pretrained(ENCODER, dtype=torch.float16).save_pretrained(folder / "encoder")
    transformers.AutoTokenizer.from_pretrained(ENCODER).save_pretrained(folder / "encoder")
    torch.save(_capture(), folder / "activations.pt")

    # For `headlong generate`: the real decoder's heads and tokenizer, with few and random weights.
    small = {"hidden_size": 36, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 64}
    config = transformers.AutoConfig.from_pretrained(DECODER, initializer_range=0.2, **small)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder / "random-decoder")
    transformers.AutoTokenizer.from_pretrained(DECODER).save_pretrained(folder / "random-decoder")


if __name__ == "__main__":
    (_save_shrunken if "--shrunken" in sys.argv[2:] else _save)(Path(sys.argv[1]))
