"""Loads the compiled kernels, and says whether they serve a call."""

import importlib
import os
import warnings
from typing import TYPE_CHECKING, Any

import torch

from .._compat import constant_when_compiled, is_in_bad_fork
from .._core.checks import describe
from .._core.geometry import CPU
from .._core.tracing import ATEN_ONLY, Mode
from .._version import __version__

_BACKENDS = ("auto", "native", "python")

import_problem = ""
if TYPE_CHECKING:
    from .. import _C

    kernels = _C
else:
    try:
        kernels = importlib.import_module("pymask._C")
    except ImportError as error:
        kernels = None
        import_problem = (
            f"the extension did not import ({error}). Reinstall pymask with a C++17 compiler, "
            "and run from outside its source folder"
        )

# Only success is remembered, since a failure such as a full GPU may pass.
_working_gpus: set[int] = set()
_warned: set[str] = set()


def build_info() -> dict[str, Any]:
    """What this install contains. It does not initialise CUDA.

    Returns:
        A dict of `version`, `native` (whether the kernels loaded), `cuda` (whether CUDA kernels were
        compiled in) and `cuda_archs` (for which GPUs).
    """
    archs = [] if import_problem else kernels.cuda_archs.split()
    return {"version": __version__, "native": not import_problem, "cuda": bool(archs), "cuda_archs": archs}


def uses_native(backend: object, device: torch.device, mode: Mode) -> bool:
    if not isinstance(backend, str):
        raise TypeError(f"backend must be one of {_BACKENDS}, got {describe(backend)}")
    name = "backend"
    if backend == "auto":
        if mode is ATEN_ONLY:
            return False
        name, backend = "PYMASK_BACKEND", os.environ.get("PYMASK_BACKEND") or "auto"
    if backend not in _BACKENDS:
        raise ValueError(f"{name} must be one of {_BACKENDS}, got {backend!r}")
    if backend == "python":
        return False
    if device == CPU and not import_problem:
        return True
    problem = _problem(device.type, device.index, warn=backend == "auto")
    if problem and backend == "native":
        raise RuntimeError(f"pymask has no native kernels for {device}: {problem}")
    return not problem


@constant_when_compiled
def _problem(device_type: str, index: int, warn: bool) -> str:
    if device_type not in ("cpu", "cuda", "meta"):
        return "they are written for the CPU and CUDA"
    problem = import_problem
    if not problem and device_type == "cuda" and index not in _working_gpus:
        problem = _gpu_problem(index)
        if not problem:
            _working_gpus.add(index)
    if problem and warn and problem not in _warned:
        _warned.add(problem)
        warnings.warn(
            f"pymask is using its slower Python fallback on {device_type}: {problem}. "
            "Set PYMASK_BACKEND=python to choose the fallback without this warning.",
            RuntimeWarning,
            stacklevel=2,
        )
    return problem


def _gpu_problem(index: int) -> str:
    if torch.version.hip is not None:
        return "this torch is built for ROCm, and the kernels are written for NVIDIA GPUs"
    if is_in_bad_fork():
        return (
            "this process was forked after CUDA had started, so it cannot use a GPU. "
            'Build the mask on the CPU, or start workers with the "spawn" method'
        )
    return kernels.cuda_problem(index)
