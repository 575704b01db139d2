"""The functions as PyTorch ops: `opcheck`, compilers, autograd, autocast and odd tensors."""

import numpy
import pytest
import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

import headlong
from tests.inputs import Case, attend, randn
from tests.oracle import assert_matches, assert_same_bits

pytestmark = pytest.mark.usefixtures("fresh_compiler")

OPTIONS = {"causal": True, "window": 6, "softcap": 8.0, "sinks": (4,), "alibi_slopes": (2, 4)}
RANGES = {"key_start": [1, 0], "key_end": [9, 7], "q_offset": [4, 2]}
SMALL = {"dims": (8, 6), "dtype": torch.float32}
CASES = [
    Case("plain", 5, 9, **SMALL),
    Case("dense", 5, 9, OPTIONS | RANGES | {"mask": (5, 9), "bias": (4, 1, 9), "return_lse": True}, **SMALL),
    Case("packed", [5, 3], [9, 7], OPTIONS | RANGES | {"out_dtype": torch.float16, "return_lse": True}, **SMALL),
]


@pytest.fixture
def qkv():
    return list(CASES[0].build().values())


def ops_called(function):
    """Each of the package's ops that `function` calls, with its arguments."""
    calls = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator.namespace == "headlong":
                calls.append((operator, args))
            return operator(*args, **kwargs)

    with Recorder():
        function()
    return calls


@pytest.mark.parametrize("case", [*CASES, Case("dropout", 5, 9, {"dropout_p": 0.5}, **SMALL)], ids=lambda c: c.name)
def test_opcheck_attention(case):
    # opcheck takes an input with NaN in it to have been changed.
    arguments = {name: x.nan_to_num() if torch.is_tensor(x) else x for name, x in case.build().items()}
    ((operator, values),) = ops_called(lambda: attend(**arguments))
    assert set(torch.library.opcheck(operator, values).values()) == {"SUCCESS"}


def test_opcheck_merge(qkv):
    out, lse = attend(*qkv, return_lse=True)
    ((operator, values),) = ops_called(lambda: headlong.merge_states([out, out.half()], [lse, -lse]))
    assert set(torch.library.opcheck(operator, values).values()) == {"SUCCESS"}


@pytest.mark.parametrize("case", CASES[1:], ids=lambda case: case.name)
def test_every_option_compiles_into_one_graph(case):
    arguments = case.build()
    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_same_bits(compiled(**arguments), attend(**arguments))


