"""What the driver is asked to launch, with a CPU that poses as a Hopper GPU and a driver that only takes notes."""

import ctypes
import struct
from collections import Counter, defaultdict
from functools import partial
from typing import NamedTuple

import pytest
import torch

import headlong
from headlong._backends.cuda import registry
from headlong._backends.cuda.jit import counters, driver, program, structs
from headlong._backends.targets import TARGETS
from headlong._ops import launch_cache
from tests.inputs import randn

PRIMARY, GREEN, ELSEWHERE = 0x1000, 0x2000, 0x3000  # contexts; the last is on another device
COUNTERS = 0x7000_0000
OUT_OF_MEMORY = 2


class Launch(NamedTuple):
    context: int
    stream: int
    grid: tuple[int, ...]
    words: tuple[int, ...]  # of the kernel's arguments
    attributes: int


class Driver:
    def __init__(self):
        self.contexts, self.stream, self.status, self.launches = [PRIMARY], 0, 0, []
        self.capture, self.destructors = None, []  # the capture's number; what to call as each graph is destroyed
        self.asked, self.full = Counter(), set()  # by the function's name; those that find no memory
        self.sizes, self.loading = [0], 0  # of each function's arguments, and of those of the one compiled last

    def __getattr__(self, name):
        answers = {
            "cuCtxGetCurrent": lambda: self.contexts[-1],
            "cuCtxPopCurrent_v2": self.contexts.pop,
            "cuCtxGetDevice": lambda: int(self.contexts[-1] == ELSEWHERE),
            "cuDevicePrimaryCtxRetain": lambda: PRIMARY,
            "cuMemAlloc_v2": lambda: COUNTERS + (self.asked[name] - 1) * 2**20,
        }

        def call(*arguments):
            self.asked[name] += 1
            if name in self.full:
                return OUT_OF_MEMORY
            if name == "cuStreamGetCaptureInfo_v2" and self.capture is not None:
                for answer, value in zip(arguments[1:4], (1, self.capture, 0x9000), strict=True):
                    answer._obj.value = value
            elif name == "cuUserObjectCreate":
                self.destructors.append(partial(arguments[2], arguments[1]))
            elif name == "cuModuleGetFunction":
                arguments[0]._obj.value = len(self.sizes)
                self.sizes.append(self.loading)
            elif name in answers:
                arguments[0]._obj.value = answers[name]()
            elif name == "cuCtxPushCurrent_v2":
                self.contexts.append(arguments[0].value)
            elif name == "cuLaunchKernelEx":
                return self.launch(*arguments[:3])
            return 0

        return call

    def launch(self, configuration, function, parameters):
        *grid, stream, _, attributes = struct.unpack_from("7IPPI", configuration)
        arguments = ctypes.string_at(parameters._obj, self.sizes[function.value])
        words = struct.unpack_from(f"{len(arguments) // 8}Q", arguments)
        self.launches.append(Launch(self.contexts[-1], stream, tuple(grid), words, attributes))
        return self.status


@pytest.fixture
def noted(monkeypatch):
    fake, start, scratch = Driver(), program.Program.__init__, torch.empty(2**23, dtype=torch.uint8)
    for module in (driver, program, counters):
        monkeypatch.setattr(module, "library", lambda: fake)
    monkeypatch.setattr(
        program.compiler, "cubin", lambda source, _: setattr(fake, "loading", structs.arguments_of(source).size)
    )
    for name in ("encode", "move"):
        monkeypatch.setattr(
            program, name, lambda field, _, address: ctypes.memmove(field, struct.pack("Q", address), 8)
        )
    monkeypatch.setattr(counters, "_owned", {})
    monkeypatch.setattr(counters, "_graphs", {})
    monkeypatch.setattr(counters, "_spare", defaultdict(list))
    monkeypatch.setattr(registry, "_gpu", lambda device: TARGETS["sm_90"])
    monkeypatch.setattr(program.Program, "__init__", lambda self, device: start(self, torch.device("cpu", 0)))
    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    monkeypatch.setattr(program, "current_stream", lambda device: fake.stream)
    monkeypatch.setattr(program, "allocator", lambda device: lambda *layout: scratch)
    monkeypatch.setattr("headlong._backends.cuda.jit.compiler.evident_fault", lambda: None)
    for module in ("launch_cache", "values"):
        monkeypatch.setattr(f"headlong._ops.{module}.checks_wanted", lambda tensor: False)

    def forget():
        launch_cache.clear()
        for memory in (program.loaded, driver._retained_context, driver._device_of_current):
            memory.cache_clear()

    forget()
    with headlong.use_backend("cuda"):
        yield fake
    forget()


def half(*shape):
    return randn(*shape, dtype=torch.float16)


def cached(**others):
    return {"k_cache": half(2, 600, 2, 64), "v_cache": half(2, 600, 2, 64)} | others


def queried(**others):
    return cached(q=half(2, 1, 4, 64), seq_lens=torch.tensor([9, 600]), **others)


@pytest.mark.parametrize(("name", "pdl"), [("sm_80", 0), ("sm_89", 0), ("sm_90", 1), ("sm_120", 1)])
def test_only_a_kernel_that_waits_for_the_one_before_may_start_early(noted, monkeypatch, name, pdl):
    monkeypatch.setattr(registry, "_gpu", lambda device: TARGETS[name])
    headlong.paged_attention(**queried())
    assert [launch.attributes for launch in noted.launches] == [pdl]


