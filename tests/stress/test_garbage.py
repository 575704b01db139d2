"""Random garbage in every index tensor, tree and dynamic scale.

Run it under memcheck too, with PYTORCH_NO_CUDA_MEMORY_CACHING=1. In every other round the caches lie between guards,
which show an out-of-range write with no sanitizer. In the rest they end where their allocations do, so that memcheck
sees an out-of-range read.
"""

import math
import random
from dataclasses import replace
from itertools import count, islice

import pytest
import torch

import headlong
from headlong._backends.cuda.sm90 import wide_kv
from tests import sparse_oracle
from tests.backends.backward import test_bad_values as test_backward_bad_values
from tests.backends.forward import test_bad_values
from tests.backends.forward.test_drawn_calls import draw_case
from tests.backends.forward.test_fp8_cases import draw_fp8_case
from tests.backends.paged import test_bad_values as test_paged_bad_values
from tests.backends.step import test_bad_values as test_step_bad_values
from tests.backends.step.test_drawn_calls import draw_rotate, draw_step
from tests.gradients import directly, upstream
from tests.inputs import attend
from tests.oracle import assert_gradients_match, assert_paged_matches, assert_same_bits, bits, data_and_scale
from tests.paged_cases import mla
from tests.paged_inputs import E4M3, PagedCase, check_paged, check_store
from tests.rotary_oracle import Tokens
from tests.sparse_cases import V4_CACHE, V32_CACHE
from tests.sparse_inputs import SparseCase, check_latent_store, check_sparse, sparse_gradients
from tests.step_inputs import Memory, check_rotate, check_step, rotation_gradients
from tests.stress.checks import Store
from tests.stress.remote import map_tensors, storage_bytes, viewing

pytestmark = [pytest.mark.usefixtures("unchecked"), pytest.mark.not_on("interpreter"), pytest.mark.slow_to_compile]

ROUNDS = 6
SCRAMBLES = 6  # in a round
GUARD_BYTES = 1 << 16
INDEX_TENSORS = {
    "cu_seqlens_q",
    "cu_seqlens_k",
    "key_start",
    "key_end",
    "q_offset",
    "seq_lens",
    "block_table",
    "positions",
    "indices",
    "counts",
}
CACHES = ("k_cache", "v_cache")

each_packing = pytest.mark.parametrize("packed", [False, True], ids=["dense", "packed"])
each_cache = pytest.mark.parametrize("cache_dtype", [None, E4M3], ids=["16_bits", "e4m3"])


@pytest.fixture
def garbage(draw, request, monkeypatch):
    monkeypatch.setattr(wide_kv, "_MIN_ROWS", 64)  # so that some of these small calls launch that kernel too
    return Garbage(f"{draw} {request.node.name}")


