"""MLA through `paged_attention`, and a DeepSeek-shaped layer in its absorbed and its expanded form."""

import math

import pytest
import torch

import headlong
from tests import oracle, sparse_oracle
from tests.backends.forward.test_graphs import capture
from tests.inputs import indices, randn
from tests.oracle import assert_paged_matches, assert_same_bits
from tests.paged_cases import FP8_ROWS, LATENT_CASES, mla
from tests.paged_inputs import check_paged
from tests.sparse_inputs import new_latent_cache

ON_A_CPU = {"mla_pair_heads_first", "pair_192_128"}
ALWAYS_COMPILED = {"mla_128_heads", "mla_pair_e4m3", "mla_mixed"} | ON_A_CPU


def marks(case):
    slow = [pytest.mark.slow_to_compile] * (case.name not in ALWAYS_COMPILED)
    return [pytest.mark.slow_to_interpret, *slow, *[pytest.mark.not_on("torch-cpu")] * (case.name not in ON_A_CPU)]


@pytest.mark.parametrize("case", [pytest.param(case, id=case.name, marks=marks(case)) for case in LATENT_CASES])
def test_case(backend, case):
    check_paged(**case.build(backend.device, backend.dtype))
    assert backend.runs == ["paged"]


@pytest.mark.only_on("gpu")
@pytest.mark.parametrize(
    "case",
    [
        mla("replay_16", [3000] * 3, layout="pair_heads_first", large=True),
        mla("replay_128_drafts", [3000] * 3, 2, heads=128, large=True, **FP8_ROWS),
    ],
    ids=lambda case: case.name,
)
def test_a_graph_replays_with_new_lengths_and_tables(backend, case):
    arguments = case.build(backend.device, backend.dtype) | {"seq_lens": indices([2, 2, 2], backend.device)}
    graph, result = capture(lambda: headlong.paged_attention(**arguments, return_lse=True))
    for lengths in ([3000, 17, 0], [129, 2999, 1500], [2, 2, 2]):
        arguments["seq_lens"].copy_(torch.tensor(lengths))
        arguments["block_table"].copy_(arguments["block_table"].roll(1, 0))
        for tensor in result:
            tensor.fill_(math.nan)
        graph.replay()
        assert_paged_matches(result, **arguments)


@pytest.mark.only_on("gpu")
@pytest.mark.parametrize(("heads", "queries"), [(16, 1), (128, 2)])
def test_batch_invariance(backend, heads, queries):
    options = {"batch_invariant": True, "out_dtype": torch.float32, "return_lse": True}
    case = mla("invariant", [9000, 5, 0, 4097, *[300] * 8], queries, options, heads, large=True)
    arguments = case.build(backend.device, backend.dtype)
    out, lse = headlong.paged_attention(**arguments)
    own = {name: arguments[name][3:4].clone() for name in ("q", "seq_lens", "block_table")}
    own["block_table"] = own["block_table"][:, :65]
    assert_same_bits((out[3:4], lse[3:4]), check_paged(**arguments | own))


class Layer:
    """DeepSeek-V3's attention from its latents on: a row is 512 latent columns and 64 of RoPE, and each head has
    matrices that expand the former to 128 columns of K and 128 of V."""

    scale = 192**-0.5

    def __init__(self, backend, tokens, heads):
        shapes = (tokens, heads, 128), (tokens, heads, 64), (tokens, 1, 576), (heads, 128, 512), (heads, 512, 128)
        drawn = [randn(*shape, device=backend.device, seed=seed) for seed, shape in enumerate(shapes)]
        self.q_nope, self.q_rope, self.rows = (x.to(backend.dtype) for x in drawn[:3])
        self.w_k, self.w_v = ((x * 512**-0.5).to(backend.dtype) for x in drawn[3:])

    def absorbed_q(self):
        latent = torch.bmm(self.q_nope.transpose(0, 1).float(), self.w_k.float()).to(self.rows.dtype)
        return latent.transpose(0, 1), self.q_rope

    def expanded(self, dtype, rows=None):
        """q, k and v, as a batch of one."""
        latent, rope = (self.rows if rows is None else rows)[:, 0].double().split(512, 1)
        k = torch.einsum("tc,hdc->thd", latent, self.w_k.double())
        k = torch.cat([k, rope[:, None].expand_as(self.q_rope)], 2)
        v = torch.einsum("tc,hcd->thd", latent, self.w_v.double())
        return [x[None].to(dtype) for x in (torch.cat([self.q_nope, self.q_rope], 2), k, v)]

    def assert_close(self, out, rows=None, **mask):
        """Each row is within a few roundings, of the operands that the form derives, of the layer in fp64."""
        if out.shape[-1] == 512:
            out = torch.einsum("thc,hcd->thd", out.double(), self.w_v.double())
        exact = oracle.attention(*self.expanded(torch.float64, rows), scale=self.scale, **mask)[0][0]
        oracle.assert_rows("out", out, exact, 3 * torch.finfo(self.rows.dtype).eps * exact.norm(dim=-1))


@pytest.mark.slow_to_interpret
def test_a_layer_absorbed_and_expanded(backend):
    tokens, heads = (300, 128) if backend.device == "cuda" else (20, 2)
    layer, device = Layer(backend, tokens, heads), backend.device
    layer.assert_close(headlong.attention(*layer.expanded(backend.dtype), causal=True)[0], causal=True)

    pool = torch.full((6, 64, 1, 576), math.nan, dtype=backend.dtype, device=device)
    table, place = indices([[4, 0, 5, 2, 1]], device), torch.arange(tokens, device=device)
    slots = table[0, place // 64] * 64 + place % 64
    headlong.store_kv(layer.rows, None, pool, None, slots)
    q, lengths = layer.absorbed_q(), indices([tokens], device)
    batch = tuple(part[None] for part in q)
    out = headlong.paged_attention(batch, pool, pool[..., :512], lengths, table, scale=layer.scale)
    layer.assert_close(out[0], causal=True)

    # Sparse attention that names every earlier token is causal attention.
    lists = slots.expand(tokens, -1)
    out = headlong.sparse_attention(q, pool, pool[..., :512], lists, counts=place + 1, scale=layer.scale)
    layer.assert_close(out, causal=True)

    # And over FP8 rows, with a third of the earlier tokens.
    cache = new_latent_cache(6, 64, 656, device)
    headlong.store_kv(layer.rows, None, cache, None, slots)
    chosen = ((randn(tokens, tokens, device=device) > 0.4) | (place[:, None] == place)).tril()
    out = headlong.sparse_attention(q, cache, cache, lists.where(chosen, -1), scale=layer.scale)
    layer.assert_close(out, sparse_oracle.latent_rows(cache.data).flatten(0, 1)[slots], mask=chosen)
    assert backend.runs == ["forward", "store", "paged", "sparse", "store", "sparse"]
