"""Lets pymask's CPU kernels stand in for its CUDA kernels, which tests/simulator covers.

The extension links a CUDA runtime of its own, which the mock cannot replace.
"""

import functools

import torch
from torch.utils._pytree import tree_leaves

from . import CAPABILITY, graphs, state
from .memory import on_host

# What a usual call of each launches.
LAUNCHES = {
    "dense": 1,
    "tile_states": 2,
    "row_runs": 2,
    "block_lists": 1,
    "tree_ranks": 1,
    "first_indices": 1,
    "run_starts": 1,
}


def install(extension):
    for name in LAUNCHES:
        setattr(extension, name, functools.partial(_run, name, getattr(extension, name)))
    extension.cuda_problem = lambda device: ""
    extension.cuda_archs = f"sm_{CAPABILITY}"


def _run(name, kernel, *arguments):
    # The kernel itself refuses tensors on different devices.
    if not all(each.is_cuda for each in tree_leaves(arguments) if torch.is_tensor(each)):
        return kernel(*arguments)
    state.launches += LAUNCHES[name]
    if not (state.is_dry and arguments[0].is_floating_point()):
        graphs.launch(lambda: kernel(*on_host(arguments)))
