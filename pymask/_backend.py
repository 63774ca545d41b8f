"""Chooses between the native kernels and the fallback."""

import importlib
import os
import warnings
from typing import TYPE_CHECKING, Any

import torch

from ._checks import describe
from ._tracing import constant_when_compiled
from ._version import __version__

CPU = torch.device("cpu")
_BACKENDS = ("auto", "native", "python")

import_problem = ""
if TYPE_CHECKING:
    from . import _C

    extension = _C
else:
    try:
        extension = importlib.import_module("._C", __package__)
    except ImportError as error:
        extension = None
        import_problem = (
            f"the extension did not import ({error}). Reinstall pymask with a C++17 compiler, "
            "and run from outside its source folder"
        )

_cuda_problems: dict[int, str] = {}
_warned: set[str] = set()


def build_info() -> dict[str, Any]:
    """What this install contains. It does not initialise CUDA."""
    archs = [] if import_problem else extension.cuda_archs.split()
    return {"version": __version__, "native": not import_problem, "cuda": bool(archs), "cuda_archs": archs}


def is_known_to_work(gpu: int) -> bool:
    return _cuda_problems.get(gpu) == ""


def uses_native(backend: object, device: torch.device, aten_only: bool) -> bool:
    if not isinstance(backend, str):
        raise TypeError(f"backend must be one of {_BACKENDS}, got {describe(backend)}")
    name = "backend"
    if backend == "auto":
        if aten_only:
            return False
        name, backend = "PYMASK_BACKEND", os.environ.get("PYMASK_BACKEND") or "auto"
    if backend not in _BACKENDS:
        raise ValueError(f"{name} must be one of {_BACKENDS}, got {backend!r}")
    if backend == "python":
        return False
    if device == CPU and not import_problem:
        return True
    problem = _problem(device.type, device.index, backend == "auto")
    if problem and backend == "native":
        raise RuntimeError(f"pymask has no native kernels for {device}: {problem}")
    return not problem


@constant_when_compiled
def _problem(device_type: str, index: int, warn: bool) -> str:
    if device_type not in ("cpu", "cuda", "meta"):
        return "they are written for the CPU and CUDA"
    problem = import_problem
    if not problem and device_type == "cuda":
        if index not in _cuda_problems:
            _cuda_problems[index] = extension.cuda_problem(index)
        problem = _cuda_problems[index]
    if problem and warn and problem not in _warned:
        _warned.add(problem)
        warnings.warn(
            f"pymask is using its slower Python fallback on {device_type}: {problem}. "
            "Set PYMASK_BACKEND=python to choose the fallback without this warning.",
            RuntimeWarning,
            stacklevel=2,
        )
    return problem
