"""FlashMLA's functions, against the oracle and, where it can be imported, against FlashMLA itself."""

import importlib
import importlib.metadata
import inspect
import math
import sys
from dataclasses import dataclass

import pytest
import torch

import headlong
from headlong.integrations import flash_mla as ours
from tests import oracle, sparse_oracle
from tests.backends.forward.test_graphs import capture
from tests.inputs import indices, randn

pytestmark = pytest.mark.only_on("torch-cpu", "triton-gpu", "cuda-gpu")

BF16, PAGES, PAGE_SIZE, TOP_K, SCALE = torch.bfloat16, 5, 64, 128, 0.07
SLOTS, PLAN = PAGES * PAGE_SIZE, ours.get_mla_metadata(1, 2, anything=3)


@dataclass
class Call:
    """Sizes that FlashMLA takes on Hopper."""

    function: str
    heads: int = 64
    dim: int = 576
    queries: int = 2
    features: str = ""

    def __str__(self):
        return "-".join(map(str, [self.function, self.heads, self.dim, self.queries, *self.features.split()]))


DENSE = [Call("dense", 16, features="causal"), Call("dense", 8, queries=1, features="out"), Call("dense", 16)]
PREFILLS = [
    Call("prefill", 16),
    Call("prefill", 128, features="sinks out"),
    Call("prefill", dim=512, features="sinks lengths"),
]
DECODES = [
    Call("decode", 128, queries=1),
    Call("decode", features="sinks out"),
    Call("decode", dim=512, features="sinks lengths"),
    Call("decode", dim=512, features="extra"),
    Call("decode", dim=512, features="sinks lengths extra out"),
]


def entries(rows, device, seed, past=-1):
    """Some are skipped, as are all of the second row's. One is repeated."""
    generator = torch.Generator().manual_seed(seed)
    chosen = torch.randint(SLOTS, (rows, TOP_K), generator=generator, dtype=torch.int32)
    chosen[:, 3::7], chosen[:, 5::31], chosen[:, 9], chosen[1] = -1, past, chosen[:, 8], -1
    return chosen.to(device)


def fp8_cache(dim, device, seed):
    """Its pages are padded, as FlashMLA asks."""
    size = {576: 656, 512: 584}[dim]
    data = torch.zeros(PAGES, PAGE_SIZE, 1, size, dtype=torch.uint8)
    data = sparse_oracle.stored_latent(data, randn(SLOTS, 1, dim, seed=seed), torch.arange(SLOTS))
    padded = torch.nn.functional.pad(data.flatten(1), (0, -PAGE_SIZE * size % 576 * (size == 584))).to(device)
    return padded[:, : PAGE_SIZE * size].unflatten(1, data.shape[1:])


def arguments(call, device):
    q, given = randn(3, call.queries, call.heads, call.dim, dtype=BF16, device=device), {}
    rows = randn(SLOTS, 1, call.dim, dtype=BF16, device=device, seed=1)
    if "sinks" in call.features:
        given["attn_sink"] = 4 + 2 * randn(call.heads, device=device, seed=2)
        given["attn_sink"][1], given["attn_sink"][2] = math.inf, -math.inf
    if call.function == "prefill":
        q = q.flatten(0, 1)
        given |= {"kv": rows, "indices": entries(len(q), device, 0, SLOTS + 5)[:, None], "sm_scale": SCALE}
        lengths = [TOP_K, 70, 0, 1, 64, 99]
    else:
        given |= {"head_dim_v": 512, "tile_scheduler_metadata": PLAN[0], "softmax_scale": SCALE}
        lengths = [70, 0, TOP_K]
    if call.function == "dense":
        given |= {"k_cache": rows.unflatten(0, (PAGES, PAGE_SIZE)), "causal": "causal" in call.features}
        given |= {"block_table": indices([[4, 0, 2], [0, 0, 0], [3, 0, 0]], device)}
        given |= {"cache_seqlens": indices([150, 0, 1], device)}
    if call.function == "decode":
        given |= {"k_cache": fp8_cache(call.dim, device, 1), "block_table": None, "cache_seqlens": None}
        given |= {"indices": entries(3 * call.queries, device, 0).unflatten(0, (3, -1)), "is_fp8_kvcache": True}
    if "lengths" in call.features:
        given["topk_length"] = indices(lengths, device)
    if "extra" in call.features:
        given["extra_k_cache"] = fp8_cache(call.dim, device, 2)
        given["extra_indices_in_kvcache"] = entries(3 * call.queries, device, 1).unflatten(0, (3, -1))
        if "lengths" in call.features:
            given["extra_topk_length"] = indices([TOP_K, 5, 0], device)
    if "out" in call.features:
        given["out"] = q.new_full((*q.shape[:-1], 512), math.nan)
    return {"q": q, **given}


