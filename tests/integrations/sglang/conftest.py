"""Runs SGLang on the CPU, with one thread, and with no socket beyond this machine. Start with scripts/test-engine."""

import os
import sys
from pathlib import Path

import pytest
import torch

SITE = str(Path(__file__).with_name("site"))
sys.path.insert(0, SITE)
os.environ.update(
    PYTHONPATH=SITE,
    SGLANG_USE_CPU_ENGINE="1",
    SGLANG_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    OMP_NUM_THREADS="1",
    TOKENIZERS_PARALLELISM="false",
    TRITON_INTERPRET="1",
    CUDA_VISIBLE_DEVICES="",
)
torch.set_num_threads(1)  # and so a fork is safe


@pytest.fixture
def _llama4_without_rope(monkeypatch):
    """SGLang's Llama 4 counts on a RoPE that works in place, and so has none on this CPU."""
    monkeypatch.setattr("transformers.models.llama4.modeling_llama4.apply_rotary_emb", lambda q, k, *_, **__: (q, k))