def test_options_computed_from_sizes_stay_dynamic():
    def layer(q, k):
        options = {"window": k.shape[1] // 2, "q_offset": k.shape[1] - 4, "scale": q.shape[3] ** -0.5}
        return headlong.attention(q, k, k, causal=q.shape[1] > 1, **options)

    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    calls = [(randn(3, queries, 4, 8), randn(3, keys, 2, 8)) for queries, keys in ((5, 11), (7, 20), (6, 33))]
    compiled(*calls[0])
    with torch.compiler.set_stance("fail_on_recompile"):
        for q, k in calls:
            assert_same_bits(compiled(q, k), layer(q, k))

    module = type("Layer", (torch.nn.Module,), {"forward": lambda self, q, k: layer(q, k)})()
    exported = torch.export.export(module, calls[0], dynamic_shapes=[{1: torch.export.Dim.DYNAMIC}] * 2)
    assert_same_bits(exported.module()(*calls[1]), layer(*calls[1]))


def test_inductor(qkv):
    def layer(q, k, v):
        return headlong.merge_states(*zip(headlong.attention(q, k, v, causal=True, return_lse=True), strict=True))

    assert_matches(torch.compile(layer, fullgraph=True, dynamic=True)(*qkv), *qkv, causal=True)


def test_compiled_dropout_draws_again_and_follows_the_seed(qkv):
    def twice(*tensors):
        return attend(*tensors, dropout_p=0.5), attend(*tensors, dropout_p=0.5)

    torch.manual_seed(0)
    first, second = torch.compile(twice, fullgraph=True, backend="aot_eager")(*qkv)
    assert not torch.equal(first, second)
    torch.manual_seed(0)
    assert_same_bits((first, second), twice(*qkv))


def test_use_backend_around_and_inside_a_compiled_function(qkv):
    def forcing(*tensors):
        with headlong.use_backend("torch"):
            return headlong.attention(*tensors)

    plain, forcing = (torch.compile(one, fullgraph=True, backend="eager") for one in (headlong.attention, forcing))
    expected = plain(*qkv)
    with headlong.use_backend("cuda"):
        assert_same_bits(forcing(*qkv), expected)
        with pytest.raises(ValueError, match="'cuda' back end cannot serve"):
            plain(*qkv)
    assert_same_bits(plain(*qkv), expected)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_parameters_need_no_gradient_in_inference(qkv, mode):
    with mode():
        out = attend(*map(torch.nn.Parameter, qkv))
    assert not out.requires_grad
    assert_matches(out, *qkv)


def test_a_tangent_is_refused_and_never_dropped(qkv):
    q, k, v = qkv
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(lambda k: attend(q, k, v), (k,), (k,))
    with forward_ad.dual_level():
        assert_matches(attend(q, k, v), q, k, v)
        with pytest.raises(NotImplementedError, match="forward-mode"):
            attend(q, k, forward_ad.make_dual(v, v))


def test_vmap(qkv):
    q, k, v = qkv
    outs = torch.vmap(lambda q: attend(q, k, v))(torch.stack([q, -q]))
    assert_same_bits(outs.unbind(), (attend(q, k, v), attend(-q, k, v)))


def test_meta_tensors_give_shapes_and_dtypes():
    out, lse = attend(**CASES[2].build("meta"))
    assert (out.is_meta, out.shape, out.dtype) == (True, (8, 4, 6), torch.float16)
    assert (lse.is_meta, lse.shape, lse.dtype) == (True, (4, 8), torch.float32)


def test_a_lazily_negated_view(backend):
    q, k, v = Case("negated", 70, batch=1, heads=(2, 1)).build(backend.device, backend.dtype).values()
    assert_matches(attend(q, k, torch._neg_view(v), return_lse=True), q, k, -v)


def test_default_dtypes_and_devices_change_nothing():
    arguments = CASES[2].build()
    expected = attend(**arguments)
    torch.set_default_dtype(torch.float16)
    try:
        with torch.device("meta"):
            result = attend(**arguments)
    finally:
        torch.set_default_dtype(torch.float32)
    assert_same_bits(result, expected)


def test_autocast_leaves_fp64_and_the_output_dtype_alone(qkv):
    with torch.autocast("cpu", torch.bfloat16):
        assert attend(*(tensor.double() for tensor in qkv)).dtype == torch.float64
        result = attend(*qkv, out_dtype=torch.float32, return_lse=True)
        merged = headlong.merge_states(*zip(result, strict=True))
        with pytest.raises(TypeError, match="they must have the same one"):
            attend(qkv[0].double(), *qkv[1:])
    rounded = [tensor.bfloat16() for tensor in qkv]
    assert_same_bits(result, attend(*rounded, out_dtype=torch.float32, return_lse=True))
    assert_same_bits(merged, result)


def test_autocast_under_compile(qkv):
    compiled = torch.compile(headlong.attention, fullgraph=True, backend="aot_eager")
    with torch.autocast("cpu", torch.bfloat16):
        assert_same_bits(compiled(*qkv), attend(*(tensor.bfloat16() for tensor in qkv)))
    assert_same_bits(compiled(*qkv), attend(*qkv))


def test_a_numpy_scale_compiles_into_one_graph(qkv):
    def layer(q, k, v):
        return headlong.attention(q, k, v, scale=2 / numpy.sqrt(q.shape[-1]))

    assert_same_bits(torch.compile(layer, fullgraph=True, backend="aot_eager")(*qkv), layer(*qkv))
