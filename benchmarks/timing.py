"""Timing, peak memory and report tables, on any device."""

import math
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import torch

Work = Callable[[], object]


def _elapsed(work: Work, calls: int, device: torch.device) -> float:
    if device.type == "cuda":
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda.synchronize(device)
        start.record()
        for _ in range(calls):
            work()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3 / calls
    began = time.perf_counter()
    for _ in range(calls):
        work()
    return (time.perf_counter() - began) / calls


def seconds(device: torch.device, *contenders: Work, rounds: int = 5) -> list[float]:
    """The median time of a call of each. They take turns, in runs of about 20 ms after a warm-up."""
    calls = []
    for work in contenders:
        work()
        calls.append(max(1, round(0.02 / _elapsed(work, 1, device))))
    runs: list[list[float]] = [[] for _ in contenders]
    for _ in range(rounds):
        for work, count, times in zip(contenders, calls, runs, strict=True):
            # A virtual machine is slow to hand back memory that lay free during another's turn.
            if not times or times[-1] < 1:
                work()
            times.append(_elapsed(work, count, device))
    return [statistics.median(times) for times in runs]


def replayed(device: torch.device, work: Work) -> Work:
    """On a GPU, a graph of the work, so that Python's time to launch it does not hide the kernel's."""
    if device.type != "cuda":
        return work
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return graph.replay


def peak_bytes(device: torch.device, work: Work) -> int:
    """How far memory rose during one call. On the CPU, call this in a fresh process."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before

    def resident(field: str) -> int:
        return 1024 * int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0])

    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = resident("VmRSS")
    work()
    return resident("VmHWM") - before


def in_fresh_process(function: Callable[..., float], *arguments: object) -> float:
    """Freed memory that the allocator still holds would hide part of a peak."""
    module = function.__module__
    code = f"import {module}; print({module}.{function.__name__}(*{arguments!r}))"
    return float(subprocess.check_output([sys.executable, "-c", code], text=True).split()[-1])


def geometric_mean(values: Iterable[float]) -> float:
    return math.exp(statistics.mean(map(math.log, values)))


def duration(value: float) -> str:
    return (
        f"{value * 1e6:.3g} µs"
        if value < 9.99e-4
        else f"{value * 1e3:.3g} ms"
        if value < 0.999
        else f"{value:.3g} s"
    )


class Report:
    """Prints Markdown, and remembers the targets that were missed."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.missed: list[str] = []
        self._results: list[tuple[str, ...]] = []

    def table(self, *headings: str) -> None:
        print()
        self.row(*headings)
        self.row(*["---"] * len(headings))

    def row(self, *cells: object) -> None:
        print("|", " | ".join(map(str, cells)), "|", flush=True)

    def goal(
        self, work: str, ratio: float, *, least: float = 0, most: float = math.inf, on: str = "cpu"
    ) -> None:
        """A ratio, with a target if this is the kind of device that it was set for."""
        target = (f"≥ {least:g}x" if least else f"≤ {most:g}x") if self.device.type == on else ""
        if target and not least <= ratio <= most:
            self.missed.append(work)
            target += " **missed**"
        self._results.append((work, f"{ratio:.2f}x", target))

    def summary(self) -> None:
        self.table("Work", "Measured", "Target")
        for result in self._results:
            self.row(*result)
        self._results.clear()
