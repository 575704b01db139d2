"""`draft_mask` and dynamic scales before they reach a back end: refusals, writes, repeats and compilers."""

from dataclasses import replace

import pytest
import torch

import headlong
from headlong import Quantized
from headlong._backends.torch import step
from headlong._core.calls import Repeat
from headlong._ops import launch_cache
from tests.inputs import randn
from tests.ops.refusals import assert_refused
from tests.ops.test_library import ops_called
from tests.oracle import assert_same_bits
from tests.paged_inputs import E4M3, check_store
from tests.step_inputs import StepCase, check_step

pytestmark = pytest.mark.usefixtures("fresh_compiler", "one_thread")

SMALL = {"heads": (4, 2), "dims": (8, 8), "page_size": 4, "dtype": torch.float32}
DENSE = StepCase("dense", [9, 7], 4, cache_dtype=E4M3, scales="dynamic", tree="chain", **SMALL)
PACKED = replace(DENSE, queries=[4, 2], tree="deep", margins=(1, 1))
CACHES = ("k_cache", "v_cache")
SCALE = (7, 4, 2, 1)


def marks(*shape):
    return torch.ones(shape, dtype=torch.bool)


def own_arguments(function, arguments):
    if function is headlong.store_kv:
        return {name: arguments[name] for name in ("k", "v", *CACHES)} | {"slots": torch.arange(8).view(2, 4)}
    unknown = ("k", "v", "norm", "rope") if function is headlong.paged_attention else ()
    return {name: value for name, value in arguments.items() if name not in unknown}


each_reader = pytest.mark.parametrize("function", [headlong.paged_attention, headlong.attention_step])
each_writer = pytest.mark.parametrize("function", [headlong.store_kv, headlong.attention_step])


@each_reader
@pytest.mark.parametrize(
    ("case", "changes", "error", "message"),
    [
        (DENSE, {"draft_mask": [[True]]}, TypeError, "draft_mask has type list"),
        (DENSE, {"draft_mask": marks(2, 4, 4).int()}, TypeError, "draft_mask has dtype torch.int32"),
        (DENSE, {"draft_mask": marks(2, 4, 4).to("meta")}, ValueError, "draft_mask is on meta"),
        (DENSE, {"draft_mask": marks(4, 4)}, ValueError, "draft_mask has shape [4, 4]...here [2, 4, 4]"),
        (DENSE, {"draft_mask": marks(2, 4, 5)}, ValueError, "draft_mask has shape [2, 4, 5]...here [2, 4, 4]"),
        (replace(DENSE, queries=65), {}, ValueError, "draft_mask has shape [2, 65, 65]...at most 64"),
        (PACKED, {"draft_mask": marks(2, 4, 4)}, ValueError, "draft_mask has shape [2, 4, 4]...[tokens, max_seqlen_q]"),
        (PACKED, {"draft_mask": marks(7, 4)}, ValueError, "draft_mask has shape [7, 4]...8 tokens"),
        (PACKED, {"draft_mask": marks(8, 0)}, ValueError, "draft_mask has shape [8, 0]...at least 1 column"),
        (PACKED, {"draft_mask": marks(8, 65)}, ValueError, "draft_mask has shape [8, 65]...at most 64"),
        (PACKED, {"max_seqlen_q": 5}, ValueError, "max_seqlen_q is 5...at most 4, the columns of draft_mask"),
    ],
)
def test_a_wrong_mask_is_refused(monkeypatch, function, case, changes, error, message):
    assert_refused(monkeypatch, function, own_arguments(function, case.build()) | changes, error, message)


@each_reader
@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ((1, 2, 2), r"draft_mask\[1, 2, 2\] is False; it must be True"),
        ((0, 1, 3), r"draft_mask\[0, 1, 3\] is True; it must be False"),
        ((1, 3, 1), r"draft_mask\[1, 3, 1\] is False; it must be as in the row of the token's last ancestor"),
        ((0, 1, 0), r"draft_mask\[0, 2, 0\] is True; it must be as in the row"),
    ],
)
def test_a_mask_that_is_no_tree_is_refused_unless_its_row_is_padding(function, entry, message):
    arguments = own_arguments(function, DENSE.build())
    arguments["draft_mask"][entry].logical_not_()
    with pytest.raises(ValueError, match=message):
        function(**arguments)
    arguments["seq_lens"][entry[0]] = 0
    assert not function(**arguments)[entry[0]].any()


