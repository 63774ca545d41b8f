"""Choosing a backend, and life without the extension."""

import os
import subprocess
import sys

import pytest
import torch
from cases import random_case, seeds
from hypothesis import given

import pymask as pm
from pymask._backends import extension, reference
from pymask._core.tracing import EAGER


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
    monkeypatch.setattr(reference, "dense", lambda *arguments: None)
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
    assert not extension.uses_native("auto", torch.device("mps"), EAGER)
    with pytest.raises(RuntimeError, match="no native kernels for mps"):
        extension.uses_native("native", torch.device("mps"), EAGER)


@pytest.mark.slow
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


@pytest.mark.parametrize(
    ("owner", "name", "value", "cause"),
    [
        (torch.version, "hip", "7.0", "built for ROCm"),
        (extension, "is_in_bad_fork", lambda: True, "forked.*spawn"),
    ],
)
def test_the_warning_gives_the_cause_of_an_unusable_gpu(monkeypatch, owner, name, value, cause):
    monkeypatch.delenv("PYMASK_BACKEND")
    monkeypatch.setattr(extension, "_warned", set())
    monkeypatch.setattr(extension, "_working_gpus", set())
    monkeypatch.setattr(owner, name, value)
    with pytest.warns(RuntimeWarning, match=cause):
        assert not extension.uses_native("auto", torch.device("cuda:0"), EAGER)


@given(seeds)
def test_the_fallback_never_reads_the_lowering(monkeypatch, rng):
    monkeypatch.setattr("pymask._backends.request.lower", None)
    case = random_case(rng, longest=5)
    assert torch.equal(case.dense(backend="python", batch_size=case.batch), case.expected())
    case.mask.draw(**case.geometry, backend="python")


@pytest.mark.slow
def test_private_parts_of_torch_may_vanish():
    result = run(
        """
import importlib.util, re, warnings, torch
source = open(importlib.util.find_spec("pymask").submodule_search_locations[0] + "/_compat.py").read()
hidden = []
for path in re.findall(r'_find\\(\\s*"([\\w.]+)"', source):
    *owners, name = path.split(".")
    owner = eval(".".join(["torch", *owners]))
    hidden.append((owner, name, getattr(owner, name)))
    setattr(owner, name, None)
import pymask as pm
for owner, name, value in hidden:  # torch itself still needs them
    setattr(owner, name, value)
from torch.fx.experimental.proxy_tensor import make_fx
valid = torch.tensor([[0, 1], [1, 1]])
build = lambda row: pm.causal_mask(row, row)
outputs = [build(valid), make_fx(build)(valid + 2)(valid), torch.vmap(lambda row: build(row[None])[0])(valid)]
cells = {tuple(out.flatten().int().tolist()) for out in outputs}
print(len(hidden) > 10, cells, pm.padding(valid).to_varlen(2).max_seqlen)
"""
    )
    assert result.stdout == "True {(0, 0, 0, 1, 1, 0, 1, 1)} 2\n"
