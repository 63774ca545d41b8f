"""Compiled FlexAttention under each pattern's BlockMask, as training runs it.

A mask_mod is inlined in flex's kernels. A heavy one spills registers, or runs out of shared memory, which is
an error on the mock GPU as on a real one.
"""

import contextlib
import copy

import mock_gpu
import pytest
import torch
import torch.nn.functional as F
from cases import KINDS
from flex_cases import BATCH, HEADS, LENGTH, flex_cases
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import flex_attention

import pymask as pm
from pymask._attention.flex import _kernel_options

NAMES = list(flex_cases("cpu"))
# Over both kernels, a thread may spill this much more than under the mask_mod by hand. A register is 4 bytes.
# The mask_mods are tuned for one GPU and the Triton of one torch.
MORE_SPILLED_BYTES = 128 if mock_gpu.CAPABILITY == 90 and torch.__version__ < "2.12" else 256


def test_every_pattern_has_a_case():
    assert set(KINDS) <= set(NAMES)


@pytest.mark.parametrize("name", NAMES)
def test_the_mask_mod_by_hand_is_the_same_mask(name):
    mask, by_hand = flex_cases("cpu")[name]
    pm.testing.assert_same_mask(
        mask.to_block_mask(LENGTH), by_hand, LENGTH, batch_size=BATCH, num_heads=HEADS
    )


def train(attend, head_size):
    """The output and the gradients."""
    torch.manual_seed(0)
    upstream, *inputs = (
        torch.randn(BATCH, HEADS, LENGTH, head_size, dtype=torch.bfloat16, device="cuda", requires_grad=i > 0)
        for i in range(4)
    )
    output = attend(*inputs)
    return [output, *torch.autograd.grad(output, inputs, upstream.to(output.dtype))]


def flex(blocks):
    torch._dynamo.reset()
    compiled = torch.compile(flex_attention, fullgraph=True, dynamic=False)
    # These are torch's own tiles at these sizes, except on a GPU with little shared memory.
    return lambda *inputs: compiled(*inputs, block_mask=blocks, kernel_options=_kernel_options(*inputs))


def assert_trains(blocks, seen, head_size):
    with sdpa_kernel(SDPBackend.MATH):
        expected = train(
            lambda *inputs: F.scaled_dot_product_attention(*(x.float() for x in inputs), seen), head_size
        )
    for one, other in zip(train(flex(blocks), head_size), expected, strict=True):
        # bfloat16 keeps 8 bits, and a gradient sums many rounded terms.
        tolerance = 0.02 * (1 + other.abs().max().item())
        torch.testing.assert_close(one.float(), other.float(), atol=tolerance, rtol=0)


def spilled(usages):
    return sum(usage.spilled_bytes for usage in usages)


def recorded():
    if not mock_gpu.IS_ACTIVE:
        return contextlib.nullcontext([])
    from mock_gpu import triton_kernels

    return triton_kernels.recorded(spills_of=("forward", "backward"))


@pytest.mark.gpu
@pytest.mark.parametrize("head_size", [64, pytest.param(128, marks=pytest.mark.slow_on_mock)])
@pytest.mark.parametrize("name", NAMES)
def test_output_gradients_and_spills(name, head_size):
    """Only the mock tells the spills."""
    mask, by_hand = flex_cases("cuda")[name]
    blocks = mask.to_block_mask(LENGTH, device="cuda")
    with recorded() as own:
        assert_trains(blocks, mask.to_dense(LENGTH, device="cuda", backend="python"), head_size)
    assert [usage.kernel for usage in own] == ["forward", "backward"] * mock_gpu.IS_ACTIVE
    if spilled(own) > MORE_SPILLED_BYTES:
        rival = copy.copy(blocks)
        rival.mask_mod = by_hand
        with recorded() as theirs, mock_gpu.dry_run():
            train(flex(rival), head_size)
        assert spilled(own) <= spilled(theirs) + MORE_SPILLED_BYTES, (own, theirs)


@pytest.mark.gpu
@pytest.mark.parametrize("head_size", [64, 128])
@pytest.mark.parametrize("name", ["searched lists", "several tables"])
def test_the_heaviest_mask_mods_fit_in_shared_memory(name, head_size):
    cases = flex_cases("cuda")
    if name == "searched lists":  # no table has a column for keys in any order
        mask, geometry = (
            cases["many key_ranges"].mask,
            {"q_offset": 0, "kv_indices": torch.randperm(LENGTH).cuda()},
        )
    else:
        ids, table = torch.randint(9, (LENGTH,), device="cuda"), torch.rand(9, 9, device="cuda") < 0.7
        mask, geometry = pm.from_mask_mod(lambda b, h, q, k: table[ids[q], ids[k]]), {}
        mask = mask & cases["from_dense"].mask | cases["many selected"].mask & ~cases["many key_ranges"].mask
    assert_trains(mask.to_block_mask(LENGTH, **geometry), mask.to_dense(LENGTH, **geometry), head_size)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [32, LENGTH])
@pytest.mark.parametrize(
    ("dtype", "key_size", "value_size"),
    [(torch.bfloat16, 256, 256), (torch.float32, 96, 96), (torch.float32, 192, 128)],
    ids=str,
)
def test_attention_fits_its_tiles_to_large_heads(fresh_dynamo, dtype, key_size, value_size, rows):
    """torch's own tiles are too large for some of these, on every GPU."""
    tensors = [
        torch.empty(BATCH, *shape, dtype=dtype, device="cuda", requires_grad=rows == LENGTH)
        for shape in ((8, rows, key_size), (2, LENGTH, key_size), (2, LENGTH, value_size))
    ]
    table = torch.ones(rows, LENGTH, dtype=torch.bool, device="cuda")
    with mock_gpu.dry_run():
        output = pm.attention(
            *tensors, flex_cases("cuda")["ids"].mask & pm.from_dense(table), enable_gqa=True, method="flex"
        )
    assert output.shape == (BATCH, 8, rows, value_size)
