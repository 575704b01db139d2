"""The `overhead` suite: what a call costs beside its kernel."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from functools import partial

import torch

from headlong._bench import new_shapes
from headlong._bench.backward import FORWARDS, bind_backward
from headlong._bench.candidates import CANDIDATES, OURS, Unavailable, find
from headlong._bench.problems import Problem, draw_dout
from headlong._bench.reference import GradientReference, Reference, WrongOutput
from headlong._bench.results import Result, Results, Settings, Table
from headlong._bench.timing import (
    HOST_BURST_CALLS,
    Burst,
    host_burst,
    microseconds,
    recording_failure,
    synchronize,
    time_candidates,
)

# The kernel is over sooner than the host can launch the next.
EAGER_CALL = Problem((128,), 8, 8, 128)
CPU_EAGER_CALL = Problem((4,), 2, 2, 16)
SHORT_PROMPT = Problem((512,), 32, 8, 128)
FIRST_CALL = Problem((1024,), 32, 8, 128)
CPU_FIRST_CALL = Problem((128,), 8, 2, 64)
MEMORY = Problem((16384,), 32, 8, 128)

# Host bursts are short and the host is noisy, so they get more rounds.
HOST_ROUNDS_FACTOR = 8


def tables(settings: Settings) -> list[Table]:
    ours = settings.backends
    eager = {"eager-call": partial(_eager_call, EAGER_CALL if settings.on_gpu else CPU_EAGER_CALL, settings)}
    prompt, peers = (SHORT_PROMPT, ("cudnn", "fa2")) if settings.on_gpu else (CPU_EAGER_CALL, ("sdpa",))
    training = {
        "autograd-forward": partial(_eager_call, prompt, settings, trains=True),
        "autograd-backward": partial(_eager_backward, prompt, settings),
    }
    first = _FirstCalls(FIRST_CALL if settings.on_gpu else CPU_FIRST_CALL, settings)
    first_rows = {"first-call-cold": first.cold, "first-call-cached": first.cached}
    memory = {f"memory-{MEMORY.name}": partial(_memory, MEMORY, settings)}
    return [
        Table("host", "Host time of an eager call", "µs", eager, (*ours, "sdpa")),
        Table("autograd", "One short prompt under eager autograd", "µs", training, (*ours, *peers)),
        new_shapes.table(settings),
        Table("first-call", "First call in a process", "ms", first_rows, ours, compare=False),
        Table("memory", "Memory beyond inputs and output", "% of them", memory, ours, compare=False),
    ]


def _eager_call(problem: Problem, settings: Settings, names: Sequence[str], trains: bool = False) -> Results:
    inputs = problem.draw(settings.device, settings.dtype)
    reference = Reference(problem, inputs)
    inputs = inputs._replace(**{name: getattr(inputs, name).detach().requires_grad_(trains) for name in "qkv"})

    def prepare(name: str) -> tuple[Result, Burst]:
        bound = find(CANDIDATES, name)(problem, inputs)

        def burst() -> float:
            with bound.context():
                return host_burst(bound.call, settings.device)

        with bound.context():
            return Result("ok", error=reference.check(bound.output(bound.call()).detach()), note=bound.note), burst

    return time_candidates(names, prepare, settings.device, settings.rounds * HOST_ROUNDS_FACTOR, microseconds)


def _eager_backward(problem: Problem, settings: Settings, names: Sequence[str]) -> Results:
    """Time `torch.autograd.grad` on a kept graph, up to the end of the last kernel.

    As in a training loop, autograd hands each pass to the device's thread, and that is in the time.
    """
    device, inputs = settings.device, problem.draw(settings.device, settings.dtype)
    dout = draw_dout(inputs.q, inputs.v.shape[-1])
    reference = GradientReference(problem, inputs=inputs, dout=dout)

    def prepare(name: str) -> tuple[Result, Burst]:
        bound = bind_backward(find(FORWARDS, name), problem, inputs, dout)

        def burst() -> float:
            with bound.context(), torch.autograd.set_multithreading_enabled(True):
                seconds, queued = host_burst(bound.call, device), time.perf_counter()
                synchronize(device)
                return seconds + (time.perf_counter() - queued) / HOST_BURST_CALLS

        with bound.context():
            return Result("ok", error=reference.check(bound.call())), burst

    return time_candidates(names, prepare, device, settings.rounds * HOST_ROUNDS_FACTOR, microseconds)


def _memory(problem: Problem, settings: Settings, names: Sequence[str]) -> Results:
    if not settings.on_gpu:
        return {name: Result("unavailable", note="PyTorch counts memory only on a GPU") for name in names}
    inputs = problem.draw(settings.device, settings.dtype)
    reference = Reference(problem, inputs)

    def measure(name: str) -> Result:
        bound = find(CANDIDATES, name)(problem, inputs)
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        with bound.context():
            out = bound.output(bound.call())
        extra = torch.cuda.max_memory_allocated() - before - out.nbytes
        needed = inputs.q.nbytes + inputs.k.nbytes + inputs.v.nbytes + out.nbytes
        return Result("ok", [100 * extra / needed], reference.check(out), f"{extra} bytes")

    results: Results = {}
    for name in names:
        with recording_failure(results, name, settings.device):
            results[name] = measure(name)
    return results


class _FirstCalls:
    """Two fresh processes a back end share one new cache folder: the first fills it, and the second reads it."""

    def __init__(self, problem: Problem, settings: Settings) -> None:
        self._problem, self._settings = problem, settings
        self._cold: Results = {}
        self._cached: Results = {}

    def cold(self, names: Sequence[str]) -> Results:
        self._measure(names)
        return self._cold

    def cached(self, names: Sequence[str]) -> Results:
        self._measure(names)
        return self._cached

    def _measure(self, names: Sequence[str]) -> None:
        for name in names:
            if name in self._cold:
                continue
            with tempfile.TemporaryDirectory(prefix="headlong-bench-") as folder:
                for results in (self._cold, self._cached):
                    with recording_failure(results, name, self._settings.device):
                        results[name] = self._run_process(name, folder)

    def _run_process(self, name: str, folder: str) -> Result:
        problem, device, dtype = self._problem, self._settings.device, self._settings.dtype
        if name not in OURS:
            raise Unavailable("first calls are measured only for Headlong's back ends")
        CANDIDATES[name](problem, problem.draw(device, dtype))  # raises if the back end declines
        environment = {
            **os.environ,
            "HEADLONG_CACHE_DIR": os.path.join(folder, "headlong"),
            "TRITON_CACHE_DIR": os.path.join(folder, "triton"),
            "CUDA_CACHE_DISABLE": "1",  # the driver and NVRTC keep a cache of their own
            "PYTHONPATH": os.pathsep.join(sys.path),
        }
        request = json.dumps([name, str(device), str(dtype).removeprefix("torch."), problem])
        command = [sys.executable, "-m", "headlong._bench.first_call", request]
        process = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace")
        if process.returncode:
            last_line = process.stderr.strip().rpartition("\n")[2]
            raise RuntimeError(f"the process ended with status {process.returncode}: {last_line}")
        answer = json.loads(process.stdout.splitlines()[-1])
        if "wrong" in answer:
            raise WrongOutput(answer["wrong"])
        return Result("ok", [answer["seconds"] * 1e3], answer["error"])
