"""Prints Markdown tables whose figures sum up several runs, and remembers the targets that were missed."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch

COMPARISON = "Work", "Rival", "pymask", "The rival", "Gain", "Range"


def markdown_row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def two_figures(value: float) -> str:
    rounded = float(f"{value:.2g}")
    return f"{rounded:.0f}" if rounded >= 10 else f"{rounded:#.2g}"


def _time(value: float) -> str:
    unit, scale = ("µs", 1e6) if value < 9.95e-4 else ("ms", 1e3) if value < 0.995 else ("s", 1)
    return f"{two_figures(value * scale)} {unit}"


class Figure(NamedTuple):
    value: float
    show: Callable[[float], str]


def duration(value: float) -> Figure:
    return Figure(value, _time)


def size(count: float) -> Figure:
    return Figure(count / 2**20, lambda value: f"{two_figures(value)} MiB")


def factor(value: float) -> Figure:
    return Figure(value, lambda value: f"{two_figures(value)}x")


def percent(share: float) -> Figure:
    return Figure(100 * share, lambda value: f"{two_figures(value)}%")


def _spread(ratios: list[float]) -> str:
    return f"{two_figures(min(ratios))} to {two_figures(max(ratios))}" if len(ratios) > 1 else ""


class Report:
    """A suite's runs give the same rows and goals in the same order. The last run prints them."""

    def __init__(self, device: torch.device, shrink: int = 1) -> None:
        self.device, self.shrink = device, shrink
        self.missed: list[str] = []
        self.comparisons: dict[str, list[tuple[str, ...]]] = defaultdict(list)  # by suite
        self._suite = ""
        self._results: list[tuple[str, ...]] = []
        self._runs: list[list[float]] = []
        self._is_last = True

    def run(self, suite: Callable[["Report"], None], runs: int) -> None:
        self._runs, self._suite = [], suite.__name__
        for run in range(runs):
            self._runs.append([])
            self._is_last = run == runs - 1
            suite(self)

    def _record(self, value: float) -> list[float]:
        """This figure in every run so far."""
        self._runs[-1].append(value)
        return [run[len(self._runs[-1]) - 1] for run in self._runs]

    def table(self, *headings: str) -> None:
        if self._is_last:
            print()
        self.row(*headings)
        self.row(*["---"] * len(headings))

    def _shown(self, cell: object) -> str:
        return (
            cell.show(statistics.median(self._record(cell.value))) if isinstance(cell, Figure) else str(cell)
        )

    def row(self, *cells: object) -> None:
        line = markdown_row(map(self._shown, cells))
        if self._is_last:
            print(line, flush=True)

    def compare(
        self, work: str, rival: str, own: float, theirs: float, unit: Callable[[float], Figure] = duration
    ) -> None:
        """Keeps a row for the performance page."""
        figures, gains = [self._shown(unit(each)) for each in (own, theirs)], self._record(theirs / own)
        gain = f"{two_figures(statistics.median(gains))}x"
        if float(gain[:-1]) < 0.95:
            gains = [1 / each for each in gains]
            gain = f"**{two_figures(statistics.median(gains))}x worse**"
        if self._is_last:
            self.comparisons[self._suite].append((work, rival, *figures, gain, _spread(gains)))

    def goal(
        self, work: str, ratio: float, *, least: float = -math.inf, most: float = math.inf, on: str = "cpu"
    ) -> None:
        """A ratio, with a target if it has one and this is the kind of device that it was set for."""
        ratios = self._record(ratio)
        if not self._is_last:
            return
        median, target = statistics.median(ratios), ""
        if self.device.type == on and (least, most) != (-math.inf, math.inf):
            target = f"≥ {least:.3g}x" if most == math.inf else f"≤ {most:g}x"
            if not least <= median <= most:
                self.missed.append(work)
                target += f" **missed** at {median:.3f}x"
        self._results.append((work, f"{two_figures(median)}x", _spread(ratios), target))

    def summary(self) -> None:
        self.table("Work", "Median", "Range", "Target")
        for result in self._results:
            self.row(*result)
        self._results.clear()
