"""`headlong bench`, on the CPU."""

import errno
import json
import os

import pytest
import torch

import headlong
from headlong._bench import cpu
from headlong._bench.candidates import CANDIDATES, Bound, Unavailable
from headlong._bench.problems import Problem
from headlong._cli import activations
from headlong._cli.generate import DEFAULT_MODEL

ONE_ROW = ("bench", "forward", "--rows", "4x256", "--rounds", 1)


@pytest.fixture(autouse=True)
def _on_cpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def layer(length=40, heads=4, kv_heads=2):
    generator = torch.Generator().manual_seed(0)
    return tuple(torch.randn(1, length, count, 16, generator=generator) for count in (heads, kv_heads, kv_heads))


@pytest.fixture
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("activations") / "layers.pt"
    torch.save({0: layer(), "long": layer(64), 7: layer(heads=2)}, path)
    return path


def test_every_suite_as_tables_and_as_json(command, monkeypatch, tmp_path, saved):
    monkeypatch.setattr(cpu, "DENSE", [Problem((24,) * 2, 4, 2, 16)])
    monkeypatch.setattr(cpu, "PACKED", [Problem((4,) * 3, 2, 2, 16), Problem((5, 9, 2), 4, 2, 16, causal=False)])
    status, out, _ = command("bench", "--rounds", 2, "--json", tmp_path / "results.json", "--activations", saved)
    assert status == 0
    assert [path.name for path in tmp_path.iterdir()] == ["results.json"]
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["versions"]["headlong"] == headlong.__version__
    tables = {table["name"]: table for table in results["tables"]}
    comparisons = ["drafts", "page1", "invariant", "prefill", "mixed"]
    backwards = ["backward", "backward-packed", "backward-window"]
    errors = ["fp8-ones", "fp8-random", "fp8-shifted", "fp8-arithmetic", "fp8-total", "outliers"]
    models = ["train", "mask-blocks", "mask-ranges", "builtin", "mask-dense"]
    models = [f"{name}-{word}" for name in models for word in ("forward", "backward")]
    models += ["serve", "mla", "sparse-backward", "wide-forward", "wide-backward"]
    models += ["cascade", "fp8-cache", "tree", "dynamic", "sweep"]
    on_cpu = [f"cpu-{kind}-{word}" for word in ("forward", "backward") for kind in ("dense", "packed")]
    assert list(tables) == [
        "forward", "window", "max-score", *backwards, "decode", *comparisons, "step", "bandwidth", "fp8", "fp8-other",
        "quantize", *errors, "scaling", "scaling-decode", "scaling-memory", "generate", *models, "host", "autograd",
        "new-shapes", "first-call", "memory", *on_cpu,
    ]  # fmt: skip
    peers = {"decode": "floor", "bandwidth": "copy", "quantize": "copy", "generate": "floor"}
    for name, peer in (peers | dict.fromkeys([*comparisons, "max-score", "step", "fp8"], "torch-base")).items():
        assert tables[name]["ratios"][f"torch/{peer}"]["rows"].keys() == tables[name]["rows"].keys()
    assert tables["step"]["differences"]["torch - torch-base"].keys() == tables["step"]["rows"].keys()

    assert tables["fp8"]["ratios"]["torch-quantize/torch-base"]["rows"].keys() == tables["fp8"]["rows"].keys()
    assert "torch-quantize/torch-base" in out
    layers = {row: len(found["torch"]["samples"]) for row, found in tables["fp8-arithmetic"]["rows"].items()}
    assert list(layers.items())[::2] == [("model-1x40-arithmetic-median", 2), ("model-1x64-arithmetic-median", 1)]
    for name in ("fp8", "fp8-other", "quantize", *errors, *on_cpu):  # these have other errors than fp32's
        for row, candidates in tables.pop(name)["rows"].items():
            assert row in out
            assert {result["status"] for result in candidates.values()} == {"ok"}

    rates = ["sparse-backward", "wide-forward", "wide-backward"]
    for name in rates:
        table = tables.pop(name)
        assert table["unit"] == "GFLOP/s"
        assert all(0 < found["headlong"]["error"] < 2**-16 for found in table["rows"].values())
    beside = ["sdpa"] * 6 + ["headlong-base"] * 4 + ["floor"] * 2 + ["headlong-base"] * 4 + ["floor"]
    for name, peer in zip([name for name in models if name not in rates], beside, strict=True):
        table = tables.pop(name)
        rows = {row: found for row, found in table["rows"].items() if "mla-sparse" not in row}  # which have no floor
        speedups = {row: found[peer]["value"] / found["headlong"]["value"] for row, found in rows.items()}
        assert table["ratios"][f"{peer}/headlong"]["rows"] == speedups
        assert all(0 < found["headlong"]["error"] < 2**-16 for found in table["rows"].values())

    assert {row["torch"]["status"] for row in tables.pop("scaling-memory")["rows"].values()} == {"unavailable"}
    assert {row["torch"]["status"] for row in tables.pop("scaling")["rows"].values()} == {"ok"}  # some are in FP8
    assert tables.pop("memory")["rows"]["memory-1x16k-32/8-128-causal"]["torch"]["status"] == "unavailable"
    for table in tables.values():
        for row, candidates in table["rows"].items():
            assert row in out
            assert candidates["torch"]["value"] > 0
            assert candidates["torch"]["error"] < 2**-16
            assert candidates["torch"]["error"] > 0 or row.startswith(("store_kv", "generate"))  # these are exact
    row, ratio = tables["forward"]["rows"]["1x1k-8/2-64-full"], tables["forward"]["ratios"]["torch/sdpa"]
    assert len(row["sdpa"]["samples"]) == 2
    assert ratio["rows"]["1x1k-8/2-64-full"] == row["torch"]["value"] / row["sdpa"]["value"]
    assert ["geometric", "mean", f"{ratio['geometric_mean']:.3f}"] in [line.split() for line in out.splitlines()]


