"""The environment in which vLLM runs: offline, in this process, and on the platform of `cpu_platform.py`."""

import os
import sys
import tempfile
from pathlib import Path

import pytest

# vLLM finds a platform by an entry point, in this process and in those that it starts.
_site = tempfile.TemporaryDirectory()
_info = Path(_site.name, "cpu_for_tests-0.dist-info")
_info.mkdir()
(_info / "METADATA").write_text("Name: cpu-for-tests\nVersion: 0\n")
(_info / "entry_points.txt").write_text("[vllm.platform_plugins]\ncpu_for_tests = cpu_for_tests:find\n")
Path(_site.name, "cpu_for_tests.py").write_text("def find(): return 'tests.integrations.vllm.cpu_platform.Platform'\n")
sys.path.append(_site.name)

os.environ.update(
    PYTHONPATH=os.pathsep.join((_site.name, str(Path(__file__).parents[3]))),
    CUDA_VISIBLE_DEVICES="",  # with which vLLM takes Triton to be usable, though it finds no GPU
    TRITON_INTERPRET="1",
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    VLLM_CACHE_ROOT=_site.name,
    VLLM_CPU_OMP_THREADS_BIND="nobind",
    OMP_NUM_THREADS="1",
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
)


@pytest.fixture(autouse=True)
def _inspect_models_here(monkeypatch):
    """vLLM would start a process for it, which takes longer than the test."""
    monkeypatch.setattr("vllm.model_executor.models.registry._run_in_subprocess", lambda function: function())


@pytest.fixture(autouse=True)
def _keep_pytorchs_kernels(monkeypatch):
    """For batch invariance, vLLM would put interpreted ones in their place, in every later test too."""
    monkeypatch.setattr("vllm.model_executor.determinism.batch_invariant.init_batch_invariance", lambda: None)
