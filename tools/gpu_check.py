"""Builds, tests and benchmarks on a real GPU, offline, and writes report.md as it goes.

Correctness decides the exit status. Speed is only reported.
"""

import argparse
import contextlib
import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[1]
STAGE_SECONDS = 470
# For pytest's summary, after an interrupt.
GRACE_SECONDS = 5

# Every test is in exactly one of these stages.
TESTS = {
    "kernels": "not (test_flex_training or attention or hf)",
    "attention": "(attention or hf) and not test_flex_training",
    "flex": "test_flex_training",
}
SANITIZERS = ("memcheck", "racecheck", "synccheck")
SANITIZED_TESTS = [
    *("tests/test_kernels.py", "tests/test_kernel_edges.py"),
    *("-k", "strided_out or wide_mask or block or tree or runs"),
]
BENCHMARKS = ("patterns", "prefill", "decode", "block_masks", "memory", "sparse")
STAGES = (*TESTS, "sanitizers", "speed")


@dataclass
class Step:
    name: str
    command: list[str]
    is_speed: bool = False


def steps_of(stage: str, on_gpu: bool) -> list[Step]:
    if stage == "speed":
        command = [sys.executable, "-m", "benchmarks", "--device", "cuda" if on_gpu else "cpu"]
        return [Step(f"Benchmark {suite}", [*command, suite], is_speed=True) for suite in BENCHMARKS]
    pytest = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
    pytest += ["-p", "tools.print_failures", "-o", "faulthandler_timeout=150"]
    pytest += ["-m", "gpu" if on_gpu else "not (gpu or toolchain or download)"]
    if stage in TESTS:
        has_workers = on_gpu and importlib.util.find_spec("xdist")
        workers = ["-n", str(min(8, os.cpu_count() or 1))] if has_workers else []
        return [Step(f"Tests of {stage}", [*pytest, *workers, "-k", TESTS[stage]])]
    # Inside torch's cached blocks, an overrun would go unseen.
    settings = ["env", "PYMASK_TEST_EXAMPLES=20", "PYTORCH_NO_CUDA_MEMORY_CACHING=1"]
    # torch makes harmless API errors as it starts.
    options = ["--error-exitcode", "1", "--kernel-name", "kns=pymask", "--report-api-errors", "no"]
    return [
        Step(
            f"compute-sanitizer {tool}",
            [*settings, *["compute-sanitizer", "--tool", tool, *options] * on_gpu, *pytest, *SANITIZED_TESTS],
        )
        for tool in SANITIZERS
    ]


def preparations(on_gpu: bool) -> list[Step]:
    # backend="native" raises with the cause: an old driver, or a GPU that the build left out.
    device = "cuda" if on_gpu else "cpu"
    first_mask = f"import pymask; print(pymask.causal().to_dense(3, device={device!r}, backend='native'))"
    return [
        Step("Build", [sys.executable, "setup.py", "-q", "build_ext", "--inplace"]),
        Step("First mask", [sys.executable, "-c", first_mask]),
    ]


def missing(stages: list[str], on_gpu: bool, path: str) -> list[str]:
    """All that the stages need and this machine lacks, so that one try names everything."""
    modules, programs = ["setuptools", "pybind11"], ["cmake", "ninja", "nvcc"]
    modules += ["transformers"] + ["pytest", "hypothesis"] * (stages != ["speed"])
    if on_gpu:
        modules += ["triton"] * bool({"attention", "flex", "speed"} & set(stages))
        programs += ["compute-sanitizer"] * ("sanitizers" in stages)
    lacks = [f"the Python package {name}" for name in modules if not importlib.util.find_spec(name)]
    lacks += [f"{name} on PATH" for name in programs if not shutil.which(name, path=path)]
    if on_gpu and not torch.cuda.is_available():
        lacks.append("a GPU that torch can use" if torch.version.cuda else "a CUDA build of torch")
    return lacks