def function_of(module, call):
    return module.flash_mla_sparse_fwd if call.function == "prefill" else module.flash_mla_with_kvcache


def assert_sparse(out, lse, q, k, v, chosen, sinks):
    """The LSE, `[H, T]`, is that without the sinks, and +inf where the oracle's is -inf."""
    assert lse.isposinf().any()
    assert not lse.isneginf().any()
    exact = sparse_oracle.attention(q, k, v, chosen, scale=SCALE)[1]
    torch.testing.assert_close(lse.double(), exact.nan_to_num(neginf=math.inf), rtol=0, atol=1e-3)
    if sinks is not None:
        assert not out[:, 1].any()
        kept = [head for head in range(q.shape[1]) if head != 1]
        out, q, sinks = out[:, kept], q[:, kept], sinks[kept]
    sparse_oracle.assert_matches(out, q, k, v, chosen, scale=SCALE, sinks=sinks)


def counted(chosen, lengths):
    places = torch.arange(TOP_K, device=chosen.device)
    return chosen if lengths is None else chosen.where(places < lengths[:, None, None], -1)


@pytest.mark.parametrize("call", DENSE, ids=str)
def test_dense_decoding(backend, call):
    given = arguments(call, backend.device)
    out, lse = ours.flash_mla_with_kvcache(**given)
    assert (out is given.get("out", out), backend.runs) == (True, ["paged"])
    assert lse[1].isposinf().all()
    assert lse[2, :, 0].isposinf().all() == ("causal" in call.features)
    tensors = given["q"], given["k_cache"], given["k_cache"][..., :512], given["cache_seqlens"], given["block_table"]
    result = out, lse.nan_to_num(math.nan, -math.inf, math.nan)
    oracle.assert_paged_matches(result, *tensors, causal=given["causal"], scale=SCALE)


@pytest.mark.parametrize("call", PREFILLS, ids=str)
def test_sparse_prefill(backend, call):
    given = arguments(call, backend.device)
    out, largest, lse = ours.flash_mla_sparse_fwd(**given)
    assert (out is given.get("out", out), backend.runs) == (True, ["sparse"])
    assert largest.is_contiguous()
    assert lse.is_contiguous()
    problem = given["q"], given["kv"], given["kv"][..., :512], counted(given["indices"], given.get("topk_length"))
    assert_sparse(out, lse.T, *problem, given.get("attn_sink"))
    exact = sparse_oracle.largest_scores(*problem, scale=SCALE).T
    torch.testing.assert_close(largest.double(), exact, rtol=0, atol=1e-4)


@pytest.mark.parametrize("call", DECODES, ids=str)
def test_sparse_decoding(backend, call):
    given = arguments(call, backend.device)
    out, lse = ours.flash_mla_with_kvcache(**given)
    assert out is given.get("out", out)
    assert backend.runs == (["sparse", "sparse", "merge"] if "extra" in call.features else ["sparse"])
    assert (out.shape, lse.shape) == ((3, call.queries, call.heads, 512), (3, call.heads, call.queries))
    assert lse.mT.is_contiguous()
    data, chosen = given["k_cache"], counted(given["indices"], given.get("topk_length"))
    if "extra" in call.features:
        more = counted(given["extra_indices_in_kvcache"], given.get("extra_topk_length"))
        data, chosen = torch.cat([data, given["extra_k_cache"]]), torch.cat([chosen, more + SLOTS * (more >= 0)], 2)
    cache, flat_lse = headlong.LatentCache(data), lse.transpose(0, 1).flatten(1)
    problem = given["q"].flatten(0, 1), cache, cache, chosen.flatten(0, 1)
    assert_sparse(out.flatten(0, 1), flat_lse, *problem, given.get("attn_sink"))


