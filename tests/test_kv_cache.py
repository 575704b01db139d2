"""`PagedKVCache`, and the loop in docs/serving.md."""

import copy
import itertools
import linecache
import os
import random
import re
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import headlong
from tests.backends.forward.test_graphs import capture
from tests.inputs import randn
from tests.oracle import assert_matches, assert_same_bits, row_scales
from tests.paged_inputs import E4M3

SIZES = {"layers": 2, "kv_heads": 2, "head_dim": 64, "max_sequences": 3, "max_length": 18, "page_size": 4}


def new_cache(**changes):
    return headlong.PagedKVCache(**SIZES | changes)


def state(cache):
    return cache.seq_lens.tolist(), cache.block_table.tolist(), cache.free_pages


def test_a_new_cache():
    cache = new_cache(value_dim=32)
    assert state(cache) == ([0] * 3, [[-1] * 5] * 3, 15)
    assert [pool.shape for pool in cache.k + cache.v] == [(15, 4, 2, 64)] * 2 + [(15, 4, 2, 32)] * 2
    assert len({pool.untyped_storage().data_ptr() for pool in cache.k + cache.v}) == 4
    assert (cache.page_size, cache.k[0].dtype) == (4, torch.float32)


def test_drawn_changes_keep_every_page_with_one_owner():
    generator = random.Random(0)
    cache, lengths, refusals = new_cache(pages=8), {}, 0
    addresses = cache.seq_lens.data_ptr(), cache.block_table.data_ptr()
    for _ in range(1500):
        before, action = state(cache), generator.choice(["add", "grow", "grow", "shrink", "free"])
        rows = generator.sample(sorted(lengths), generator.randint(0, len(lengths)))
        wanted = dict(lengths)
        if action == "add":
            arguments = [generator.randint(0, 18)]
            wanted[min({0, 1, 2, 3} - lengths.keys())] = arguments[0]
        elif action == "free":
            arguments, wanted = [rows], {row: length for row, length in lengths.items() if row not in rows}
        else:
            arguments = [
                rows,
                [generator.randint(0, 18 - lengths[r] if action == "grow" else lengths[r]) for r in rows],
            ]
            for row, count in zip(*arguments, strict=True):
                wanted[row] += count if action == "grow" else -count

        if len(wanted) > 3 or sum(-(-length // 4) for length in wanted.values()) > 8:
            with pytest.raises(headlong.CacheFullError, match="free a sequence"):
                getattr(cache, action)(*arguments)
            assert state(cache) == before
            refusals += 1
            continue
        assert getattr(cache, action)(*arguments) == next(iter(wanted.keys() - lengths.keys()), None)
        lengths = wanted
        seq_lens, table, free = state(cache)
        assert seq_lens == [lengths.get(row, 0) for row in range(3)]
        owned = []
        for length, entries, old in zip(seq_lens, table, before[1], strict=True):
            count = -(-length // 4)
            assert entries[count:] == [-1] * (5 - count)
            assert all(was in (-1, page) for was, page in zip(old, entries[:count], strict=False))
            owned += entries[:count]
        assert len(set(owned) & set(range(8))) == len(owned) == 8 - free
    assert refusals > 50
    assert (cache.seq_lens.data_ptr(), cache.block_table.data_ptr()) == addresses


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda cache: cache.grow([0, 1], 9), headlong.CacheFullError, "need 5 more pages of 4, and 3 are free"),
        (lambda cache: cache.add(13), headlong.CacheFullError, "need 4 more pages"),
        (lambda cache: cache.add(19), ValueError, "length is 19; it must be from 0 to 18"),
        (lambda cache: cache.grow([1, 0], [1, 14]), ValueError, "row 0 would have 19 tokens; .* max_length, here 18"),
        (lambda cache: cache.shrink([0, 1], 5), ValueError, "row 1 would have -1 tokens"),
        (lambda cache: cache.grow(0, -1), ValueError, "tokens is -1"),
        (lambda cache: cache.grow([0, 1], [1]), ValueError, "tokens has 1 numbers"),
        (lambda cache: cache.grow([0, 0]), ValueError, "rows has 0 twice"),
        (lambda cache: cache.free([0, 2]), ValueError, "rows has 2, which holds no sequence"),
        (lambda cache: cache.free(-1), ValueError, "rows has -1"),
        (lambda cache: cache.grow(torch.tensor([0])), TypeError, "rows has type torch.Tensor; .* a list of integers"),
        (lambda cache: cache.grow([0, 1.0]), TypeError, "an item of rows has type float"),
        (lambda cache: cache.slots(torch.arange(3)), ValueError, r"positions has shape \[3\]; without rows"),
        (lambda cache: cache.slots(torch.zeros(4, 1).int()), ValueError, "a batch of at most 3"),
        (lambda cache: cache.slots(torch.zeros(3), 0), TypeError, "positions has dtype torch.float32"),
        (lambda cache: cache.slots(torch.arange(3), 3), ValueError, "rows is 3; it must be from 0 to 2"),
        (lambda cache: cache.slots(torch.arange(3), torch.arange(2)), ValueError, r"rows has shape \[2\]"),
        (lambda cache: cache.slots(torch.zeros(2, 2).int(), torch.arange(2)), ValueError, r"pass rows\[:, None\]"),
        (lambda cache: cache.grow({0: 5, 1: 7}), TypeError, "rows has type dict"),
        (lambda cache: new_cache(layers=0), ValueError, "layers is 0"),
        (lambda cache: new_cache(head_dim=577), ValueError, "head_dim is 577; it must be from 1 to 576"),
        (lambda cache: new_cache(pages=1e3), TypeError, "pages has type float; it must be an integer"),
        (lambda cache: new_cache(max_length=2**29, page_size=3), ValueError, "max_length is 536870912"),
        (lambda cache: new_cache(dtype=torch.int8), TypeError, "dtype is torch.int8; .*torch.float8_e5m2"),
    ],
)
def test_a_refused_change_leaves_the_cache_as_it_was(change, error, message):
    cache = new_cache(pages=6)
    assert (cache.add(5), cache.add(4)) == (0, 1)
    before = state(cache)
    with pytest.raises(error, match=message):
        change(cache)
    assert state(cache) == before
    assert cache.add(12) == 2
    with pytest.raises(headlong.CacheFullError, match="all 3 rows are in use"):
        cache.add()


