"""Index tensors that change under a launch. That call may be wrong, but it ends, and the next one is right."""

import pytest
import torch

import headlong
from tests.backends.forward.test_graphs import capture
from tests.gradients import check_backward, upstream
from tests.inputs import Case, attend, check, randn
from tests.oracle import assert_same_bits
from tests.paged_inputs import PagedCase, check_paged

pytestmark = pytest.mark.only_on("cuda")


def race(call, tensor, values, calls):
    """Makes the calls while another stream keeps copying each of `values` to `tensor`, and then puts it back."""
    original, values = tensor.clone(), torch.tensor(values, dtype=tensor.dtype, device=tensor.device)
    changes, _ = capture(lambda: [tensor.copy_(value) for _ in range(100) for value in values])
    other = torch.cuda.Stream()
    torch.cuda.synchronize()
    for _ in range(calls // 10):
        with torch.cuda.stream(other):
            changes.replay()
        for _ in range(10):
            call()
    torch.cuda.synchronize()
    tensor.copy_(original)


@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize("batch", [8, 40])
@pytest.mark.parametrize("invariant", [False, True], ids=["shares", "fixed_pieces"])
@pytest.mark.parametrize("graphed", [False, True], ids=["eager", "graph"])
def test_decode_after_a_race(backend, batch, invariant, graphed):
    k, v = (randn(1, 4096, 8, 128, dtype=torch.bfloat16, device="cuda", seed=seed) for seed in (1, 2))
    arguments = {
        "q": randn(batch, 1, 32, 128, dtype=torch.bfloat16, device="cuda"),
        "k_cache": k,
        "v_cache": v,
        "seq_lens": torch.full((batch,), 1500, dtype=torch.int32, device="cuda"),
        "block_table": torch.zeros(batch, 1, dtype=torch.int32, device="cuda"),
        "batch_invariant": invariant,
        "return_lse": True,
    }
    expected = check_paged(**arguments)

    def call():
        return headlong.paged_attention(**arguments)

    if graphed:
        graph, result = capture(call)

        def call():
            graph.replay()
            return result

    lengths = [[(index + 1) * prime % 4096 for index in range(batch)] for prime in (331, 1009, 2999)]
    race(call, arguments["seq_lens"], lengths, 1000)
    for _ in range(4):
        for tensor in call():
            tensor.fill_(torch.nan)  # so that what the next call does not write shows
        assert_same_bits(call(), expected)


@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize(
    ("name", "values"),
    [("seq_lens", [[9000, 40, 9000], [600, 7000, 0]]), ("cu_seqlens_q", [[0, 10, 20, 190], [0, 150, 170, 180]])],
)
def test_kv_splits_after_a_race(backend, name, values):
    arguments = PagedCase("race", [9000, 3000, 500], [30, 100, 60], large=True).build("cuda") | {"return_lse": True}
    expected = check_paged(**arguments)
    race(lambda: headlong.paged_attention(**arguments), arguments[name], values, 500)
    assert_same_bits(check_paged(**arguments), expected)


@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize(
    ("case", "name", "values"),
    [
        (Case("dense", 1024, None, {"causal": True, "key_end": [1024] * 2}), "key_end", [[100, 1024], [1024, 300]]),
        (Case("packed", [1000, 1048], None, {"causal": True}), "cu_seqlens_q", [[0, 10, 2048], [0, 1900, 2000]]),
    ],
    ids=["dense", "packed"],
)
@pytest.mark.parametrize("deterministic", [False, True])
def test_both_passes_after_a_race(backend, case, name, values, deterministic):
    arguments = Case(**vars(case) | {"heads": (16, 4), "layout": "expanded"}).build("cuda")
    (out, lse), (dout, _) = check(**arguments), upstream(arguments)

    def call():
        attend(**arguments)
        headlong.attention_backward(dout, out=out, lse=lse, deterministic=deterministic, **arguments)

    race(call, arguments[name], values, 200)
    assert_same_bits(attend(**arguments, return_lse=True), (out, lse))
    check_backward(arguments, deterministic=deterministic)
