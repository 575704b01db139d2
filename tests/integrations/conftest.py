import sys

import pytest
import torch

from headlong._backends import selection
from headlong.integrations._flash import aliases


@pytest.fixture
def registered(one_thread):
    """For the tests of transformers: the implementation is known, the seed is set, and gradients are off."""
    from headlong.integrations.transformers import register

    register()
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def aliases_undone(monkeypatch):
    """Undoes the drop-ins' `install()` after the test."""
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.setattr(aliases._finder, "distributions", {})
    yield
    for name in [name for name in sys.modules if name.startswith(("flash_attn", "flash_mla"))]:
        del sys.modules[name]


@pytest.fixture
def calls():
    """The specification of each dense or packed forward pass that reaches a back end."""
    seen = []

    def observe(choice, call):
        if choice.operation == "forward":
            seen.append(call)

    selection.observers.append(observe)
    yield seen
    selection.observers.remove(observe)