def test_a_star_in_a_filter_stands_for_any_text(command):
    status, _, err = command("bench", "models", "--rows", "sweep*x32-*8-new", "--rounds", 1)
    assert status == 0
    assert [line.split(":")[0] for line in err.splitlines()] == ["sweep-4/2-1x32-8-new", "sweep-4/2-2x32-8-new"]


def test_candidates_that_need_a_gpu_say_so(command):
    status, out, _ = command(*ONE_ROW, "--candidates", "torch", "cuda", "fa3")
    assert status == 0
    assert "fa3: unavailable: it needs a GPU" in out
    assert "cuda: unavailable" in out
    assert "1x1k" not in out


def test_a_run_that_times_nothing_fails_and_keeps_the_old_file(command, tmp_path):
    (tmp_path / "results.json").write_text("old")
    status, out, error = command(*ONE_ROW, "--candidates", "floor", "--json", tmp_path / "results.json")
    assert status == 1
    assert "floor: unavailable" in out
    assert "none of the candidates can run" in error
    assert (tmp_path / "results.json").read_text() == "old"


def test_a_candidate_of_another_suite_says_so(command):
    rows = ("--rows", "4x256-8/2-64-causal", "decode-skew-8/2-64-fp32", "eager")
    status, out, _ = command("bench", *rows, "--rounds", 1, "--candidates", "floor", "sdpa")
    assert status == 0
    assert out.count("floor: unavailable: it takes no part in this suite") == 5
    assert out.count("sdpa: unavailable: it takes no part in this suite") == 1


@pytest.mark.parametrize(("name", "expected_status"), [("torch", 1), ("sdpa", 0)])
def test_a_wrong_result_is_shown_and_fails_the_run_if_it_is_ours(command, monkeypatch, tmp_path, name, expected_status):
    monkeypatch.setitem(CANDIDATES, name, lambda problem, inputs: Bound(lambda: inputs.q))
    status, out, _ = command(*ONE_ROW, "--json", tmp_path / "results.json")
    assert status == expected_status
    assert "WRONG" in out
    (row,) = json.loads((tmp_path / "results.json").read_text())["tables"][0]["rows"].values()
    assert (row[name]["status"], row[name]["value"]) == ("wrong", None)


def test_an_interrupted_run_keeps_the_old_file(command, monkeypatch, tmp_path):
    def interrupt(problem, inputs):
        raise KeyboardInterrupt

    monkeypatch.setitem(CANDIDATES, "sdpa", interrupt)
    (tmp_path / "results.json").write_text("old")
    assert command(*ONE_ROW, "--json", tmp_path / "results.json").status == 130
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_a_full_disk_keeps_the_old_file(command, monkeypatch, tmp_path):
    def sync(descriptor):
        if os.fstat(descriptor).st_size:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", sync)
    (tmp_path / "results.json").write_text("old")
    status, _, err = command(*ONE_ROW, "--json", tmp_path / "results.json")
    assert status == 1
    assert err.endswith("results.json': No space left on device\n")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_a_private_file_stays_private(command, tmp_path):
    (path := tmp_path / "results.json").touch(0o600)
    assert command(*ONE_ROW, "--json", path).status == 0
    assert json.loads(path.read_text())["tables"]
    assert path.stat().st_mode & 0o777 == 0o600


