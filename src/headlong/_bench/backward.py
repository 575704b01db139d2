"""The `backward` suite: throughput of the backward pass, with all its helper kernels."""

from collections.abc import Sequence
from functools import partial

import torch

from headlong._bench import forward
from headlong._bench.backward_candidates import FORWARDS, bind_backward, explain_backward
from headlong._bench.candidates import DETERMINISTIC, Bound, find
from headlong._bench.gradient_reference import GradientReference
from headlong._bench.problems import Problem
from headlong._bench.reference import WrongOutput
from headlong._bench.results import Result, Results, Settings, Table
from headlong._bench.timing import REST_SECONDS, Burst, capturable_stream
from headlong._bench.trial import checked_burst, enter, race

OPERATIONS_FACTOR = 2.5  # five products to the forward's two, however many a kernel spends

GPU_PROBLEMS = [problem for problem in forward.GPU_PROBLEMS if problem.causal or problem.lengths == (4096,) * 4]


def tables(settings: Settings) -> list[Table]:
    on_gpu = settings.device.type == "cuda"
    problems = GPU_PROBLEMS if on_gpu else forward.CPU_PROBLEMS
    unit, unit_size = settings.throughput_unit

    def table(name: str, title: str, chosen: Sequence[Problem], peers: Sequence[str]) -> Table:
        rows = {problem.name: partial(_measure, problem, settings, unit_size) for problem in chosen}
        candidates = ("cuda", f"cuda{DETERMINISTIC}", "triton", *peers, "fa3", "fa4") if on_gpu else ("torch", "sdpa")
        return Table(name, title, unit, rows, candidates)

    # Few peers take offsets or a window, so those rows stay out of the first table's means.
    packed = [problem for problem in problems if problem.packed]
    windowed = [problem for problem in problems if problem.window]
    dense = [problem for problem in problems if problem not in packed + windowed]
    return [
        table("backward", "Backward", dense, ("fa2", "cudnn")),
        table("backward-packed", "Backward of packed sequences", packed, ()),
        table("backward-window", "Backward with a window", windowed, ("flex",)),
    ]


def _measure(problem: Problem, settings: Settings, unit_size: float, names: Sequence[str]) -> Results:
    device = settings.device
    with capturable_stream(device):
        inputs = problem.draw(device, settings.dtype)
        dout = torch.empty_like(inputs.q).normal_(generator=torch.Generator(device).manual_seed(1))
        reference = GradientReference(problem, inputs, dout)

        def prepare(name: str) -> tuple[Result, Burst]:
            bind_forward, note = find(FORWARDS, name), explain_backward(name, problem, inputs, dout)
            bound = bind_backward(bind_forward, problem, inputs, dout)._replace(note=note)
            checked = checked_burst(bound, reference, device, REST_SECONDS)
            if name.endswith(DETERMINISTIC):
                _check_repeats(bound)
            return checked

        results, bursts = enter(names, prepare, device)
        work = OPERATIONS_FACTOR * problem.operations() / unit_size
        return race(results, bursts, settings.rounds, lambda seconds: work / seconds)


def _check_repeats(bound: Bound) -> None:
    with bound.context():
        if not all(map(torch.equal, bound.call(), bound.call())):
            raise WrongOutput("two runs gave different gradients")
