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


def test_per_head_compares_only_masks_that_may_be_equal(monkeypatch):
    calls, real = [], pm._patterns.heads.are_same
    monkeypatch.setattr("pymask._patterns.heads.are_same", lambda *pair: calls.append(pair) or real(*pair))
    padded = [pm.padding(torch.ones(4)) for _ in range(50)]
    mask = pm.per_head([*padded, *padded, *(pm.sliding_window(1 + head % 50) for head in range(100))])
    assert (len(mask._formula.parts), len(calls)) == (100, 100)


def test_formulas_that_differ_only_in_their_shape_do_not_share_code():
    a, b, c = pm.sliding_window(2), pm.dilated(3), pm.chunked(3)
    for mask in (
        *(a & b, a | b, a & ~b, ~(a & b), ~(a | b), a & c, a & pm.block_causal(3), (a | b) & c, a | b & c),
        *(pm.per_head([a, b, b]), pm.per_head([a, a, b]), pm.per_head([a, b, a]) & c),
    ):
        assert torch.equal(mask.to_dense(9), mask.to_dense(9, backend="python")), mask
