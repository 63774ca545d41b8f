"""A pytest plugin that prints each failure at once, so that a run cut short keeps its tracebacks."""

import os

import pytest


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    if report.failed and "PYTEST_XDIST_WORKER" not in os.environ:
        print(f"\n---- {report.nodeid}\n{report.longreprtext}\n", flush=True)
