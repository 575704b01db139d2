"""The engines' warm-up reaches each Triton kernel that a batch needs. vllm/test_start_up.py has the CUDA ones."""

import inspect

import pytest
import torch

import headlong
from headlong._backends import targets
from headlong._ops.paged import describe_paged
from headlong.integrations._engines import warm_up, warm_up_ranges

pytest.importorskip("triton")

BATCHES = [(1, 1), (32, 1), (512, 1), (64, 4), (1, 12), (1, 40), (1, 200), (256, 12), (256, 512), (1, 2048), (1, 8192)]


@pytest.mark.parametrize("ranges", [False, True])
@pytest.mark.parametrize(
    ("target", "heads", "kv_heads", "dim"), [("sm_90", 16, 2, 512), ("sm_80", 32, 8, 128), ("sm_80", 32, 32, 128)]
)
def test_no_batch_needs_another_kernel(target, heads, kv_heads, dim, ranges):
    from headlong._backends.triton import devices, launch, paged

    cache, kernels = torch.empty(2, 16, kv_heads, dim, dtype=torch.bfloat16), set()
    token, table = cache.new_empty(heads, dim), torch.zeros(512, 2048, dtype=torch.int32)

    def attend(q, **batch):
        arguments = inspect.signature(headlong.paged_attention).bind(q, cache, cache, **batch)
        arguments.apply_defaults()
        with targets.assuming(targets.named(target)):
            launches = paged.prepare(describe_paged(arguments.arguments), q, None, devices.describe(q.device))
        kernels.update(map(launch.variant, launches))

    (warm_up_ranges if ranges else warm_up)(attend, token, table)
    warm = set(kernels)
    for size, queries in BATCHES:
        batch = {"seq_lens": table[0, :size], "block_table": table[:size], "cu_seqlens_q": table[0, : size + 1]}
        q = token.new_empty(min(size * queries, 8192), heads, dim)
        attend(q, **batch, max_seqlen_q=queries, key_ranges=table.new_zeros(len(q), 1, 2) if ranges else None)
    assert kernels == warm


def test_ranges_are_refused_where_torch_would_compute_the_whole_table():
    class OnADevice(torch.Tensor):
        is_cpu = False

    cache, shapes = torch.zeros(1, 16, 1, 16), []

    def attend(q, **batch):
        shapes.append((len(q), *batch["block_table"].shape))
        plain = {name: x.as_subclass(torch.Tensor) if torch.is_tensor(x) else x for name, x in batch.items()}
        headlong.paged_attention(q.as_subclass(torch.Tensor), cache, cache, **plain)

    with pytest.raises(NotImplementedError, match=r"(?s)image spans.*back end: torch"):
        warm_up_ranges(attend, torch.zeros(2, 16).as_subclass(OnADevice), torch.zeros(1, 8192, dtype=torch.int32))
    assert shapes == [(1, 1, 1)]
