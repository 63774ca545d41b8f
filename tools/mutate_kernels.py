"""Changes one thing at a time in csrc/cuda, and reports the share of changes that the tests catch.

A survivor shows a missing test, unless it computes the same masks, as a lost shortcut does.
Under tools/sanitized.sh, reads out of bounds are caught too.
"""

import argparse
import filecmp
import os
import random
import re
import shutil
import signal
import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
TREE = ROOT / "build/mutated"
TESTS = ["tests/csrc/test_kernel_edges.py", "tests/csrc/test_simulated_cuda.py", "tests/csrc/test_kernels.py"]
COSTS = "tests/csrc/test_cuda_costs.py"
SECONDS_FOR_A_TEST = 20
# The tests that can reach a file, where that is not all of them.
REACHED_BY = {
    "tree_ranks.cu": "tree",
    "document_starts.cu": "start",
    "block_lists.cu": "block",
    "tile_states.cu": "block",
    "row_runs.cu": "runs or intervals or count",
    **dict.fromkeys(["tile_bounds.cu", "tile_bounds.cuh"], "block or runs or intervals or count"),
    **dict.fromkeys(["dense.cu", "tile_writer.cuh"], "not (block or tree or runs or intervals or count)"),
}

_SWAPS = ["< <=", "> >=", "== !=", "+ -", "&& ||", "& |", "<< >>", "/ %"]
RULES = [
    *((f" {re.escape(a)} ", f" {b} ") for pair in _SWAPS for a, b in (pair.split(), pair.split()[::-1])),
    (r" \* ", " + "),
    (r" \^ ", " | "),
    (r" [|&+]= ", " = "),
    (r" [+-] 1\b", ""),
    (r"~|!(?!=)", ""),
    (r"\blesser\b", "greater"),
    (r"\bgreater\b", "lesser"),
    (r"\btrue\b", "false"),
    (r"\bfalse\b", "true"),
    (r"\bif \(", "if (false && "),
    (r"__sync(warp|threads)\(\)", ""),
    # Loops that skip every second turn, and kernels that serve only their first tasks.
    (r"\+\+(\w+)\)", r"\1 += 2)"),
    (r" \+= ", " += 2 * "),
    (r"(?<!int64_t )(task|block)_index\(\)", r"(\g<0> % 32)"),
]
# Faults that the tests must catch, by name: the file, its right code, and the wrong code.
PLANTED = {
    "off by one": ("tile_formula.cuh", "cells.begin > 0 ||", "cells.begin > 1 ||"),
    "dropped tail": ("tile_writer.cuh", "tail > 0", "tail > 1"),
    "32-bit index": (
        "dense.cu",
        "tile.start = job.row(plane, first_row)",
        "tile.start = job.out + uint32_t(job.row(plane, first_row) - job.out)",
    ),
    "misaligned stores": (
        "tile_writer.cuh",
        "place & -size_t(kVectorBytes)",
        "place + 1 - kVectorBytes",
    ),
    "missing barrier": ("tree_ranks.cu", "__syncthreads();\n      size +=", "size +="),
    "read past the padding": ("tile_formula.cuh", "first + columns_ - 1", "first + columns_ - 2"),
    "every second stretch of keys": ("dense.cu", "first += kStretch", "first += 2 * kStretch"),
    "only 32 trees": (
        "tree_ranks.cu",
        "tree_kernel, job.samples",
        "tree_kernel, lesser<int64_t>(job.samples, 32)",
    ),
}


@dataclass(frozen=True)
class Mutant:
    file: str
    offset: int  # of `old` in the file
    old: str
    new: str
    place: str  # file:line:column, or a planted fault's name


def source_of(file: str) -> str:
    return (TREE / "csrc/cuda" / file).read_text()


def all_mutants() -> list[Mutant]:
    return [
        Mutant(
            path.name,
            line.start() + match.start(),
            match[0],
            match.expand(new),
            f"{path.name}:{number}:{match.start() + 1}",
        )
        for path in sorted((TREE / "csrc/cuda").glob("*.cu*"))
        for number, line in enumerate(re.finditer(r"^.*$", path.read_text(), re.MULTILINE), 1)
        if not line[0].startswith("#")
        for old, new in RULES
        for match in re.finditer(old, re.split(r'//|"', line[0])[0])
    ]