class Garbage(random.Random):
    def cases(self, drawer, wanted):
        """A round's case, and whether it has guards."""
        drawn = (drawer(self.getrandbits(32), few_kernels=True) for _ in count())
        for number, case in enumerate(islice(filter(wanted, drawn), ROUNDS)):
            yield replace(case, indices=["int32", "int64", "strided"][number % 3]), number % 2 == 0

    def outside(self, low, high, dtype):
        """A value that is not from `low` to `high`. In 64 bits, its low half may be."""
        info, near = torch.iinfo(dtype), self.randint(0, 300)
        values = [
            low - 1,
            high + 1,
            low - 1 - near,
            high + 1 + near,
            info.min,
            info.max,
            info.min + near,
            info.max - near,
        ]
        values += [self.randint(info.min, info.max), self.randint(-(2**31), 2**31 - 1), 2**29, 2**30, -(2**30)]
        values += [near + 2**32, near - 2**32, near + 2**31]
        return self.choice([value for value in values if info.min <= value <= info.max and not low <= value <= high])

    def poison(self, arguments, ranges, victims):
        """Copies of the tensors in `ranges`. Each victim's entries in one of them lie outside that one's range."""
        changes = {name: arguments[name].clone() for name in ranges}
        for victim in victims:
            name = self.choice(list(ranges))
            entries = changes[name][victim]
            low, high = ranges[name](victim)
            values = [self.outside(low, high, entries.dtype) for _ in range(entries.numel())]
            entries.copy_(torch.tensor(values).view(entries.shape))
        return changes

    def victims(self, candidates):
        return [one for one in candidates if self.random() < 0.5]

    def scramble(self, arguments):
        """Some index tensors with any values at all: wild, plausible, shuffled or falling."""
        names = [name for name, value in arguments.items() if name in INDEX_TENSORS and torch.is_tensor(value)]
        changes = {}
        for name in self.sample(names, self.randint(1, len(names))):
            tensor, share = arguments[name], self.choice([0, 0.3, 1])
            values = tensor.flatten().tolist()
            top = max((value for value in values if 0 <= value < 2**20), default=0)
            for index in (index for index in range(len(values)) if self.random() < share):
                values[index] = self.choice([self.outside(0, top, tensor.dtype), self.randint(0, top)])
            values = self.choice([values, values, sorted(values, reverse=True), self.sample(values, len(values))])
            changes[name] = tensor.new_tensor(values).view(tensor.shape)
        return changes

    def bytes_like(self, tensor, below=256):
        """Any bits at all: as floats they may be NaN, infinite or subnormal, and as booleans neither true nor false."""
        generator = torch.Generator().manual_seed(self.getrandbits(32))
        memory = torch.randint(below, (tensor.numel() * tensor.itemsize,), generator=generator, dtype=torch.uint8)
        return memory.to(tensor.device).view(tensor.dtype).view(tensor.shape)


def with_guards(arguments):
    """Each cache in the middle of a larger buffer. Caches that share their memory still do."""
    buffers = {}

    def fenced(tensor):
        memory = storage_bytes(tensor)
        if memory.data_ptr() not in buffers:
            buffers[memory.data_ptr()] = torch.nn.functional.pad(memory, (GUARD_BYTES, GUARD_BYTES), value=255)
        return viewing(buffers[memory.data_ptr()], tensor, GUARD_BYTES)

    return arguments | map_tensors(fenced, {name: arguments[name] for name in CACHES})


def rows_of(victims, case, lengths, device):
    """Picks the victims among a tensor's leading dimension: sequences, or packed rows."""
    if not case.packed:
        batch = len(case.lengths) if isinstance(case, PagedCase) else case.batch
        return torch.tensor([b in victims for b in range(batch)], device=device)
    owned = [b in victims for b, length in enumerate(lengths) for _ in range(length)]
    return torch.tensor([False] * case.margins[0] + owned + [False] * case.margins[1], dtype=torch.bool, device=device)


def poison_ranges(garbage, case, backend):
    """The call's good arguments, the changes that poison some sequences, and which those are."""
    offsets = [garbage.randint(-70, 150) for _ in range(case.batch)]
    options = case.options | {"q_offset": offsets, "return_lse": True, "deterministic": True}
    good = replace(case, options=options).build(backend.device, backend.dtype)
    ranges = {
        "key_start": lambda b: (0, 2**63),
        "key_end": lambda b: (0, case.keys[b] if case.packed else case.keys),
        "q_offset": lambda b: (-(2**29), 2**29),
    }
    victims = garbage.victims(range(case.batch))
    return good, garbage.poison(good, ranges, victims), victims


