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
DEFAULT_ARCHS = ("75", "80", "90", "100", "120")


def switch(name: str) -> bool | None:
    value = os.environ.get(name, "")
    if value not in ("", "0", "1"):
        raise SystemExit(f"{name} must be 0 or 1, got {value!r}")
    return value == "1" if value else None


def find_nvcc() -> str | None:
    if switch("PYMASK_BUILD_CUDA") is False:
        return None
    home = os.environ.get("CUDA_HOME")
    candidates = [os.environ.get("CUDACXX"), home and f"{home}/bin/nvcc", "nvcc", "/usr/local/cuda/bin/nvcc"]
    nvcc = next(filter(None, map(shutil.which, filter(None, candidates))), None)
    if nvcc is None and switch("PYMASK_BUILD_CUDA"):
        raise SystemExit("PYMASK_BUILD_CUDA=1, but nvcc was not found. Put it on PATH or set CUDA_HOME.")
    return nvcc


def cuda_archs(nvcc: str) -> list[str]:
    requested = os.environ.get("TORCH_CUDA_ARCH_LIST", "").replace(";", " ").split()
    if not requested:
        known = subprocess.check_output([nvcc, "--list-gpu-code"], text=True).split()
        numbers = [number for number in DEFAULT_ARCHS if f"sm_{number}" in known]
        return [f"sm_{number}" for number in numbers] + [f"compute_{numbers[-1]}"]
    archs = []
    for entry in requested:
        match = re.fullmatch(r"(\d+)\.(\d[af]?)(\+PTX)?", entry)
        if not match:
            raise SystemExit(f"TORCH_CUDA_ARCH_LIST takes entries such as 8.0 or 9.0+PTX, got {entry!r}")
        archs.append(f"sm_{match[1]}{match[2]}")
        if match[3]:
            archs.append(f"compute_{match[1]}{match[2]}")
    return archs


class CMakeBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        import pybind11

        nvcc = find_nvcc()
        options = {
            "CMAKE_BUILD_TYPE": "Release",
            "CMAKE_LIBRARY_OUTPUT_DIRECTORY": Path(self.get_ext_fullpath(ext.name)).resolve().parent,
            "Python_EXECUTABLE": sys.executable,
            "pybind11_DIR": pybind11.get_cmake_dir(),
            "PYMASK_WERROR": bool(switch("PYMASK_WERROR")),
            "PYMASK_CUDA_ARCHS": ";".join(cuda_archs(nvcc)) if nvcc else "",
            # An isolated build's ninja is gone by the next build, so it must not be cached.
            "CMAKE_MAKE_PROGRAM": shutil.which("ninja") or "ninja",
        }
        if nvcc:
            options["CMAKE_CUDA_COMPILER"] = nvcc
        defines = [f"-D{name}={value}" for name, value in options.items()]
        subprocess.check_call(["cmake", "-S", ROOT, "-B", self.build_temp, "-GNinja", *defines])
        subprocess.check_call(["cmake", "--build", self.build_temp])


native = switch("PYMASK_BUILD_NATIVE") is not False
setup(
    ext_modules=[Extension("pymask._C", sources=[])] if native else [],
    cmdclass={"build_ext": CMakeBuild},
)
