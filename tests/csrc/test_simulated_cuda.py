"""What only the simulator can show: the host side, store widths, and huge grids."""

import mmap
import warnings

import pytest
import torch
from cases import assert_same_bits
from simulator import OnGpu

import pymask as pm
from pymask._backends import extension
from pymask._backends.binding import GeometryArgs, bind
from pymask._backends.native import program_args
from pymask._core.geometry import START
from pymask._core.tracing import EAGER

pytestmark = pytest.mark.toolchain


def left_padded(mask, length):
    return mask & pm.padding((torch.arange(length) >= 11).long())


def untouched_memory(size):
    """Costs nothing until written, also under AddressSanitizer."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | 0x4000  # MAP_NORESERVE
    return torch.frombuffer(mmap.mmap(-1, size, flags=flags), dtype=torch.bool)


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("pattern", [pm.causal(), pm.sliding_window(1024)], ids=repr)
class TestStores:
    @pytest.mark.parametrize("keys", [4096, 4099])
    def test_are_wide_and_coalesced(self, ptx_simulator, pattern, dtype, keys):
        mask = left_padded(pattern, keys).to_dense(128, keys, dtype=dtype)
        share = 16 * ptx_simulator.controls.vector_stores / mask.nbytes
        print(f"{share:.2%} of bytes in 16-byte stores")
        assert 0.95 <= share <= 1
        assert ptx_simulator.controls.scattered_stores == 0

    def test_occupy_an_h100(self, simulator, pattern, dtype):
        simulator.controls.first_blocks = 1
        left_padded(pattern, 2048).to_dense(2048, dtype=dtype)
        print(f"{simulator.controls.blocks} blocks")
        assert simulator.controls.blocks >= 132


@pytest.mark.parametrize("pattern", [pm.sliding_window(40000), pm.sliding_window(40000, sinks=20)], ids=repr)
def test_the_ends_of_a_mask_past_2_to_the_32_cells(simulator, pattern):
    length = 65537
    mask = left_padded(pattern, length)
    out = untouched_memory(length**2).view(1, 1, length, length)
    simulator.controls.first_blocks = simulator.controls.last_blocks = 64
    mask.to_dense(length, out=out)
    for first in (0, length - 40):
        assert_same_bits(
            out[:, :, first : first + 40], mask.to_dense(40, length, q_offset=first, backend="python")
        )


@pytest.mark.parametrize("pattern", [pm.causal(), ~pm.causal()], ids=repr)
@pytest.mark.parametrize("strides", [(2**32 + 5, 1, 41, 1), (41, 1, 2**28 + 16, 1)])
def test_strides_past_2_to_the_32(simulator, pattern, strides):
    out = untouched_memory(2**33).as_strided((2, 1, 20, 40), strides)
    valid = untouched_memory(2**33).as_strided((2, 40), (2**32 + 1, 1))
    valid[0, 3:], valid[1, 25:] = True, True
    mask = pattern & pm.padding(valid)
    mask.to_dense(20, 40, out=out, unmask_empty_rows=True)
    assert torch.equal(out, mask.to_dense(20, 40, unmask_empty_rows=True, backend="python"))


@pytest.mark.parametrize(
    ("build", "launches"),
    [
        (lambda: left_padded(pm.causal(), 20).to_dense(20), 1),
        (lambda: (pm.chunked(3) | pm.documents(cu_seqlens=[0, 9, 20])).to_dense(20), 1),
        (
            lambda: left_padded(pm.per_head([pm.causal(), pm.sliding_window(5, sinks=2)] * 32), 20).to_dense(
                20
            ),
            1,
        ),
        (lambda: pm.sliding_window(3).to_dense(1, q_offset=5, kv_indices=[4, 5, 2, 3, -1]), 1),
        (lambda: pm.causal().to_dense(20, unmask_empty_rows=True), 2),
    ],
)
def test_launches_on_the_current_stream_under_a_guard(simulator, build, launches):
    simulator.device_index = 3
    build()
    assert simulator.take_events() == ["guard 3", *["launch on stream 1003"] * launches, "unguard"]


def test_every_other_kernel_is_guarded_too(simulator):
    simulator.device_index = 5
    pm.tree([-1, 0]).to_block_mask(2)
    once, twice = (["guard 5", *["launch on stream 1005"] * count, "unguard"] for count in (1, 2))
    assert simulator.take_events() == once + twice + once + once


def test_an_empty_mask_launches_nothing(simulator):
    assert pm.causal().to_dense(0, 5).shape == (1, 1, 0, 5)
    assert simulator.take_events() == []


@pytest.mark.parametrize(
    ("fault", "message"), [("launch_error", "did not launch: a planted"), ("torch_error", "stream")]
)
def test_an_error_is_raised_and_releases_the_guard(simulator, fault, message):
    setattr(simulator.controls, fault, 1)
    with pytest.raises(RuntimeError, match=message):
        pm.causal().to_dense(4)
    assert simulator.take_events()[-1] == "unguard"


def test_tensors_on_two_gpus_are_refused(simulator):
    out, valid = OnGpu(torch.empty(1, 1, 2, 2, dtype=torch.bool), 0), OnGpu(torch.ones(2), 1)
    with pytest.raises(ValueError, match="device"):
        simulator.extension.dense(
            out,
            [valid],
            *program_args(bind(pm.padding([1, 1])._formula, GeometryArgs(2)), START)[1:],
            0,
            False,
            False,
        )


@pytest.mark.parametrize(
    ("fault", "code", "message"),
    [
        ("driver_error", 35, "driver version is insufficient.*Update it"),
        ("image_error", 209, "no kernel image.*TORCH_CUDA_ARCH_LIST"),
        ("image_error", 2, r"now \(out of memory\). pymask tries again"),
        ("torch_error", 1, "CUDA build of torch"),
    ],
)
def test_an_unusable_gpu_falls_back_with_one_warning(simulator, monkeypatch, fault, code, message):
    monkeypatch.delenv("PYMASK_BACKEND")
    monkeypatch.setattr(extension, "_working_gpus", set())
    monkeypatch.setattr(extension, "_warned", set())
    assert extension.uses_native("auto", torch.device("cuda:0"), EAGER)
    setattr(simulator.controls, fault, code)
    gpu = torch.device("cuda:1")
    with pytest.warns(RuntimeWarning, match=message):
        assert not extension.uses_native("auto", gpu, EAGER)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert not extension.uses_native("auto", gpu, EAGER)
    with pytest.raises(RuntimeError, match=message):
        extension.uses_native("native", gpu, EAGER)
    assert ("error cleared" in simulator.take_events()) == (fault != "torch_error")
    setattr(simulator.controls, fault, 0)
    assert extension.uses_native("auto", gpu, EAGER), "an error that passes is not remembered"