def test_no_result_replaces_an_input_or_another_result(command, saved, tmp_path):
    command(*ONE_ROW, "--activations", saved, "--json", saved).assert_refused("--activations and --json", "same file")
    command(*ONE_ROW, "--json", tmp_path / "a.svg", "--plot", tmp_path / "a.svg").assert_refused("same file")


def test_a_note_is_shown_as_text(command, monkeypatch):
    def refuse(problem, inputs):
        raise Unavailable("[bold]:smile:[/x]\x1b[2J")

    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setitem(CANDIDATES, "sdpa", refuse)
    out = command(*ONE_ROW).out
    assert r"sdpa: unavailable: [bold]:smile:[/x]\x1b[2J" in out
    assert out.count("x1b") == 1


def test_bad_choices_are_refused_before_anything_runs(command, tmp_path):
    command("bench", "--rows", "9x9k").assert_refused("'9x9k'", "4x256-8/2-64-causal")
    command("bench", "--json", tmp_path / "absent" / "results.json").assert_refused("cannot write", "absent")
    command("bench", "--json", tmp_path).assert_refused("cannot write")


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ({}, "must hold a dict"),
        (layer(), "must hold a dict"),
        ({"first": layer()[:2]}, "layer 'first' is not three"),
        ({3: [x.long() for x in layer()]}, "floating-point"),
        ({3: [x.transpose(1, 2) for x in layer()]}, "[1, 4, 40, 16]"),
        ({3: [x[0] for x in layer()]}, "[40, 4, 16]"),
        ({3: layer(heads=3)}, "Hkv divides H"),
        ({3: layer(kv_heads=0)}, "Hkv divides H"),
        ({3: [x / 0 for x in layer()]}, "NaN or infinity"),
        ({3: [torch.zeros(()).expand(1, 2**30, 4, 16)] * 3}, "limit of 32 GiB"),
        ({3: [x.to("meta") for x in layer()]}, "meta tensor"),
        ({3: pytest.approx}, "not plain tensors"),
    ],
)
def test_bad_activations_are_refused_before_anything_runs(command, saved, content, words):
    torch.save(content, saved)
    command("bench", "--activations", saved).assert_refused("layers.pt", words)


def test_unreadable_activations_are_refused(command, saved):
    saved.write_bytes(saved.read_bytes()[:-40])
    command("bench", "--activations", saved).assert_refused("cannot read", "layers.pt")
    command("bench", "--activations", saved.with_name("absent")).assert_refused("cannot read", "No such file")
    command("bench", "--activations", "/dev/zero").assert_refused("ordinary file of at most 32 GiB")


def test_a_model_that_cannot_be_loaded_costs_only_its_rows(command, tmp_path):
    pytest.importorskip("transformers")
    status, out, _ = command("bench", "--rows", "ones", "arithmetic", "--model", tmp_path)
    assert status == 0
    assert "the folder has no config.json" in out
    assert command("bench", "fp8-model", "--model", tmp_path).status == 1


@pytest.mark.model
def test_a_models_activations_are_those_that_it_attends_with(monkeypatch):
    pytest.importorskip("transformers")
    calls = []

    def load(name, original=activations._load):
        model = original(name)
        model.network.model.layers[1].self_attn.scaling = 0.05
        for block in model.network.model.layers:
            block.self_attn.o_proj.register_forward_pre_hook(lambda module, arguments: calls.append(arguments[0]))
        return model

    monkeypatch.setattr(activations, "_load", load)
    monkeypatch.setattr(activations, "CPU_LENGTHS", (24, 10**6))
    short, long = activations.from_model(DEFAULT_MODEL).values()
    assert len(short()) == 30
    for inputs, out in zip(short(), calls, strict=True):
        assert inputs.k.shape == (1, 24, 3, 64)
        torch.testing.assert_close(headlong.attention(*inputs[:3], causal=True).flatten(2), out, rtol=1e-4, atol=1e-4)
    with pytest.raises(Unavailable, match="only 8192 tokens"):
        long()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((), "COMMAND"),
        (("bench", "sideways"), "there is no suite 'sideways'"),
        (("bench", "--rounds", "0"), "at least 1"),
        (("bench", "--candidates", "fa9"), "fa9"),
        (("bench", "--model", "a", "--activations", "b"), "not allowed with"),
    ],
)
def test_bad_usage(command, arguments, words):
    status, out, err = command(*arguments)
    assert (status, out) == (2, "")
    assert words in err
