"""The backward pass drops the weights that the forward pass dropped."""

from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.backends.forward.test_dropout import DENSE, revealing
from tests.backends.forward.test_graphs import capture
from tests.gradients import through_autograd, trainable, upstream
from tests.inputs import Case, attend
from tests.oracle import assert_gradients_match, assert_matches, assert_same_bits

DROPPING = {"dropout_p": 0.3, "causal": True}
SMALL = Case("small", 20, 70, DROPPING | {"deterministic": True}, batch=1, heads=(2, 1))


def kept(arguments, seed):
    """[B, H, Sq, Sk], for the longest sequence. Each call's one-hot values reveal the weights of some keys."""
    q, v = arguments["q"], arguments["v"]
    key = torch.arange(v.shape[-3], device=v.device)
    if packed := "cu_seqlens_q" in arguments:
        key = torch.cat([key[:length] for length in arguments["cu_seqlens_k"].diff().tolist()])
    parts = []
    for first in range(0, int(key.max()) + 1, v.shape[-1]):
        one_hot = key[:, None, None] == torch.arange(first, first + v.shape[-1], device=v.device)
        torch.manual_seed(seed)
        parts.append(attend(**arguments | {"q": torch.zeros_like(q), "v": torch.zeros_like(v).add_(one_hot)}) != 0)
    keep = torch.cat(parts, -1)[..., : int(key.max()) + 1]
    if packed:
        keep = torch.nn.utils.rnn.pad_sequence(keep.split(arguments["cu_seqlens_q"].diff().tolist()), batch_first=True)
    return keep.transpose(1, 2)


@pytest.mark.parametrize(
    "case",
    [
        SMALL,
        pytest.param(Case("dense", 150, 270, DROPPING | {"sinks": (4,)}), marks=pytest.mark.slow_to_interpret),
        pytest.param(Case("packed", [140, 9, 70], [200, 66, 3], DROPPING), marks=pytest.mark.slow_to_interpret),
        pytest.param(Case("bias", 70, 90, DROPPING | {"bias": (1, 4, 70, 90)}), marks=pytest.mark.slow_to_interpret),
        *(
            pytest.param(
                Case(f"dim_{dim}", 150, 140, DROPPING, batch=1, heads=(2, 1), dims=(dim, dim)),
                marks=[pytest.mark.slow_to_interpret, pytest.mark.slow_to_compile],
            )
            for dim in (128, 256)
        ),
    ],
    ids=lambda case: getattr(case, "name", None),
)
def test_gradients_are_those_of_the_weights_that_were_kept(backend, case):
    arguments = case.build(backend.device, backend.dtype)
    keep = kept(arguments, seed=1)
    dout, dlse = upstream(arguments, with_dlse=True)
    leaves = trainable(arguments)
    torch.manual_seed(1)
    out, lse = attend(**arguments | leaves, return_lse=True)
    torch.manual_seed(2)  # the generator's later state is of no account
    gradients = torch.autograd.grad((out, lse), list(leaves.values()), (dout, dlse))
    assert_matches((out.detach(), lse.detach()), **arguments, keep=keep)
    assert_gradients_match(dict(zip(leaves, gradients, strict=True)), dout, **arguments, dlse=dlse, keep=keep)
    assert backend.runs[-1] == "backward"


def test_probability_one_leaves_only_the_gradient_of_the_lse(backend):
    arguments = SMALL.build(backend.device, backend.dtype)
    dout, dlse = upstream(arguments, with_dlse=True)
    _, gradients = through_autograd(arguments | {"dropout_p": 1.0}, dout, dlse, poisoned=True)
    assert_gradients_match(gradients, torch.zeros_like(dout), **arguments | {"dropout_p": 0.0}, dlse=dlse)


@pytest.mark.slow_to_interpret
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_drops_the_same_weights_again(backend, reentrant):
    arguments = SMALL.build(backend.device, backend.dtype)
    dout, _ = upstream(arguments)
    torch.manual_seed(3)
    _, expected = through_autograd(arguments, dout)
    leaves = trainable(arguments)
    torch.manual_seed(3)
    checkpoint(partial(attend, **SMALL.options), *leaves.values(), use_reentrant=reentrant).backward(dout)
    assert_same_bits({name: leaf.grad for name, leaf in leaves.items()}, expected)
    assert backend.runs[2:] == ["forward", "forward", "backward"]


@pytest.mark.only_on("gpu")
def test_each_replay_of_a_graph_differentiates_its_own_draw(backend):
    arguments = revealing(DENSE.build(backend.device, backend.dtype)) | {"dropout_p": 0.5}
    dout, _ = upstream(arguments)
    torch.manual_seed(4)
    graph, ((out, _), gradients) = capture(lambda: through_autograd(arguments, dout))
    patterns = []
    for _ in range(2):
        graph.replay()
        patterns.append(out.transpose(1, 2) != 0)
        assert_gradients_match(gradients, dout, **arguments, keep=patterns[-1])
    assert not torch.equal(*patterns)
