"""What the back end cannot honour stops the engine with its name. Installed but not chosen, it changes nothing."""

import dataclasses
import re
import sys
import time

import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from sglang.srt.arg_groups.choices import ATTENTION_BACKEND_CHOICES
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.managers.tokenizer_manager import TokenizerManager
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from sglang.srt.model_executor.forward_mode import ForwardMode
from sglang.srt.model_executor.model_runner import ModelRunner

from headlong.integrations import _engines
from headlong.integrations.sglang import _refusals, register
from tests.integrations.pretrained import WHISPER
from tests.integrations.sglang import engine, models

work = engine.generate(models.prompts(9))


def refused(name):
    return pytest.raises(engine.EngineError, match=f"Headlong's attention back end does not support.*{re.escape(name)}")


def start(folder, **arguments):
    engine.run(folder, lambda server: None, **arguments)


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ({"enable_torch_compile": True}, "--enable-torch-compile"),
        ({"cuda_graph_backend_prefill": "full"}, "--cuda-graph-backend-prefill full"),
        ({"enable_deterministic_inference": True}, "--chunked-prefill-size -1"),
        ({"speculative_algorithm": "NGRAM", "speculative_num_draft_tokens": 65}, "--speculative-num-draft-tokens"),
        ({"speculative_algorithm": "STANDALONE"}, "--speculative-draft-attention-backend"),
    ],
)
def test_flags(tmp_path, monkeypatch, arguments, name):
    monkeypatch.setattr(ModelRunner, "maybe_enable_batch_invariant_mode", lambda runner: None)  # matmuls for a GPU
    models.build(tmp_path, "llama")
    if arguments.get("speculative_algorithm") == "STANDALONE":
        arguments = {**arguments, "speculative_draft_model_path": str(tmp_path)}
    with refused(name):
        start(tmp_path, **arguments)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("xai_temperature_len", 8),
        ("pos_encoding_mode", "ROPE_LLAMA"),
        ("logit_capping_method", "clip"),
        ("window_anchor_at_start", True),
    ],
)
def test_fields_of_a_layer(tmp_path, monkeypatch, name, value):
    monkeypatch.setattr(RadixAttention, name, property(lambda layer: value, lambda *_: None), raising=False)
    models.build(tmp_path, "gemma2")
    with refused(name):
        start(tmp_path)


def test_chunked_local_attention_with_trees(tmp_path):
    models.build(tmp_path, "llama4_text")
    with refused("chunked local attention with trees"):
        start(tmp_path, speculative_algorithm="NGRAM")


def test_image_spans_in_chunks(tmp_path, monkeypatch):
    """Gemma 3 is served while SGLang keeps it to text, as it does by default."""
    model = models.build(tmp_path, "gemma3", transformers.AutoModelForImageTextToText)
    file = tmp_path / "model.safetensors"  # SGLang has other names for the vision tower's weights
    save_file({name: weight for name, weight in load_file(file).items() if "vision_tower" not in name}, file)
    answers, calls = engine.run(tmp_path, work)
    models.assert_greedy(model, answers)
    assert calls
    monkeypatch.setattr(TokenizerManager, "init_tokenizer_and_processor", lambda manager: time.sleep(60))  # no files
    with refused("image spans with chunked prefill"):
        start(tmp_path, enable_multimodal=True)


def test_cross_attention_in_pages():
    with refused("--page-size"):
        start(snapshot_download(WHISPER, allow_patterns=models.FILES), page_size=16, skip_tokenizer_init=False)


def test_encoder_with_a_radix_cache(tmp_path):
    models.build(tmp_path, "bert", transformers.AutoModel)
    with refused("--disable-radix-cache"):
        start(tmp_path, is_embedding=True)


def test_keyword_of_a_call(tmp_path, monkeypatch):
    forward = RadixAttention.forward
    monkeypatch.setattr(RadixAttention, "forward", lambda *arguments: forward(*arguments, rel_bias=torch.zeros(1)))
    models.build(tmp_path, "llama")
    with refused("the keyword rel_bias"):
        engine.run(tmp_path, work)


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"bidir_blocks": [(0, 4)]}, "bidir_blocks"),
        ({"cross_attention_custom_mask": torch.ones(4)}, "cross_attention_custom_mask"),
        ({"multi_item_delimiter_indices": [torch.tensor([2])]}, "multi_item_delimiter_indices"),
        ({"forward_mode": ForwardMode.DRAFT_EXTEND_V2}, "DRAFT_EXTEND_V2"),
    ],
)
def test_fields_of_a_batch(change, name):
    one = torch.ones(1, dtype=torch.int64)
    batch = ForwardBatch(ForwardMode.EXTEND, 1, one, one, one, one, 1)
    _refusals.check_batch(batch)
    with pytest.raises(ValueError, match=name):
        _refusals.check_batch(dataclasses.replace(batch, **change))


def test_another_version_is_refused_only_when_chosen(tmp_path, monkeypatch):
    monkeypatch.setattr(_engines, "version", lambda name: "1.1.0")
    model = models.build(tmp_path, "llama")
    answers, calls = engine.run(tmp_path, work, attention_backend="torch_native")
    models.assert_greedy(model, answers)
    assert not calls
    with pytest.raises(engine.EngineError, match=r"supports sglang 1\.0, and 1\.1\.0 is installed"):
        start(tmp_path)


def test_a_version_without_the_hooks_is_left_alone(monkeypatch):
    before = list(ATTENTION_BACKEND_CHOICES)
    monkeypatch.setitem(sys.modules, "sglang.srt.layers.attention.attention_registry", None)
    register()
    assert before == ATTENTION_BACKEND_CHOICES