def poison_cache(garbage, case, good):
    """The changes that poison some sequences that have a key to see, and which those are."""
    pages, capacity = data_and_scale(good["k_cache"])[0].shape[:2]
    ranges = {"key_start": lambda b: (0, 2**63)}
    if "block_table" in good:
        capacity *= good["block_table"].shape[1]
        ranges["block_table"] = lambda b: (0, pages - 1)
    # Just past the capacity, a step's first tokens would still have slots. Those are the sequence's own to poison.
    new_tokens = good["q"].shape[-3] if "k" in good else 0
    ranges["seq_lens"] = lambda b: (0, capacity + new_tokens)
    if "positions" in good and not case.packed:
        ranges["positions"] = lambda b: (0, len(good["rope"].cos) - 1)
    seeing = [b for b in sorted(set(case._live_keys()[0].tolist())) if case.options["key_start"][b] < case.lengths[b]]
    victims = garbage.victims(seeing)
    return garbage.poison(good, ranges, victims), victims


def cache_cases(garbage, packed, cache_dtype):
    def drawer(seed, few_kernels):
        case = draw_step(seed, few_kernels)
        return replace(case, cache_dtype=cache_dtype, scales=case.scales if cache_dtype else None)

    return garbage.cases(drawer, lambda case: case.packed == packed and 0 < sum(case.lengths) < 4000)


def tree_cases(garbage, packed):
    """With dynamic scales, and with places for all new tokens."""

    def drawer(seed, few_kernels):
        case = draw_step(seed, few_kernels)
        counts = [min(n, 64) for n in (case.queries if case.packed else [case.queries] * len(case.lengths))]
        return replace(
            case,
            lengths=[length and max(length, n) for length, n in zip(case.lengths, counts, strict=True)],
            queries=counts if case.packed else counts[0],
            options=case.options | {"max_seqlen_q": None},
            cache_dtype=E4M3,
            scales="dynamic",
            tree="random",
        )

    return garbage.cases(drawer, lambda case: case.packed == packed and 0 < sum(case.lengths) < 4000)


def scramble_tree(garbage, good):
    """Garbage in the index tensors and in `draft_mask`, which if packed may be too narrow."""
    mask = good["draft_mask"]
    mask = mask[:, : garbage.randint(1, mask.shape[1])] if mask.dim() == 2 else mask
    return good | garbage.scramble(good) | {"draft_mask": garbage.bytes_like(mask), "return_lse": True}


