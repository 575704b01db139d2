"""Sparse attention in CUDA graphs, in compiled functions, and from the launch cache."""

import math

import pytest
import torch

import headlong
from tests import sparse_oracle
from tests.backends.forward.test_graphs import capture
from tests.inputs import randn
from tests.sparse_cases import V4_CACHE, V32_CACHE
from tests.sparse_inputs import SparseCase, check_latent_store, check_sparse, check_sparse_gradients, with_leaves

pytestmark = pytest.mark.only_on("gpu")

LISTS = {"entries": 1100, "rows": 3000, "counts": "random"}
each_kind = pytest.mark.parametrize(
    "case",
    [
        SparseCase("plain", heads=(128, 1), **LISTS),
        SparseCase("v32", heads=(16, 1), layout="pair", **LISTS, **V32_CACHE),
        SparseCase("v4", heads=(64, 1), options={"sinks": (64,)}, **LISTS, **V4_CACHE),
    ],
    ids=lambda case: case.name,
)


def shift_lists(arguments):
    for name in ("indices", "counts"):
        arguments[name].copy_(arguments[name].roll(1, 0))


@each_kind
def test_a_graph_replays_with_new_lists(backend, case):
    arguments = case.build(backend.device, backend.dtype)
    graph, result = capture(lambda: headlong.sparse_attention(**arguments, return_lse=True))
    for _ in range(3):
        shift_lists(arguments)
        for tensor in result:
            tensor.fill_(math.nan)
        graph.replay()
        sparse_oracle.assert_matches(result, **arguments)


@pytest.mark.parametrize("deterministic", [False, True])
def test_a_graph_replays_both_passes(backend, deterministic):
    arguments = SparseCase("train", 4, 200, rows=400, counts="random").build(backend.device, backend.dtype)
    dout = randn(4, 8, 512, dtype=backend.dtype, device=backend.device)

    def step():
        given, leaves = with_leaves(arguments)
        headlong.sparse_attention(**given, deterministic=deterministic).backward(dout)
        return {name: leaf.grad for name, leaf in leaves.items()}

    graph, found = capture(step)
    for _ in range(2):
        shift_lists(arguments)
        graph.replay()
        sparse_oracle.assert_gradients_match(found, dout, **arguments)


def test_a_graph_replays_a_store(backend):
    cache = SparseCase("store", **V32_CACHE).build(backend.device, backend.dtype)["k"]
    k, slots = randn(4, 1, 576, dtype=backend.dtype, device=backend.device), torch.full((4,), -1, device=backend.device)
    graph, _ = capture(lambda: headlong.store_kv(k, None, cache, None, slots))
    for values in ([3, -1, -1, 70], [255, 0, 3, 64]):
        check_latent_store(k.neg_(), cache, slots.copy_(torch.tensor(values)), store=lambda *_: graph.replay())


@each_kind
def test_new_token_counts_follow_an_earlier_launch(backend, case):
    whole = SparseCase(**vars(case) | {"queries": 32, "entries": 300}).build(backend.device, backend.dtype)
    for tokens in (20, 32, 17):
        q = whole["q"][:tokens] if torch.is_tensor(whole["q"]) else tuple(part[:tokens] for part in whole["q"])
        check_sparse(**whole | {"q": q, "indices": whole["indices"][-tokens:], "counts": whole["counts"][-tokens:]})


def test_values_may_stop_being_the_keys(backend):
    arguments = SparseCase("apart", dims=(512, 512)).build(backend.device, backend.dtype)
    k = arguments["k"]
    for v in (k, -k, k.view_as(k), -k):
        check_sparse(**arguments | {"v": v})


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.slow_to_compile
def test_inductor_keeps_the_values_in_the_keys(backend):
    @torch.compile(fullgraph=True)
    def layer(q, k, v, **options):
        rows = torch.cat([k[..., :512], k[..., 512:]], -1)
        return headlong.sparse_attention(q, rows, rows[..., :512], **options)

    check_sparse_gradients(SparseCase("compiled", layout="pair").build(backend.device, backend.dtype), function=layer)
    assert backend.runs == ["sparse", "sparse_backward"]
