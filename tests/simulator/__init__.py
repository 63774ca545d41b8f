"""Builds and loads the extension with its CUDA kernels on the CPU, as source and as nvcc's PTX."""

import ctypes
import functools
import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pybind11
import torch
from filelock import FileLock

from . import ptx

HERE = Path(__file__).parent
# tools/mutate_kernels.py points this at an altered copy.
TREE = Path(os.environ.get("PYMASK_SIMULATED_TREE", HERE.parents[1]))
SANITIZED = os.environ.get("PYMASK_SANITIZED") == "1"
NVCC = shutil.which(os.environ.get("CUDACXX", "nvcc")) or shutil.which("/usr/local/cuda/bin/nvcc")


class Controls(ctypes.Structure):
    """Mirrors controls.h."""

    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in (
            *("seed", "runs_ptx", "multiprocessors", "first_blocks", "last_blocks", "sampled_blocks"),
            *("driver_error", "image_error", "launch_error", "torch_error"),
            *("blocks", "blocks_run", "instructions", "weighted_instructions", "longest_warp"),
            *("vector_stores", "scattered_stores", "loaded_bytes", "loaded_sectors"),
        )
    )


class BuildError(Exception):
    pass


def build(sanitized, target="_C"):
    folder = TREE / "build" / f"simulator-{sys.implementation.cache_tag}{'-sanitized' * sanitized}"
    folder.mkdir(parents=True, exist_ok=True)
    options = {
        "PYMASK_SOURCE": TREE / "csrc",
        "PYMASK_SANITIZE": sanitized,
        "PYMASK_NVCC": NVCC if NVCC and not sanitized else "",
        "PYMASK_WERROR": os.environ.get("PYMASK_WERROR") == "1",
        "Python_EXECUTABLE": sys.executable,
        "pybind11_DIR": pybind11.get_cmake_dir(),
    }
    environment = {
        **os.environ,
        "LD_PRELOAD": "",
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    }
    configure = ["cmake", "-S", HERE, "-B", folder, "-GNinja", *(f"-D{k}={v}" for k, v in options.items())]
    with FileLock(folder / "lock"):
        for command in (configure, ["cmake", "--build", folder, "--target", target]):
            result = subprocess.run(command, env=environment, capture_output=True, text=True)
            if result.returncode:
                raise BuildError(result.stdout + result.stderr)
    return folder / f"_C{sysconfig.get_config_var('EXT_SUFFIX')}"


class OnGpu:
    """A CPU tensor that tells the extension that it is on a GPU."""

    is_cpu, is_cuda = False, True

    def __init__(self, tensor, index):
        self._tensor, self._index = tensor, index

    def get_device(self):
        return self._index

    def __getattr__(self, name):
        return getattr(self._tensor, name)


class Simulator:
    """Stands in for pymask._C, and sends every kernel's tensors to the CUDA code."""

    def __init__(self):
        self._path = path = build(SANITIZED)
        spec = importlib.util.spec_from_file_location("simulated._C", path)
        self.extension = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(self.extension)
        self._library = ctypes.CDLL(str(path))
        self._library.take_events.restype = ctypes.c_char_p
        self.controls = Controls.in_dll(self._library, "controls")
        self.reset()

    def reset(self):
        ctypes.memset(ctypes.byref(self.controls), 0, ctypes.sizeof(Controls))
        self.controls.multiprocessors = 132  # an H100's
        self.device_index = 0
        self.take_events()

    def use_ptx(self):
        """From now until `reset`, launches run nvcc's PTX and are counted."""
        assert self.ptx_kernels
        self.controls.runs_ptx = True

    @functools.cached_property
    def ptx_kernels(self):
        """Each kernel's PTX, by the address of the host's function of the same C++ name."""
        build(SANITIZED, "ptx")
        texts = {}
        for source in (TREE / "csrc/cuda").glob("*.cu"):
            texts |= ptx.entries(self._path.with_name(f"{source.stem}.ptx").read_text())
        names = subprocess.check_output(["c++filt", *texts], text=True).splitlines()
        table = subprocess.check_output(["nm", "--demangle", "--defined-only", self._path], text=True)
        symbols = [line.split(" ", 2) for line in table.splitlines()]
        offsets = {name: int(offset, 16) for offset, _, name in symbols}
        base = ctypes.addressof(self.controls) - offsets["controls"]
        kernels = {
            base + offsets[name]: ptx.Kernel(text)
            for name, text in zip(names, texts.values(), strict=True)
            if name in offsets  # the host compiler drops a kernel that nothing launches
        }
        for address, kernel in kernels.items():
            self.define(address, kernel)
        return kernels

    def define(self, address, kernel):
        kernel.define(self._library, address)

    def take_events(self):
        return self._library.take_events().decode().splitlines()

    def _moved(self, argument):
        if isinstance(argument, list):
            return [self._moved(item) for item in argument]
        on_cpu = isinstance(argument, torch.Tensor) and argument.is_cpu
        return OnGpu(argument, self.device_index) if on_cpu else argument

    def __getattr__(self, name):
        attribute = getattr(self.extension, name)
        if name not in (
            "dense",
            "tile_states",
            "row_runs",
            "block_lists",
            "tree_ranks",
            "first_indices",
            "run_starts",
        ):
            return attribute
        return lambda *arguments: attribute(*map(self._moved, arguments))


load = functools.cache(Simulator)