def test_checked_bounds_follow_the_tree():
    arguments = PACKED.build()
    with pytest.raises(ValueError, match=r"cu_seqlens_q\[1\] is 5; it must be at most max_seqlen_q, here 3"):
        headlong.attention_step(**arguments | {"draft_mask": arguments["draft_mask"][:, :3]})
    arguments = replace(DENSE, tree="flat").build()
    cos, sin = arguments["rope"].cos, arguments["rope"].sin
    check_step(**arguments | {"rope": headlong.Rope(cos[:6], sin[:6])})
    with pytest.raises(ValueError, match=r"seq_lens\[0\] is 9; .* each draft's position is one of the 5 in rope"):
        headlong.attention_step(**arguments | {"rope": headlong.Rope(cos[:5], sin[:5])})


@pytest.mark.parametrize("function", [headlong.paged_attention, headlong.attention_step, headlong.store_kv])
@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"dynamic": 1}, TypeError, "v_cache.dynamic has type int"),
        ({"scale": 1.0}, TypeError, "v_cache.scale has type float; it must be an fp32 tensor"),
        ({"scale": torch.ones(SCALE).half()}, TypeError, "v_cache.scale has dtype torch.float16"),
        ({"scale": torch.ones(SCALE, device="meta")}, ValueError, "v_cache.scale is on meta"),
        ({"scale": torch.ones(2, 1)}, ValueError, "v_cache.scale has shape [2, 1]...here [7, 4, 2, 1]"),
        ({"scale": 1.0, "dynamic": False}, ValueError, "k_cache has dynamic scales and v_cache has not"),
        ({"dynamic": False}, ValueError, "v_cache.scale has shape [7, 4, 2, 1]"),
    ],
)
def test_a_wrong_scale_is_refused(monkeypatch, function, changes, error, message):
    arguments = own_arguments(function, DENSE.build())
    assert_refused(
        monkeypatch, function, arguments | {"v_cache": replace(arguments["v_cache"], **changes)}, error, message
    )


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (headlong.attention, "k"),
        (headlong.paged_attention, "q"),
        (headlong.attention_step, "k"),
        (headlong.store_kv, "v"),
    ],
)
def test_only_a_cache_may_be_dynamic(monkeypatch, function, name):
    arguments = DENSE.build()
    if function is headlong.attention:
        arguments = {each: arguments[each].to(E4M3) for each in "qkv"}
    x = arguments[name]
    arguments[name] = Quantized(x.to(E4M3), torch.ones(*x.shape[:-1], 1), dynamic=True)
    assert_refused(monkeypatch, function, own_arguments(function, arguments), ValueError, f"{name}.dynamic is True")


def test_dequantize():
    data, scale = torch.tensor([1.0, -448]).expand(2, 3, 1, 2).to(E4M3), torch.arange(6.0).view(2, 3, 1, 1)
    assert Quantized(data, scale, dynamic=True).dequantize()[1, 2, 0].tolist() == [5, -2240]
    with pytest.raises(ValueError, match=r"scale has shape \[2, 1, 1, 1\].*here \[2, 3, 1, 1\]"):
        Quantized(data, scale[:, :1], dynamic=True).dequantize()


UNWRITABLE = {
    "v_cache.scale is expanded": lambda k, v: replace(v, scale=v.scale[:1].expand(SCALE)),
    "v_cache.scale overlaps itself": lambda k, v: replace(v, scale=v.scale.as_strided(SCALE, (1, 1, 1, 1))),
    "v_cache.scale is a negated view": lambda k, v: replace(v, scale=torch.ones(SCALE).cfloat().conj().imag),
    "v_cache.scale needs a gradient": lambda k, v: replace(v, scale=v.scale.requires_grad_()),
    "k_cache.scale and v_cache.scale overlap": lambda k, v: replace(v, scale=k.scale),
    "k_cache and v_cache.scale overlap": lambda k, v: replace(v, scale=k.data.view(torch.float32)[..., :1]),
    "k_cache and v_cache overlap; for a store with dynamic scales": lambda k, v: k,
}


@each_writer
@pytest.mark.parametrize("message", UNWRITABLE)
def test_scales_that_cannot_be_written_are_refused(monkeypatch, function, message):
    arguments = own_arguments(function, DENSE.build())
    arguments["v_cache"] = UNWRITABLE[message](arguments["k_cache"], arguments["v_cache"])
    assert_refused(monkeypatch, function, arguments, ValueError, message)


@each_reader
@pytest.mark.parametrize("compiled", [False, True])
def test_out_may_not_overlap_the_scales(function, compiled):
    def call(memory):
        v_cache = Quantized(arguments["v_cache"].data, memory[:56].view(SCALE), dynamic=True)
        return function(**arguments | {"v_cache": v_cache, "out": memory.view(2, 4, 4, 8)})

    arguments = own_arguments(function, DENSE.build())
    with pytest.raises(Exception, match=r"out overlaps v_cache\.scale"):
        (torch.compile(call, fullgraph=True, backend="aot_eager") if compiled else call)(torch.ones(256))


