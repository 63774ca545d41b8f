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

import hypothesis
import pytest

ROOT = Path(__file__).resolve().parents[1]
TREE = ROOT / "build/mutated"
TESTS = ["tests/csrc/test_kernel_edges.py", "tests/csrc/test_simulated_cuda.py", "tests/csrc/test_kernels.py"]
COSTS = "tests/csrc/test_cuda_costs.py"
SECONDS_FOR_A_TEST = 20
# The tests that can reach a file, where that is not all of them.
REACHED_BY = {
    "tree_ranks.cu": "tree",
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


@dataclass(frozen=True)
class Mutant:
    file: str
    line: int
    column: int
    old: str
    new: str

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line + 1}:{self.column + 1}"

    def applied(self, source: str) -> str:
        lines = source.split("\n")
        text = lines[self.line]
        lines[self.line] = text[: self.column] + self.new + text[self.column + len(self.old) :]
        return "\n".join(lines)


def all_mutants() -> list[Mutant]:
    return [
        Mutant(path.name, number, match.start(), match[0], match.expand(new))
        for path in sorted((TREE / "csrc/cuda").glob("*.cu*"))
        for number, line in enumerate(path.read_text().split("\n"))
        if not line.startswith("#")
        for old, new in RULES
        for match in re.finditer(old, re.split(r'//|"', line)[0])
    ]


class EarlyExit:
    """A pytest plugin. Shrinking a failure takes long, and a mutant may loop for ever."""

    def pytest_configure(self) -> None:
        hypothesis.settings.register_profile("mutants", hypothesis.settings(), phases=["generate"])
        hypothesis.settings.load_profile("mutants")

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
    path.write_text(mutant.applied(source))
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
    arguments = parser.parse_args()
    shutil.copytree(ROOT / "csrc", TREE / "csrc", copy_function=copy_if_changed, dirs_exist_ok=True)
    os.chdir(ROOT)
    os.environ.update(PYMASK_SIMULATED_TREE=str(TREE), PYMASK_WERROR="0")
    sys.path.insert(0, str(ROOT / "tests"))
    import torch.nn.attention.flex_attention  # noqa: F401

    if not passes("test"):
        raise SystemExit(f"the tests fail with nothing changed: see {TREE / 'tests.log'}")
    wanted = tuple(f"{place}:" for place in arguments.places) or ""
    mutants = [mutant for mutant in all_mutants() if f"{mutant.place}:".startswith(wanted)]
    random.Random(0).shuffle(mutants)
    verdicts: Counter[str] = Counter()
    # In order of file, each build compiles least.
    for mutant in sorted(mutants[: arguments.sample], key=lambda mutant: mutant.file):
        verdicts[verdict := judge(mutant)] += 1
        print(f"{verdict}: {mutant.place} {mutant.old.strip()!r} to {mutant.new.strip()!r}", flush=True)
    print(f"caught {verdicts['caught']} of {verdicts['caught'] + verdicts['SURVIVED']}; {len(mutants)} exist")
    return 0


if __name__ == "__main__":
    sys.exit(main())
