"""What a suite is made of, and what it finds."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Literal, NamedTuple

import torch

from headlong._bench.candidates import ALL_OURS, DETERMINISTIC, OURS, QUANTIZE
from headlong._bench.problems import Inputs

BASE = "-base"  # after the name of one of ours: the same back end, on the call that a row is compared with
FLOOR = "floor"  # only reads the bytes
BEST = "best"  # in a ratio: each row's fastest peer


def _is_ours(name: str) -> bool:
    return name.removesuffix(BASE).removesuffix(DETERMINISTIC).removesuffix(QUANTIZE) in ALL_OURS


# By length, what gives the q, k and v of a model's layers, unless it raises `Unavailable`.
Activations = Mapping[int, Callable[[], Sequence[Inputs]]]


class Settings(NamedTuple):
    device: torch.device
    dtype: torch.dtype
    rounds: int
    activations: Activations = MappingProxyType({})

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def backends(self) -> tuple[str, ...]:
        """Headlong's back ends for this device."""
        return ("cuda", "triton") if self.on_gpu else ("torch",)

    @property
    def throughput_unit(self) -> tuple[str, float]:
        """Its name, and the operations a second that it stands for."""
        return ("TFLOP/s", 1e12) if self.on_gpu else ("GFLOP/s", 1e9)


@dataclass
class Result:
    """One candidate on one row. Only an "ok" result has samples."""

    status: Literal["ok", "unavailable", "failed", "wrong"]
    samples: Sequence[float] = ()  # in the table's unit
    error: float | None = None  # of the worst sampled row
    note: str | None = None

    @property
    def value(self) -> float | None:
        return statistics.median(self.samples) if self.samples else None


Results = dict[str, Result]  # by candidate


class Table(NamedTuple):
    """Rows in one unit. A suite is a function from settings to a list of these."""

    name: str
    title: str
    unit: str
    rows: Mapping[str, Callable[[Sequence[str]], Results]]  # each measures the candidates that it is given
    candidates: Sequence[str]  # unless the user names others
    compare: bool = True  # whether ratios between candidates mean anything
    subtract: bool = False  # whether to show differences too
    speedups: bool = False  # whether ratios divide the other's time by ours, so that higher is better


class Ratio(NamedTuple):
    """One of ours divided by a peer or by a variant of itself, or the reverse, on the rows where both have a value."""

    ours: str
    peer: str
    rows: dict[str, float]

    @property
    def geometric_mean(self) -> float:
        return statistics.geometric_mean(self.rows.values())


class Measured(NamedTuple):
    suite: str
    table: Table
    rows: dict[str, Results]

    @property
    def candidates(self) -> list[str]:
        """Those that were available for some row."""
        names = dict.fromkeys(name for results in self.rows.values() for name in results)
        return [name for name in names if any(row[name].status != "unavailable" for row in self.rows.values())]

    @property
    def faulty(self) -> bool:
        """Whether one of ours gave a wrong result or raised an error."""
        return any(
            _is_ours(name) and result.status in ("wrong", "failed")
            for results in self.rows.values()
            for name, result in results.items()
        )

    def ratios(self) -> list[Ratio]:
        names = self.candidates if self.table.compare else []
        pairs: list[tuple[str, str]] = [
            (ours, peer)
            for ours in names
            if ours in ALL_OURS
            for peer in names
            if peer in (ours + BASE, ours + DETERMINISTIC) or not _is_ours(peer)
        ]
        pairs += [(ours + QUANTIZE, ours + BASE) for ours in OURS if {ours + QUANTIZE, ours + BASE} <= {*names}]
        ratios = [Ratio(ours, peer, self._divide(ours, peer)) for ours, peer in pairs]
        for ours in ALL_OURS if self.table.speedups else ():
            found = [
                each.rows for each in ratios if each.ours == ours and each.peer != FLOOR and not _is_ours(each.peer)
            ]
            if len(found) > 1:
                speedups = {row: [rows[row] for rows in found if row in rows] for row in self.rows}
                ratios.append(Ratio(ours, BEST, {row: min(each) for row, each in speedups.items() if each}))
        return [ratio for ratio in ratios if ratio.rows]

    def name(self, ratio: Ratio) -> str:
        return f"{ratio.peer}/{ratio.ours}" if self.table.speedups else f"{ratio.ours}/{ratio.peer}"

    def differences(self) -> dict[str, dict[str, float]]:
        """Subtract the pairs that have ratios. The result is by their names and then by row, in the table's unit."""
        return {
            f"{ours} - {peer}": {
                row: statistics.median(self.rows[row][ours].samples) - statistics.median(self.rows[row][peer].samples)
                for row in rows
            }
            for ours, peer, rows in (self.ratios() if self.table.subtract else ())
        }

    def _divide(self, ours: str, peer: str) -> dict[str, float]:
        first, second = (peer, ours) if self.table.speedups else (ours, peer)
        values = {row: (results[first].value, results[second].value) for row, results in self.rows.items()}
        return {row: above / below for row, (above, below) in values.items() if above and below}
