"""examples/flash_attn_drop_in.py, run as a script."""

import runpy
import sys
from pathlib import Path

import pytest
import torch

SCRIPT = Path(__file__).parents[2] / "examples" / "flash_attn_drop_in.py"


@pytest.mark.only_on("torch-cpu", "cuda-gpu")
def test_agrees_with_pytorch(backend, monkeypatch, capsys):
    if backend.device == "cpu":
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    try:
        runpy.run_path(str(SCRIPT), run_name="__main__")
    finally:
        for name in [name for name in sys.modules if name.startswith("flash_attn")]:
            del sys.modules[name]
    differences = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    assert len(differences) == 3
    assert all(difference < (1e-5 if backend.device == "cpu" else 1e-2) for difference in differences)
    assert backend.runs == ["forward", "backward", "step"]
