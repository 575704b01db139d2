"""Decoding through SGLang's runner of CUDA graphs, with the graphs of graphs.py."""

import pytest
import torch
from sglang.srt.layers import radix_attention
from sglang.srt.model_executor.runner_utils.forward_batch import set_forward_batch

from headlong.integrations.sglang._tables import Tables
from tests.integrations.sglang import engine, graphs, models


@pytest.mark.parametrize(("kind", "page_size"), [("llama", 1), ("granite_swa", 4)])
def test_replays_follow_the_batch(tmp_path, kind, page_size):
    """Batches of 3 and 1 are padded, and one of 5 is too large for a graph."""
    model = models.build(tmp_path, kind)
    work = engine.generate(models.prompts(5, 70, 23), models.prompts(3, 4, 5, 6, 7, seed=1), models.prompts(9, seed=2))
    answers, calls = engine.run(tmp_path, work, graphs.install, page_size=page_size, cuda_graph_bs_decode=[2, 4])
    models.assert_greedy(model, answers)
    padded = {len(call.lengths) for call in calls if call.lengths[0] > 1 and call.lengths[-1] == 1}
    assert padded == {2, 4}
    assert any(call.queries == [1] * 5 for call in calls)


@pytest.mark.usefixtures("_llama4_without_rope")
@pytest.mark.parametrize("kind", ["granite_swa", "llama4_text"])
def test_prefill_graphs_pad_the_tokens(tmp_path, monkeypatch, kind):
    """A breakable graph runs attention eagerly, on the real rows and into a buffer of its own."""
    forward = radix_attention.RadixAttention.forward

    def padded(layer, q, k, v, batch, **keywords):
        if not batch.forward_mode.is_extend():
            return forward(layer, q, k, v, batch, **keywords)
        batch.global_num_token_non_padded_cpu = len(q)
        tensors = (torch.nn.functional.pad(x, (0, 0, 0, 3), value=torch.nan) for x in (q, k, v))
        with set_forward_batch(batch):
            return forward(layer, *tensors, batch, **keywords)[: len(q)]

    monkeypatch.setattr(radix_attention.RadixAttention, "forward", padded)
    for name in ("is_in_breakable_cuda_graph", "is_in_prefill_graph_scope"):
        monkeypatch.setattr(radix_attention, name, lambda: True)
    model = models.build(tmp_path, kind)
    answers, calls = engine.run(tmp_path, engine.generate(models.prompts(5, 70, 23)), chunked_prefill_size=32)
    models.assert_greedy(model, answers)
    assert any(max(call.queries) > 1 for call in calls)


@pytest.mark.parametrize(("kind", "page_size"), [("llama", 1), ("granite_swa", 4)])
def test_tables_from_the_kernel_for_a_gpu(tmp_path, monkeypatch, kind, page_size):
    """Triton's interpreter runs it."""
    monkeypatch.setattr(Tables, "_has_kernel", property(lambda tables: True, lambda *_: None), raising=False)
    model = models.build(tmp_path, kind)
    answers, calls = engine.run(tmp_path, engine.generate(models.prompts(5, 70, 23)), page_size=page_size)
    models.assert_greedy(model, answers)
    assert calls