def busy_cache():
    cache = new_cache(pages=9)
    cache.add(5), cache.add(9)
    return cache


def outlook(cache):
    """The state now, and after changes that bring out what the host holds."""
    states = [state(cache)]
    for row in range(3):
        try:
            cache.grow(row, 0)
        except ValueError:
            cache.add()
            states.append(row)
    for change in (lambda: cache.grow([0, 1], 1), lambda: cache.free([1, 2]), lambda: cache.add(16)):
        change()
        states.append(state(cache))
    return states


def interrupted(change, cache, stop):
    """Whether `change` was interrupted, as it is at the `stop`th line, call or return in the cache's module."""
    events = itertools.count()

    def trace(frame, event, argument):
        if frame.f_code.co_filename != headlong.PagedKVCache.add.__code__.co_filename:
            return None
        # Python handles no signal between the end of a `with` block and the release of its lock.
        releases = "with _lock" in linecache.getline(frame.f_code.co_filename, frame.f_lineno)
        if event != "exception" and not releases and next(events) == stop:
            raise KeyboardInterrupt
        return trace

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        change(cache)
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(earlier)
    return False


@pytest.mark.parametrize(
    "change",
    [
        lambda cache: cache.add(6),
        lambda cache: cache.grow([1, 0], [4, 8]),
        lambda cache: cache.shrink([0, 1], [5, 2]),
        lambda cache: cache.free([1, 0]),
    ],
    ids=["add", "grow", "shrink", "free"],
)
def test_an_interrupted_change_happens_whole_or_not_at_all(change):
    changed = busy_cache()
    change(changed)
    outcomes, seen = [outlook(busy_cache()), outlook(changed)], []
    while interrupted(change, cache := busy_cache(), len(seen)):
        seen.append(outcomes.index(outlook(cache)))
    assert seen == sorted(seen)
    assert seen.count(0) > 50 > seen.count(1) > 0


