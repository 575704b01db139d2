"""examples/sdpa.py, run as a script."""

import re
import runpy
from pathlib import Path

import pytest
import torch

SCRIPT = Path(__file__).parents[2] / "examples" / "sdpa.py"


@pytest.mark.only_on("torch-cpu", "cuda-gpu")
def test_each_way_runs_on_headlong_and_agrees_with_pytorch(backend, monkeypatch, capsys):
    if backend.device == "cpu":
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    runpy.run_path(str(SCRIPT), run_name="__main__")
    differences = [float(found) for found in re.findall(r"difference (\S+)", capsys.readouterr().out)]
    ways, bound = (1, 1e-5) if backend.device == "cpu" else (2, 2**-4)  # four of bf16's last places, from 2 to 4
    assert backend.runs == ["forward"] * ways
    assert len(differences) == ways
    assert all(difference <= bound for difference in differences)
