"""Real models inside vLLM, offline and through its HTTP server."""

import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import requests
import torch
import transformers
from vllm import SamplingParams

from tests.integrations.pretrained import DECODER, WHISPER, prose
from tests.integrations.vllm.engine import assert_greedy, generate, served_by, started

CACHE_BYTES = 1 << 26


@pytest.fixture(scope="module")
def decoder():
    return transformers.AutoModelForCausalLM.from_pretrained(DECODER, dtype=torch.float32, attn_implementation="eager")


@pytest.fixture(scope="module")
def texts():
    tokenizer = transformers.AutoTokenizer.from_pretrained(DECODER)
    return [tokenizer(text).input_ids for text in ("The capital of France is", prose()[:300])]


def test_offline(decoder, texts):
    with started(DECODER, kv_cache_memory_bytes=CACHE_BYTES) as llm, served_by("store_kv", "paged_attention"):
        assert_greedy(generate(llm, texts), decoder)


def test_the_server(decoder, texts, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [Path(sys.executable).with_name("vllm"), "serve", DECODER, "--attention-backend", "HEADLONG"]
    command += f"--host 127.0.0.1 --port {port} --dtype float32 --enforce-eager --max-model-len 128".split()
    command += f"--max-num-seqs 4 --max-num-batched-tokens 32 --kv-cache-memory-bytes {CACHE_BYTES}".split()
    command += ["--compilation-config", '{"custom_ops": ["none"]}', "--kernel-config", '{"enable_jit_warmup": false}']
    client, log = requests.Session(), tmp_path / "log"
    client.trust_env = False
    with log.open("w") as stream, subprocess.Popen(command, stdout=stream, stderr=stream) as server:
        try:
            while "Application startup complete" not in log.read_text():
                assert server.poll() is None, log.read_text()
                time.sleep(1)
            request = {"prompt": texts, "max_tokens": 6, "temperature": 0, "return_token_ids": True, "ignore_eos": True}
            answers = client.post(f"http://127.0.0.1:{port}/v1/completions", json=request, timeout=200).json()[
                "choices"
            ]
        finally:
            server.terminate()
    assert "| HEADLONG" in log.read_text()  # in the table of each layer's back end
    for text, answer in zip(texts, answers, strict=True):
        expected = decoder.generate(torch.tensor([text]), max_new_tokens=6, do_sample=False, eos_token_id=-1)
        assert answer["token_ids"] == expected[0, len(text) :].tolist()


@torch.no_grad()
def test_whisper_has_an_encoder_and_cross_attention():
    model = transformers.WhisperForConditionalGeneration.from_pretrained(WHISPER, attn_implementation="eager")
    time = torch.arange(32000) / 16000
    clips = [torch.sin(pitch * time * (1 + time)).numpy() for pitch in (900, 2500)]
    prompt = "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>"
    options = {"skip_tokenizer_init": False, "max_num_batched_tokens": 3000, "kv_cache_memory_bytes": 2 * CACHE_BYTES}
    sampling = SamplingParams(temperature=0, max_tokens=5, ignore_eos=True, logprobs=0)
    with started(WHISPER, **options) as llm, served_by("store_kv", "paged_attention"):
        results = llm.generate([{"prompt": prompt, "multi_modal_data": {"audio": (x, 16000)}} for x in clips], sampling)
    for clip, result in zip(clips, results, strict=True):
        sound = transformers.WhisperFeatureExtractor()(clip, sampling_rate=16000, return_tensors="pt").input_features
        assert_greedy([result], lambda tokens, sound=sound, **_: model(sound, decoder_input_ids=tokens), 2e-3)
