"""Runs the examples, the demo, the docstrings and every Python block of the manual."""

import doctest
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask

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


@pytest.mark.download
@pytest.mark.slow_on_mock
def test_streaming_generation():
    result = example("streaming_generation")
    assert result["generated"] == result["reference"] != result["plain"]


@pytest.mark.download
@pytest.mark.slow_on_mock
def test_shared_prompts():
    assert example("shared_prompts")["error"] < 1e-3


def test_a_video_mask_in_compiled_flex(fresh_dynamo):
    result = example("video_flex")
    assert result["blocks"].sparsity() > 50


@pytest.mark.diffusers
@pytest.mark.real_gpu("convolutions")
def test_a_diffusers_video_model_under_a_lazy_mask(never_built):
    result = example("video_diffusers")
    counts = result["mask"].count(result["PATCHES"] + result["TEXT"]).flatten()
    assert counts.unique().tolist() == [3 * 5 * 5 + result["TEXT"], len(counts)]


@pytest.mark.slow
@pytest.mark.slow_on_mock
def test_two_ranks():
    assert run(ROOT / "examples/context_parallel.py").count("50% of the work, and equals one process") == 2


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


def blocks_of(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


def executed(blocks, page):
    """A page's blocks share one scope, and assert what they claim."""
    scope = {"__name__": page.stem}
    for block in blocks:
        exec(compile(block, str(page), "exec"), scope)
    return scope


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_manual(page, fresh_dynamo):
    assert "pm" in executed([block for block in blocks_of(page) if "from diffusers" not in block], page)


def test_the_benchmarks_rewrite_every_table_of_the_performance_page():
    from benchmarks import page

    text = page.PAGE.read_text()
    rows = {name: [(name, *"abcde")] for name in page.suites_of(text)}
    written = page.rewritten(text, "A machine.", rows)
    assert re.findall(r"^\| (\w+) \| a ", written, re.MULTILINE) == list(rows)
    assert not re.search(r"^\|.*\dx", written, re.MULTILINE) and "-->\nA machine.\n" in written
    assert page.rewritten(written, "A machine.", rows) == written


def test_the_readmes_gains_are_those_of_the_performance_page():
    gains = [
        set(re.findall(r"\b[\d.]+x\b", (ROOT / name).read_text()))
        for name in ("README.md", "docs/performance.md")
    ]
    assert gains[0] and gains[0] <= gains[1]


def recipe(*texts):
    page = ROOT / "docs/recipes.md"
    shared, *blocks = blocks_of(page)
    return executed([shared, *(block for block in blocks if any(text in block for text in texts))], page)


@pytest.mark.diffusers
def test_the_recipe_for_diffusers():
    assert recipe("from diffusers")["sparse"].shape == (1, 64, 64)


def test_the_recipe_for_context_parallelism_equals_torchs_sharding(monkeypatch):
    from torch.distributed.tensor.experimental._context_parallel import _attention as parallel
    from torch.testing._internal.distributed.fake_pg import FakeStore

    scope = recipe("cells = ", "_LoadBalancer")
    monkeypatch.setattr(parallel, "_compiled_create_block_mask", create_block_mask)  # to save the compile
    torch.distributed.init_process_group("fake", FakeStore(), rank=scope["rank"], world_size=2)
    try:
        mesh = torch.distributed.device_mesh.init_device_mesh("cpu", (2,))
        whole = [torch.arange(512)[None], scope["mask"].to_block_mask(512)]
        tokens, blocks = parallel._context_parallel_shard(mesh, whole, [1, 2], scope["Balancer"]())
    finally:
        torch.distributed.destroy_process_group()
    assert torch.equal(tokens, scope["shares"][:, scope["rank"]])
    assert torch.equal(blocks.to_dense(), scope["local_blocks"].to_dense())
    pm.testing.assert_same_mask(blocks, scope["local_blocks"], 256, 512, q_offset=0)
