"""Threads, forked workers and long runs."""

import gc
import random
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from cases import random_case

import pymask as pm


def agrees(seed):
    case = random_case(random.Random(seed), longest=600)
    tables = (
        case.mask.to_block_mask(**case.geometry, backend=name).kv_indices for name in ("native", "python")
    )
    return torch.equal(
        case.dense(dtype=torch.float32), case.dense(dtype=torch.float32, backend="python")
    ) and (torch.equal(*tables))


@pytest.mark.slow
def test_eight_threads():
    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(agrees, range(200)))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_data_loader_workers():
    pm.causal().to_dense(2048)  # the parent's thread pool is running when it forks
    loader = torch.utils.data.DataLoader(
        range(30),
        batch_size=None,
        collate_fn=agrees,
        num_workers=2,
        multiprocessing_context="fork",
        timeout=120,
    )
    assert list(loader) == [True] * 30


@pytest.mark.slow
def test_memory_is_flat_over_100_000_calls():
    valid = torch.ones(2, 70, dtype=torch.int64)
    out = torch.empty(2, 1, 70, 70)

    def run(rounds):
        for _ in range(rounds):
            pm.causal_mask(valid, valid)
            pm.padding_mask(valid)
            (pm.documents(valid) | pm.dilated(3)).to_dense(70, out=out)
            (pm.sliding_window(9) & pm.padding(valid)).to_sdpa(70)
        gc.collect()
        resident_pages = int(Path("/proc/self/statm").read_text().split()[1])
        return resident_pages, sys.getallocatedblocks(), sys.getrefcount(valid)

    before, after = run(1000), run(25_000)
    assert after[0] - before[0] < 256
    assert after[1] - before[1] < 1000
    assert after[2] == before[2]


def test_a_mask_releases_its_tensors_without_the_collector():
    valid = torch.ones(2, 4)
    reference = weakref.ref(valid)
    (pm.causal() & pm.padding(valid)).to_dense(4)
    del valid
    assert reference() is None


@pytest.mark.parametrize("tracer", ["compile", "export"])
def test_another_thread_is_not_traced(fresh_dynamo, tracer):
    def elsewhere():
        assert pm.padding([[0, 1, 1]]).to_varlen(3).indices.tolist() == [1, 2]
        with pytest.raises(ValueError, match="only 0 and 1"):
            pm.padding(torch.tensor([1, 2])).to_dense(2)
        with torch.device("cpu"), torch.profiler.profile(record_shapes=True) as profile:
            pm.attention(*torch.randn(3, 1, 4, 2000, 16), pm.sliding_window(64))
        keys = [event.input_shapes[1][2] for event in profile.events() if "scaled_dot_product" in event.name]
        assert 0 < max(keys) < 1000
        return torch.compiler.is_compiling()

    flags = []

    def pause(*arguments):
        with ThreadPoolExecutor(1) as pool:
            flags.append(pool.submit(elsewhere).result())
        return arguments[0]

    class Pausing(torch.nn.Module):
        def forward(self, x):
            return pause(x) + 1

    if tracer == "compile":
        torch.compile(lambda x: x + 1, backend=pause)(torch.ones(1))
    else:
        torch.export.export(Pausing(), (torch.ones(1),), strict=False)
    assert len(flags) == 1


INTERRUPTED = """
import os, signal, threading, pymask as pm
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
try:
    (pm.dilated(3) | pm.dilated(5)).count(2**24)
except KeyboardInterrupt:
    print(pm.causal().count(3000).sum().item())
"""


def test_ctrl_c_stops_a_kernel_that_would_run_for_hours():
    result = subprocess.run([sys.executable, "-c", INTERRUPTED], capture_output=True, text=True, timeout=120)
    assert result.stdout.split() == [str(3000 * 3001 // 2)], result.stderr
