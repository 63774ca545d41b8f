"""What setup.py asks of CMake, given stand-ins for nvcc."""

import runpy
import subprocess
from pathlib import Path

import pytest
import setuptools

pytestmark = pytest.mark.toolchain

NVCC = """#!/bin/sh
case "$1" in
  --version) echo "{version}" ;;
  --list-gpu-code) echo sm_60 sm_70 sm_75 sm_80 sm_90 ;;
  -arch=sm_[6789]0 | -arch=sm_75 | -arch=sm_90a) ;;
  *) exit 1 ;;
esac
"""


@pytest.fixture
def build(tmp_path, monkeypatch):
    """Runs build_ext as far as CMake, and returns the GPUs that it would compile for."""

    def run(version="release 11.8, V11.8.89", archs="", required=""):
        nvcc, commands, arguments = tmp_path / "nvcc", [], {}
        nvcc.write_text(NVCC.format(version=version))
        nvcc.chmod(0o755)
        monkeypatch.setenv("CUDACXX", str(nvcc))
        monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", archs)
        monkeypatch.setenv("PYMASK_BUILD_CUDA", required)
        monkeypatch.setattr(subprocess, "check_call", commands.append)
        monkeypatch.setattr(setuptools, "setup", arguments.update)
        runpy.run_path(str(Path(__file__).parents[1] / "setup.py"))
        command = arguments["cmdclass"]["build_ext"](setuptools.Distribution(arguments))
        command.ensure_finalized()
        command.build_extension(*arguments["ext_modules"])
        defines = dict(part[2:].split("=") for part in map(str, commands[0]) if part.startswith("-D"))
        assert defines.get("CMAKE_CUDA_COMPILER") == (str(nvcc) if defines["PYMASK_CUDA_ARCHS"] else None)
        return defines["PYMASK_CUDA_ARCHS"]

    return run


@pytest.mark.parametrize(
    ("settings", "archs"),
    [
        ({}, "sm_75;sm_80;sm_90;compute_90"),
        ({"version": "release 12.0, V12.0.76", "archs": "7.0 8.0+PTX;9.0a"}, "sm_70;sm_80;compute_80;sm_90a"),
        ({"version": "release 10.1, V10.1.243", "required": "0"}, ""),
    ],
)
def test_a_usable_setting_builds_without_a_word(build, capsys, settings, archs):
    assert build(**settings) == archs
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"version": "release 11.7, V11.7.99"}, "release 11.7, which is too old. Set CUDA_HOME"),
        ({"version": "release 9.10, V9.10.1"}, "11.8 or later"),
        ({"version": "cannot execute"}, "--version gave 'cannot execute"),
        ({"archs": "6.0;8.0;12.0+PTX"}, "holds 6.0, 12.0+PTX, which"),
        ({"archs": "8.0a"}, "holds 8.0a, which"),
        ({"archs": "Hopper"}, "choose from 7.0, 7.5, 8.0, 9.0,"),
    ],
)
def test_an_unusable_setting_builds_for_the_cpu_unless_cuda_is_required(build, capsys, settings, message):
    assert build(**settings) == ""
    warning = capsys.readouterr().err
    assert "without CUDA kernels" in warning
    assert message in warning
    with pytest.raises(SystemExit, match="PYMASK_BUILD_CUDA=1, but") as refusal:
        build(**settings, required="1")
    assert message in str(refusal.value)
