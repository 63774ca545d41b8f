"""How tools/gpu_check.py judges and reports its steps. The steps here are stand-ins."""

import os
import runpy
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

pytestmark = pytest.mark.toolchain

ROOT = Path(__file__).parents[2]
check = SimpleNamespace(**runpy.run_path(str(ROOT / "tools/gpu_check.py")))


@pytest.fixture
def report(tmp_path):
    return check.Report(tmp_path, ROOT, {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}, [])


@pytest.mark.parametrize(
    ("script", "is_speed", "verdict", "status"),
    [
        ("true", False, "passed", 0),
        ("false", False, "FAILED", 1),
        ("exec sleep 60", False, "RAN OUT OF TIME", 1),
        ("echo '**missed**'; false", True, "missed a target", 0),
        ("echo Traceback; false", True, "FAILED", 1),
        ("echo '**missed**'; kill -SEGV $$", True, "FAILED", 1),
        ("exec sleep 60", True, "RAN OUT OF TIME", 0),
    ],
)
def test_a_missed_target_fails_nothing_and_a_crash_does(report, script, is_speed, verdict, status):
    limit = 0.1 if "sleep" in script else 60
    report.run(check.Step("Step", ["sh", "-c", script], is_speed), limit)
    assert report.finish() == status
    assert f"- Step: {verdict}" in report.path.read_text()


def test_a_killed_run_keeps_its_tracebacks(report, tmp_path):
    tests = tmp_path / "test_killed.py"
    tests.write_text("import os\ndef test_wrong(): assert 2 + 2 == 5\ndef test_dies(): os._exit(9)\n")
    report.environment.pop("PYTEST_XDIST_WORKER", None)
    report.run(check.Step("Step", [sys.executable, "-m", "pytest", "-p", "tools.print_failures", tests]), 60)
    assert "assert (2 + 2) == 5" in report.path.read_text()


def test_steps_that_run_at_once_keep_their_output_apart(report, tmp_path):
    """Each ends only once the other has begun."""
    script = "echo {0}; touch {folder}/{0}; until [ -e {folder}/{1} ]; do sleep 0.01; done"
    batch = [
        check.Step(own, ["sh", "-c", script.format(own, other, folder=tmp_path)], log=f"{own}.log")
        for own, other in (("one", "two"), ("two", "one"))
    ]
    report.run_batch(batch, time.monotonic() + 60)
    assert report.finish() == 0
    assert "one" in (tmp_path / "one.log").read_text() and "one" not in (tmp_path / "two.log").read_text()


def test_everything_missing_is_named_at_once():
    lacks = check.missing(list(check.STAGES), False, path="")
    assert {"cmake on PATH", "nvcc on PATH", "compute-sanitizer on PATH"} <= set(lacks)


def test_its_benchmarks_exist(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    from benchmarks.__main__ import SUITES

    assert set(check.BENCHMARKS) <= set(SUITES)
