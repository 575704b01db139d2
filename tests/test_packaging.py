"""The wheel: what is in it, and that it works away from the checkout."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    builder = pytest.importorskip("hatchling.builders.wheel").WheelBuilder(str(ROOT))
    (path,) = builder.build(directory=str(tmp_path_factory.mktemp("wheel")), versions=["standard"])
    return Path(path)


def test_it_is_small_and_holds_every_source(wheel):
    assert wheel.name.endswith("-py3-none-any.whl")
    assert wheel.stat().st_size < 1_000_000
    files = [path for path in (ROOT / "src/headlong").rglob("*") if path.suffix in (".py", ".cu", ".cuh", ".typed")]
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert packed == {path.relative_to(ROOT / "src").as_posix() for path in files}
    assert "headlong/_backends/cuda/kernels/sm90/forward.cu" in packed


PROGRAM = """
import importlib.metadata, sys, torch, headlong
assert headlong.__file__.startswith(sys.argv[1])
(command,) = importlib.metadata.distribution("headlong").entry_points.select(group="console_scripts")
assert command.name == "headlong"
for group in ("vllm.general_plugins", "sglang.srt.plugins"):
    importlib.metadata.distribution("headlong").entry_points.select(group=group)["headlong"].load()()  # with no engine
x = torch.ones(1, 9, 2, 16)
assert headlong.attention(x, x, x, causal=True).allclose(x)
torch.cuda.is_available = lambda: False  # the GPU's checks take long, and have a test of their own
assert command.load()(["doctor"]) == 0
if torch.version.cuda:
    from headlong._backends.cuda import merge
    from headlong._backends.cuda.jit.compiler import compile_source
    assert b"headlong_merge" in compile_source(merge.source(torch.float16, 8), "sm_90").cubin
"""


def test_it_attends_and_compiles_away_from_the_checkout(wheel, tmp_path):
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path)
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "HEADLONG_CACHE_DIR": str(tmp_path / "kernels")}
    command = [sys.executable, "-c", PROGRAM, str(tmp_path)]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
