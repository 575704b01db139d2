"""examples/transformers_model.py, run as a script."""

import runpy
from pathlib import Path

import pytest
import torch

SCRIPT = Path(__file__).parents[2] / "examples" / "transformers_model.py"


@pytest.mark.only_on("cpu", "cuda")
def test_the_model_learns_to_count(backend, monkeypatch, capsys):
    if backend.device == "cpu":
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    runpy.run_path(str(SCRIPT), run_name="__main__")
    assert capsys.readouterr().out.endswith("5] -> [6, 7, 8, 9, 10]\n[17, 18, 19, 20] -> [21, 22, 23, 24, 25]\n")
    assert backend.runs.count("backward") == 41
