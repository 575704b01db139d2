import pytest
import torch


@pytest.fixture(autouse=True)
def _inference(one_thread):
    with torch.no_grad():
        yield
