"""Real models: SmolLM2 offline and through the HTTP server, and Whisper for cross attention."""

import os
import signal
import socket
import subprocess
import sys
import time
from types import SimpleNamespace

import numpy
import pytest
import requests
import torch
import transformers
from huggingface_hub import snapshot_download
from sglang.srt.multimodal.processors import whisper

from tests.integrations.pretrained import DECODER, WHISPER, prose
from tests.integrations.sglang import engine, graphs, models

TEXTS = ["The capital of France is", prose()[:600], "def fibonacci(n):"]


@pytest.fixture(scope="module")
def smol():
    folder = snapshot_download(DECODER, allow_patterns=models.FILES, ignore_patterns="*/*")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    prompts = transformers.AutoTokenizer.from_pretrained(folder)(TEXTS).input_ids
    return SimpleNamespace(folder=folder, model=model, prompts=prompts)


def test_offline(smol):
    answers, calls = engine.run(smol.folder, engine.generate(smol.prompts), chunked_prefill_size=64)
    models.assert_greedy(smol.model, answers, tolerance=1e-3)
    assert {call.heads for call in calls} == {9}


def test_server(smol, tmp_path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "sglang.launch_server", "--model-path", smol.folder]
    command += f"--attention-backend headlong --host 127.0.0.1 --port {port}".split()
    command += ["--device", "cpu", "--dtype", "float32", "--max-total-tokens", "1024"]
    environment = {**os.environ, "SPY_LOG": str(tmp_path / "calls"), "HF_HUB_OFFLINE": "1"}
    session, url, log = requests.Session(), f"http://127.0.0.1:{port}", tmp_path / "log"
    session.trust_env = False  # no proxy
    with log.open("w") as output:
        server = subprocess.Popen(command, env=environment, stdout=output, stderr=output, start_new_session=True)
    try:
        while "ready to roll" not in log.read_text():
            assert server.poll() is None, log.read_text()[-4000:]
            time.sleep(0.5)
        request = {"text": TEXTS, "sampling_params": {"temperature": 0, "max_new_tokens": 12, "ignore_eos": True}}
        replies = session.post(f"{url}/generate", json=request, timeout=120).json()
    finally:
        if server.poll() is None:
            os.killpg(server.pid, signal.SIGKILL)  # the server's own group
        server.wait()
    pairs = zip(smol.prompts, replies, strict=True)
    answers = [SimpleNamespace(prompt=prompt, tokens=reply["output_ids"], logprobs=[]) for prompt, reply in pairs]
    models.assert_greedy(smol.model, answers)
    assert "Paris" in replies[0]["text"]
    assert any(len(smol.prompts[1]) in call.lengths for call in engine.read_calls(tmp_path / "calls"))


@pytest.mark.parametrize("prepare", [None, graphs.install])
def test_cross_attention(monkeypatch, prepare):
    monkeypatch.setattr(whisper, "load_audio", lambda data: numpy.frombuffer(data, numpy.float32))  # no codecs
    folder = snapshot_download(WHISPER, allow_patterns=models.FILES)
    seconds = torch.arange(48000) / 16000
    clips = [(torch.sin(pitch * seconds * (1 + seconds)) * torch.sin(9 * seconds)).numpy() for pitch in (900, 2500)]

    def work(server):
        sampling = [{"temperature": 0, "max_new_tokens": 8, "ignore_eos": True} for _ in clips]
        audio = [clip.tobytes() for clip in clips]
        return server.generate(["."] * len(clips), sampling, audio_data=audio, return_logprob=True)

    arguments = {"skip_tokenizer_init": False, "max_total_tokens": 4096, "cuda_graph_bs_decode": [4]}
    replies, calls = engine.run(folder, work, prepare, **arguments)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(folder, dtype=torch.float32)
    processor = transformers.WhisperProcessor.from_pretrained(folder)
    start = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
    prompt = processor.tokenizer.convert_tokens_to_ids(start)
    for clip, reply in zip(clips, replies, strict=True):
        logprobs = [entry[0] for entry in reply["meta_info"]["output_token_logprobs"]]
        answer = SimpleNamespace(prompt=prompt, tokens=reply["output_ids"], logprobs=logprobs)
        features = processor(clip, sampling_rate=16000, return_tensors="pt").input_features
        models.assert_greedy(model, [answer], tolerance=1e-3, input_features=features)
    assert {tuple(call.features) for call in calls} == {(), ("key_start",)}