CALLS = {
    "attention": (headlong.attention, lambda: {name: half(1, 9, 2, 64) for name in "qkv"} | {"return_lse": True}),
    "paged": (headlong.paged_attention, queried),
    "paged-out": (headlong.paged_attention, lambda: queried(out=half(2, 1, 4, 64), return_lse=True)),
    "step": (headlong.attention_step, lambda: queried(k=half(2, 1, 2, 64), v=half(2, 1, 2, 64))),
    "store": (headlong.store_kv, lambda: cached(k=half(3, 2, 64), v=half(3, 2, 64), slots=torch.arange(3))),
    "merge": (
        headlong.merge_states,
        lambda: {"outs": [half(3, 2, 64) for _ in range(2)], "lses": [randn(2, 3) for _ in range(2)]},
    ),
}


def in_words(launch, tensors):
    """With the address of each of `tensors` named by its place among them."""
    names = {tensor.data_ptr(): f"tensor {place}" for place, tensor in enumerate(tensors)}
    return launch._replace(words=tuple(names.get(word, word) for word in launch.words))


@pytest.mark.parametrize("name", CALLS)
def test_a_repeat_launches_what_the_first_call_did_on_its_own_tensors(noted, name, monkeypatch):
    function, build = CALLS[name]
    seen, alive = [], []
    for _ in range(2):
        arguments = build()
        results = function(**arguments)
        leaves = torch.utils._pytree.tree_leaves((arguments, results))
        alive.append(tensors := [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)])
        launch = in_words(noted.launches.pop(), tensors)
        seen.append((launch, [(tensor.shape, tensor.stride(), tensor.dtype, tensor._version) for tensor in tensors]))
        monkeypatch.setattr(program.Program, "add", None)  # which only the first call may need
    assert seen[0] == seen[1]
    assert "tensor 0" in seen[0][0].words
    assert not noted.launches


def test_layers_that_take_turns_each_get_their_own_arguments(noted):
    offsets = torch.tensor([0, 9], dtype=torch.int32)
    layers = [{name: half(9, 2, 64) for name in ("q", "k", "v", "out")} for _ in range(3)]
    for _ in range(2):
        for layer in layers:
            headlong.varlen_attention(**layer, cu_seqlens_q=offsets)
    assert noted.launches[:3] == noted.launches[3:]
    assert all(layer["k"].data_ptr() in each.words for layer, each in zip(layers, noted.launches[3:], strict=True))


@pytest.mark.parametrize("name", ["paged-out", "step", "store"])
def test_each_repeat_marks_what_it_writes(noted, name):
    function, build = CALLS[name]
    arguments = build()
    for _ in range(3):
        function(**arguments)
    written = {"out"} if "out" in arguments else {"k_cache", "v_cache"}
    assert {name for name, value in arguments.items() if getattr(value, "_version", 0) >= 3} == written


def counters_of(launch):
    (address,) = (word for word in launch.words if COUNTERS <= word < COUNTERS + 2**24)
    return address


def test_a_launch_goes_to_the_current_stream_in_a_context_of_its_device(noted):
    arguments, owners = queried(out=half(2, 1, 4, 64)), {}
    for stream in (0, 0x5000, 0):
        for current, expected in ((PRIMARY, PRIMARY), (GREEN, GREEN), (ELSEWHERE, PRIMARY), (None, PRIMARY)):
            noted.contexts[:], noted.stream = [current], stream
            headlong.paged_attention(**arguments)
            launch = noted.launches.pop()
            assert (launch.context, launch.stream, noted.contexts) == (expected, stream, [current])
            assert owners.setdefault(counters_of(launch), (expected, stream)) == (expected, stream)
    assert len(owners) == 4


@pytest.mark.parametrize("current", [PRIMARY, None])
def test_a_failed_launch_raises_and_leaves_the_context_as_it_was(noted, current):
    noted.contexts[:], noted.status = [current], 700
    with pytest.raises(RuntimeError, match=r"the CUDA driver failed .*\(700\)"):
        headlong.paged_attention(**queried())
    assert noted.contexts == [current]


def test_a_graphs_counters_are_its_own_until_it_is_destroyed(noted):
    arguments, noted.stream, alive = queried(), 0x5000, set()
    for number in range(200):
        noted.capture = number
        for _ in range(2):
            headlong.paged_attention(**arguments)
        (address,) = {counters_of(noted.launches.pop()) for _ in range(2)}
        assert address not in alive
        (destroy,), noted.destructors = noted.destructors, []
        alive.add(address) if number % 10 == 0 else destroy()
    assert noted.asked["cuMemAlloc_v2"] == 1


@pytest.mark.parametrize("function", ["cuMemAlloc_v2", "cuModuleLoadData", "cuModuleGetFunction", "cuStreamCreate"])
def test_memory_that_pytorch_caches_is_asked_back(noted, function, monkeypatch):
    noted.full.add(function)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(torch.cuda, "empty_cache", noted.full.clear)
    headlong.paged_attention(**queried())
    assert counters_of(noted.launches.pop())
    assert noted.asked[function] == 2


def test_with_no_room_for_counters_pytorch_gives_them(noted, monkeypatch):
    noted.full.add("cuMemAlloc_v2")
    arguments, zeros = queried(), torch.zeros(counters.COUNTERS, dtype=torch.int32)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    monkeypatch.setattr(torch, "zeros", lambda *sizes, **named: zeros)
    headlong.paged_attention(**arguments)
    assert zeros[counters.DECODE_START :].data_ptr() in noted.launches.pop().words


def test_a_real_shortage_is_pytorchs_error(noted, monkeypatch):
    noted.full.add("cuModuleLoadData")
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    with pytest.raises(torch.OutOfMemoryError):
        headlong.paged_attention(**queried())
    assert (noted.launches, noted.contexts) == ([], [PRIMARY])