def test_other_forms_of_a_sparse_cache(backend):
    """FP8 bytes in another dtype, rows in q's, a slot past the cache, and the default scale."""
    given = arguments(DECODES[0], backend.device) | {"softmax_scale": None}
    expected = ours.flash_mla_with_kvcache(**given)[0]
    given["indices"] = given["indices"].where(given["indices"] >= 0, SLOTS)
    assert ours.flash_mla_with_kvcache(**given | {"k_cache": given["k_cache"].view(torch.float8_e4m3fn)})[0].equal(
        expected
    )
    rows = headlong.LatentCache(given["k_cache"]).dequantize().bfloat16()
    out, _ = ours.flash_mla_with_kvcache(**given | {"k_cache": rows, "is_fp8_kvcache": False})
    for result in (out, expected):
        sparse_oracle.assert_matches(result[:, 0], given["q"][:, 0], rows, rows[..., :512], given["indices"])


@pytest.mark.parametrize("call", [DENSE[0], DECODES[0]], ids=str)
def test_batch_invariance_is_passed_on(call, monkeypatch):
    seen = []
    monkeypatch.setattr("headlong._backends.selection.observers", [lambda choice, made: seen.append(made)])
    ours.flash_mla_with_kvcache(**arguments(call, "cpu"), enable_batch_invariant=True)
    assert [made.batch_invariant for made in seen] == [True]


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("call", [DENSE[0], PREFILLS[2], DECODES[3]], ids=str)
def test_it_traces_whole(backend, call):
    function, given = function_of(ours, call), arguments(call, backend.device)
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(**given), function(**given), rtol=0, atol=0)


@pytest.mark.only_on("cuda-gpu")
@pytest.mark.parametrize("call", [DENSE[0], PREFILLS[2], DECODES[2], DECODES[3]], ids=str)
def test_it_replays_in_a_graph(backend, call):
    function, given = function_of(ours, call), arguments(call, backend.device)
    graph, results = capture(lambda: function(**given))
    given["q"].neg_()
    graph.replay()
    torch.testing.assert_close(results, function(**given), rtol=0, atol=0)


def empty(*shape, dtype=torch.int32):
    return torch.zeros(shape, dtype=dtype)


