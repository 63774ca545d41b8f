"""Timing and peak memory, on any device."""

import ast
import math
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

import torch

Work = Callable[[], object]
Result = TypeVar("Result")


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
    """The median time of a call of each. They take turns of about 20 ms, each after a warm-up call.

    A call that takes over a second is steady enough to be timed once.
    """
    calls, runs = [], []
    for work in contenders:
        work()
        trial = _elapsed(work, 1, device)
        calls.append(0 if trial > 1 else max(1, round(0.02 / trial)))
        runs.append([trial] if trial > 1 else [])
    for _ in range(rounds):
        for work, count, times in zip(contenders, calls, runs, strict=True):
            if count:
                # A virtual machine is slow to hand back memory that lay free during another's turn.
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


def in_fresh_process(function: Callable[..., Result], *arguments: object, **variables: str) -> Result:
    """Calls a function in a new process with these variables set. No freed memory hides a peak there."""
    module = function.__module__
    code = f"import {module}; print({module}.{function.__name__}(*{arguments!r}))"
    printed = subprocess.check_output([sys.executable, "-c", code], text=True, env=os.environ | variables)
    return ast.literal_eval(printed.splitlines()[-1])


def geometric_mean(values: Iterable[float]) -> float:
    return math.exp(statistics.mean(map(math.log, values)))
