"""Lowering and encoding."""

import enum
from unittest import mock

import torch

import pymask as pm
from pymask._backends import extension, ops
from pymask._core import opcodes
from pymask._core.program import head_choices


def test_python_and_the_kernels_number_their_enums_alike():
    enums = {
        name: value
        for name, value in vars(opcodes).items()
        if isinstance(value, enum.EnumMeta) and len(value)
    }
    assert {name: dict(value.__members__) for name, value in enums.items()} == extension.kernels.enums


def test_a_call_lowers_once_and_holds_each_tensor_once(monkeypatch):
    parents, positions = torch.arange(2000) // 2 - 1, torch.arange(2000) % 300
    local = (pm.sliding_window(9, sinks=2) | pm.chunked(4)).at(positions)
    mask = pm.per_head([pm.tree(parents) & local, pm.tree(parents) & ~local] * 2)
    monkeypatch.setattr(ops, "tree_ranks", mock.Mock(wraps=ops.tree_ranks))
    monkeypatch.setattr(ops, "dense_kernel", mock.Mock(wraps=ops.dense_kernel))
    pm.attention(*torch.randn(3, 1, 4, 2000, 16), mask & pm.sliding_window(100))
    assert ops.tree_ranks.call_count == 1
    assert ops.dense_kernel.call_count > 1
    tensors, code = ops.dense_kernel.call_args.args[1:3]
    assert (len(tensors), head_choices(code)) == (2, [0, 1, 0, 1]), (
        "the ranks and the positions, in two formulas"
    )


def test_masks_that_share_their_code_keep_their_own_tensors():
    first, second = torch.tensor([1, 1, 0]), torch.tensor([0, 1, 1])
    for one, other in ((first, first), (first, second), (second, first), (second, second)):
        for dtype in (torch.int64, torch.float8_e4m3fnuz, torch.float32):
            mask = pm.padding(one.to(dtype)) & pm.causal() & pm.padding(other.to(dtype))
            assert torch.equal(mask.to_dense(1, 3).flatten(), (one & other).bool())
