"""examples/shared_prefix.py, as a script and beside the oracle."""

import runpy
from pathlib import Path

import pytest
import torch

from tests import oracle
from tests.inputs import indices, randn

SCRIPT = Path(__file__).parents[2] / "examples" / "shared_prefix.py"


@pytest.mark.only_on("torch-cpu", "cuda-gpu")
def test_the_script_agrees_with_the_single_call(backend, monkeypatch, capsys):
    if backend.device == "cpu":
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    runpy.run_path(str(SCRIPT), run_name="__main__")
    assert backend.runs == ["paged", "paged", "merge", "paged"]
    assert float(capsys.readouterr().out.split()[-1]) <= (1e-5 if backend.device == "cpu" else 2**-7)


@pytest.mark.parametrize("queries", [1, 3])
def test_the_recipe_is_attention_over_the_prefix_and_each_sequence_s_own_keys(backend, queries):
    device, dtype = backend.device, backend.dtype
    q = randn(3, queries, 4, 64, dtype=dtype, device=device)
    caches = [randn(8, 16, 2, 64, dtype=dtype, device=device, seed=seed) for seed in (1, 2)]
    table, own = indices([[5, 2, 0, 7], [5, 2, 3, 1], [5, 2, 6, 4]], device), indices([3, 32, 17], device)
    recipe = runpy.run_path(str(SCRIPT))["shared_prefix_attention"]
    out = recipe(q, *caches, indices([32], device), table[:1, :2], own, table[:, 2:])
    k, v = (cache[table].flatten(1, 2) for cache in caches)
    expected, _ = oracle.attention(q, k, v, causal=True, key_end=32 + own)
    assert out.dtype == dtype
    assert ((out - expected).norm(dim=-1) <= max(2 * torch.finfo(dtype).eps, 1e-5) * expected.norm(dim=-1)).all()
