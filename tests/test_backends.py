"""Choosing a backend, and life without the extension."""

import os
import subprocess
import sys

import pytest
import torch

import pymask as pm
from pymask import _backend, _fallback


def run(script):
    environment = {name: value for name, value in os.environ.items() if name != "PYMASK_BACKEND"}
    return subprocess.run(
        [sys.executable, "-c", script], env=environment, check=True, capture_output=True, text=True
    )


def test_import_is_light():
    heavy = ("transformers", "matplotlib", "torch._dynamo")
    script = f"import sys, torch, pymask; print([m for m in {heavy} if m in sys.modules], end=' ');"
    script += "print(torch.cuda.is_initialized())"
    assert run(script).stdout == "[] False\n"


def test_build_info():
    info = pm.build_info()
    assert (info["version"], info["native"], info["cuda"]) == (pm.__version__, True, bool(info["cuda_archs"]))


@pytest.mark.parametrize(
    ("variable", "argument", "falls_back"),
    [("", "auto", False), ("python", "auto", True), ("python", "native", False), ("native", "python", True)],
)
def test_the_variable_sets_what_auto_means(monkeypatch, variable, argument, falls_back):
    monkeypatch.setenv("PYMASK_BACKEND", variable)
    monkeypatch.setattr(_fallback, "dense", lambda *arguments: None)
    valid = torch.ones(1, 2, dtype=torch.int64)
    assert (pm.causal_mask(valid, valid, backend=argument) is None) == falls_back


def test_a_misspelt_variable_is_an_error(monkeypatch):
    monkeypatch.setenv("PYMASK_BACKEND", "fast")
    valid = torch.ones(1, 2, dtype=torch.int64)
    with pytest.raises(ValueError, match=r"PYMASK_BACKEND.*'fast'"):
        pm.causal_mask(valid, valid)


@pytest.mark.filterwarnings("error")
def test_other_devices_fall_back_silently(monkeypatch):
    monkeypatch.delenv("PYMASK_BACKEND")
    assert not _backend.uses_native("auto", torch.device("mps"), False)
    with pytest.raises(RuntimeError, match="no native kernels for mps"):
        _backend.uses_native("native", torch.device("mps"), False)


def test_without_the_extension_it_warns_once_and_is_right():
    result = run(
        """
import sys, warnings
sys.modules["pymask._C"] = None
import torch, pymask as pm
warnings.simplefilter("always", RuntimeWarning)
valid = torch.tensor([[0, 1]])
build = torch.compile(pm.causal_mask, fullgraph=True, backend="eager")
print(pm.build_info()["native"], build(valid, valid).flatten().tolist(), end=" ")
print(pm.causal_mask(valid, valid).sum().item())
print(pm.causal().to_block_mask(300).kv_num_blocks.tolist())
try:
    pm.causal().to_dense(2, backend="native")
except RuntimeError as error:
    print("refused")
"""
    )
    assert result.stdout == "False [False, False, False, True] 1\n[[[1, 1, 3]]]\nrefused\n"
    assert result.stderr.count("did not import") == 1
    assert "Reinstall" in result.stderr
