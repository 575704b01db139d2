"""`headlong generate`."""

import contextlib
import http.server
import json
import os
import re
import shutil
import signal
import socket
import sys
import threading
from types import SimpleNamespace

import pytest
import safetensors.torch
import tokenizers
import torch
import transformers

from headlong._cli import checkpoint, models
from headlong._cli.answers import Answer, Answers
from headlong._cli.common import default_device
from headlong._cli.prompts import MAX_FILE_BYTES, MAX_PROMPT_BYTES, MAX_PROMPTS
from headlong._engine import Batch, Request
from tests.integrations import indexed, tiny
from tests.targets import on_hopper

pytestmark = pytest.mark.usefixtures("one_thread")

CONTEXT = 24
BACKEND = "cuda" if on_hopper() else "(cuda|triton|cuda and triton)" if torch.cuda.is_available() else "torch"
TITLE, SHOWN = "\x1b]0;X\x07", r"\x1b]0;X\x07"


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


PROMPTS = [[5, 9, 7], [4] * 12, [8], [30, 31]]


def spell(tokens):
    return " ".join(f"w{token}" for token in tokens)


def numbered(folder, given, steps):
    """The output for these prompts, each under its number."""
    return "".join(f"--- {key} ---\n{' '.join(greedy(folder, one, steps))}\n" for key, one in given.items())


@pytest.fixture
def outside_the_engine(folder):
    edit(folder / "config.json", rope_parameters={"rope_type": "dynamic", "rope_theta": 100.0, "factor": 2.0})


@pytest.fixture(params=["engine", "transformers"])
def either_route(request):
    if request.param == "transformers":
        request.getfixturevalue("outside_the_engine")
    return request.param


def test_several_prompts(command, folder, on_cpu, either_route):
    options = "--model", folder, "--max-new-tokens", 5, "--batch-size", 3
    status, out, err = command("generate", *options, *map(spell, PROMPTS))
    assert (status, out) == (0, numbered(folder, dict(enumerate(PROMPTS, 1)), 5))
    assert re.search(r"Prompts: 4, with 18 tokens\. Answers: 20 tokens .* 4 cut short by --max-new-tokens\.\n", err)
    assert ("the engine lacks dynamic RoPE scaling" in err) == (either_route == "transformers")


def test_answers_keep_their_order_when_a_later_one_ends_first(command, folder, on_cpu):
    out = command("generate", "w5", spell([6] * 22), "--model", folder, "--max-new-tokens", 5).out
    assert out == numbered(folder, {1: [5]}, 5) + numbered(folder, {2: [6] * 22}, 2)


def test_one_answer_streams(command, folder, capsys, monkeypatch):
    printed, step = [], Batch.step
    monkeypatch.setattr(Batch, "step", lambda batch: (printed.append(capsys.readouterr().out), step(batch))[1])
    command("generate", "w5", "--model", folder, "--max-new-tokens", 6)
    assert [len(text.split()) for text in printed[1:5]] == [1] * 4


def test_a_character_of_several_tokens_is_printed_whole(capsys):
    tokenizer = SimpleNamespace(decode=lambda tokens, **options: bytes(tokens).decode(errors="replace"))
    encoded = "né\n  🙂".encode()
    model = SimpleNamespace(tokenizer=tokenizer, stops=set)
    answers = Answers(model, [Answer(None, Request([1], len(encoded)), "")], numbered=False)
    for byte in encoded:
        answers.add(0, byte)
    assert capsys.readouterr().out == "né\n  🙂\n"


def test_an_interruption_keeps_the_answers_so_far(command, folder, on_cpu, monkeypatch):
    steps, step = iter(range(2, -1, -1)), Batch.step
    monkeypatch.setattr(
        Batch, "step", lambda batch: step(batch) if next(steps) else signal.default_int_handler(2, None)
    )
    status, out, _ = command("generate", "w5", "w6", "--model", folder)
    assert (status, out) == (130, numbered(folder, {1: [5], 2: [6]}, 3))


