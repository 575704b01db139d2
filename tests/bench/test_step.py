"""What the step suite measures, and that nothing wrong gets a time."""

import pytest
import torch

import headlong
from headlong._bench import bandwidth, decode, problems, report, step
from headlong._bench.problems import Problem
from headlong._bench.results import Measured, Result, Settings, Table
from tests.bench.test_checks import CPU
from tests.bench.test_decode import DECODE, E4M3

ON_CPU = Settings(CPU, torch.float32, 1)
PROMPT = Problem((64,), 4, 2, 32)


@pytest.fixture(autouse=True)
def _few_copies(monkeypatch, one_thread):
    monkeypatch.setattr(problems, "MAX_COPIES", 3)


def statuses(results):
    return {name: result.status for name, result in results.items()}


def test_the_rows_on_a_gpu():
    settings = Settings(torch.device("cuda"), torch.bfloat16, 1)
    steps, prompts = step.tables(settings)
    assert list(steps.rows) == [row.replace("decode", "step") for row in decode.tables(settings)[0].rows]
    size = "1x16k-32/8-128"
    assert list(prompts.rows) == [f"qk_norm_rope-{size}", f"store_kv-{size}-bf16", f"store_kv-{size}-e4m3"]


@pytest.mark.parametrize("dtype", [torch.float32, E4M3], ids=str)
def test_a_step_and_its_base_are_both_right(dtype):
    results = step._measure(DECODE._replace(cache_dtype=dtype), ON_CPU, ["floor", "torch"])
    assert statuses(results) == {"floor": "unavailable", "torch": "ok", "torch-base": "ok"}


@pytest.mark.parametrize("mistake", ["norm", "rope", "store"])
def test_a_step_that_leaves_out_a_part_gets_no_time(monkeypatch, mistake):
    def faulty(q, k, v, k_cache, v_cache, *others, original=headlong.attention_step, **options):
        if mistake == "store":  # its output is right
            return original(q, k, v, k_cache.clone(), v_cache.clone(), *others, **options)
        return original(q, k, v, k_cache, v_cache, *others, **options | {mistake: None})

    monkeypatch.setattr(headlong, "attention_step", faulty)
    monkeypatch.setattr(step, "explain_on", lambda backend, call: "")
    assert statuses(step._measure(DECODE, ON_CPU, ["torch"])) == {"torch": "wrong", "torch-base": "ok"}


def test_the_copy_moves_as_many_bytes_and_calls_share_no_rows():
    inputs = PROMPT.draw(CPU, torch.float32)
    for work, moved in (
        (bandwidth.rotation(inputs), 64 * 6 * 32 * (4 + 4)),
        (bandwidth.store(inputs, torch.float32), 64 * 4 * 32 * (4 + 4)),
        (bandwidth.store(inputs, E4M3), 64 * 4 * 32 * (4 + 1)),
    ):
        copy = bandwidth.copy(work.moved, inputs.q)
        assert work.moved == sum(tensor.nbytes for tensor in copy.calls[0].args) == moved
        for calls in (work.calls, copy.calls):
            addresses = [tensor.data_ptr() for call in calls for tensor in call.args[:4]]
            assert len(set(addresses)) == len(addresses) >= 6


@pytest.mark.parametrize("name", ["qk_norm_rope", "store_kv"])
def test_one_wrong_row_of_a_prompt_gets_no_time(monkeypatch, name):
    original = getattr(headlong, name)

    def faulty(first, second, *others, **options):
        second = second.clone()
        second[0, 37, 1] *= -1
        return original(first, second, *others, **options)

    build = bandwidth.rotation if name == "qk_norm_rope" else lambda inputs: bandwidth.store(inputs, E4M3)
    assert statuses(bandwidth._measure(build, PROMPT, ON_CPU, ["copy", "torch"])) == {"copy": "ok", "torch": "ok"}
    monkeypatch.setattr(headlong, name, faulty)
    monkeypatch.setattr(bandwidth, "explain_on", lambda backend, call: "")
    assert statuses(bandwidth._measure(build, PROMPT, ON_CPU, ["torch"])) == {"torch": "wrong"}


def test_differences_are_between_medians():
    rows = {
        "right": {"cuda": Result("ok", [7.0, 7.5, 90.0]), "cuda-base": Result("ok", [6.25])},
        "wrong": {"cuda": Result("wrong"), "cuda-base": Result("ok", [1.0])},
    }
    measured = Measured("step", Table("step", "Steps", "µs", {}, (), subtract=True), rows)
    assert report.as_json({}, [measured])["tables"][0]["differences"] == {"cuda - cuda-base": {"right": 1.25}}
    (grid,) = (
        part for part in report.render(measured) if len(getattr(part, "columns", ())) == 2 and part.row_count == 2
    )
    assert list(grid.columns[1].cells) == ["+1.25", "-"]
