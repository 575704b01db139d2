"""Verifying drafts: NGRAM's trees, and those of a draft model, which come from the same worker as EAGLE's."""

import pytest
from sglang.srt.speculative import eagle_utils, ngram_worker

from tests.integrations.sglang import engine, graphs, models

PROMPTS = [[token % 4 + 3 for token in prompt] for prompt in models.prompts(40, 9, 25)]  # which repeat themselves


@pytest.fixture(params=["cpu", "gpu"])
def layout(request, monkeypatch):
    """On a GPU, SGLang's mask has a column for each earlier token too."""
    for module in (eagle_utils, ngram_worker):
        monkeypatch.setattr(module, "_is_cpu", request.param == "cpu")


@pytest.mark.usefixtures("layout")
@pytest.mark.parametrize(("kind", "prepare"), [("llama", None), ("granite_swa", graphs.install)])
def test_ngram(tmp_path, kind, prepare):
    model = models.build(tmp_path, kind)
    work = engine.generate(PROMPTS, PROMPTS, tokens=24)  # the second time, it has seen the answers
    arguments = {"speculative_algorithm": "NGRAM", "speculative_num_draft_tokens": 8, "cuda_graph_bs_decode": [4]}
    answers, calls = engine.run(tmp_path, work, prepare, **arguments)
    models.assert_greedy(model, answers)
    assert any(call.branches and (len(call.queries) == 4) == bool(prepare) for call in calls)
    assert any(answer.info["spec_verify_ct"] < 16 for answer in answers)


@pytest.mark.parametrize("layout", ["gpu"], indirect=True)
@pytest.mark.parametrize("prepare", [None, graphs.install])
@pytest.mark.parametrize("topk", [1, 3])
def test_draft_model(tmp_path, layout, topk, prepare):
    """The model drafts for itself, on SGLang's Triton back end in the interpreter."""
    model = models.build(tmp_path, "llama")
    drafts = {
        "algorithm": "STANDALONE",
        "draft_model_path": str(tmp_path),
        "draft_attention_backend": "triton",
        "num_steps": 2,
        "eagle_topk": topk,
        "num_draft_tokens": 6 if topk > 1 else 3,
    }
    arguments = {f"speculative_{name}": value for name, value in drafts.items()}
    work = engine.generate(PROMPTS[1:], tokens=8)
    answers, calls = engine.run(tmp_path, work, prepare, cuda_graph_bs_decode=[4], **arguments)
    models.assert_greedy(model, answers)
    assert any(call.queries[0] == drafts["num_draft_tokens"] and call.branches == (topk > 1) for call in calls)
    assert all(answer.info["spec_verify_ct"] < 7 for answer in answers)
