"""pymask.flex against torch's functions, on every mask of attention-gym."""

import inspect
import re

import pytest
import torch
from cases import assert_same_tables
from flex_checks import assert_same_block_mask, is_split
from torch.nn.attention import flex_attention as theirs

import pymask as pm

pytest.importorskip("attn_gym")
from benchmarks.gym import gym_masks

GYM = gym_masks(512)


@pytest.mark.parametrize("name", GYM)
def test_attention_gym(kernel_device, name):
    function, q_len, kv_len = (
        gym_masks(512, kernel_device)[name] if kernel_device.type == "cuda" else GYM[name]
    )
    arguments = function, None, None, q_len, kv_len, kernel_device
    expected = theirs.create_mask(*arguments)
    assert 0 < expected.sum() < expected.numel()
    assert torch.equal(pm.flex.create_mask(*arguments), expected)
    assert_same_block_mask(*arguments, BLOCK_SIZE=(32, 16))
    assert is_split(GYM[name].function, q_len, batch_size=1, num_heads=1)


def test_every_mask_of_attention_gym_is_used():
    from attn_gym import masks

    offered = {name for name in vars(masks) if re.fullmatch(r"generate_\w+|causal_mask|\w+_mask_mod", name)}
    assert len(offered) > 15
    assert offered <= set(re.findall(r"gym\.(\w+)", inspect.getsource(gym_masks)))


def test_under_compile(fresh_dynamo):
    function = GYM["documents"].function
    actual = torch.compile(pm.flex.create_block_mask, fullgraph=True, backend="aot_eager")(
        function, None, None, 512, 512, "cpu"
    )
    expected = theirs.create_block_mask(function, None, None, 512, 512, "cpu")
    assert_same_tables(actual, expected)