def all_slots(arguments):
    data = data_and_scale(arguments["k_cache"])[0]
    slot = torch.arange(data.shape[:2].numel(), device=data.device)
    return Tokens(None, None, None, slot // data.shape[1], slot % data.shape[1])


def as_paged(step):
    return PagedCase(**{name: getattr(step, name) for name in PagedCase.__dataclass_fields__} | {"layout": "fused"})


@each_packing
@pytest.mark.parametrize("drawer", [draw_case, draw_fp8_case], ids=["16_bits", "fp8"])
def test_attention(backend, garbage, drawer, packed):
    for case, _ in garbage.cases(drawer, lambda case: case.packed == packed):
        good, changes, victims = poison_ranges(garbage, case, backend)
        clean, before = attend(**good), Memory(good)
        bad = rows_of(victims, case, case.queries, backend.device)
        test_bad_values.assert_only_these_are_nan(bad, attend(**good | changes), clean)
        for _ in range(SCRAMBLES):
            attend(**good | garbage.scramble(good))
        before.assert_unchanged()
        assert_same_bits(attend(**good), clean)


@each_packing
def test_backward(backend, garbage, packed):
    # With no key at all nothing is launched, so nothing reads the garbage and dq is 0.
    for case, _ in garbage.cases(
        draw_case, lambda case: case.packed == packed and (sum(case.keys) if packed else case.keys)
    ):
        good, changes, victims = poison_ranges(garbage, case, backend)
        dout, _ = upstream(good)
        clean, before = directly(good, dout), Memory(good | {"dout": dout})
        bad = [rows_of(victims, case, lengths, backend.device) for lengths in (case.queries, case.keys)]
        poisoned, right = directly(good | changes, dout), clean
        if backend.name == "torch":  # its tiles follow the whole batch's ranges, so the others may round differently
            rows = dict(zip("qkv", (*bad, bad[1]), strict=True))
            right = {name: poisoned[name].index_put((rows[name],), clean[name][rows[name]]) for name in rows}
            assert_gradients_match(right, dout, **good)
        test_backward_bad_values.assert_only_these_are_poisoned(*bad, poisoned, right)
        for _ in range(SCRAMBLES):
            directly(good | garbage.scramble(good), dout, deterministic=garbage.random() < 0.5)
        before.assert_unchanged()
        assert_same_bits(directly(good, dout), clean)


@each_packing
@each_cache
def test_paged_attention(backend, garbage, cache_dtype, packed):
    for step, guarded in cache_cases(garbage, packed, cache_dtype):
        case = as_paged(step)
        good = case.build(backend.device, backend.dtype)
        good = with_guards(good) if guarded else good
        before, (changes, victims) = Memory(good), poison_cache(garbage, case, good)
        for _ in range(SCRAMBLES):
            bound = {"max_seqlen_q": garbage.choice([None, 1, 2, 9])} if packed else {}
            headlong.paged_attention(**good | garbage.scramble(good), **bound, return_lse=True)
        test_paged_bad_values.assert_poisons(rows_of(victims, case, case.queries, backend.device), good, changes)
        before.assert_unchanged()


@each_packing
@each_cache
def test_attention_step(backend, garbage, cache_dtype, packed):
    for case, guarded in cache_cases(garbage, packed, cache_dtype):
        good = case.build(backend.device, backend.dtype) | {"sinks": None}  # `assert_poisons` takes none
        good = with_guards(good) if guarded else good
        changes, victims = poison_cache(garbage, case, good)
        test_step_bad_values.assert_poisons(victims, good, changes)

        before = Memory(good)
        for _ in range(SCRAMBLES):
            bound = {"max_seqlen_q": garbage.choice([None, 1, 2, 9])} if packed else {}
            headlong.attention_step(**good | garbage.scramble(good), **bound, return_lse=True)
        before.assert_unchanged(all_slots(good))


@each_packing
def test_trees_and_dynamic_scales_in_paged_attention(backend, garbage, packed):
    for step, guarded in tree_cases(garbage, packed):
        case = as_paged(step)
        good = case.build(backend.device, backend.dtype)
        good = with_guards(good) if guarded else good
        before = Memory(good)
        for _ in range(SCRAMBLES):
            caches = {name: replace(good[name], scale=garbage.bytes_like(good[name].scale)) for name in CACHES}
            headlong.paged_attention(**scramble_tree(garbage, good | caches))
        clean = check_paged(**(good := good | {"draft_mask": garbage.bytes_like(good["draft_mask"], below=2)}))
        before.assert_unchanged()

        # Garbage in one sequence's scales harms no other.
        victims = garbage.victims(range(len(case.lengths)))
        sequence, key = (x.to(backend.device) for x in case._live_keys())
        size = good["k_cache"].data.shape[1]
        page = good["block_table"][sequence, key // size] if "block_table" in good else sequence
        hit = torch.isin(sequence, sequence.new_tensor(victims))
        slots, caches = (page[hit], key[hit] % size), {}
        for name in CACHES:
            caches[name] = replace(good[name], scale=good[name].scale.clone())
            bits(caches[name].scale)[slots] = bits(garbage.bytes_like(good[name].scale))[slots]
        out, lse = headlong.paged_attention(**good | caches, return_lse=True)
        bad = rows_of(victims, case, case.queries, backend.device)
        out[bad], lse.mT[bad] = clean[0][bad], clean[1].mT[bad]
        assert_paged_matches((out, lse), **good)


@each_packing
def test_trees_and_dynamic_scales_in_attention_step(backend, garbage, packed):
    for case, guarded in tree_cases(garbage, packed):
        good = case.build(backend.device, backend.dtype) | {"sinks": None}
        good = with_guards(good) if guarded else good
        good["draft_mask"] = garbage.bytes_like(good["draft_mask"], below=2)
        check_step(**good)
        changes, victims = poison_cache(garbage, case, good)
        test_step_bad_values.assert_poisons(victims, good, changes)

        before = Memory(good)
        for _ in range(SCRAMBLES):
            headlong.attention_step(**scramble_tree(garbage, good))
        before.assert_unchanged(all_slots(good))


@pytest.mark.parametrize(
    ("cache_dtype", "scales"), [(None, None), (E4M3, None), (E4M3, "dynamic")], ids=["16_bits", "e4m3", "dynamic"]
)
def test_store_kv(backend, garbage, cache_dtype, scales):
    for number in range(3 * ROUNDS):
        case = Store(
            garbage.getrandbits(32),
            (garbage.randint(1, 70), 2),
            dtype=backend.dtype,
            cache_dtype=cache_dtype or backend.dtype,
            scales=scales,
            page_size=garbage.choice([1, 3, 16]),
            pool=garbage.choice(["token_major", "head_major", "padded", "unlike" if scales else "odd_rows"]),
            wide_slots=number % 3 == 0,
        )
        good = map_tensors(lambda tensor: viewing(storage_bytes(tensor).to(backend.device), tensor), case.build())
        good = with_guards(good) if number % 2 else good
        room = math.prod(data_and_scale(good["k_cache"])[0].shape[:2])
        victims = garbage.victims(range(len(good["slots"])))
        arguments = good | garbage.poison(good, {"slots": lambda _, room=room: (0, room - 1)}, victims)
        before, slots = Memory(arguments), arguments["slots"].long()
        check_store(**arguments)
        slots = slots[(slots >= 0) & (slots < room)]
        before.assert_unchanged(Tokens(None, None, None, slots // case.page_size, slots % case.page_size))


@pytest.mark.only_on("gpu")
@each_packing
@each_cache
def test_mla(backend, garbage, cache_dtype, packed):
    for number in range(ROUNDS):
        lengths = [garbage.choice([garbage.randint(1, 200), garbage.randint(1, 1500)]) for _ in range(4)]
        queries = [garbage.choice([0, 1, 2, 12]) for _ in lengths] if packed else garbage.randint(1, 3)
        fields = {"page_size": garbage.choice([1, 16, 64]), "indices": ["int32", "int64", "strided"][number % 3]}
        case = mla(
            "garbage",
            lengths,
            queries,
            {"key_start": [0] * 4},
            [16, 128][number % 2],
            cache_dtype=cache_dtype,
            **fields,
        )
        good = case.build(backend.device, backend.dtype)
        good = with_guards(good) if number < ROUNDS // 2 else good
        before, (changes, victims) = Memory(good), poison_cache(garbage, case, good)
        for _ in range(SCRAMBLES):
            headlong.paged_attention(**good | garbage.scramble(good), return_lse=True)
        test_paged_bad_values.assert_poisons(rows_of(victims, case, case.queries, backend.device), good, changes)
        before.assert_unchanged()


def sparse_calls(garbage, backend, **fields):
    """A round's good arguments, the changes that make some queries bad, and which those are."""
    on_gpu = backend.device == "cuda"
    for number in range(ROUNDS if on_gpu else 1):
        queries, entries = garbage.randint(1, 9), garbage.randint(1, 900 if on_gpu else 9)
        counts, indices = (
            [garbage.randint(1, entries) for _ in range(queries)],
            ["int32", "int64", "strided"][number % 3],
        )
        heads = garbage.choice([16, 128]) if on_gpu else 1, 1
        case = SparseCase(
            "garbage", queries, entries, rows=2 * entries + 9, heads=heads, counts=counts, indices=indices, **fields
        )
        good = case.build(backend.device, backend.dtype)
        slots, victims = good["k"].data.shape[:-2].numel(), garbage.victims(range(queries))
        changes = {name: good[name].clone() for name in ("indices", "counts")}
        for victim in victims:
            if garbage.random() < 0.3:
                changes["counts"][victim] = garbage.outside(0, entries, good["counts"].dtype)
            else:
                entry = garbage.outside(-(2**63), slots - 1, good["indices"].dtype)
                changes["indices"][victim, garbage.randrange(counts[victim])] = entry
        yield good, changes, victims


@pytest.mark.parametrize(
    "fields",
    [{}, {"cache_dtype": E4M3, "page_size": 16}, V32_CACHE, V4_CACHE, {"dims": (320, 320), "pool": "token_major"}],
    ids=["16_bits", "e4m3", "v32", "v4", "apart"],
)
def test_sparse_attention(backend, garbage, fields):
    for good, changes, victims in sparse_calls(garbage, backend, **fields):
        clean, rows = check_sparse(**good), storage_bytes(good["k"].data).clone()
        out, lse = headlong.sparse_attention(**good | changes, return_lse=True)
        assert out[victims].isnan().all()
        assert lse[:, victims].isnan().all()
        out[victims], lse[:, victims] = clean[0][victims], clean[1][:, victims]
        sparse_oracle.assert_matches((out, lse), **good)
        for _ in range(SCRAMBLES):
            headlong.sparse_attention(**good | garbage.scramble(good), return_lse=True)
        assert torch.equal(storage_bytes(good["k"].data), rows)
        assert_same_bits(headlong.sparse_attention(**good, return_lse=True), clean)


@pytest.mark.parametrize("deterministic", [False, True])
def test_sparse_backward(backend, garbage, deterministic):
    for good, changes, victims in sparse_calls(garbage, backend, options={"deterministic": deterministic}):
        for _ in range(SCRAMBLES):
            sparse_gradients(good | garbage.scramble(good), poisoned=False)
        found, dout, _ = sparse_gradients(good | changes)
        assert found["q"][victims].isnan().all()
        found["q"][victims] = good["counts"][victims] = 0
        sparse_oracle.assert_gradients_match(found, dout, **good)


@pytest.mark.parametrize("size", [656, 584])
def test_store_kv_to_a_latent_cache(backend, garbage, size):
    for number in range(ROUNDS):
        shape, dims = (garbage.randint(1, 20), 1), (576 if size == 656 else 512, 1)
        page_size = garbage.choice([1, 3, 16])
        case = Store(garbage.getrandbits(32), shape, dims, page_size=page_size, wide_slots=number % 3 == 0, latent=size)
        good = map_tensors(lambda tensor: viewing(storage_bytes(tensor).to(backend.device), tensor), case.build())
        good = with_guards(good) if number % 2 else good
        data = good["k_cache"].data
        ranges = {"slots": lambda _, data=data: (0, data.shape[:2].numel() - 1)}
        slots = garbage.poison(good, ranges, garbage.victims(range(shape[0])))["slots"]
        check_latent_store(good["k"], good["k_cache"], slots)
        data.fill_(255)
        assert (storage_bytes(data) == 255).all()


def test_qk_norm_rope(backend, garbage):
    for case, _ in garbage.cases(draw_rotate, lambda case: case.positions == "token"):
        good = case.build(backend.device, backend.dtype)
        victims = garbage.victims(range(case.tokens[0]))
        last = len(good["rope"].cos) - 1
        changes = garbage.poison(good, {"positions": lambda _, last=last: (0, last)}, victims)
        douts, before = check_rotate(**good), Memory(good)
        clean, poisoned = (rotation_gradients(arguments, douts) for arguments in (good, good | changes))
        assert all(out[victims].isnan().all() for out in poisoned[0])
        others = [index for index in range(case.tokens[0]) if index not in victims]
        assert_same_bits(*([x[others] for x in (*result, *gradients[:2])] for result, gradients in (poisoned, clean)))
        before.assert_unchanged()