def test_the_next_change_finishes_a_rollback_that_was_interrupted_too(monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    cache = busy_cache()
    with monkeypatch.context() as patch:
        patch.setattr(cache.seq_lens, "index_copy_", interrupt)  # between the table and the lengths
        with pytest.raises(KeyboardInterrupt):
            cache.grow(0, 8)
    cache.grow(1, 0)
    assert outlook(cache) == outlook(busy_cache())


def test_a_change_from_a_finalizer_in_the_middle_of_another_is_refused(monkeypatch):
    cache = busy_cache()
    with monkeypatch.context() as patch:
        patch.setattr(cache, "_upload", lambda values: cache.free(1))
        with pytest.raises(RuntimeError, match="in the middle of another change"):
            cache.grow(0, 8)
    assert outlook(cache) == outlook(busy_cache())


def test_threads_never_share_a_row_or_a_page():
    cache = new_cache(max_sequences=4, max_length=200, page_size=1)

    def work(_):
        cache.free(cache.add(7))
        row = cache.add()
        for _ in range(100):
            cache.grow(row, 3)
            cache.shrink(row, 2)
        return row

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            assert sorted(pool.map(work, range(4))) == [0, 1, 2, 3]
    finally:
        sys.setswitchinterval(interval)
    assert (cache.seq_lens.tolist(), cache.free_pages) == ([100] * 4, 400)
    assert len(set(cache.block_table[:, :100].flatten().tolist()) - {-1}) == 400


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.usefixtures("one_thread")
def test_a_fork_in_the_middle_of_another_thread_s_change():
    cache, entered, forking = busy_cache(), threading.Event(), threading.Event()
    expected = busy_cache()
    expected.grow(0, 8)

    def upload(values, original=cache._upload):
        entered.set()
        forking.wait()
        return original(values)

    cache._upload = upload
    os.register_at_fork(before=forking.set)  # runs before the hooks that were registered earlier
    thread = threading.Thread(target=cache.grow, args=(0, 8))
    thread.start()
    entered.wait()
    if (child := os.fork()) == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)  # ends a child that hangs
            os._exit(int(outlook(cache) != outlook(expected)))
        finally:
            os._exit(2)
    thread.join()
    assert os.waitpid(child, 0)[1] == 0


def test_a_copy_goes_its_own_way():
    cache = busy_cache()
    assert outlook(copy.deepcopy(cache)) == outlook(cache) == outlook(busy_cache())


@pytest.mark.gpu
def test_changes_on_different_streams_keep_their_order():
    cache, slow, fast = new_cache(device="cuda"), torch.cuda.Stream(), torch.cuda.Stream()
    for stream in (slow, fast):  # so that the changes below load no kernel and allocate nothing, which can wait
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            cache.free(cache.add(9))
    row = cache.add(9)
    torch.cuda.synchronize()
    with torch.cuda.stream(slow):
        torch.cuda._sleep(10**8)
        cache.free(row)
    with torch.cuda.stream(fast):
        assert cache.add(5) == row
    torch.cuda.synchronize()
    assert (cache.seq_lens.tolist(), (cache.block_table >= 0).sum().item()) == ([5, 0, 0], 2)
    assert state(copy.deepcopy(cache)) == state(cache)


def test_slots():
    with torch.inference_mode():
        cache = new_cache()
    cache.add(2), cache.add(4)
    cache.grow([0, 1], [3, 1])
    assert cache.block_table[:2, :2].tolist() == [[0, 2], [1, 3]]
    assert cache.slots(torch.arange(-1, 7), 0).tolist() == [-1, 0, 1, 2, 3, 8, -1, -1]
    assert cache.slots(cache.seq_lens[:, None] - 1).tolist() == [[8], [12], [-1]]
    packed = torch.tensor([3, 4, 0, 0, 0, 2**40]), torch.tensor([1, 1, 0, -1, 3, 0])
    assert cache.slots(*packed).tolist() == [7, 12, 0, -1, -1, -1]


def decode(cache, qkv):
    """One token for every row, through layer 1. `qkv` is [rows, 1, 12 heads, D]."""
    q, k, v = qkv.split([8, 2, 2], 2)
    headlong.store_kv(k, v, cache.k[1], cache.v[1], cache.slots(cache.seq_lens[:, None] - 1))
    return headlong.paged_attention(q, cache.k[1], cache.v[1], cache.seq_lens, cache.block_table, return_lse=True)


def test_fp8_scales_are_dynamic_unless_one_a_head_is_asked_for():
    for pool in (*(cache := new_cache(dtype=E4M3)).k, *cache.v):
        assert (pool.dynamic, pool.scale.shape, pool.scale.dtype) == (True, (*pool.data.shape[:3], 1), torch.float32)
    for pool in (*(cache := new_cache(dtype=E4M3, dynamic_scales=False)).k, *cache.v):
        assert (pool.dynamic, pool.scale.tolist()) == (False, [[1], [1]])
    with pytest.raises(TypeError, match="dynamic_scales has type int"):
        new_cache(dynamic_scales=1)


@pytest.mark.usefixtures("fresh_compiler")
def test_a_step_compiles_once():
    caches = [new_cache(dtype=E4M3) for _ in range(2)]
    compiled = torch.compile(decode, fullgraph=True, backend="aot_eager")
    for number in range(3):
        for cache in caches:
            cache.grow(range(cache.add() + 1))
        qkv = randn(3, 1, 12, 64, seed=number)
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            assert_same_bits(compiled(caches[0], qkv), decode(caches[1], qkv))


