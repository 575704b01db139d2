"""The rows of sparse MLA: their inputs, their reference, and what each candidate is asked."""

import sys
from types import SimpleNamespace

import pytest
import torch

import headlong
from headlong._bench import problems, sparse, vllm_candidates
from headlong._bench.problems import SparseProblem
from headlong._bench.reference import SparseReference, WrongOutput
from tests import sparse_oracle
from tests.bench.test_checks import CPU
from tests.bench.test_models import ON_CPU
from tests.inputs import randn

PREFILL = SparseProblem(10, 4, 8, 128)
DECODE = PREFILL._replace(fp8=True)


@pytest.fixture(autouse=True)
def _few_copies_and_samples(monkeypatch, one_thread):
    monkeypatch.setattr(problems, "MAX_COPIES", 2)
    monkeypatch.setattr("headlong._bench.reference.SAMPLED_SPARSE_TOKENS", 2)  # tokens 0, 5 and 9


def exact(q, rows, indices, scale=None):
    k = headlong.LatentCache(rows) if rows.dtype == torch.uint8 else rows
    return sparse_oracle.attention(q, k, rows[..., :512], indices, scale=scale)[0]


@pytest.mark.parametrize("problem", [PREFILL, DECODE], ids=["bf16", "fp8"])
def test_the_reference_agrees_with_the_oracle_and_sees_any_nan(problem):
    inputs = problem.draw(CPU, torch.float32)
    assert all(len(set(row)) == 8 for row in inputs.indices.tolist())
    reference, right = SparseReference(problem, inputs), exact(inputs.q, inputs.caches[1], inputs.indices)
    assert reference.check(right) < 1e-12
    for row, factor in (((0, 3), 1.01), ((5, 0), 1.01), ((9, 1), 1.01), ((2, 2), torch.nan)):
        out = right.clone()
        out[row] *= factor
        with pytest.raises(WrongOutput):
            reference.check(out)


def test_the_reference_checks_dq_and_every_row_of_dk():
    inputs, dout = PREFILL.draw(CPU, torch.float32), randn(10, 4, 512)
    q, rows = (x.double().requires_grad_() for x in (inputs.q, inputs.caches[0]))
    keys = rows[inputs.indices, 0]
    dq, dk = torch.autograd.grad(
        torch.nn.functional.scaled_dot_product_attention(q, keys, keys[..., :512]), (q, rows), dout
    )
    reference = SparseReference(PREFILL, inputs, dout)
    assert reference.check((dq, dk)) < 1e-12
    named = torch.isin(torch.arange(128), inputs.indices[2])[:, None, None]  # by a token outside the sample
    for wrong in ((dq * 1.01, dk), (dq, dk.where(~named, dk * 1.01)), (dq, dk.where(dk != 0, 1e-9))):
        with pytest.raises(WrongOutput):
            reference.check(wrong)


def flash_attn_varlen_func(
    q, k, v, q_v, max_seqlen_q, cu_seqlens_q, max_seqlen_k, seqused_k, block_table, softmax_scale, causal, fa_version
):
    assert (max_seqlen_q, cu_seqlens_q.tolist(), k.shape[1:]) == (1, list(range(11)), (1, 1, 64))
    assert (seqused_k.tolist(), fa_version) == ([max_seqlen_k] * 10, 3)
    return exact(torch.cat([q_v, q], -1), torch.cat([v, k], -1), block_table[:, :max_seqlen_k], softmax_scale)


def flash_mla_with_kvcache(q, k_cache, block_table, cache_seqlens, head_dim_v, plan, is_fp8_kvcache, indices):
    assert (q.shape[1:3], head_dim_v, plan, is_fp8_kvcache) == ((1, 64), 512, "a plan", True)
    return exact(q[:, 0], k_cache, indices)[:, None], "an LSE"


def test_each_candidate_is_right_where_it_applies(monkeypatch):
    """Fakes answer for vLLM's kernels."""
    flash_attention = SimpleNamespace(FA3_AVAILABLE=True, flash_attn_varlen_func=flash_attn_varlen_func)
    flash_mla = SimpleNamespace(
        get_mla_metadata=lambda: ("a plan", None), flash_mla_with_kvcache=flash_mla_with_kvcache
    )
    flash_mla.flash_mla_sparse_fwd = lambda *arguments: (exact(*arguments), "the largest scores", "an LSE")
    monkeypatch.setitem(sys.modules, "vllm.vllm_flash_attn.flash_attn_interface", flash_attention)
    monkeypatch.setitem(sys.modules, "vllm.third_party.flashmla.flash_mla_interface", flash_mla)
    monkeypatch.setattr(vllm_candidates, "require_gpu", lambda q: None)
    for problem, theirs in ((PREFILL, "ok"), (DECODE, "unavailable")):
        results = sparse.measure(problem, ON_CPU, float, ["headlong", "flashmla", "vllm-fa3", "floor"])
        assert [result.status for result in results.values()] == ["ok", "ok", theirs, "unavailable"], results


def test_the_backward_pass_that_is_timed_is_that_of_training(monkeypatch):
    seen = []
    monkeypatch.setattr("headlong._backends.selection.observers", [lambda choice, call: seen.append(call)])
    results = sparse.measure_backward(PREFILL, ON_CPU, float, ["headlong", "cuda-deterministic", "flashmla"])
    assert [result.status for result in results.values()] == ["ok", "unavailable", "unavailable"], results
    assert seen[-1].folds_dv
    assert PREFILL.operations() == 2 * (576 + 512) * 4 * 10 * 8
