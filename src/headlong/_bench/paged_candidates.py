"""Each implementation that can be measured over a paged cache. Its calls cycle through the copies of the cache."""

from collections.abc import Callable
from functools import partial
from itertools import cycle, groupby
from typing import Any

import torch
from torch import Tensor

import headlong
from headlong._bench.candidates import (
    ALL_OURS,
    Bound,
    Ours,
    Unavailable,
    explain_on,
    import_any,
    require_gpu,
    running_on,
)
from headlong._bench.problems import PagedInputs, PagedProblem

WORKSPACE_BYTES = 1 << 30  # for each of FlashInfer's kernels


def rotating(inputs: PagedInputs, attend: Callable[[Tensor, Tensor], Any], **fields: Any) -> Bound:
    """Each call gives `attend` the next copy of K and V."""
    caches = cycle(inputs.caches)
    return Bound(lambda: attend(*next(caches)), period=len(inputs.caches), **fields)


def paged_options(problem: PagedProblem, inputs: PagedInputs) -> dict[str, Any]:
    """Return all but the tokens and caches that `paged_attention` and `attention_step` take."""
    options = {"seq_lens": inputs.seq_lens, "block_table": inputs.block_table, **problem.options(inputs.q)}
    if inputs.offsets is not None:
        options.update(cu_seqlens_q=inputs.offsets, max_seqlen_q=max(problem.query_lengths))
    return {**options, "window": problem.window}


def _headlong(backend: Ours, problem: PagedProblem, inputs: PagedInputs) -> Bound:
    attend = partial(headlong.paged_attention, inputs.q, **paged_options(problem, inputs))
    note = explain_on(backend, partial(attend, *inputs.caches[0]))
    return rotating(inputs, attend, context=partial(running_on, backend), note=note)


def headlong_apart(backend: Ours, problem: PagedProblem, inputs: PagedInputs) -> Bound:
    """Bind a packed batch as one dense call for each run of sequences with the same number of queries."""
    out, first = torch.empty_like(inputs.q), 0
    calls: list[partial[Any]] = []
    for queries, run in groupby(problem.query_lengths):
        end = first + len(list(run))
        q, part = (x[problem.starts[first] : problem.starts[end]].unflatten(0, (-1, queries)) for x in (inputs.q, out))
        options: dict[str, Any] = {"seq_lens": inputs.seq_lens[first:end], "block_table": inputs.block_table[first:end]}
        calls.append(partial(headlong.paged_attention, q, **options, out=part))
        first = end

    def attend(k: Tensor, v: Tensor) -> Tensor:
        for call in calls:
            call(k, v)
        return out

    note = "\n".join(explain_on(backend, partial(call, *inputs.caches[0])) for call in calls)
    return rotating(inputs, attend, context=partial(running_on, backend), note=note)


def headlong_cascade(backend: Ours, problem: PagedProblem, inputs: PagedInputs) -> Bound:
    """Bind two calls and a merge: all the queries as one sequence over the shared prefix, and each over the rest."""
    q, table, pages = inputs.q, inputs.block_table, problem.shared // problem.page_size
    attend = partial(headlong.paged_attention, return_lse=True)
    lengths = inputs.seq_lens.new_tensor([problem.shared])
    prefix = partial(attend, q.flatten(0, 1)[None], seq_lens=lengths, block_table=table[:1, :pages], causal=False)
    own = partial(attend, q, seq_lens=inputs.seq_lens - problem.shared, block_table=table[:, pages:])

    def both(k: Tensor, v: Tensor) -> Tensor:
        (prefix_out, prefix_lse), (out, lse) = prefix(k, v), own(k, v)
        prefix_lse = prefix_lse[0].unflatten(1, q.shape[:2]).transpose(0, 1)
        return headlong.merge_states([prefix_out.view_as(out), out], [prefix_lse, lse])[0]

    note = "\n".join(explain_on(backend, partial(call, *inputs.caches[0])) for call in (prefix, own))
    return rotating(inputs, both, context=partial(running_on, backend), note=note)


def _require_plain_decode(problem: PagedProblem, inputs: PagedInputs) -> None:
    require_gpu(inputs.q)
    if max(problem.query_lengths) > 1 or problem.window or problem.head_dim > 256:
        raise Unavailable("it is timed only on one new token, with no window and a head dim up to 256")


def _flashinfer(problem: PagedProblem, inputs: PagedInputs) -> Bound:
    """Bind FlashInfer's wrapper on tensor cores, with the default plan. Planning is not timed."""
    _require_plain_decode(problem, inputs)
    workspace = inputs.q.new_zeros(WORKSPACE_BYTES, dtype=torch.uint8)
    wrapper = import_any(("flashinfer",)).BatchDecodeWithPagedKVCacheWrapper(workspace, "NHD", use_tensor_cores=True)
    wrapper.plan(
        inputs.seq_lens.new_tensor([0, *problem.page_counts]).cumsum(0).int(),
        torch.cat([row[:count] for row, count in zip(inputs.block_table, problem.page_counts, strict=True)]),
        (inputs.seq_lens - 1) % problem.page_size + 1,  # keys in the last page
        problem.heads,
        problem.kv_heads,
        problem.head_dim,
        problem.page_size,
        q_data_type=inputs.q.dtype,
        kv_data_type=problem.cache_dtype,
    )
    return _one_query(inputs, wrapper.run)


def _xqa(problem: PagedProblem, inputs: PagedInputs) -> Bound:
    _require_plain_decode(problem, inputs)
    decode = import_any(("flashinfer.decode",)).xqa_batch_decode_with_kv_cache
    workspace = inputs.q.new_zeros(WORKSPACE_BYTES, dtype=torch.uint8)
    arguments = (workspace, inputs.block_table, inputs.seq_lens, max(problem.lengths), problem.head_dim**-0.5)
    bound = _one_query(inputs, lambda q, cache: decode(q, cache, *arguments))
    # On Hopper it rounds both q and P to an FP8 cache's format, which costs about one more bit.
    return bound._replace(precision=torch.float8_e5m2 if problem.cache_dtype.itemsize == 1 else None)


def _one_query(inputs: PagedInputs, decode: Callable[[Tensor, tuple[Tensor, Tensor]], Tensor]) -> Bound:
    """Bind a peer whose q and output are `[B, H, D]`."""
    q = inputs.q.squeeze(1)
    return rotating(inputs, lambda k, v: decode(q, (k, v)), output=lambda out: out.unsqueeze(1))


PAGED_CANDIDATES: dict[str, Callable[[PagedProblem, PagedInputs], Bound]] = {
    **{backend: partial(_headlong, backend) for backend in ALL_OURS},
    "flashinfer": _flashinfer,
    "xqa": _xqa,
}