def test_scales_may_lie_between_the_rows_of_their_pool_and_hold_the_new_tokens():
    memory = torch.ones(2, 7, 4, 2, 3)
    caches = [Quantized(pool.view(E4M3)[..., :8], pool[..., 2:], dynamic=True) for pool in memory]
    check_store(randn(5, 2, 8), randn(5, 2, 8, seed=1), *caches, torch.arange(5))

    caches = [replace(cache, scale=randn(*SCALE)) for cache in caches]
    tokens = caches[0].scale.flatten()[:48].view(3, 2, 8)
    assert "since it overlaps a cache" in repr(
        headlong.explain(headlong.store_kv, tokens, tokens, *caches, torch.arange(3))
    )
    check_store(tokens, tokens, *caches, torch.arange(3))


@each_writer
def test_autograd_notices_a_store_to_scales_that_it_saved(function):
    arguments = own_arguments(function, DENSE.build())
    loss = (arguments["v_cache"].scale * torch.ones((), requires_grad=True)).sum()
    function(**arguments)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_repeat_notices_scales_that_now_overlap(monkeypatch):
    repeats = []
    monkeypatch.setattr(
        step, "run", lambda call, out, lse: Repeat([call.attention.mask.draft, call.scales.v.tensor], repeats.append)
    )
    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    monkeypatch.setattr("headlong._ops.launch_cache.checks_wanted", lambda tensor: False)
    monkeypatch.setattr(launch_cache, "_entries", {})
    for _ in range(2):
        headlong.attention_step(**(arguments := DENSE.build()))
    assert repeats == [(arguments["draft_mask"].data_ptr(), arguments["v_cache"].scale.data_ptr())]
    with pytest.raises(ValueError, match=r"k_cache\.scale and v_cache\.scale overlap"):
        headlong.attention_step(
            **arguments | {"v_cache": replace(arguments["v_cache"], scale=arguments["k_cache"].scale)}
        )


@each_writer
@pytest.mark.parametrize("dynamic", [False, True])
def test_an_op_declares_that_it_writes_the_scales_only_if_they_are_dynamic(function, dynamic):
    arguments = own_arguments(function, replace(DENSE, scales="dynamic" if dynamic else "head").build())
    ((operator, _),) = ops_called(lambda: function(**arguments))
    written = [each.name for each in operator._schema.arguments if each.alias_info and each.alias_info.is_write]
    assert ["scales" in name for name in written] == [False, False, *[True, True] * dynamic]


@pytest.mark.parametrize("case", [DENSE, PACKED], ids=["dense", "packed"])
def test_one_graph_serves_every_size_of_tree(case):
    compiled = torch.compile(headlong.attention_step, fullgraph=True, dynamic=True, backend="aot_eager")
    for number, (lengths, queries) in enumerate([([19, 27, 30, 9, 41], 7), ([40, 33, 9, 8, 7, 21, 50], 6)]):
        queries = [queries, *[2] * (len(lengths) - 1)] if case.packed else queries
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            check_step(compiled, **replace(case, lengths=lengths, queries=queries, dims=(16, 16), spare=9).build())


def layer(q, k, v, pools, scales, lengths, table, mask):
    """K and V are halves of one tensor, and so are their scales."""
    caches = [Quantized(pools[:, half], scales[:, half], dynamic=True) for half in range(2)]
    headlong.store_kv(v, k, *caches, torch.arange(8).view(2, 4))
    out = headlong.attention_step(q, k, v, *caches, lengths, table, draft_mask=mask)
    return out, headlong.paged_attention(out, *caches, lengths, table, draft_mask=mask), scales.sum()


class Layer(torch.nn.Module):
    def forward(self, *arguments):
        return layer(*arguments)


@pytest.mark.parametrize("how", ["inductor", "export"])
def test_traced_stores_write_views_of_the_scales_in_place(how):
    def inputs():
        given, cache = DENSE.build(), [torch.zeros(6, 2, 4, 2, 8).to(E4M3), torch.ones(6, 2, 4, 2, 1)]
        table = torch.tensor([[0, 2, 3], [1, 4, 5]])
        return given["q"], given["k"], given["v"], *cache, given["seq_lens"], table, given["draft_mask"]

    traced = (
        torch.compile(layer, fullgraph=True) if how == "inductor" else torch.export.export(Layer(), inputs()).module()
    )
    actual, expected = inputs(), inputs()
    found, wanted = traced(*actual), layer(*expected)
    assert_same_bits(found[:2], wanted[:2])
    torch.testing.assert_close(found[2], wanted[2])
    assert_same_bits((actual[3].float(), actual[4]), (expected[3].float(), expected[4]))