def test_any_of_the_models_end_of_text_tokens_ends_an_answer(command, folder, on_cpu, either_route):
    expected = greedy(folder, [5, 9, 7], 2)
    edit(folder / "generation_config.json", eos_token_id=[1, int(expected[-1][1:])])
    status, out, err = command("generate", "w5 w9 w7", "--model", folder)
    assert (status, out.split()) == (0, expected)
    assert "Cut short" not in err


def test_samples_follow_the_seed(command, folder, on_cpu, either_route):
    def sample(*arguments):
        options = "--model", folder, "--max-new-tokens", 8, "--temperature", 2, "--top-p", 0.9
        return command("generate", *arguments, *options).out.splitlines()

    _, _, _, first, _, again = sample("w6 w7", "w5", "w5", "--seed", 3)
    assert first != again
    assert ([first], [again]) == (sample("w5", "--seed", 3), sample("w5", "--seed", 4))


def test_sharded_and_tied_weights(command, folder, on_cpu):
    (folder / "model.safetensors").unlink()
    tiny.build("llama", "eager", tie_word_embeddings=True).save_pretrained(folder, max_shard_size="20KB")
    assert len(list(folder.glob("*.safetensors"))) > 2
    assert command("generate", "w5 w9", "--model", folder, "--max-new-tokens", 4).out.split() == greedy(
        folder, [5, 9], 4
    )


@indexed.NEEDS_5_27
def test_a_model_with_sparse_attention(command, folder, on_cpu):
    indexed.build("deepseek_v32", "eager").save_pretrained(folder)
    _, out, err = command("generate", "w5 w9 w7 w8", "--model", folder, "--max-new-tokens", 3)
    assert out.split() == greedy(folder, [5, 9, 7, 8], 3), err
    assert "Back end: torch" in err


def test_another_architecture(command, folder, on_cpu):
    tiny.build("gpt2", "eager").save_pretrained(folder)
    _, out, err = command("generate", "w5 w9", "--model", folder, "--max-new-tokens", 4)
    assert out.split() == greedy(folder, [5, 9], 4)
    assert "Back end: torch, on the CPU, in float32. Run by transformers, since the engine lacks the gpt2" in err


@pytest.mark.parametrize(("name", "dtype"), [("fp8", torch.float8_e4m3fn), ("fp8_e5m2", torch.float8_e5m2)])
def test_an_fp8_cache(command, folder, monkeypatch, name, dtype):
    seen, step = set(), Batch.step
    monkeypatch.setattr(Batch, "step", lambda batch: (seen.add(batch.cache.k[0].data.dtype), step(batch))[1])
    status, out, _ = command("generate", "w5", "--model", folder, "--max-new-tokens", 3, "--kv-dtype", name)
    assert (status, len(out.split()), seen) == (0, 3, {dtype})


def test_an_fp8_cache_holds_values_past_its_formats_range(command, folder):
    network = tiny.build("llama", "eager", attention_bias=True)
    for layer in network.model.layers:  # the same model, with larger values
        for parameter in layer.self_attn.v_proj.parameters():
            parameter.data *= 2**20
        layer.self_attn.o_proj.weight.data /= 2**20
    arguments = ("generate", "w5", "--model", folder, "--max-new-tokens", 3, "--kv-dtype", "fp8")
    tiny.build("llama", "eager", attention_bias=True).save_pretrained(folder)
    expected = command(*arguments)
    network.save_pretrained(folder)
    found = command(*arguments)
    assert (found.status, found.out) == (0, expected.out)


@pytest.mark.parametrize("option", [("--kv-dtype", "fp8"), ("--cache-tokens", 16)])
def test_the_engines_options_are_not_dropped(command, folder, outside_the_engine, option):
    command("generate", "w5", "--model", folder, *option).assert_refused(option[0], "dynamic RoPE")


