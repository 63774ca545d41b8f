"""CUDA graphs as recordings of the CPU's work. Unlike a real capture, this one also runs the work."""

import contextlib

import torch

from . import state

_capturing = []


def launch(work):
    """Runs `work`, and records it for the graph that is being captured, if any."""
    if _capturing:
        _capturing[0].steps.append(work)
    return work()


class Graph:
    def __init__(self):
        self.steps = []

    def replay(self):
        state.launches += 1
        with torch.no_grad():
            for work in self.steps:
                work()


@contextlib.contextmanager
def capture(graph, **options):
    _capturing.append(graph)
    state.is_capturing = True
    try:
        yield
    finally:
        state.is_capturing = False
        _capturing.pop()


def install(torch):
    torch.cuda.CUDAGraph, torch.cuda.graph = Graph, capture
    torch.cuda.graphs._cuda_isCurrentStreamCapturing = lambda: bool(_capturing)
