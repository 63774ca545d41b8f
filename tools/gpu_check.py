"""Builds, tests and benchmarks on a real GPU, offline, and adds to report.md as it goes.

It works on a copy of the sources, so it writes nothing but the report's folder. A step that fails or
crashes decides the exit status. A missed speed target does not.
"""

import argparse
import contextlib
import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[1]
SOURCES = (
    *("pymask", "csrc", "tests", "benchmarks", "examples", "docs", "tools"),
    *("setup.py", "pyproject.toml", "CMakeLists.txt", "README.md", "LICENSE"),
)
# With Python's start and the grace, each half ends within ten minutes.
HALF_SECONDS = 570
# For pytest's summary, after an interrupt.
GRACE_SECONDS = 5
MAX_WORKERS = 12

# Every test is in exactly one of these stages.
TESTS = {
    "kernels": "not (test_mask_mod_gpu or attention or hf)",
    "attention": "(attention or hf) and not test_mask_mod_gpu",
    "flex": "test_mask_mod_gpu",
}
SANITIZERS = ("memcheck", "racecheck", "synccheck")
SANITIZED_TESTS = [
    *("tests/csrc/test_kernels.py", "tests/csrc/test_kernel_edges.py"),
    *("-k", "strided_out or wide_mask or block or tree or runs"),
]
# The most wanted come first, in case time runs out.
BENCHMARKS = ("patterns", "decode", "memory", "by_hand", "thresholds", "prefill", "block_masks", "sparse")
STAGES = ("tests", *TESTS, "sanitizers", "speed")

PYTEST = [
    *(sys.executable, "-m", "pytest", "-q", "--tb=short", "-m", "gpu and not download and not diffusers"),
    *("-p", "tools.print_failures", "-o", "faulthandler_timeout=150"),
]


@dataclass
class Step:
    name: str
    command: list[str]
    is_speed: bool = False
    log: str = "report.md"  # steps that run at once need a file each


# The steps of a batch run at once.
Batch = list[Step]


def preparations() -> list[Batch]:
    # backend="native" raises with the cause: an old driver, or a GPU that the build left out.
    first_mask = "import pymask; print(pymask.causal().to_dense(3, device='cuda', backend='native'))"
    return [
        [Step("Build", [sys.executable, "setup.py", "-q", "build_ext", "--inplace"])],
        [Step("First mask", [sys.executable, "-c", first_mask])],
    ]


def tests(stages: list[str]) -> list[Batch]:
    chosen = " or ".join(f"({own})" for stage, own in TESTS.items() if {stage, "tests"} & set(stages))
    workers = min(MAX_WORKERS, len(os.sched_getaffinity(0)))
    return [[Step("Tests", [*PYTEST, "-n", str(workers), "-k", chosen])]] if chosen else []


def sanitizers_and_speed(stages: list[str], is_rehearsal: bool) -> list[Batch]:
    # Inside torch's cached blocks, an overrun would go unseen.
    settings = ["env", "PYMASK_TEST_EXAMPLES=20", "PYTORCH_NO_CUDA_MEMORY_CACHING=1"]
    # torch makes harmless API errors as it starts.
    options = ["--error-exitcode", "1", "--kernel-name", "kns=pymask", "--report-api-errors", "no"]
    sanitized = []
    for tool in SANITIZERS:
        sanitizer = [] if is_rehearsal else ["compute-sanitizer", "--tool", tool, *options]
        command = [*settings, *sanitizer, *PYTEST, *SANITIZED_TESTS]
        sanitized.append(Step(f"compute-sanitizer {tool}", command, log=f"{tool}.log"))
    benchmark = [sys.executable, "-m", "benchmarks", "--strict", "--device", "cuda"]
    benchmark += ["--shrink=16"] * is_rehearsal
    timed = [[Step(f"Benchmark {suite}", [*benchmark, suite], is_speed=True)] for suite in BENCHMARKS]
    return [sanitized] * ("sanitizers" in stages) + timed * ("speed" in stages)


def missing(stages: list[str], is_rehearsal: bool, path: str) -> list[str]:
    """All that the stages need and this machine lacks, so that one try names everything."""
    modules = ["setuptools", "pybind11", "triton", "transformers"]
    modules += ["pytest", "xdist", "hypothesis"] * (stages != ["speed"])
    programs = ["cmake", "ninja", "nvcc"] + ["compute-sanitizer"] * (
        "sanitizers" in stages and not is_rehearsal
    )
    lacks = [f"the Python package {name}" for name in modules if not importlib.util.find_spec(name)]
    lacks += [f"{name} on PATH" for name in programs if not shutil.which(name, path=path)]
    if not torch.version.cuda:
        lacks.append("a CUDA build of torch")
    elif not is_rehearsal and not torch.cuda.is_available():
        lacks.append("a GPU that torch can use")
    return lacks


