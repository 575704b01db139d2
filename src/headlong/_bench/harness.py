"""The steps that rows share: try each candidate, check it, and time those that pass."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import torch

from headlong._bench.candidates import Bound, Unavailable
from headlong._bench.reference import WrongOutput
from headlong._bench.results import Result, Results
from headlong._bench.timing import Burst, GraphBurst, cpu_burst, interleave, synchronize


class Check(Protocol):
    def check(self, out: Any, precision: torch.dtype | None, /) -> float:
        """Return the error of a candidate's output, unless that raises `WrongOutput`."""


class DeviceLost(Exception):
    """A candidate left the GPU unusable, so nothing more can be measured."""


@contextmanager
def recording_failure(results: Results, name: str, device: torch.device) -> Iterator[None]:
    """Whatever goes wrong with one candidate becomes its result, and the others carry on."""
    try:
        yield
    except Unavailable as error:
        results[name] = Result("unavailable", note=str(error))
    except WrongOutput as error:
        results[name] = Result("wrong", note=str(error))
    except Exception as error:
        results[name] = Result("failed", note=f"{type(error).__name__}: {error}")
        try:
            synchronize(device)
        except RuntimeError:
            raise DeviceLost(f"{name} left the GPU unusable: {error}") from error


def burst_of(bound: Bound, device: torch.device, rest: float) -> Burst:
    """Return the burst of a call that has run once already."""

    def on_cpu() -> float:
        with bound.context():
            return cpu_burst(bound.call)

    with bound.context():
        return GraphBurst(bound.call, bound.period, rest) if device.type == "cuda" else on_cpu


def checked_burst(bound: Bound, reference: Check, device: torch.device, rest: float) -> tuple[Result, Burst]:
    with bound.context():
        error = reference.check(bound.output(bound.call()), bound.precision)
    burst = burst_of(bound, device, rest)
    if isinstance(burst, GraphBurst):
        # The replay is what is timed, so it is checked too, and must overwrite every value.
        out: Any = bound.output(burst.result)
        for tensor in out if isinstance(out, tuple) else (out,):
            tensor.fill_(math.nan)
        burst.replay()
        error = max(error, reference.check(out, bound.precision))
    return Result("ok", error=error, note=bound.note), burst


def time_candidates(
    names: Sequence[str],
    prepare: Callable[[str], tuple[Result, Burst]],
    device: torch.device,
    rounds: int,
    convert: Callable[[float], float],
) -> Results:
    """Time the candidates that `prepare` finds right. `convert` turns seconds a call into the table's unit."""
    results: Results = {}
    bursts: dict[str, Burst] = {}
    for name in names:
        with recording_failure(results, name, device):
            results[name], bursts[name] = prepare(name)
    for name, samples in interleave(bursts, rounds).items():
        results[name].samples = [convert(seconds) for seconds in samples]
    return results
