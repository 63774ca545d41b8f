"""Runs a command on the mock GPU."""

import argparse
import hashlib
import os
import subprocess
import sys
from pathlib import Path

from filelock import FileLock

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]


def built_runtime():
    source = HERE / "runtime.cpp"
    library = ROOT / "build/mock_gpu" / f"{hashlib.sha256(source.read_bytes()).hexdigest()[:16]}.so"
    library.parent.mkdir(parents=True, exist_ok=True)
    # Under the driver's name, it also answers torch's search for that.
    flags = ["-shared", "--cudart=none", "-O1", "-Xcompiler=-fPIC", "-Xlinker=-soname,libcuda.so.1"]
    with FileLock(library.with_name("lock")):
        if not library.exists():
            subprocess.run(["nvcc", *flags, source, "-o", library], check=True)
    return library


def main():
    parser = argparse.ArgumentParser(prog="python tests/mock_gpu", description=__doc__)
    parser.add_argument(
        "--sm", choices=["80", "86", "90", "100"], default="90", help="the compute capability"
    )
    parser.add_argument(
        "--interpret", action="store_true", help="run Inductor's kernels in Triton's interpreter"
    )
    parser.add_argument("command", nargs=argparse.REMAINDER)
    arguments = parser.parse_args()
    if not arguments.command:
        parser.error("give a command")

    def path(name, *folders):
        return os.pathsep.join(filter(None, [*map(str, folders), os.environ.get(name)]))

    environment = {
        "PATH": path("PATH", Path(sys.executable).parent),
        "PYTHONPATH": path("PYTHONPATH", HERE / "site", ROOT),
        "PYMASK_MOCK_RUNTIME": str(built_runtime()),
        "PYMASK_MOCK_CAPABILITY": arguments.sm,
        "TRITON_INTERPRET": str(int(arguments.interpret)),
        # The mock has to see each graph compiled, in its own process.
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "TORCHINDUCTOR_FX_GRAPH_CACHE": "0",
        "TORCHINDUCTOR_AUTOGRAD_CACHE": "0",
    }
    os.execvpe(arguments.command[0], arguments.command, os.environ | environment)


main()
