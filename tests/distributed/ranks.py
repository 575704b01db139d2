"""Real processes in a gloo group on the loopback interface, which run the functions that tests send them."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

from headlong.distributed import _layout, shard, unshard
from tests.inputs import randn
from tests.oracle import assert_gradients_match, assert_matches

PATIENCE = timedelta(seconds=90)  # after which a hang is an error

GROUPS = {}  # in each of four processes, by the number of ranks
MESHES = {}  # likewise, by the number of dimensions


@contextmanager
def started(ranks, folder):
    """Gives `run(function, *arguments)`, which returns each rank's result."""
    context = multiprocessing.get_context("forkserver")
    # Imported once for all the processes. The compiler's import may look for GPUs, which forked ones then cannot use.
    context.set_forkserver_preload(["torch"] if torch.cuda.is_available() else ["torch", "torch._dynamo", "headlong"])
    with ExitStack() as stack:
        pools = [stack.enter_context(ProcessPoolExecutor(1, context)) for _ in range(ranks)]

        def run(function, *arguments, **keywords):
            futures = [pool.submit(_afresh, function, *arguments, **keywords) for pool in pools]
            return [future.result() for future in futures]

        for future in [pool.submit(_join, rank, ranks, folder / "store") for rank, pool in enumerate(pools)]:
            future.result()
        yield run
        run(dist.destroy_process_group)


def _afresh(function, /, *arguments, **keywords):
    """Tests share the groups, but not the layouts that `shard` has used for them."""
    _layout._sharded.clear()
    return function(*arguments, **keywords)


def _join(rank, ranks, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=store.as_uri(), rank=rank, world_size=ranks, timeout=PATIENCE)
    if ranks == 4:
        # Ranks within these groups are not the global ones. Rank 0 is left out of the group of three.
        for size, members in ((1, [[0], [1], [2], [3]]), (2, [[0, 2], [1, 3]])):
            GROUPS[size] = dist.new_subgroups_by_enumeration(members, timeout=PATIENCE)[0]
        GROUPS[3], GROUPS[4] = dist.new_group([1, 2, 3], timeout=PATIENCE), None


def problem(batch=2, lengths=(24, 24), heads=(4, 2), dims=(16, 16), dtype=torch.float64, device="cpu", seed=0):
    """The whole q, k, v and dout."""
    (queries, keys), (head_dim, value_dim) = lengths, dims
    shapes = [(queries, heads[0], head_dim), (keys, heads[1], head_dim), (keys, heads[1], value_dim)]
    shapes.append((queries, heads[0], value_dim))
    return [randn(batch, *shape, dtype=dtype, device=device, seed=seed + place) for place, shape in enumerate(shapes)]


def compare(function, sizes, options, layout="zigzag", group=None):
    """On each rank: run both passes on shards, and compare the whole results with the oracle's."""
    sharing = {"group": group, "layout": layout}
    q, k, v, dout = problem(**sizes)
    if options.get("sinks"):
        sinks = randn(q.shape[2], dtype=torch.promote_types(q.dtype, torch.float32), device=q.device, seed=9)
        options = options | {"sinks": sinks.requires_grad_()}
    # Laid out as `[B, H, S, D]`, so that nothing is contiguous by luck.
    leaves = [shard(x.transpose(1, 2), 2, **sharing).contiguous().transpose(1, 2).requires_grad_() for x in (q, k, v)]

    out = function(*leaves, **sharing, **options)
    out.backward(shard(dout, **sharing))

    out = unshard(out.detach(), **sharing)
    gradients = {name: unshard(leaf.grad, **sharing) for name, leaf in zip("qkv", leaves, strict=True)}
    if "sinks" in options:
        total = sinks.grad.cpu()
        dist.all_reduce(total, group=group)
        gradients["sinks"] = total.to(q.device)
    if dist.get_rank(group) == 0:
        assert_matches(out, q, k, v, **options)
        assert_gradients_match(gradients, dout, q, k, v, **options)
