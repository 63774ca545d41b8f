"""Shows that the simulator's tests have teeth: each fault planted in the CUDA source must fail them."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]

# name: file, right code, wrong code
FAULTS = {
    "off by one": ("cuda/tile_formula.cuh", "cells.begin > 0 ||", "cells.begin > 1 ||"),
    "dropped tail": ("cuda/tile_writer.cuh", "tail > 0", "tail > 1"),
    "32-bit index": (
        "cuda/dense.cu",
        "tile.start = job.row(plane, first_row)",
        "tile.start = job.out + uint32_t(job.row(plane, first_row) - job.out)",
    ),
    "misaligned stores": (
        "cuda/tile_writer.cuh",
        "place & -size_t(kVectorBytes)",
        "place + 1 - kVectorBytes",
    ),
    "missing barrier": ("cuda/tree_ranks.cu", "__syncthreads();\n      size +=", "size +="),
    "read past the padding": ("cuda/tile_formula.cuh", "first + columns_ - 1", "first + columns_ - 2"),
    "every second stretch of keys": ("cuda/dense.cu", "first += kStretch", "first += 2 * kStretch"),
    "only 32 trees": (
        "cuda/tree_ranks.cu",
        "tree_kernel, job.samples",
        "tree_kernel, lesser<int64_t>(job.samples, 32)",
    ),
}


def first_failure(tree: Path) -> str | None:
    tests = [
        "tests/csrc/test_kernel_edges.py",
        "tests/csrc/test_kernels.py",
        "tests/csrc/test_simulated_cuda.py",
    ]
    command = [
        ROOT / "tools/sanitized.sh",
        sys.executable,
        "-m",
        "pytest",
        "-xq",
        "--capture=sys",
        "-k",
        "simulated",
        *tests,
    ]
    environment = {**os.environ, "PYMASK_SIMULATED_TREE": str(tree)}
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    found = re.search(
        r"^FAILED tests/\S+|ERROR: AddressSanitizer: \S+|runtime error: .*",
        result.stdout + result.stderr,
        re.M,
    )
    if result.returncode and not found:
        raise SystemExit(f"the tests did not run:\n{result.stdout[-3000:]}{result.stderr[-3000:]}")
    return found and found[0]


def main() -> int:
    tree = ROOT / "build/planted"
    shutil.rmtree(tree, ignore_errors=True)
    shutil.copytree(ROOT / "csrc", tree / "csrc")
    if failure := first_failure(tree):
        raise SystemExit(f"the tests fail with no fault planted: {failure}")
    missed = 0
    for name, (file, right, wrong) in FAULTS.items():
        path = tree / "csrc" / file
        source = path.read_text()
        if source.count(right) != 1:
            raise SystemExit(f"{file} no longer holds {right!r} exactly once")
        path.write_text(source.replace(right, wrong))
        failure = first_failure(tree)
        path.write_text(source)
        print(f"{name}: {'caught, ' + failure if failure else 'MISSED'}", flush=True)
        missed += failure is None
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