def environment_for(tree: Path) -> dict[str, str]:
    toolkit = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    capabilities = {torch.cuda.get_device_capability(i) for i in range(torch.cuda.device_count())} or {(9, 0)}
    return {
        **os.environ,
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], f"{toolkit}/bin"]),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(tree), os.environ.get("PYTHONPATH")])),
        "PYTHONUNBUFFERED": "1",
        # The tests' workers share their cores, which threads that spin while they wait would waste.
        "OMP_WAIT_POLICY": "passive",
        "PYMASK_BUILD_CUDA": "1",
        "PYMASK_REQUIRE_CUDA": "1",
        "HF_HUB_OFFLINE": "1",
        # A container's own list often holds GPUs that its nvcc or pymask does not serve.
        "TORCH_CUDA_ARCH_LIST": ";".join(f"{major}.{minor}" for major, minor in capabilities),
    }


def copy_sources(tree: Path) -> None:
    for name in SOURCES:
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, tree / name, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
        else:
            shutil.copy(ROOT / name, tree)


class Report:
    """The commands write straight into its files, so those are complete up to any moment."""

    def __init__(self, folder: Path, tree: Path, environment: dict[str, str], launcher: list[str]) -> None:
        """Commands run in `tree`, each behind `launcher`."""
        self.path, self.environment = folder / "report.md", environment
        self.is_correct = True
        self._tree, self._launcher = tree, launcher
        self._verdicts: list[str] = []
        folder.mkdir(parents=True, exist_ok=True)

    def write(self, text: str, log: str = "report.md") -> None:
        with self.path.with_name(log).open("a") as file:
            file.write(text)

    def record(self, verdict: str, *, is_fault: bool) -> None:
        print(verdict, flush=True)
        self.write(f"\n{verdict}\n")
        self._verdicts.append(verdict)
        if is_fault:
            self.is_correct = False

    def run(self, step: Step, limit: float) -> None:
        log = self.path.with_name(step.log)
        self.write(f"\n## {step.name}\n\n```\n", step.log)
        began, start = time.monotonic(), log.stat().st_size
        status = self._execute(step.command, log, limit) if limit > 0 else None
        output = log.read_bytes()[start:]
        self.write("\n```\n", step.log)
        if status is None:
            verdict, is_fault = "RAN OUT OF TIME", not step.is_speed
        elif step.is_speed and status == 1 and b"**missed**" in output and b"Traceback" not in output:
            verdict, is_fault = "missed a target", False
        else:
            verdict, is_fault = "FAILED" if status else "passed", status != 0
        where = "" if log == self.path else f", in {step.log}"
        self.record(f"{step.name}: {verdict} ({time.monotonic() - began:.0f} s{where})", is_fault=is_fault)

    def run_batch(self, batch: Batch, deadline: float) -> None:
        with ThreadPoolExecutor() as threads:
            list(threads.map(lambda step: self.run(step, deadline - time.monotonic()), batch))

    def finish(self) -> int:
        self.write("\n## Summary\n\n" + "".join(f"- {verdict}\n" for verdict in self._verdicts) + "\n")
        print(self.path)
        return 0 if self.is_correct else 1

    def _execute(self, command: list[str], log: Path, limit: float) -> int | None:
        with log.open("a") as file:
            process = subprocess.Popen(
                [*self._launcher, *command],
                cwd=self._tree,
                env=self.environment,
                stdout=file,
                stderr=file,
                start_new_session=True,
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


def check(folder: Path, tree: Path, stages: list[str], seconds: float, is_rehearsal: bool) -> int:
    deadline = time.monotonic() + seconds
    report = Report(folder, tree, environment_for(tree), [sys.executable, "tests/mock_gpu"] * is_rehearsal)
    gpus = ", ".join(torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())) or "No GPU"
    report.write(
        f"# {'Rehearsal on the mock GPU, whose times mean nothing' if is_rehearsal else gpus}\n\n"
        f"{', '.join(stages)}; {time.strftime('%Y-%m-%d %H:%M')}; "
        f"torch {torch.__version__}, Python {sys.version.split()[0]}\n"
    )
    for lack in missing(stages, is_rehearsal, report.environment["PATH"]):
        report.record(f"Missing: {lack}", is_fault=True)
    copy_sources(tree)
    for batch in preparations():
        if report.is_correct:
            report.run_batch(batch, deadline)
    if report.is_correct:
        for half in filter(None, (tests(stages), sanitizers_and_speed(stages, is_rehearsal))):
            for batch in half:
                report.run_batch(batch, deadline)
            deadline = time.monotonic() + seconds
    return report.finish()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument(
        "stages", nargs="*", metavar="stage", help=f"any of {', '.join(STAGES)} (default: all)"
    )
    parser.add_argument(
        "--seconds", type=float, default=HALF_SECONDS, help="the time for the tests, and again for the rest"
    )
    parser.add_argument(
        "--rehearse", action="store_true", help="run on the mock GPU, without compute-sanitizer"
    )
    arguments = parser.parse_intermixed_args()
    if unknown := set(arguments.stages) - set(STAGES):
        parser.error(f"no such stage: {', '.join(sorted(unknown))}")
    stages = arguments.stages or ["tests", "sanitizers", "speed"]
    with tempfile.TemporaryDirectory(prefix="pymask-") as tree:
        return check(arguments.folder, Path(tree), stages, arguments.seconds, arguments.rehearse)


if __name__ == "__main__":
    sys.exit(main())