@pytest.mark.parametrize(
    ("call", "changes", "words"),
    [
        (DENSE[0], {"num_splits": empty(4)}, "num_splits is given"),
        (DENSE[0], {"block_table": None}, "block_table"),
        (DENSE[0], {"cache_seqlens": empty(2)}, "cache_seqlens has shape"),
        (DENSE[0], {"head_dim_v": 640}, "head_dim_v is 640"),
        (DENSE[0], {"k_cache": empty(1, 64, 1, 656, dtype=torch.uint8), "is_fp8_kvcache": True}, "k_cache has dtype"),
        (DENSE[0], {"attn_sink": torch.zeros(16)}, "attn_sink is given without indices"),
        (DENSE[0], {"topk_length": empty(3)}, "topk_length is given without indices"),
        (DENSE[0], {"softmax_scale": math.nan}, "softmax_scale"),
        (DECODES[0], {"causal": True}, "causal is True"),
        (DECODES[0], {"head_dim_v": 256}, "head_dim_v is 256"),
        (DECODES[0], {"k_cache": empty(1, 64, 1, 352, dtype=torch.uint8)}, "k_cache has 352 bytes"),
        (DECODES[0], {"k_cache": empty(1, 64, 1, 584, dtype=torch.uint8)}, "k_cache has 584 bytes"),
        (DECODES[0], {"indices": empty(3, 2, 64)}, "indices has shape"),
        (DECODES[0], {"extra_topk_length": empty(3)}, "extra_topk_length is given without extra_k_cache"),
        (DECODES[1], {"out": empty(2, 3, 64, 512, dtype=BF16).transpose(0, 1)}, "out has strides"),
        (DECODES[2], {"k_cache": empty(1, 64, 1, 528, dtype=torch.uint8)}, "k_cache has 528 bytes"),
        (DECODES[2], {"topk_length": empty(6)}, "topk_length has shape"),
        (DECODES[3], {"extra_k_cache": empty(1, 64, 1, 288, dtype=torch.uint8)}, "extra_k_cache has 288 bytes"),
        (DECODES[3], {"extra_indices_in_kvcache": None}, "extra_indices_in_kvcache"),
        (DECODES[3], {"attn_sink": torch.zeros(DECODES[3].heads, requires_grad=True)}, "attn_sink needs a gradient"),
        (PREFILLS[0], {"kv": empty(9, 576, dtype=BF16)}, "kv has shape"),
        (PREFILLS[0], {"indices": empty(6, 128)}, "indices has shape"),
        (PREFILLS[0], {"attn_sink": torch.zeros(3)}, "attn_sink has shape"),
        (PREFILLS[0], {"topk_length": empty(3)}, "topk_length has shape"),
        (PREFILLS[0], {"sm_scale": None}, "sm_scale"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_name_flash_mlas_arguments(call, changes, words):
    with pytest.raises((ValueError, TypeError), match=words):
        function_of(ours, call)(**arguments(call, "cpu") | changes)


@pytest.mark.usefixtures("aliases_undone")
def test_install(tmp_path, monkeypatch):
    (tmp_path / "flash_mla.py").write_text("raise ImportError('undefined symbol')")
    monkeypatch.syspath_prepend(tmp_path)
    ours.install(), ours.install()
    from flash_mla import flash_mla_sparse_fwd, get_mla_metadata
    from flash_mla.flash_mla_interface import FlashMLASchedMeta

    plan, splits = get_mla_metadata()
    assert (flash_mla_sparse_fwd, type(plan), splits) == (ours.flash_mla_sparse_fwd, FlashMLASchedMeta, None)
    assert importlib.metadata.version("flash_mla") == "1.0.0"
    monkeypatch.setitem(sys.modules, "flash_mla", math)
    with pytest.raises(RuntimeError, match="another flash_mla is already imported"):
        ours.install()


@pytest.fixture
def theirs():
    return pytest.importorskip("vllm.third_party.flashmla.flash_mla_interface", exc_type=ImportError)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["get_mla_metadata", "flash_mla_with_kvcache", "flash_mla_sparse_fwd"])
def test_the_signatures_are_flash_mlas(theirs, name):
    found, expected = (
        [(each.name, each.kind, each.default) for each in inspect.signature(getattr(module, name)).parameters.values()]
        for module in (ours, theirs)
    )
    assert found == expected


@pytest.mark.only_on("cuda-gpu")
@pytest.mark.parametrize("call", [*DENSE, Call("dense", 128, features="causal"), *PREFILLS, *DECODES], ids=str)
def test_the_results_are_flash_mlas(backend, theirs, call):
    """Each side rounds P and the output to bf16, which costs a row about half an epsilon."""
    out, *numbers = function_of(ours, call)(**(given := arguments(call, backend.device)))
    plan = {"tile_scheduler_metadata": theirs.get_mla_metadata()[0]} if "tile_scheduler_metadata" in given else {}
    their_out, *their_numbers = function_of(theirs, call)(**arguments(call, backend.device) | plan)
    assert (out.dtype, out.shape) == (their_out.dtype, their_out.shape)
    oracle.assert_rows("out", out, their_out.double(), torch.finfo(BF16).eps * their_out.double().norm(dim=-1))
    torch.testing.assert_close(numbers, their_numbers, rtol=0, atol=1e-3)
