"""vLLM as it is installed, on a GPU: offline and in this process."""

import os

import pytest

os.environ.update(
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    VLLM_USE_FLASHINFER_SAMPLER="0",
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    NCCL_SOCKET_IFNAME="lo",
)


@pytest.fixture(autouse=True)
def _start_quickly(monkeypatch):
    """vLLM would inspect the model in another process, and compile a sampler that greedy tokens do not use."""
    monkeypatch.setattr("vllm.model_executor.models.registry._run_in_subprocess", lambda function: function())
    monkeypatch.setattr("vllm.v1.sample.ops.topk_topp_triton._supported_device", lambda: False)
