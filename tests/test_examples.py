"""Runs the examples, the demo, the docstrings and every Python block of the manual."""

import doctest
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import pymask as pm

ROOT = Path(__file__).parents[1]
PAGES = [
    page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if "```python" in page.read_text()
]


# The examples and recipes take a GPU where there is one.
pytestmark = [
    pytest.mark.filterwarnings("error::pymask.MaskWarning"),
    *[pytest.mark.gpu] * torch.cuda.is_available(),
]


@pytest.fixture(autouse=True)
def _leave_transformers_alone():
    yield
    pm.hf.disable()


def example(name):
    return runpy.run_path(str(ROOT / f"examples/{name}.py"))


def run(*arguments):
    result = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    assert result.returncode == 0 and "MaskWarning" not in result.stderr, result.stderr
    return result.stdout


@pytest.mark.download
def test_padded_batch(capsys):
    example("padded_batch")
    assert "real tokens are identical" in capsys.readouterr().out


@pytest.mark.download
def test_packed_finetuning():
    result = example("packed_finetuning")
    assert abs(result["loss"] - result["alone"]) < 1e-4 < 0.1 < result["leak"]
    assert result["losses"][1] < result["losses"][0]


@pytest.mark.download
def test_tree_speculation():
    result = example("tree_speculation")
    assert result["text"] == result["greedy"]
    assert result["passes"] < result["NEW_TOKENS"] and result["most_branches"] > 1


def test_a_video_mask_in_compiled_flex(fresh_dynamo):
    result = example("video_flex")
    assert result["blocks"].sparsity() > 50


@pytest.mark.slow
def test_two_ranks():
    assert run(ROOT / "examples/context_parallel.py").count("built [1, 1, 512, 1024]") == 2


@pytest.mark.slow
def test_demo():
    output = run("-m", "pymask")
    assert "···■■■" in output
    assert re.search(r"native: +[\d.]+ ms, equal.*\nfallback: +[\d.]+ ms", output)


@pytest.mark.parametrize("name", [name for name in pm.__all__ if ">>>" in (getattr(pm, name).__doc__ or "")])
def test_docstrings(name):
    function = getattr(pm, name)
    scope = {**vars(pm), "torch": torch}
    result = doctest.DocTestRunner().run(
        doctest.DocTestParser().get_doctest(function.__doc__, scope, name, None, 0)
    )
    assert result.attempted and not result.failed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_manual(page, fresh_dynamo):
    """A page's blocks share one scope, and assert what they claim."""
    scope = {}
    for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(compile(block, str(page), "exec"), scope)
    assert "pm" in scope
