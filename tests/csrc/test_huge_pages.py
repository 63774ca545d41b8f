"""Which memory the CPU kernels ask Linux to back with huge pages."""

import mmap
import re
from pathlib import Path

import pytest
import torch

import pymask as pm

pytestmark = pytest.mark.skipif(
    not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="needs transparent huge pages"
)
SIDE = 4096


def is_advised(tensor):
    middle = tensor.data_ptr() + tensor.nbytes // 2
    mappings = re.findall(
        r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text(), re.M | re.S
    )
    (flags,) = (flags for begin, end, flags in mappings if int(begin, 16) <= middle < int(end, 16))
    return "hg" in flags.split()


@pytest.fixture
def fresh(monkeypatch):
    """Memory that nothing has advised, which the next output gets. malloc might reuse advised memory."""
    monkeypatch.setenv("PYMASK_CPU_CACHE_MIB", "0")
    pages = mmap.mmap(-1, SIDE * SIDE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    tensor, empty = torch.frombuffer(pages, dtype=torch.bool).view(1, 1, SIDE, SIDE), torch.empty
    monkeypatch.setattr(
        torch, "empty", lambda *shape, **rest: tensor if SIDE in shape else empty(*shape, **rest)
    )
    return tensor


@pytest.mark.parametrize(("setting", "expected"), [("", True), ("1", True), ("0", False)])
def test_a_new_output_is_advised_unless_that_is_switched_off(fresh, monkeypatch, setting, expected):
    monkeypatch.setenv("PYMASK_HUGE_PAGES", setting)
    assert pm.causal().to_dense(SIDE) is fresh
    assert is_advised(fresh) == expected


def test_memory_for_the_cache_is_advised_too():
    assert is_advised(pm.causal().to_dense(SIDE))


def test_the_callers_memory_is_never_advised(fresh):
    assert not is_advised(pm.causal().to_dense(SIDE, out=fresh))