def planted_mutants() -> list[Mutant]:
    for file, right, _ in PLANTED.values():
        if source_of(file).count(right) != 1:
            raise SystemExit(f"{file} no longer holds {right!r} exactly once")
    return [
        Mutant(file, source_of(file).index(right), right, wrong, name)
        for name, (file, right, wrong) in PLANTED.items()
    ]


class EarlyExit:
    """A pytest plugin. It ends a test that a mutant has made loop for ever."""

    def pytest_runtest_setup(self) -> None:
        signal.alarm(0)

    def pytest_runtest_call(self) -> None:
        signal.alarm(SECONDS_FOR_A_TEST)


def passes(selection: str) -> bool:
    """The source is the quicker to run. Only the PTX's interpreter bounds shared memory, and counts."""
    return all(runs_green(f"({form}) and ({selection})") for form in ("simulated", "ptx or test_cuda_costs"))


def runs_green(chosen: str) -> bool:
    """Runs the tests in a fork, which has torch imported already and may crash."""
    child = os.fork()
    if child == 0:
        log = os.open(TREE / "tests.log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
        os.dup2(log, 1), os.dup2(log, 2)
        options = ["-xq", "--tb=line", "--capture=sys", "-p", "no:cacheprovider", "-k", chosen]
        os._exit(pytest.main([*options, *TESTS, COSTS], plugins=[EarlyExit()]))
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if status > pytest.ExitCode.TESTS_FAILED:
        raise SystemExit(f"the tests did not run: see {TREE / 'tests.log'}")
    return status == 0


def judge(mutant: Mutant) -> str:
    import simulator

    path = TREE / "csrc/cuda" / mutant.file
    source = path.read_text()
    path.write_text(source[: mutant.offset] + mutant.new + source[mutant.offset + len(mutant.old) :])
    try:
        simulator.build(simulator.SANITIZED)
        return "SURVIVED" if passes(REACHED_BY.get(mutant.file, "test")) else "caught"
    except simulator.BuildError:
        return "does not compile"
    finally:
        path.write_text(source)


def copy_if_changed(source: str, target: str) -> None:
    """So that only what changed is compiled again."""
    if not os.path.exists(target) or not filecmp.cmp(source, target, shallow=False):
        shutil.copy(source, target)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("places", nargs="*", help="only mutants at these, such as dense.cu or dense.cu:40:7")
    parser.add_argument("--sample", type=int, help="only this many, drawn with a fixed seed")
    parser.add_argument(
        "--planted", action="store_true", help="the planted faults, all of which must be caught"
    )
    arguments = parser.parse_args()
    shutil.copytree(ROOT / "csrc", TREE / "csrc", copy_function=copy_if_changed, dirs_exist_ok=True)
    os.chdir(ROOT)
    os.environ.update(PYMASK_SIMULATED_TREE=str(TREE), PYMASK_WERROR="0")
    sys.path.insert(0, str(ROOT / "tests"))
    import torch.nn.attention.flex_attention  # noqa: F401

    if not passes("test"):
        raise SystemExit(f"the tests fail with nothing changed: see {TREE / 'tests.log'}")
    wanted = tuple(f"{place}:" for place in arguments.places) or ""
    candidates = planted_mutants() if arguments.planted else all_mutants()
    mutants = [mutant for mutant in candidates if f"{mutant.place}:".startswith(wanted)]
    random.Random(0).shuffle(mutants)
    verdicts: Counter[str] = Counter()
    # In order of file, each build compiles least.
    for mutant in sorted(mutants[: arguments.sample], key=lambda mutant: mutant.file):
        verdicts[verdict := judge(mutant)] += 1
        print(f"{verdict}: {mutant.place} {mutant.old.strip()!r} to {mutant.new.strip()!r}", flush=True)
    print(f"caught {verdicts['caught']} of {verdicts['caught'] + verdicts['SURVIVED']}; {len(mutants)} exist")
    return int(arguments.planted and set(verdicts) != {"caught"})


if __name__ == "__main__":
    sys.exit(main())