def environment_for(on_gpu: bool) -> dict[str, str]:
    toolkit = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    capabilities = {torch.cuda.get_device_capability(i) for i in range(torch.cuda.device_count())} or {(9, 0)}
    return {
        **os.environ,
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], f"{toolkit}/bin"]),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
        "PYTHONUNBUFFERED": "1",
        "PYMASK_BUILD_CUDA": "1",
        "PYMASK_REQUIRE_CUDA": str(int(on_gpu)),
        "HF_HUB_OFFLINE": "1",
        # A container's own list often holds GPUs that its nvcc or pymask does not serve.
        "TORCH_CUDA_ARCH_LIST": ";".join(f"{major}.{minor}" for major, minor in capabilities),
    }


class Report:
    """The commands write straight into the file, so it is complete up to any moment."""

    def __init__(self, path: Path, environment: dict[str, str]) -> None:
        self.path, self.environment = path, environment
        self.is_correct = True
        self._verdicts: list[str] = []
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("")

    def write(self, text: str) -> None:
        with self.path.open("a") as file:
            file.write(text)

    def record(self, verdict: str, *, is_fault: bool) -> None:
        print(verdict, flush=True)
        self.write(f"\n{verdict}\n")
        self._verdicts.append(verdict)
        self.is_correct &= not is_fault

    def run(self, step: Step, limit: float) -> None:
        self.write(f"\n## {step.name}\n\n```\n")
        began, start = time.monotonic(), self.path.stat().st_size
        status = self._execute(step.command, limit)
        output = self.path.read_bytes()[start:]
        self.write("\n```\n")
        if status is None:
            verdict = "RAN OUT OF TIME"
        elif step.is_speed and b"**missed**" in output and b"Traceback" not in output:
            verdict = "missed a target"
        else:
            verdict = "FAILED" if status else "passed"
        self.record(
            f"{step.name}: {verdict} ({time.monotonic() - began:.0f} s)",
            is_fault=verdict != "passed" and not step.is_speed,
        )

    def run_all(self, steps: list[Step], deadline: float) -> None:
        for index, step in enumerate(steps):
            self.run(step, (deadline - time.monotonic()) / (len(steps) - index))

    def finish(self) -> int:
        self.write("\n## Summary\n\n" + "".join(f"- {verdict}\n" for verdict in self._verdicts))
        print(self.path)
        return 0 if self.is_correct else 1

    def _execute(self, command: list[str], limit: float) -> int | None:
        with self.path.open("a") as file:
            process = subprocess.Popen(
                command, cwd=ROOT, env=self.environment, stdout=file, stderr=file, start_new_session=True
            )
        try:
            return process.wait(limit)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(GRACE_SECONDS)
            return None
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument(
        "stages", nargs="*", metavar="stage", help=f"any of {', '.join(STAGES)} (default: all)"
    )
    parser.add_argument("--seconds", type=float, default=STAGE_SECONDS, help="the time for each stage")
    parser.add_argument(
        "--rehearse", action="store_true", help="run the steps on the CPU, to test this script"
    )
    arguments = parser.parse_intermixed_args()
    if unknown := set(arguments.stages) - set(STAGES):
        parser.error(f"no such stage: {', '.join(sorted(unknown))}")
    stages, on_gpu = arguments.stages or list(STAGES), not arguments.rehearse
    deadline = time.monotonic() + arguments.seconds
    report = Report(arguments.folder / "report.md", environment_for(on_gpu))
    gpus = [torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())]
    hardware = (", ".join(gpus) or "No GPU") if on_gpu else "CPU rehearsal, no GPU"
    report.write(f"# {hardware}\n\ntorch {torch.__version__}, Python {sys.version.split()[0]}\n")

    for lack in missing(stages, on_gpu, report.environment["PATH"]):
        report.record(f"Missing: {lack}", is_fault=True)
    for step in preparations(on_gpu):
        if report.is_correct:
            report.run_all([step], deadline)
    if report.is_correct:
        for stage in stages:
            report.run_all(steps_of(stage, on_gpu), deadline)
            deadline = time.monotonic() + arguments.seconds
    return report.finish()


if __name__ == "__main__":
    sys.exit(main())
