"""The CPU kernels, the CUDA kernels and their simulation against the fallback, bit for bit."""

import functools
import math
import operator

import pytest
import torch
from cases import DTYPES, assert_same_bits, assert_same_blocks, random_case, seeds
from hypothesis import given

import pymask as pm
from pymask._core.geometry import Origin
from pymask._outputs.dense import write


def random_options(rng):
    dtype = rng.choice(DTYPES)
    fills = [None, None, -math.inf, -0.0, 0, 1.5, -1e-7, rng.uniform(-60000, 60000)]
    return {
        "dtype": dtype,
        "fill": None if dtype is torch.bool else rng.choice(fills),
        "unmask_empty_rows": rng.random() < 0.3,
    }


def check_into_poison(mask, geometry, batch, options, device, lead, row_gap, sample_gap):
    """Every byte of a strided `out` is written, and no byte around it."""
    expected = mask.to_dense(**geometry, **options, batch_size=batch, backend="python")
    heads, rows, columns = expected.shape[1:]
    row_stride = columns + row_gap
    head_stride = rows * row_stride + sample_gap
    strides = (heads * head_stride + row_gap, head_stride, row_stride, 1)
    for poison in (0x5A, 0xA5):
        size = (lead + batch * strides[0] + 32) * expected.element_size()
        actual, wanted = (torch.full((size,), poison, dtype=torch.uint8, device=device) for _ in range(2))
        wanted.view(expected.dtype).as_strided(expected.shape, strides, lead).copy_(expected)
        out = actual.view(expected.dtype).as_strided(expected.shape, strides, lead)
        assert mask.to_dense(**geometry, **options, out=out, backend="native") is out
        assert torch.equal(actual, wanted)


@given(seeds)
def test_dense(kernel_device, rng):
    case, options = random_case(rng, kernel_device, rng.choice([20, 70, 200])), random_options(rng)
    actual = case.dense(**options, backend="native")
    assert actual.is_contiguous()
    assert_same_bits(actual, case.dense(**options, backend="python"))


@given(seeds)
def test_dense_into_a_strided_out(kernel_device, rng):
    case = random_case(rng, kernel_device)
    gaps = (rng.choice([0, rng.randint(1, 40)]) for _ in range(3))
    check_into_poison(case.mask, case.geometry, case.batch, random_options(rng), kernel_device, *gaps)


@given(seeds)
def test_dense_of_many_small_planes(rng):
    """The CPU has a kernel of its own for these."""
    for longest in (9, 64):
        case = random_case(rng, "cpu", longest, batch=9)
        gaps = (rng.choice([0, rng.randint(1, 40)]) for _ in range(3))
        check_into_poison(case.mask, case.geometry, 9, random_options(rng), "cpu", *gaps)


@pytest.mark.parametrize("dtype", DTYPES[:4], ids=str)
@pytest.mark.parametrize(("rows", "columns"), [(3, 4096), (37, 4099), (300, 1030), (1100, 33)])
@pytest.mark.parametrize("pattern", ["band", "holes", "formula"])
def test_dense_across_many_warps_and_threads(kernel_device, dtype, rows, columns, pattern):
    places = torch.arange(columns, device=kernel_device)
    valid = torch.stack([places >= 5, places % 97 != 3 if pattern == "holes" else places < columns - 9])
    mask = pm.window(left=columns // 2, right=7) & pm.padding(valid.long())
    if pattern == "formula":
        mask &= pm.documents(places // 300) | pm.prefix(70)
    options = {"dtype": dtype, "unmask_empty_rows": rows > columns}
    check_into_poison(mask, {"q_len": rows, "kv_len": columns}, 2, options, kernel_device, 1, 0, 3)


@given(seeds)
def test_block_masks(kernel_device, rng):
    case = random_case(rng, kernel_device, rng.choice([40, 300]))
    sizes = [3, 8, 16, 33, 64, 100, 128, 2**31 - 1] + [1] * (case.geometry["q_len"] < 40)
    assert_same_blocks(case.mask, **case.geometry, block_size=(rng.choice(sizes), rng.choice(sizes)))


def test_block_masks_of_many_blocks(kernel_device):
    ids = torch.arange(2100, device=kernel_device) // torch.tensor([[700], [90]], device=kernel_device)
    mask = pm.causal() & pm.documents(ids) | pm.prefix(40)
    assert_same_blocks(mask, 2100, block_size=(16, 8))


@pytest.mark.parametrize(("batch", "rows"), [(65537, 1), (1, 65539)])
@pytest.mark.parametrize("pattern", [pm.causal(), ~pm.causal()], ids=["band", "formula"])
def test_batches_and_rows_past_65535(kernel_device, batch, rows, pattern):
    offsets = torch.arange(batch, device=kernel_device) % 5 - (rows - 1)
    arguments = {"q_len": rows, "kv_len": 3, "q_offset": offsets, "unmask_empty_rows": rows > 1}
    assert_same_bits(
        pattern.to_dense(**arguments, backend="native"), pattern.to_dense(**arguments, backend="python")
    )


@pytest.mark.parametrize("offset", [2**31 - 20, 2**32 - 20, 2**60 - 64, -(2**32) - 20])
@pytest.mark.parametrize(
    "mask", [pm.sliding_window(7), pm.chunked(7) | pm.dilated(11), pm.prefix(2**32)], ids=repr
)
def test_positions_past_32_bits(kernel_device, mask, offset):
    for q_offset in (offset + 3, torch.tensor(offset + 3, device=kernel_device)):
        arguments = {"q_len": 40, "q_offset": q_offset, "kv_offset": offset, "device": kernel_device}
        assert_same_bits(
            mask.to_dense(**arguments, backend="native"), mask.to_dense(**arguments, backend="python")
        )


def test_the_deepest_formula_of_the_largest_patterns(kernel_device):
    positions = torch.arange(90, device=kernel_device) % 71
    mask = pm.sliding_window(2, sinks=1)
    for size in range(3, 66):
        leaf = pm.sliding_window(size, sinks=size % 3 + 1)
        mask = ~leaf | mask if size % 2 else leaf & mask
    native, python = (mask.at(positions).to_dense(90, backend=name) for name in ("native", "python"))
    assert 0 < python.sum() < python.numel()
    assert_same_bits(native, python)


def test_64_patterns_for_each_of_many_heads(kernel_device):
    """The program is far larger than a CUDA kernel's parameters."""
    ids = torch.arange(40, device=kernel_device)

    def of_head(head):
        return functools.reduce(
            operator.or_, [pm.documents(ids // (head + 2)) & pm.dilated(n + 1) for n in range(32)]
        )

    mask = pm.per_head([of_head(head) for head in range(9)])
    assert_same_bits(mask.to_dense(40, backend="native"), mask.to_dense(40, backend="python"))
    assert_same_blocks(mask, 40, block_size=4)


@given(seeds)
def test_any_part_of_a_mask(kernel_device, rng):
    case = random_case(rng, kernel_device, shortest=1)
    whole = case.dense(backend="python", batch_size=case.batch)
    origin = Origin(*(rng.randrange(size) for size in whole.shape))
    shape = tuple(rng.randint(1, size - first) for size, first in zip(whole.shape, origin, strict=True))
    expected = whole[tuple(slice(first, first + size) for first, size in zip(origin, shape, strict=True))]
    for backend in ("native", "python"):
        assert torch.equal(write(case.request(backend), shape, origin=origin), expected)
