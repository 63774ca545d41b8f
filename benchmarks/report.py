"""Prints Markdown tables whose figures sum up several runs, and remembers the targets that were missed."""

import math
import statistics
from collections.abc import Callable
from typing import NamedTuple

import torch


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


class Report:
    """A suite's runs give the same rows and goals in the same order. The last run prints them."""

    def __init__(self, device: torch.device, has_targets: bool = True, shrink: int = 1) -> None:
        self.device, self.shrink = device, shrink
        self.missed: list[str] = []
        self._has_targets = has_targets
        self._results: list[tuple[str, ...]] = []
        self._runs: list[list[float]] = []
        self._is_last = True

    def run(self, suite: Callable[["Report"], None], runs: int) -> None:
        self._runs = []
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

    def row(self, *cells: object) -> None:
        shown = [
            cell.show(statistics.median(self._record(cell.value))) if isinstance(cell, Figure) else str(cell)
            for cell in cells
        ]
        if self._is_last:
            print("|", " | ".join(shown), "|", flush=True)

    def goal(
        self, work: str, ratio: float, *, least: float = 0, most: float = math.inf, on: str = "cpu"
    ) -> None:
        """A ratio, with a target if it has one and this is the kind of device that it was set for."""
        ratios = self._record(ratio)
        if not self._is_last:
            return
        median, target = statistics.median(ratios), ""
        if self._has_targets and self.device.type == on and (least or most < math.inf):
            target = f"≥ {least:g}x" if least else f"≤ {most:g}x"
            if not least <= median <= most:
                self.missed.append(work)
                target += f" **missed** at {median:.3f}x"
        spread = f"{two_figures(min(ratios))} to {two_figures(max(ratios))}" if len(ratios) > 1 else ""
        self._results.append((work, f"{two_figures(median)}x", spread, target))

    def summary(self) -> None:
        self.table("Work", "Median", "Range", "Target")
        for result in self._results:
            self.row(*result)
        self._results.clear()
