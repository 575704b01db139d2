"""On a GPU other than Hopper, PyTorch's kernels take the calls that they serve faster, within Headlong's promises."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.nn import attention as pytorch

import headlong
from headlong._backends.cuda import registry
from headlong._backends.targets import Target
from headlong._backends.torch import gpu_kernels
from headlong._ops import internal, launch_cache
from headlong.integrations import flash_attn, sdpa
from tests.gradients import check_autograd, through_autograd
from tests.inputs import Case, attend, randn
from tests.integrations.sdpa.test_operators import check, transposed
from tests.oracle import assert_same_bits

pytest.importorskip("triton")

from headlong._backends.triton import redo

CAUSAL = {"causal": True}


def blank(queries=2048, keys=2048, heads=(32, 32), dim=128, dtype=torch.bfloat16):
    sizes = (queries, heads[0]), (keys, heads[1]), (keys, heads[1])
    return [torch.empty(4, *size, dim, dtype=dtype, device="meta") for size in sizes]


def explained(tensors, target="sm_80", **keywords):
    return headlong.explain(headlong.attention, *tensors, **keywords, target=target)


def explained_backward(tensors, target="sm_80", **keywords):
    q = tensors[0]
    lse = q.new_empty(q.shape[:3], dtype=torch.float32).mT
    return headlong.explain(headlong.attention_backward, q, *tensors, q, lse, **keywords, target=target)


@pytest.mark.parametrize("keywords", [{}, CAUSAL, CAUSAL | {"q_offset": 0, "return_lse": True}], ids=len)
def test_explain_names_pytorch_s_kernel(keywords):
    for target in ("sm_80", "sm_120"):
        found = explained(blank(), target, **keywords)
        assert found.backend == "torch"
        assert "kernel: PyTorch's FlashAttention-2" in str(found)
    assert [explained(blank(), target, **keywords).backend for target in ("sm_90", "sm_100")] == ["cuda", "triton"]
    for name in ("triton", "torch"):
        with headlong.use_backend(name):
            assert "FlashAttention" not in str(explained(blank(), **keywords))


@pytest.mark.parametrize(
    ("sizes", "keywords", "reason"),
    [
        ({}, {"softcap": 30.0}, "softcap"),
        ({}, {"dropout_p": 0.1}, "dropout"),
        ({}, {"key_end": torch.empty(4, dtype=torch.int32, device="meta")}, "key_end"),
        ({}, {"batch_invariant": True}, "batch_invariant"),
        ({}, {"scale": -1.0}, "positive scale"),
        ({}, {"out_dtype": torch.float32}, "bf16"),
        ({"dtype": torch.float32}, {}, "bf16"),
        ({"dtype": torch.float16}, {}, "bf16"),  # in which it would lose the small weights behind a sink
        ({"dim": 512}, {}, "head dim"),
        ({"keys": 2**19 + 1}, {}, "accuracy"),
        ({"keys": 4096}, CAUSAL | {"q_offset": 0}, "the last query on the last key"),
        ({"keys": 1024}, CAUSAL, "a key for each query"),
        ({"keys": 4096}, CAUSAL | {"window": 1024}, "a query for each key"),
        ({"queries": 256, "keys": 256}, {}, "this small"),
        ({"heads": (32, 8)}, CAUSAL, "this small"),
    ],
)
def test_explain_says_why_a_call_stays(sizes, keywords, reason):
    found = explained(blank(**sizes), **keywords)
    assert found.backend == "triton"
    assert reason in str(found).partition("PyTorch's kernel declined: ")[2]


def test_the_backward_pass_chooses_for_itself():
    assert [explained_backward(blank(), target).backend for target in ("sm_89", "sm_100")] == ["torch", "triton"]
    assert [explained_backward(blank(dim=200), target).backend for target in ("sm_80", "sm_86")] == ["torch", "triton"]
    assert explained_backward(blank(), deterministic=True).backend == "triton"
    assert explained_backward(blank(), grad_dtype=torch.float32).backend == "triton"


def test_record_and_the_drop_ins_foresee_the_choice(monkeypatch):
    monkeypatch.setattr(gpu_kernels, "FEWEST_FLOPS", 0)
    x = randn(1, 128, 1, 16, dtype=torch.bfloat16)
    with headlong.record(target="sm_86") as calls:
        flash_attn.flash_attn_func(x, x, x, causal=True)
        transposed(sdpa.scaled_dot_product_attention)(x, x, x)
        attend(x[:, 1:], x, x)
    assert ["kernel: PyTorch's FlashAttention-2" in str(call) for call in calls] == [True, True, False]


@pytest.fixture
def gpu(monkeypatch):
    """The GPU poses as another, on which no call is too small. Its function says which calls went to PyTorch."""
    monkeypatch.setattr(registry, "_gpu", lambda device: Target("sm_80", 99 << 10, 82))
    monkeypatch.setattr(gpu_kernels, "FEWEST_FLOPS", 0)
    launch_cache.clear()
    with headlong.record() as calls:
        yield lambda: ["kernel: PyTorch's" in str(call) for call in calls]
    launch_cache.clear()


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case",
    [
        Case("full", 200, 333),
        Case("more_queries", 333, 200, {"scale": 0.3}),
        Case("causal", 515, None, CAUSAL, heads=(8, 1)),
        Case("more_keys", 130, 700, CAUSAL, layout="fused"),
        Case("window", 400, None, {"window": (70, 9)}),
        Case("right_side", 200, 260, {"window": (None, 9)}, layout="transposed"),
        Case("left_side", 200, 260, {"window": (60, None)}, dims=(40, 40), layout="padded"),
    ],
    ids=lambda case: case.name,
)
def test_both_passes_are_right(gpu, case):
    check_autograd(case.build("cuda", torch.bfloat16) | {"return_lse": True})
    assert gpu() == [True, True]


@pytest.mark.gpu
def test_a_sum_of_huge_values_is_redone(gpu):
    v = torch.full((1, 512, 2, 64), 2.0**126, dtype=torch.bfloat16, device="cuda")
    assert attend(torch.zeros_like(v), torch.zeros_like(v), v).equal(v)
    assert gpu() == [True]


@pytest.mark.gpu
@pytest.mark.parametrize("size", [2**12, math.nan])
def test_huge_scores_are_redone_in_both_passes(gpu, size):
    arguments = Case("huge", 200, 333, {"scale": 0.3}).build("cuda", torch.bfloat16) | {"return_lse": True}
    arguments["q"][1, 150, 2] *= size
    dout = randn(*arguments["q"].shape, dtype=torch.bfloat16, device="cuda")
    results, gradients = through_autograd(arguments, dout)
    assert gpu() == [True, True]
    with headlong.use_backend("triton"):
        expected, expected_gradients = through_autograd(arguments, dout)
    found, right = [*results, *gradients.values()], [*expected, *expected_gradients.values()]
    torch.testing.assert_close(found, right, rtol=0, atol=0, equal_nan=True)


@pytest.mark.gpu
def test_a_repeated_redo_follows_its_own_tensors(gpu):
    redo._repeats.clear()
    for seed in range(3):
        q, k, v, dout = (randn(1, 256, 2, 64, dtype=torch.bfloat16, device="cuda", seed=4 * seed + n) for n in range(4))
        arguments = {"q": q * 2**12, "k": k, "v": v, "causal": True}
        out, gradients = through_autograd(arguments, dout)
        with headlong.use_backend("triton"):
            expected, expected_gradients = through_autograd(arguments, dout)
        assert_same_bits([out, *gradients.values()], [expected, *expected_gradients.values()])
    assert gpu() == [True, True, False, False] * 3
    assert len(redo._repeats) == 2


@pytest.mark.gpu
def test_a_graph_decides_at_each_replay(gpu):
    q, v = (randn(1, 512, 2, 64, dtype=torch.bfloat16, device="cuda", seed=seed) for seed in range(2))
    attend(q, q, v)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = attend(q, q, v)
    graph.replay()
    with pytorch.sdpa_kernel(pytorch.SDPBackend.FLASH_ATTENTION):
        assert out.equal(transposed(F.scaled_dot_product_attention)(q, q, v))
    q.zero_(), v.fill_(2.0**126)
    graph.replay()
    assert out.equal(v)
    assert gpu() == [True, True]


@pytest.mark.gpu
@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.filterwarnings("ignore:Warning only once")
def test_the_drop_ins_take_it(gpu, request, monkeypatch):
    monkeypatch.setattr(internal, "capability", lambda device: 90)  # so that the SDPA drop-in passes on no call itself
    tensors = [randn(2, 200, 4, 64, dtype=torch.bfloat16, device="cuda", seed=x).requires_grad_() for x in range(3)]
    ours = transposed(sdpa.scaled_dot_product_attention, is_causal=True)
    check(ours, *tensors, causal=True)
    check(
        ours, *(x.detach().transpose(1, 2).contiguous().transpose(1, 2).requires_grad_() for x in tensors), causal=True
    )
    check(torch.compile(ours, fullgraph=True, dynamic=True, backend="aot_eager"), *tensors, causal=True)
    check(flash_attn.flash_attn_func, *tensors)
    sdpa.register()
    pytorch.activate_flash_attention_impl("headlong")
    request.addfinalizer(pytorch.restore_flash_attention_impl)
    with pytorch.sdpa_kernel(pytorch.SDPBackend.FLASH_ATTENTION):
        check(transposed(F.scaled_dot_product_attention, is_causal=True), *tensors, causal=True)
    assert gpu() == [True] * 10


@pytest.mark.gpu
def test_a_kernel_that_is_switched_off_is_not_taken(gpu):
    x = randn(1, 200, 2, 64, dtype=torch.bfloat16, device="cuda")
    with pytorch.sdpa_kernel(pytorch.SDPBackend.MATH):
        assert "switched off" in str(headlong.explain(headlong.attention, x, x, x))
    assert gpu() == []
