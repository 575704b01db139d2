"""`headlong generate`."""

import http.server
import json
import os
import re
import shutil
import socket
import sys
import threading

import pytest
import tokenizers
import torch
import transformers

from headlong._cli.common import default_device
from tests.integrations import tiny

CONTEXT = 24
BACKEND = r"(cuda|triton)" if torch.cuda.is_available() else "torch"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A decoder whose words are w3 to w49, and whose own settings ask for sampling."""
    folder = tmp_path_factory.mktemp("model")
    words = ["<pad>", "<s>", "</s>", *(f"w{number}" for number in range(3, tiny.VOCABULARY))]
    backing = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "<pad>"))
    backing.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=backing, eos_token="</s>").save_pretrained(folder)
    model = tiny.build("llama", "eager", max_position_embeddings=CONTEXT)
    model.lm_head.weight.data[:3] = 0  # so it never stops by itself
    model.generation_config.update(do_sample=True, temperature=5.0, repetition_penalty=2.0)
    model.save_pretrained(folder)
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "my model")


@pytest.fixture
def on_cpu(monkeypatch):
    """In fp32, where near ties between tokens fall as in eager attention."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert default_device() == (torch.device("cpu"), torch.float32)


@torch.no_grad()
def greedy(folder, tokens, steps):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    for _ in range(steps):
        tokens = [*tokens, int(model(torch.tensor([tokens])).logits[0, -1].argmax())]
    return [f"w{token}" for token in tokens[-steps:]]


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.model
def test_the_default_model_answers_a_question(process):
    status, out, err = process("generate", "What is the capital of France?", OMP_NUM_THREADS="1")
    assert status == 0, err
    assert out == "The capital of France is Paris.\n"
    assert re.fullmatch(rf"Back end: {BACKEND}, on .* Answer: 8 tokens at [\d.]+ tokens/s\.", err.splitlines()[-1])


def test_the_answer_is_greedy_and_the_report_follows(command, folder, on_cpu):
    status, out, err = command("generate", "w5 w9 w7", "--model", folder, "--max-new-tokens", 6)
    assert status == 0
    assert out.split() == greedy(folder, [5, 9, 7], 6)
    assert re.fullmatch(
        r"Back end: torch, on the CPU, in float32\. Prompt: 3 tokens in [\d.]+ s\. "
        r"Answer: 6 tokens at [\d.]+ tokens/s\. Cut short by --max-new-tokens\.\n",
        err,
    )


def test_the_chat_template_is_applied(command, folder, on_cpu):
    template = "w10 {{ messages[0].content }}{% if add_generation_prompt %} w11{% endif %}"
    (folder / "chat_template.jinja").write_text(template)
    out = command("generate", "w5", "--model", folder, "--max-new-tokens", 4).out
    assert out.split() == greedy(folder, [10, 5, 11], 4)


def test_the_answer_ends_with_the_context(command, folder):
    status, out, err = command("generate", "w5 " * (CONTEXT - 1), "--model", folder)
    assert (status, len(out.split())) == (0, 1)
    assert "Answer: 1 token. Cut short by the length of its context." in err


@pytest.mark.parametrize(
    ("prompt", "words"),
    [("", "is empty"), (" \r\n", "is empty"), ("w5 \udcff", "stray byte"), ("w5 " * CONTEXT, "too long: it has 24")],
)
def test_bad_prompts(command, folder, prompt, words):
    command("generate", prompt, "--model", folder).assert_refused("the prompt", words)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (shutil.rmtree, "no such folder"),
        (lambda folder: (folder / "config.json").unlink(), "no config.json"),
        (lambda folder: (folder / "config.json").write_text("{"), "JSON"),
        (lambda folder: (folder / "model.safetensors").unlink(), "model.safetensors"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"cut"), "header"),
        (lambda folder: [path.unlink() for path in folder.glob("tokenizer*")], "tokenizer"),
        (lambda folder: edit(folder / "config.json", num_hidden_layers=3), "weights are missing"),
        (lambda folder: edit(folder / "config.json", intermediate_size=48), "wrong shape"),
        (lambda folder: tiny.build("t5", "eager").save_pretrained(folder), "not a decoder-only"),
        (lambda folder: tiny.build("bloom", "eager").save_pretrained(folder), "eadlong"),
    ],
)
def test_bad_folders(command, folder, damage, words):
    damage(folder)
    command("generate", "w5 w6", "--model", folder).assert_refused("my model", words)


def test_a_missing_extra(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    command("generate", "Hello").assert_refused("`generate` extra")


def ask_hub(process, port, home):
    # The Hub's client would wait over 20 seconds between its retries.
    (home / "sitecustomize.py").write_text("import time; time.sleep = lambda seconds: None")
    variables = {"HF_HOME": str(home), "HF_HUB_CACHE": str(home), "HF_HUB_OFFLINE": "0", "no_proxy": "127.0.0.1"}
    variables["PYTHONPATH"] = os.pathsep.join([str(home), *sys.path])
    return process("generate", "Hello", "--model", "some/model", HF_ENDPOINT=f"http://127.0.0.1:{port}", **variables)


def test_a_model_that_the_hub_lacks(process, tmp_path):
    class Hub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(404)
            self.send_header("X-Error-Code", "RepoNotFound")
            self.end_headers()

        do_HEAD = do_GET

    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        outcome = ask_hub(process, server.server_port, tmp_path)
        server.shutdown()
    outcome.assert_refused("'some/model'", "neither a folder nor a model")


def test_no_network(process, tmp_path):
    with socket.socket() as silent:  # holds a port, and refuses connections to it
        silent.bind(("127.0.0.1", 0))
        ask_hub(process, silent.getsockname()[1], tmp_path).assert_refused("'some/model'", "cannot be reached")