def test_a_small_cache(command, folder, on_cpu):
    status, out, err = command("generate", "w5 " * 7, "w5 " * 10, "w6 " * 7, "--model", folder, "--cache-tokens", 10)
    assert (status, out) == (1, numbered(folder, {1: [5] * 7, 3: [6] * 7}, 3))
    refusal, report = err.splitlines()
    assert refusal == "headlong: prompt 2 is too long: it has 10 tokens, and the cache holds 10 with its answer"
    assert report.endswith("2 cut short by --cache-tokens.")


def test_bad_prompts_spare_the_others(command, folder, on_cpu):
    status, out, err = command("generate", "", "w5", "w5 " * CONTEXT, "w6", "--model", folder, "--max-new-tokens", 2)
    assert (status, out) == (1, numbered(folder, {2: [5], 4: [6]}, 2))
    empty, long, _ = err.splitlines()
    assert empty == "headlong: prompt 1 is empty"
    assert long.startswith("headlong: prompt 3 is too long")


def test_damaged_weights_spare_the_prompts_that_miss_them(command, folder, on_cpu, either_route):
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    weights["model.embed_tokens.weight"][49] = torch.nan
    safetensors.torch.save_file({name: one.clone() for name, one in weights.items()}, folder / "model.safetensors")
    status, out, err = command("generate", "w49", "w5", "--model", folder, "--max-new-tokens", 2)
    assert (status, out) == (1, numbered(folder, {2: [5]}, 2))
    assert "logits for prompt 1 are not finite" in err.splitlines()[0]
    command("generate", "w49", "--model", folder).assert_refused("not finite")


@pytest.mark.parametrize("content", [b"w5 w9\n\nw7\n", b"\xef\xbb\xbfw5 w9\r\n \r\nw7", b"w5 w9 \r\rw7\r\r"])
def test_a_file_of_prompts(command, folder, on_cpu, content):
    (folder / "prompts.txt").write_bytes(content)
    status, out, _ = command("generate", "--file", folder / "prompts.txt", "--model", folder, "--max-new-tokens", 2)
    assert (status, out) == (0, numbered(folder, {1: [5, 9], 3: [7]}, 2))


@pytest.mark.parametrize(
    ("content", "words"),
    [(None, "No such file"), (b"\n \n", "no prompts"), (b"caf\xe9", "UTF-8"), ("w5".encode("utf-16-le"), "UTF-8")],
)
def test_bad_files(command, tmp_path, content, words):
    if content is not None:
        (tmp_path / "prompts.txt").write_bytes(content)
    command("generate", "--file", tmp_path / "prompts.txt").assert_refused("prompts.txt", words)


@pytest.mark.parametrize(
    "arguments",
    ["", "w5 --file x", "w5 --temperature -1", "w5 --temperature nan", "w5 --top-p 0", "w5 --top-p 1.5", "w5 --seed x"],
)
def test_bad_usage(command, arguments):
    assert command("generate", *arguments.split()).status == 2


def test_top_p_needs_a_temperature(command):
    command("generate", "w5", "--top-p", 0.9).assert_refused("--top-p", "--temperature")


def test_the_answer_ends_with_the_context(command, folder):
    status, out, err = command("generate", "w5 " * (CONTEXT - 1), "--model", folder)
    assert (status, len(out.split())) == (0, 1)
    assert "Answer: 1 token. Cut short by the length of its context." in err


