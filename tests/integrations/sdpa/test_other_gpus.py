"""On a GPU other than Hopper, PyTorch's kernels keep the calls that they serve alike and faster."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn import attention as pytorch
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

import headlong
from headlong._ops import internal
from headlong.integrations.sdpa import _pytorch_kernels, register, scaled_dot_product_attention
from tests.inputs import randn
from tests.integrations.sdpa.test_operators import check, flash_forward, transposed

pytest.importorskip("triton")


def draw(queries=24, keys=24, heads=(4, 4), dim=64, dtype=torch.bfloat16, device="cpu"):
    """`[B, S, H, D]`."""
    sizes = (queries, heads[0]), (keys, heads[1]), (keys, heads[1])
    return [randn(2, *size, dim, dtype=dtype, device=device, seed=seed) for seed, size in enumerate(sizes)]


def explained(tensors, target="sm_80", **keywords):
    return headlong.explain(
        scaled_dot_product_attention, *(x.transpose(1, 2) for x in tensors), **keywords, target=target
    )


# The sizes, the keywords, and what those mean to the oracle.
THEIRS = {
    "plain": ({}, {}, {}),
    "causal_groups": ({"heads": (4, 2)}, {"is_causal": True, "enable_gqa": True}, {"causal": True}),
    "one_kv_head": ({"heads": (4, 1), "queries": 1}, {"scale": 0.3}, {"scale": 0.3}),
    "lower_right": ({"queries": 5}, {"attn_mask": causal_lower_right(5, 24)}, {"causal": True}),
    "wide_fp32": ({"dtype": torch.float32, "dim": 128}, {"is_causal": True}, {"causal": True}),
    "upper_left": ({}, {"attn_mask": causal_upper_left(24, 24)}, {"causal": True}),
}
OURS = [
    ({}, {"attn_mask": torch.ones(24, 24, dtype=torch.bool)}, "with a mask"),
    ({"dtype": torch.float32}, {}, "up to a head dim of 64"),
    ({"dtype": torch.float32, "dim": 128, "heads": (4, 1)}, {}, "no grouped heads"),
    ({"dim": 512}, {}, "head dim"),
    ({"queries": 5}, {"is_causal": True}, "bottom-right"),
    ({"keys": 5}, {"attn_mask": causal_upper_left(24, 5)}, "more keys"),
    ({}, {"scale": -1.0}, "positive scale"),
    ({}, {"dropout_p": 1.0}, "dropout_p"),
]


@pytest.mark.parametrize(("sizes", "keywords", "_"), THEIRS.values(), ids=THEIRS)
def test_explain_says_which_gpus_leave_a_call_to_pytorch(sizes, keywords, _):
    for target in ("sm_80", "sm_89", "sm_100", "sm_120"):
        found = explained(draw(**sizes), target, **keywords)
        assert found.backend == "torch"
        assert "kernel: PyTorch's" in str(found)
    assert explained(draw(**sizes), "sm_90", **keywords).backend == ("triton" if "dtype" in sizes else "cuda")
    with headlong.use_backend("triton"):
        assert explained(draw(**sizes), **keywords).backend == "triton"


@pytest.mark.parametrize(("sizes", "keywords", "reason"), OURS, ids=[case[2] for case in OURS])
def test_explain_says_why_a_call_stays(sizes, keywords, reason):
    found = explained(draw(**sizes), **keywords)
    assert found.backend == "triton"
    assert reason in str(found).partition("PyTorch's function declined: ")[2]


def test_the_choice_follows_alignment_and_architecture():
    q, k, v = draw(dim=72)
    assert explained([q[..., 8:], k[..., 8:], v[..., 8:]]).backend == "torch"
    assert explained([q[..., 1:65], k[..., 8:], v[..., 8:]]).backend == "triton"
    assert [explained(draw(dim=200), target).backend for target in ("sm_80", "sm_86")] == ["torch", "triton"]
    narrow = draw(dtype=torch.float32)
    assert [explained(narrow, target).backend for target in ("sm_100", "sm_120")] == ["torch", "triton"]


@pytest.fixture
def device(monkeypatch, one_thread):
    """Any GPU poses as an A100. With none, so does the CPU, where PyTorch has a kernel too."""
    if torch.cuda.is_available():
        monkeypatch.setattr(internal, "capability", lambda device: 80)
        return "cuda"
    monkeypatch.setattr(_pytorch_kernels, "other_gpu", lambda query: 80)
    monkeypatch.setattr(_pytorch_kernels, "is_usable", lambda *call: True)
    return "cpu"


@pytest.mark.parametrize("name", [pytest.param(x, marks=[pytest.mark.gpu] * (x == "lower_right")) for x in THEIRS])
def test_pytorch_s_result_means_the_same(device, name):
    sizes, keywords, meaning = THEIRS[name]
    tensors = [x.requires_grad_() for x in draw(**sizes, device=device)]
    with headlong.record() as calls:
        function = transposed(scaled_dot_product_attention, **keywords)
        if "dtype" in sizes:  # whose sums are less accurate than Headlong promises
            assert torch.equal(function(*tensors), transposed(F.scaled_dot_product_attention, **keywords)(*tensors))
        else:
            check(function, *tensors, **meaning)
    assert {(call.function, call.backend) for call in calls} == {("scaled_dot_product_attention", "torch")}


def test_the_output_keeps_its_order_and_bad_arguments_their_errors(device):
    q, k, v = (x.transpose(1, 2) for x in draw(heads=(4, 2), device=device))
    length_first = q.permute(2, 0, 1, 3).contiguous().permute(1, 2, 0, 3)
    assert scaled_dot_product_attention(length_first, k, v, enable_gqa=True).transpose(1, 2).is_contiguous()
    assert scaled_dot_product_attention(q.contiguous(), k, v, enable_gqa=True).is_contiguous()
    with pytest.raises(ValueError, match="enable_gqa"):
        scaled_dot_product_attention(q, k, v)
    with pytest.raises(ValueError, match="dropout_p"):
        scaled_dot_product_attention(q, q, q, dropout_p=2.0)


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("dynamic", [pytest.param(False, marks=pytest.mark.gpu), True])
def test_the_choice_is_traced(device, dynamic):
    function = transposed(scaled_dot_product_attention, is_causal=True, enable_gqa=True)
    compiled = torch.compile(function, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    with headlong.record() as calls:
        check(compiled, *(x.requires_grad_() for x in draw(heads=(4, 2), device=device)), causal=True)
    assert not calls


@pytest.mark.gpu
def test_autocast_and_a_switched_off_kernel(device):
    q, k, v = (x.transpose(1, 2) for x in draw(device=device))
    with headlong.record() as calls:
        with torch.autocast("cuda", torch.bfloat16):
            assert torch.equal(scaled_dot_product_attention(q.float(), k, v), F.scaled_dot_product_attention(q, k, v))
        with pytorch.sdpa_kernel(pytorch.SDPBackend.MATH):
            scaled_dot_product_attention(q, k, v)
    assert [call.function for call in calls] == ["scaled_dot_product_attention", "attention"]


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Warning only once")
def test_the_operators_pass_such_calls_on(device):
    tensors = [x.requires_grad_() for x in draw(device=device)]
    register()
    pytorch.activate_flash_attention_impl("headlong")
    try:
        with headlong.record() as calls, pytorch.sdpa_kernel(pytorch.SDPBackend.FLASH_ATTENTION):
            check(transposed(F.scaled_dot_product_attention, is_causal=True), *tensors, causal=True)
            check(lambda *qkv: flash_forward(*qkv)[0], *tensors)
            transposed(F.scaled_dot_product_attention, dropout_p=0.5)(*tensors).sum().backward()
            assert not calls
            with torch.no_grad():
                transposed(F.scaled_dot_product_attention, scale=-1.0)(*tensors)
            assert len(calls) == 1
    finally:
        pytorch.restore_flash_attention_impl()
