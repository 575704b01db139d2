"""Calls whose two passes choose different back ends on Hopper."""

import pytest
import torch

import headlong
from tests.backends.backward.test_dropout import kept
from tests.gradients import through_autograd, upstream
from tests.inputs import Case
from tests.oracle import assert_gradients_match, assert_matches

OPTIONS = {"softcap": 20.0, "dropout_p": 0.25}
FIXED = OPTIONS | {"deterministic": True}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("case", "backends"),
    [
        (Case("shared_bias", 70, 150, FIXED | {"bias": (4, 70, 150)}), ["cuda", "triton"]),
        (Case("captured", 70, 150, FIXED | {"score_mod": "relative"}), ["cuda", "torch"]),
        (Case("few_queries", 3, 520, OPTIONS | {"bias": (2, 4, 3, 520)}), ["triton", "cuda"]),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_the_gradients_are_right(case, backends, device):
    pytest.importorskip("triton")
    arguments = case.build(device, torch.float16)
    keep, (dout, _) = kept(arguments, seed=1), upstream(arguments)
    torch.manual_seed(1)
    with headlong.record("sm_90") as calls:
        out, gradients = through_autograd(arguments, dout)
    assert [call.backend for call in calls] == backends
    assert_matches(out, **arguments, keep=keep)
    assert_gradients_match(gradients, dout, **arguments, keep=keep)