@pytest.mark.parametrize(
    ("prompt", "words"),
    [("", "is empty"), (" \r\n", "is empty"), ("w5 \udcff", "invalid byte"), ("w5 " * CONTEXT, "too long: it has 24")],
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
        (lambda folder: [path.unlink() for path in folder.glob("tokenizer*")], "its tokenizer files are missing"),
        (lambda folder: (folder / "tokenizer.json").write_text("{}"), "tokenizer files are missing or cannot be read"),
        (lambda folder: (folder / "generation_config.json").write_text("[]"), "not a JSON object"),
        (lambda folder: edit(folder / "generation_config.json", eos_token_id="</s>"), "eos_token_id is '</s>'"),
        (lambda folder: (folder / "chat_template.jinja").write_text(""), "chat_template.jinja is empty"),
        (lambda folder: (folder / "chat_template.jinja").write_text("w10 {{ mess"), "chat template"),
        (lambda folder: (folder / "chat_template.jinja").write_text("w10 "), "leaves out the prompt"),
        (lambda folder: (folder / "chat_template.jinja").symlink_to("absent"), "broken link"),
        (lambda folder: (folder / "added_tokens.json").symlink_to("/dev/zero"), "not an ordinary file"),
        (lambda folder: os.truncate(folder / "config.json", checkpoint.MAX_FILE_BYTES + 1), "limit of 128 MiB"),
        (lambda folder: edit(folder / "config.json", num_hidden_layers=10**9), "the limit is 1024"),
        (lambda folder: edit(folder / "config.json", intermediate_size=10**9), "most of its weights are missing"),
        (lambda folder: edit(folder / "config.json", model_type=TITLE), SHOWN),
        (lambda folder: edit(folder / "config.json", num_hidden_layers=3), "weights are missing"),
        (lambda folder: edit(folder / "config.json", intermediate_size=48), "wrong shape"),
        (lambda folder: edit(folder / "config.json", num_hidden_layers=1), "no place for 9 of its weights"),
        (lambda folder: edit(folder / "config.json", hidden_act="newest"), "'newest'"),
        (lambda folder: edit(folder / "config.json", rope_parameters={"rope_type": "newest"}), "'newest'"),
        (lambda folder: edit(folder / "config.json", quantization_config={"quant_method": "newest"}), "quantised"),
        (lambda folder: tiny.build("t5", "eager").save_pretrained(folder), "not a decoder-only"),
        (lambda folder: tiny.build("openai-gpt", "eager").save_pretrained(folder), "cannot run"),
    ],
)
def test_bad_folders(command, folder, damage, words):
    damage(folder)
    command("generate", "w5 w6", "--model", folder).assert_refused("my model", words)


