"""Builds, tests and benchmarks on a real GPU, offline, and writes report.md into a folder."""

import argparse
import importlib.util
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[1]
BUDGET_SECONDS = 470


def steps(on_gpu: bool) -> dict[str, tuple[list[str], float]]:
    """Each step's command, and its share of the time that is left when it starts."""
    python = sys.executable
    pytest = [python, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
    pytest += ["-m", "gpu"] if on_gpu else ["-k", "cpu", "-m", "not toolchain"]
    subset = [
        "tests/test_kernels.py::test_dense_into_a_strided_out",
        "tests/test_kernels.py::test_block_masks",
    ]
    workers = ["-n", str(min(6, os.cpu_count() or 1))] if importlib.util.find_spec("xdist") else []

    def sanitized(tool: str) -> list[str]:
        checker = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"]
        # torch makes harmless API errors as it starts.
        checker += ["--kernel-name", "kns=pymask", "--report-api-errors", "no"]
        # Inside torch's cached blocks, an overrun would go unseen.
        return [
            "env",
            "PYMASK_TEST_EXAMPLES=20",
            "PYTORCH_NO_CUDA_MEMORY_CACHING=1",
            *checker * on_gpu,
            *pytest,
            *subset,
        ]

    suites = ["prefill", "decode", "patterns", "memory", "block_masks"] if on_gpu else ["memory"]
    return {
        "Build": ([python, "setup.py", "-q", "build_ext", "--inplace"], 0.3),
        "Tests": ([*pytest, *workers], 0.5),
        "compute-sanitizer memcheck": (sanitized("memcheck"), 0.25),
        "compute-sanitizer racecheck": (sanitized("racecheck"), 0.3),
        "Benchmarks": ([python, "-m", "benchmarks", "--device", "cuda" if on_gpu else "cpu", *suites], 1),
    }


def run(command: list[str], environment: dict[str, str], limit: float) -> tuple[str, str]:
    with subprocess.Popen(
        command,
        cwd=ROOT,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            output = process.communicate(timeout=limit)[0]
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            return "TIMED OUT", process.communicate()[0]
    return "FAILED" if process.returncode else "passed", output


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument(
        "--rehearse", action="store_true", help="run the same steps on the CPU, to test this script"
    )
    arguments = parser.parse_args()
    deadline, on_gpu = time.monotonic() + BUDGET_SECONDS, not arguments.rehearse
    if on_gpu and not torch.cuda.is_available():
        raise SystemExit("torch sees no GPU")
    environment = {
        **os.environ,
        "PATH": os.pathsep.join(
            [str(Path(sys.executable).parent), os.environ["PATH"], "/usr/local/cuda/bin"]
        ),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
        "PYMASK_BUILD_CUDA": "1",
        "PYMASK_REQUIRE_CUDA": str(int(on_gpu)),
        "HF_HUB_OFFLINE": "1",
    }
    capabilities = {torch.cuda.get_device_capability(i) for i in range(torch.cuda.device_count())} or {(9, 0)}
    environment.setdefault(
        "TORCH_CUDA_ARCH_LIST", ";".join(f"{major}.{minor}" for major, minor in capabilities)
    )
    hardware = (
        f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}" if on_gpu else "CPU rehearsal, no GPU"
    )
    report = arguments.folder / "report.md"
    arguments.folder.mkdir(parents=True, exist_ok=True)
    report.write_text(f"# {hardware}\n\ntorch {torch.__version__}, Python {sys.version.split()[0]}\n")

    failed = False
    for name, (command, share) in steps(on_gpu).items():
        began = time.monotonic()
        verdict, output = run(command, environment, share * (deadline - began))
        heading = f"{name}: {verdict} ({time.monotonic() - began:.0f} s)"
        print(heading, flush=True)
        with report.open("a") as file:
            file.write(f"\n## {heading}\n\n```\n{output.strip()[-60_000:]}\n```\n")
        failed |= verdict != "passed"
        if failed and name == "Build":
            break
    print(report)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
