"""Each checker accepts a right result, and rejects it once a small part is damaged."""

import math
from dataclasses import replace

import pytest
import torch

import headlong
from headlong._backends.torch import backward, forward, paged
from headlong._cli import self_check
from tests import oracle
from tests.backward_cases import LARGE_SUMS
from tests.cases import CAUSAL, LARGE
from tests.fp8_inputs import E4M3, FP8Case
from tests.fp8_oracle import assert_fp8_matches, assert_fp8_paged_matches, dequantized, relative_error
from tests.gradients import through_autograd, upstream
from tests.inputs import Case, attend, randn
from tests.oracle import assert_gradients_match, assert_matches, assert_merged, assert_paged_matches
from tests.paged_inputs import PagedCase
from tests.rotary_oracle import assert_rotated, assert_rotation_gradients, assert_step_matches
from tests.step_inputs import RotateCase, StepCase, rotation_gradients
from tests.stress import checks
from tests.targets import Target

pytestmark = pytest.mark.usefixtures("one_thread")

each_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
ONE_HEAD = {"batch": 1, "heads": (1, 1)}
LONG = Case("long", 4, 16384, CAUSAL, **ONE_HEAD)


def scaled(tensor, place, factor=1.1):
    tensor = tensor.clone()
    tensor[place] *= factor
    return tensor


def last_row(tensor):
    return (-1,) * (tensor.dim() - 1)


def turned(tensor, place):
    """One row is 10% off, at right angles to itself, so that its norm hardly changes."""
    tensor = tensor.clone()
    first, second = tensor[place].chunk(2)
    tensor[place] += torch.cat([-second, first]) / 10
    return tensor


def without(tensor, keys):
    return scaled(tensor, (slice(None), keys), 0)


def assert_rejects(check, right, *damaged):
    check(right)
    for result in damaged:
        with pytest.raises(AssertionError, match=r"of shape \["):
            check(result)


def narrowed(cases, name):
    """A large case's lengths, dims and options, with one head."""
    (case,) = (case for case in cases if case.name == name)
    return replace(case, **ONE_HEAD).build()


def test_the_second_half_of_a_causal_output_is_too_large():
    arguments = narrowed(LARGE, "large_causal")
    out = attend(**arguments)
    damaged = scaled(out, (0, slice(550, None)), 1.3), scaled(out, last_row(out))
    assert_rejects(lambda out: assert_matches(out, **arguments), out, *damaged)


def test_late_keys_get_no_gradient():
    arguments = narrowed(LARGE_SUMS, "many_tiles_grouped")
    dout, _ = upstream(arguments)
    _, gradients = through_autograd(arguments, dout)
    damaged = [{name: without(gradients[name], slice(-128, None))} for name in "kv"]
    damaged.append({"k": without(gradients["k"], -1)})
    assert_rejects(lambda result: assert_gradients_match(result, dout, **arguments), gradients, *damaged)


def test_sixteen_values_are_dropped():
    arguments = Case("causal", 2048, None, CAUSAL, **ONE_HEAD).build()
    damaged = attend(**arguments | {"v": without(arguments["v"], slice(1900, 1916))})
    assert_rejects(lambda out: assert_matches(out, **arguments), attend(**arguments), damaged)


@each_dtype
@pytest.mark.parametrize(
    "case",
    [
        LONG,
        Case("peaked", 70, 300, CAUSAL, **ONE_HEAD, scores="peaked"),
        Case(
            "packed", [3, 300], None, {"causal": True, "softcap": 30.0, "alibi_slopes": (2,), "sinks": (2,)}, 2, (2, 1)
        ),
    ],
    ids=lambda case: case.name,
)
def test_one_row_of_the_output(case, dtype):
    arguments = case.build(dtype=dtype)
    out = attend(**arguments)
    damaged = scaled(out, last_row(out)), scaled(out, last_row(out), 0.9), turned(out, last_row(out))
    assert_rejects(lambda out: assert_matches(out, **arguments), out, *damaged)


