"""`scripts/bench-vllm`, at a tiny size."""

import json
import re
import runpy
from pathlib import Path

import pytest
from vllm.distributed import cleanup_dist_env_and_memory

import headlong
from tests.integrations.vllm.engine import OPTIONS

SCRIPT = runpy.run_path(str(Path(__file__).parents[3] / "scripts" / "bench-vllm"))
SHAPE = {"hidden_size": 256, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 16, "vocab_size": 1000}


@pytest.fixture
def bench(monkeypatch, capsys):
    monkeypatch.setitem(SCRIPT["WORKLOADS"], "turn-of-16", SCRIPT["Workload"](2, 32, 16, 2, rounds=2))

    def run(*arguments, **engine):
        engine = {name: value for name, value in OPTIONS.items() if name != "attention_backend"} | engine
        options = ["--shape", json.dumps(SHAPE), "--engine", json.dumps(engine), "--lengths", "2", "40"]
        try:
            SCRIPT["main"](["HEADLONG", *options, "--rows", "turn-of-16", *map(str, arguments)])
        finally:
            cleanup_dist_env_and_memory()
        return capsys.readouterr().out

    return run


def test_it_compares_speeds_and_shows_a_wrong_scale(bench, tmp_path, monkeypatch):
    def wrong(*arguments, scale, original=headlong.paged_attention, **options):
        return original(*arguments, scale=1.2 * scale, **options)

    assert re.search(r"turn-of-16: \d+ tokens/s\n", bench("--json", tmp_path / "first.json"))
    text = bench("--against", tmp_path / "first.json")
    for name, count in (("prompts", 40), ("answers", 32), ("answers to turns", 96)):
        assert f"{name}: {count} of {count} log-probabilities differ by 0.0000" in text
    assert re.search(r"turn-of-16: \d+ tokens/s, [\d.]+×", text)
    monkeypatch.setattr(headlong, "paged_attention", wrong)
    gaps = re.findall(r"differ by (\S+)", bench("--against", tmp_path / "first.json"))
    assert len(gaps) == 3
    assert min(map(float, gaps)) > 0.003


def test_a_prefix_that_was_not_cached_is_no_result(bench):
    with pytest.raises(SystemExit, match="where they need 32"):
        bench(enable_prefix_caching=False)


def test_both_forms_of_mla_get_the_drawn_weights(bench, tmp_path, monkeypatch):
    """A prompt of 40 tokens is absorbed in one run, and expanded in the other."""
    heads = {"num_attention_heads": 4, "num_key_value_heads": 4, "q_lora_rank": 64}
    model = (
        "--model",
        "deepseek",
        "--shape",
        json.dumps({name: SHAPE[name] for name in SHAPE if name != "head_dim"} | heads),
    )
    bench(*model, "--json", tmp_path / "first.json")
    monkeypatch.setattr("headlong.integrations.vllm._mla.MLABuilder.reorder_batch_threshold", 1)
    with headlong.record() as calls:
        text = bench(*model, "--against", tmp_path / "first.json")
    assert "varlen_attention" in {call.function for call in calls}
    assert re.findall(r"differ by (\S+)", text) == ["0.0000"] * 3
