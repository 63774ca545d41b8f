"""Builds pymask._C with CMake and ninja. docs/building.md lists the environment variables."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
DEFAULT_ARCHS = (75, 80, 90, 100, 120)
# The kernels need cudaLaunchKernelEx and __grid_constant__ parameters.
OLDEST_NVCC, OLDEST_ARCH = (11, 8), 70


def switch(name: str) -> bool | None:
    value = os.environ.get(name, "")
    if value not in ("", "0", "1"):
        raise SystemExit(f"{name} must be 0 or 1, got {value!r}")
    return value == "1" if value else None


class CudaUnusable(Exception):
    """Why the CUDA kernels cannot be compiled, and what to do about it."""


def find_nvcc() -> str | None:
    home = os.environ.get("CUDA_HOME")
    candidates = [os.environ.get("CUDACXX"), home and f"{home}/bin/nvcc", "nvcc", "/usr/local/cuda/bin/nvcc"]
    return next(filter(None, map(shutil.which, filter(None, candidates))), None)


def check_version(nvcc: str) -> None:
    answer = subprocess.run([nvcc, "--version"], capture_output=True, text=True)
    release = re.search(r"release (\d+)\.(\d+)", answer.stdout)
    advice = "Set CUDA_HOME to a CUDA toolkit of version {}.{} or later".format(*OLDEST_NVCC)
    if not release:
        raise CudaUnusable(f"{nvcc} --version gave {answer.stdout + answer.stderr!r}. {advice}")
    if (int(release[1]), int(release[2])) < OLDEST_NVCC:
        raise CudaUnusable(f"{nvcc} is {release[0]}, which is too old. {advice}")


def compiles_for(nvcc: str, arch: str) -> bool:
    # --list-gpu-code leaves out variants such as sm_90a.
    command = [nvcc, f"-arch=sm_{arch}", "--dryrun", "-c", "-x", "cu", os.devnull]
    return subprocess.run(command, capture_output=True).returncode == 0


def cuda_archs(nvcc: str) -> list[str]:
    listed = subprocess.check_output([nvcc, "--list-gpu-code"], text=True)
    known = sorted(number for number in map(int, re.findall(r"sm_(\d+)", listed)) if number >= OLDEST_ARCH)
    requested = os.environ.get("TORCH_CUDA_ARCH_LIST", "").replace(";", " ").split()
    if not requested:
        numbers = [number for number in DEFAULT_ARCHS if number in known]
        return [f"sm_{number}" for number in numbers] + [f"compute_{numbers[-1]}"]
    archs, unsupported = [], []
    for entry in requested:
        match = re.fullmatch(r"(\d+)\.(\d)([af]?)(\+PTX)?", entry)
        arch = "".join(match.group(1, 2, 3)) if match else ""
        if match and int(match[1] + match[2]) in known and compiles_for(nvcc, arch):
            archs += [f"sm_{arch}", *[f"compute_{arch}"] * bool(match[4])]
        else:
            unsupported.append(entry)
    if unsupported:
        choices = ", ".join(f"{number // 10}.{number % 10}" for number in known)
        raise CudaUnusable(
            f"TORCH_CUDA_ARCH_LIST holds {', '.join(unsupported)}, which pymask cannot build with {nvcc}. "
            f"Unset it, or choose from {choices}, each with or without +PTX"
        )
    return archs


def cuda_options() -> dict[str, str]:
    required, cpu_only = switch("PYMASK_BUILD_CUDA"), {"PYMASK_CUDA_ARCHS": ""}
    nvcc = None if required is False else find_nvcc()
    if nvcc is None and not required:
        return cpu_only
    try:
        if nvcc is None:
            raise CudaUnusable("nvcc was not found. Put it on PATH or set CUDA_HOME")
        check_version(nvcc)
        return {"PYMASK_CUDA_ARCHS": ";".join(cuda_archs(nvcc)), "CMAKE_CUDA_COMPILER": nvcc}
    except CudaUnusable as problem:
        if required:
            raise SystemExit(f"PYMASK_BUILD_CUDA=1, but {problem}.") from None
        print(f"warning: building pymask without CUDA kernels, because {problem}.", file=sys.stderr)
        return cpu_only


class CMakeBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        import pybind11

        options = {
            "CMAKE_BUILD_TYPE": "Release",
            "CMAKE_LIBRARY_OUTPUT_DIRECTORY": Path(self.get_ext_fullpath(ext.name)).resolve().parent,
            "Python_EXECUTABLE": sys.executable,
            "pybind11_DIR": pybind11.get_cmake_dir(),
            "PYMASK_WERROR": bool(switch("PYMASK_WERROR")),
            **cuda_options(),
            # An isolated build's ninja is gone by the next build, so it must not be cached.
            "CMAKE_MAKE_PROGRAM": shutil.which("ninja") or "ninja",
        }
        defines = [f"-D{name}={value}" for name, value in options.items()]
        subprocess.check_call(["cmake", "-S", ROOT, "-B", self.build_temp, "-GNinja", *defines])
        subprocess.check_call(["cmake", "--build", self.build_temp])


native = switch("PYMASK_BUILD_NATIVE") is not False
setup(
    ext_modules=[Extension("pymask._C", sources=[])] if native else [],
    cmdclass={"build_ext": CMakeBuild},
)