@each_dtype
def test_a_tile_of_a_long_row_is_dropped(dtype):
    arguments = LONG.build(dtype=dtype)
    damaged = attend(**arguments, mask=torch.arange(16384) // 128 != 77)
    assert_rejects(lambda out: assert_matches(out, **arguments), attend(**arguments), damaged)


@each_dtype
@pytest.mark.parametrize(
    "case",
    [LONG, Case("tall", 4096, 40, **ONE_HEAD), Case("packed", [3, 200], None, CAUSAL, heads=(2, 1))],
    ids=lambda case: case.name,
)
def test_one_row_of_a_gradient(case, dtype):
    arguments = replace(case, dims=(32, 32)).build(dtype=dtype)
    dout, _ = upstream(arguments)
    _, gradients = through_autograd(arguments, dout)
    damaged = [{name: scaled(gradient, last_row(gradient))} for name, gradient in gradients.items()]
    assert_rejects(lambda result: assert_gradients_match(result, dout, **arguments), gradients, *damaged)


def test_small_gradients_of_a_bias_and_a_sink():
    case = Case("terms", 200, None, {"causal": True, "bias": (200, 200), "sinks": (2,)}, batch=1, heads=(2, 1))
    arguments = case.build()
    arguments["sinks"][1] = -12
    dout, dlse = upstream(arguments, with_dlse=True)
    _, gradients = through_autograd(arguments, dout, dlse)
    damaged = [{name: scaled(gradients[name], -1)} for name in ("bias", "sinks")]
    assert_rejects(lambda result: assert_gradients_match(result, dout, **arguments, dlse=dlse), gradients, *damaged)


def on_fp8_tensor_cores(q, k, v):
    """One head and no mask. The weights are rounded to E4M3, with the largest of each tile of 128 keys at 256."""
    q, k, v = (dequantized(x)[0, :, 0] for x in (q, k, v))
    tiles = (q @ k.T / math.sqrt(q.shape[1])).softmax(1).unflatten(1, (-1, 128))
    scales = tiles.amax(2, keepdim=True) / 256
    return (((tiles / scales).to(E4M3).double() * scales).flatten(1) @ v)[None, :, None].bfloat16()


@pytest.mark.parametrize(("keys", "dim"), [(128, 64), (16384, 64), (4096, 128)])
def test_fp8_on_tensor_cores(keys, dim):
    arguments = FP8Case("fp8", 16, keys, **ONE_HEAD, dims=(dim, dim)).build()
    out, row = on_fp8_tensor_cores(**arguments), (0, -1, 0)
    assert 0.015 < relative_error(out, oracle.attention(*map(dequantized, arguments.values()))[0]) < 0.03
    dropped = without(dequantized(arguments["v"]), slice(128))
    damaged = [torch.zeros_like(out), scaled(out, row), scaled(out, row, 0.9), turned(out, row)]
    damaged.append(on_fp8_tensor_cores(**arguments | {"v": dropped}))
    assert_rejects(lambda out: assert_fp8_matches(out, "cuda", **arguments), out, *damaged)


def test_fp8_that_is_widened():
    arguments = FP8Case("fp8", 300, None, CAUSAL, **ONE_HEAD).build()
    out = attend(**arguments)
    assert_rejects(lambda out: assert_fp8_matches(out, "torch", **arguments), out, scaled(out, last_row(out)))


def test_an_output_in_fp8():
    arguments = FP8Case("fp8", 300, None, {"causal": True, "out_dtype": E4M3}, out_scale=("number", 0.01)).build()
    out = attend(**arguments)
    damaged = headlong.Quantized(scaled(out.data.float(), last_row(out.data)).to(E4M3), out.scale)
    assert_rejects(lambda out: assert_fp8_matches(out, "torch", **arguments), out, damaged)


@pytest.mark.parametrize("fp8", [False, True], ids=["bf16", "fp8"])
def test_a_long_sequence_beside_a_short_one(fp8):
    arguments = PagedCase("paged", [1, 16384], heads=(2, 1), cache_dtype=E4M3 if fp8 else None).build()
    arguments["q"] = arguments["q"].to(E4M3 if fp8 else torch.bfloat16)
    out = headlong.paged_attention(**arguments)
    dropped = headlong.paged_attention(**arguments, key_start=torch.tensor([0, 128]))
    check = assert_fp8_paged_matches if fp8 else assert_paged_matches
    assert_rejects(lambda out: check(out, **arguments), out, scaled(out, last_row(out)), dropped)


def test_a_tiny_row_behind_a_key_with_no_value():
    """In the second sequence, key 0 has v = 0 and leads by 20 nats."""
    q, k, v = randn(2, 1, 1, 64), randn(2, 2048, 1, 64, seed=1), randn(2, 2048, 1, 64, seed=2)
    q[..., 0], k[..., 0] = 8, 0
    k[1, 0, 0, 0], v[1, 0] = 20, 0
    inputs = q.bfloat16(), k.to(E4M3), v.to(E4M3), torch.tensor([2048, 2048])
    out = headlong.paged_attention(*inputs)
    assert 0 < out[1].abs().max() < 1e-4 * out[0].abs().max()
    assert_rejects(lambda out: assert_paged_matches(out, *inputs), out, scaled(out, 1, 0.7), scaled(out, 1))


def test_a_step():
    arguments = StepCase("step", [1, 3000], heads=(2, 1)).build()
    out = headlong.attention_step(**arguments)
    assert_rejects(lambda out: assert_step_matches(out, **arguments), out, scaled(out, last_row(out)))


def test_a_small_row_of_a_merge():
    outs = [scaled(randn(9, 2, 64, dtype=torch.bfloat16, seed=seed), -1, 1e-3) for seed in (0, 1)]
    lses = [randn(2, 9, seed=seed) for seed in (2, 3)]
    out, lse = headlong.merge_states(outs, lses)
    assert_rejects(lambda out: assert_merged((out, lse), outs, lses), out, scaled(out, last_row(out)))


def test_a_small_row_of_a_rotation():
    arguments, row = RotateCase("rotate", norm=False).build(), (-1, -1, -1)
    arguments["k"][row] *= 1e-3
    douts = [scaled(randn(*arguments[name].shape, dtype=torch.bfloat16), row, 1e-3) for name in "qk"]
    (q, k), (dq, dk) = rotation_gradients(arguments, douts)
    assert_rejects(lambda k: assert_rotated((q, k), **arguments), k, scaled(k.detach(), row))
    assert_rejects(lambda dk: assert_rotation_gradients((dq, dk), douts, **arguments), dk, scaled(dk, row))


def damage_the_last_row(monkeypatch, module, pick):
    def run(call, *outputs, original=module.run):
        original(call, *outputs)
        tensor = pick(*outputs)
        tensor[last_row(tensor)] *= 1.1

    monkeypatch.setattr(module, "run", run)


_DRAWN = Case("drawn", 300, None, CAUSAL, batch=1, heads=(2, 1))
_IN_FLOAT32 = replace(_DRAWN, dtype=torch.float32)
_COARSE_OUT = replace(_IN_FLOAT32, options=CAUSAL | {"out_dtype": torch.bfloat16})
DAMAGES = {
    "out": (forward, lambda out, lse: out),
    "decode": (paged, lambda out, lse: out),
    "dq": (backward, lambda gradients: gradients[0]),
    "dk": (backward, lambda gradients: gradients[1]),
    "dv": (backward, lambda gradients: gradients[2]),
}


@pytest.mark.parametrize(
    ("call", "damage"),
    [
        (checks.Attention(_DRAWN), "out"),
        (checks.Attention(_IN_FLOAT32), "out"),
        (checks.Attention(replace(_DRAWN, queries=100, keys=100), dropout_p=0.5), "out"),
        (checks.Fp8(FP8Case.of(_DRAWN)), "out"),
        (checks.Paged(PagedCase("drawn", [1, 2000])), "decode"),
        (checks.Step(StepCase("drawn", [1, 2000])), "decode"),
        (checks.Backward(_DRAWN, directly=False), "dq"),
        (checks.Backward(_DRAWN), "dk"),
        (checks.Backward(_IN_FLOAT32), "dv"),
        (checks.Backward(_COARSE_OUT), "dk"),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_the_allowances_of_drawn_calls_excuse_no_wrong_row(monkeypatch, call, damage):
    target = Target.named("torch-cpu")
    call.check(target)
    damage_the_last_row(monkeypatch, *DAMAGES[damage])
    with pytest.raises(AssertionError, match=r"of shape \["):
        call.check(target)


@pytest.mark.parametrize("damage", DAMAGES)
def test_the_doctor_s_check(monkeypatch, damage):
    """Undamaged, it runs in the doctor's own tests."""
    damage_the_last_row(monkeypatch, *DAMAGES[damage])
    with pytest.raises(self_check.WrongResultError, match=rf"{damage}\w* is off by"):
        self_check.check("torch", torch.device("cpu"), torch.bfloat16)
