"""What the generate suite measures, and that nothing wrong gets a time."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("transformers")

import transformers

import headlong
from headlong._bench import floor, generate
from headlong._bench.generate import CPU_MODEL, GPU_MODEL
from headlong._bench.results import Settings
from tests.bench.test_checks import CPU

ON_CPU = Settings(CPU, torch.float32, 1)

pytestmark = pytest.mark.usefixtures("one_thread")


def replace_step(monkeypatch, function):
    """`explain` knows only the real one."""
    monkeypatch.setattr(headlong, "explain", lambda *arguments, **options: SimpleNamespace(backend="torch"))
    monkeypatch.setattr(headlong, "attention_step", function)


def test_the_model_on_a_gpu_has_qwen3_8bs_size():
    (table,) = generate.tables(Settings(torch.device("cuda"), torch.bfloat16, 1))
    assert list(table.rows) == ["generate-1x1k-qwen3-8b", "generate-32x1k-qwen3-8b"]
    with torch.device("meta"):
        config = transformers.Qwen3Config(**GPU_MODEL.config)
        network = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    assert network.num_parameters() == 8_190_735_360
    assert generate.weight_bytes(network) == 2 * (8_190_735_360 - 151936 * 4096)


def test_the_floor_reads_as_many_bytes(monkeypatch):
    sizes = []

    def read(first, second):
        sizes.append(first.nbytes + second.nbytes)
        return floor._add_words(first, second)

    monkeypatch.setattr(floor, "_reader", lambda device: read)
    floor.bind_weight_floor(25600, CPU)
    assert sum(sizes) == 25600


def test_a_burst_counts_each_sequences_tokens(monkeypatch):
    """On a clock that moves one second at each layer."""
    calls = []

    def counted(*arguments, original=headlong.attention_step, **options):
        calls.append(None)
        return original(*arguments, **options)

    replace_step(monkeypatch, counted)
    monkeypatch.setattr(generate, "perf_counter", lambda: len(calls))
    assert generate._measure(CPU_MODEL, 3, ON_CPU._replace(rounds=2), ["torch"])["torch"].samples == [3 / 2] * 2


def test_a_loop_with_wrong_attention_gets_no_time(monkeypatch):
    def without_rope(*arguments, original=headlong.attention_step, **options):
        return original(*arguments, **options | {"rope": None})

    replace_step(monkeypatch, without_rope)
    results = generate._measure(CPU_MODEL, 2, ON_CPU, ["torch", "transformers"])
    found = {name: (result.status, len(result.samples)) for name, result in results.items()}
    assert found == {"torch": ("wrong", 0), "transformers": ("ok", 1)}


def test_transformers_step_compiles_once_and_whole(monkeypatch, fresh_compiler):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    monkeypatch.setattr(generate, "COMPILE_MODES", {"cpu": "default"})
    result = generate._measure(CPU_MODEL, 2, ON_CPU, ["transformers"])["transformers"]
    assert (result.status, len(graphs)) == ("ok", 1), result.note