@pytest.mark.not_on("interpreter")
@pytest.mark.parametrize(("format", "dynamic"), [(None, True), (E4M3, False), (E4M3, True)], ids=str)
def test_one_step_follows_sequences_that_come_and_go(backend, format, dynamic):
    """On a GPU the step is a graph, captured while the cache is empty."""
    cache = new_cache(dtype=format or backend.dtype, device=backend.device, pages=9, dynamic_scales=dynamic)
    if not dynamic:
        cache.k[1].scale.fill_(0.25)
        cache.v[1].scale.fill_(0.5)
    qkv = torch.zeros(3, 1, 12, 64, dtype=backend.dtype, device=backend.device)
    graph, result = capture(lambda: decode(cache, qkv)) if backend.device == "cuda" else (None, None)

    history = {}
    for number in range(24):
        if number in (9, 15):
            cache.free(oldest := next(iter(history)))
            del history[oldest]
        if number in (0, 3, 10, 11, 16):
            history[cache.add()] = []
        if number == 20:
            cache.shrink(history.keys(), 3)
            history = {row: tokens[:-3] for row, tokens in history.items()}
        cache.grow(history.keys())
        qkv.copy_(randn(*qkv.shape, seed=number))
        if graph is None:
            result = decode(cache, qkv)
        else:
            graph.replay()

        assert not result[0][[row for row in range(3) if row not in history]].any()
        for row, tokens in history.items():
            tokens.append(qkv[row].clone())
            q, k, v = torch.cat(tokens)[None].split([8, 2, 2], 2)
            if format is not None:
                scales = [row_scales(x, format) for x in (k, v)] if dynamic else (0.25, 0.5)
                k, v = ((x.float() / s).to(format).float() * s for x, s in zip((k, v), scales, strict=True))
            assert_matches((result[0][row, None], result[1][row, None]), q[:, -1:], k, v)


@pytest.mark.gpu
def test_changes_never_wait_for_the_device_and_are_refused_in_a_capture():
    cache = new_cache(device="cuda")
    positions = torch.arange(3, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        cache.grow(cache.add(3), 6)
        cache.free(cache.add(5))
        slots = cache.slots(positions, 0)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        positions.neg_()  # so that the graph is not empty
        with pytest.raises(RuntimeError, match="outside the capture"):
            cache.grow(0)
    assert (slots.tolist(), cache.seq_lens.tolist()) == ([0, 1, 2], [9, 0, 0])


def serving_examples():
    text = (Path(__file__).parents[1] / "docs" / "serving.md").read_text(encoding="utf-8")
    return re.findall(r"```python\n(.*?)```", text, re.DOTALL)


@pytest.mark.parametrize(
    ("format", "dynamic"),
    [(E4M3, True), *(pytest.param(format, False, marks=pytest.mark.slow_to_interpret) for format in (None, E4M3))],
    ids=str,
)
def test_the_recipe_in_the_docs_leaves_a_cache_as_if_it_had_seen_only_the_accepted_branch(backend, format, dynamic):
    names = {"torch": torch, "hl": headlong}
    exec(next(code for code in serving_examples() if "def accept" in code).partition("\n\n\n")[0], names)
    tokens = randn(1, 10, 12, 64, dtype=backend.dtype, device=backend.device)
    tokens *= torch.arange(1, 11, device=backend.device)[:, None, None]  # so that their scales differ
    rope, tree = headlong.Rope.build(64, 16, device=backend.device), torch.eye(6, dtype=torch.bool)
    for token, parent in enumerate([0, 0, 1, 2, 2], 1):
        tree[token] |= tree[parent]

    def step(cache, which, **options):
        cache.grow(0, len(which))
        place = cache.k[1], cache.v[1], cache.seq_lens[:1], cache.block_table[:1]
        return headlong.attention_step(*tokens[:, which].split([8, 2, 2], 2), *place, rope=rope, **options)

    caches = [new_cache(dtype=format or backend.dtype, device=backend.device, dynamic_scales=dynamic) for _ in range(2)]
    for cache in caches:
        cache.add()
        step(cache, [0, 1, 2])
    step(caches[0], [3, 4, 5, 6, 7, 8], draft_mask=tree[None].to(backend.device))
    names["accept"](caches[0], 0, 6, torch.tensor([0, 2, 5], device=backend.device))
    step(caches[1], [3, 5, 8])
    assert_same_bits(*(step(cache, [9], return_lse=True) for cache in caches))
    assert caches[0].free_pages == caches[1].free_pages


@pytest.mark.usefixtures("one_thread")
def test_the_loop_in_the_docs():
    loop, graph, *_ = serving_examples()
    names = {}
    exec(loop, names)
    assert names["cache"].seq_lens.tolist() == [0, 90, 0, 0]
    if torch.cuda.is_available():
        exec(graph, names)
        assert names["cache"].seq_lens.tolist() == [0, 110, 0, 0]
    assert names["out"].isfinite().all()
    assert names["out"][1].any()