@pytest.mark.parametrize("name", ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"])
@pytest.mark.parametrize("length", [0, 40])
def test_a_truncated_file_is_refused(command, folder, name, length):
    os.truncate(folder / name, length)
    command("generate", "w5", "--model", folder).assert_refused(f"its {name} is not valid JSON")


def test_a_truncated_file_in_the_hubs_cache_is_refused(command, folder, tmp_path, monkeypatch):
    repository, commit = tmp_path / "models--some--model", "0" * 40
    snapshot = shutil.copytree(folder, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert command("generate", "w5", "--model", "some/model", "--max-new-tokens", 1).status == 0
    os.truncate(snapshot / "generation_config.json", 40)
    command("generate", "w5", "--model", "some/model").assert_refused("generation_config.json is not valid JSON")


def test_truncated_merges_are_refused(command, folder):
    tiny.build("gpt2", "eager").save_pretrained(folder)
    for path in folder.glob("tokenizer*"):
        path.unlink()
    (folder / "vocab.json").write_text(json.dumps({"<|endoftext|>": 0, "Ġ": 3, "a": 4, "b": 5, "ab": 6, "Ġab": 7}))
    (folder / "merges.txt").write_text("#version: 0.2\na b\nĠ ab\n", encoding="utf-8")
    assert command("generate", "ab ab", "--model", folder, "--max-new-tokens", 1).status == 0
    (folder / "merges.txt").write_text("#version: 0.2\na b\n")
    command("generate", "ab ab", "--model", folder).assert_refused("merges.txt is cut short")


def change_weights(folder, change):
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    weights = {name: tensor.clone() for name, tensor in (weights | change(weights)).items()}
    safetensors.torch.save_file(weights, folder / "model.safetensors")


@pytest.mark.parametrize("dtype", ["int8", "uint8", "float8_e4m3fn"])
@pytest.mark.parametrize("form", ["safetensors", "shards", "bin"])
def test_quantised_weights_need_their_configuration(command, folder, dtype, form):
    key, file = "model.layers.1.mlp.up_proj.weight", folder / "model.safetensors"
    change_weights(folder, lambda weights: {key: (weights[key] * 100).to(getattr(torch, dtype))})
    weights = safetensors.torch.load_file(file)
    if form == "bin":
        torch.save(weights, folder / "pytorch_model.bin")
        file.unlink()
    elif form == "shards":
        index = {"metadata": {}, "weight_map": dict.fromkeys(weights, file.rename(folder / "one.safetensors").name)}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    command("generate", "w5", "--model", folder).assert_refused(f"{key} is stored in {dtype}", "quantization_config")


@pytest.mark.parametrize(
    ("key", "settings", "refused"),
    [
        ("transformer.h.2.ln_1.weight", {}, True),
        ("transformer.h.0.mlp.c_fc.weight_scale", {}, True),
        ("transformer.h.2.ln_1.weight", {"num_nextn_predict_layers": 1}, False),
        ("transformer.h.0.attn.masked_bias", {}, False),
        ("value_head.weight", {}, False),
    ],
)
def test_spare_weights_in_another_architecture(command, folder, key, settings, refused):
    tiny.build("gpt2", "eager", **settings).save_pretrained(folder)
    change_weights(folder, lambda weights: {key: torch.ones(32), "transformer.h.0.attn.bias": torch.ones(4).bool()})
    status, _, err = command("generate", "w5", "--model", folder, "--max-new-tokens", 1)
    assert (status, f"no place for 1 of its weights, such as {key}" in err) == (int(refused), refused)


def test_an_adapter_is_not_dropped(command, folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    (folder / "adapter_config.json").write_text("{}")
    command("generate", "w5", "--model", folder).assert_refused("adapter", "peft")


def test_a_models_escape_codes_are_shown_as_text(command, folder, on_cpu, either_route):
    first, second = greedy(folder, [5, 9, 7], 2)
    tokenizer = (folder / "tokenizer.json").read_text()
    for word, code in ((first, TITLE[:1]), (second, TITLE[1:])):  # each is streamed on its own
        tokenizer = tokenizer.replace(f'"{word}"', json.dumps(code))
    (folder / "tokenizer.json").write_text(tokenizer)
    out = command("generate", "w5 w9 w7", "--model", folder, "--max-new-tokens", 2).out
    assert out == f"{SHOWN[:4]} {SHOWN[4:]}\n"


def test_a_typed_end_of_text_does_not_reach_the_model(command, folder, monkeypatch):
    seen, add = [], Batch.add
    monkeypatch.setattr(Batch, "add", lambda batch, request: (seen.append(request.prompt), add(batch, request))[1])
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }} </s>")
    assert command("generate", "w5 </s> w6", "--model", folder, "--max-new-tokens", 1).status == 0
    assert seen == [[5, 0, 0, 0, 0, 6, 2]]  # this tokenizer has no letters


def test_answers_that_are_lost_fail_the_command(command, folder, either_route, broken_output):
    stream, status, reason = broken_output
    with contextlib.redirect_stdout(stream):
        outcome = command("generate", "w5", "w6", "--model", folder)
    assert outcome == (status, "", f"headlong: cannot write to standard output: {reason}\n")


@pytest.mark.parametrize(
    ("text", "count", "words"),
    [
        ("é", MAX_PROMPT_BYTES // 2 + 1, "line 1 is too long: it has 4,194,306 bytes, and the limit is 4 MiB"),
        ("\n", MAX_FILE_BYTES + 1, "larger than the limit of 32 MiB"),
        ("a\n", MAX_PROMPTS + 1, "more prompts than the limit of 100,000"),
    ],
)
def test_input_past_a_limit_is_refused_before_the_model_loads(command, tmp_path, monkeypatch, text, count, words):
    monkeypatch.setattr(models, "load", pytest.fail)
    (tmp_path / "prompts.txt").write_text(text * count, encoding="utf-8")
    command("generate", "--file", tmp_path / "prompts.txt").assert_refused(words)


def test_an_endless_file_is_refused(command):
    command("generate", "--file", "/dev/zero").assert_refused("larger than the limit of 32 MiB")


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
