"""Several processes, each with several threads and streams, make their first calls at once and share an empty cache."""

import os
import subprocess
import sys
from contextlib import ExitStack

import pytest


@pytest.mark.only_on("cuda", "triton-gpu", "torch-cpu")
@pytest.mark.slow_to_compile
def test_cold_start(backend, tmp_path):
    backend.must_run = False  # it runs in the other processes
    environment = os.environ | {
        "HEADLONG_CACHE_DIR": str(tmp_path / "cuda"),
        "TRITON_CACHE_DIR": str(tmp_path / "triton"),
        "CUDA_CACHE_DISABLE": "1",  # the driver and NVRTC keep a cache of their own
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with ExitStack() as stack:
        processes = []
        for number in range(3 if backend.device == "cuda" else 1):  # the torch back end has no cache to share
            command = [sys.executable, "-m", "tests.stress.cold_start", backend.id, str(number)]
            processes.append(stack.enter_context(subprocess.Popen(command, env=environment, **pipes)))
            stack.callback(processes[-1].kill)
        assert [process.stdout.readline() for process in processes] == ["ready\n"] * len(processes)
        for process in processes:
            print(file=process.stdin, flush=True)
        assert [(process.stdout.read(), process.wait()) for process in processes] == [("right\n", 0)] * len(processes)

    if backend.name == "cuda":  # each kernel once, and no draft
        entries = sorted(path.name.partition("-")[0] + path.suffix for path in (tmp_path / "cuda").iterdir())
        kernels = ["backward", "backward_preprocess", "decode", "forward", "quantize", "quantize", "scatter"]
        assert entries == [f"{kernel}.kernel" for kernel in kernels]
    elif backend.name == "triton":
        assert any((tmp_path / "triton").rglob("attention_forward.json"))
