"""Malformed calls may raise, but never crash. `make sanitize` runs these under ASan and UBSan."""

import contextlib
import inspect
import math

import numpy as np
import torch
from cases import DTYPES, INT64_MAX, INT64_MIN, random_case, seeds
from hypothesis import given

import pymask as pm
from pymask._lowering import Program
from pymask._request import resolve

EDGES = [0, 1, -1, 2, 3, 7, 33, 64, 2**31, -(2**31), 2**32 + 1, 2**60, 2**62, INT64_MAX, INT64_MIN]
ALL_DTYPES = [
    *DTYPES,
    torch.int64,
    torch.int64,
    torch.int32,
    torch.int8,
    torch.uint8,
    torch.uint64,
    torch.complex64,
]


def odd_tensor(rng, shape=None, dtype=None, device="cpu"):
    if shape is None:
        shape = [rng.choice([0, 1, 1, 2, 3, 7]) for _ in range(rng.randint(0, 5))]
    strides = [rng.choice([0, 1, 2, 7, 49]) for _ in shape]
    size = 1 + sum(max(n - 1, 0) * stride for n, stride in zip(shape, strides, strict=True))
    values = torch.tensor(rng.choices(rng.choice([EDGES, [0, 1]]), k=size), device=device)
    return values.to(dtype or rng.choice(ALL_DTYPES)).as_strided(shape, strides)


def junk(rng):
    fixed = [
        None,
        True,
        1.5,
        math.nan,
        "cpu",
        "x",
        [],
        [[]],
        [0, 1],
        [[1], [1, 2]],
        [None],
        {},
        2**64,
        np.int8(3),
        (2, 3),
    ]
    return rng.choice([rng.choice(EDGES), rng.choice(fixed), odd_tensor(rng), rng.choice(ALL_DTYPES)])


def spoilt(rng, function, good):
    """The good arguments, but for one or two."""
    names = list(inspect.signature(function).parameters)
    return {**good, **{name: junk(rng) for name in rng.sample(names, min(len(names), rng.randint(1, 2)))}}


@given(seeds)
def test_public_functions_raise_only_their_own_errors(rng):
    case, ids = random_case(rng, longest=12), torch.zeros(2, 3, dtype=torch.int64)
    mask, geometry = case.mask, {name: value for name, value in case.geometry.items() if name != "device"}
    query = torch.zeros(2, 2, 3, 4)
    for function, good in (
        *((method, geometry) for method in (mask.to_dense, mask.to_sdpa, mask.to_block_mask, mask.draw)),
        (mask.to_varlen, {"seq_len": 3}),
        (mask.at, {}),
        *((make, {"size": 2}) for make in (pm.sliding_window, pm.chunked, pm.block_causal)),
        *((make, {}) for make in (pm.padding, pm.documents, pm.groups, pm.prefix, pm.dilated)),
        (pm.window, {"left": 1, "right": 1}),
        (pm.tree, {"parents": [-1, 0]}),
        (pm.causal_mask, {"inputs": ids, "attention_mask": ids}),
        (pm.padding_mask, {"attention_mask": ids}),
        (pm.attention, {"query": query, "key": query, "value": query, "mask": pm.sliding_window(2)}),
    ):
        arguments = spoilt(rng, function, good)
        if isinstance(arguments.get("device"), int):  # a GPU index, which torch judges
            del arguments["device"]
        try:
            result = function(**arguments)
            if isinstance(result, pm.Mask):
                assert torch.equal(*(result.to_dense(3, backend=name) for name in ("native", "python")))
        except (TypeError, ValueError) as error:
            assert type(error) in (TypeError, ValueError)


@given(seeds)
def test_ops_stay_inside_their_outputs(kernel_device, rng):
    case, device = random_case(rng, kernel_device, longest=40), kernel_device
    given = [case.geometry.get(name) for name in ("q_len", "kv_len", "q_offset", "q_indices", "kv_offset")]
    program, (rows, columns) = Program(resolve(case.mask._formula, *given, device, "native")), given[:2]
    arenas = []

    def output(dtype, *shape):
        if rng.random() < 0.08:
            return odd_tensor(rng, rng.choice([None, shape]), rng.choice([None, dtype]), device)
        arenas.append(torch.full((math.prod(shape) + 128,), 1, dtype=dtype, device=device))
        return arenas[-1][64:-64].view(shape)

    def number(good):
        return rng.choice(EDGES) if rng.random() < 0.05 else good

    for _ in range(4):
        code, tensors = list(program.code), list(program.tensors)
        for _ in range(rng.randint(0, 3)):
            code[rng.randrange(len(code))] = rng.choice([rng.choice(EDGES), rng.randint(0, 12)])
        code = rng.choice(
            [code] * 9 + [code[: rng.randrange(len(code))], code + code[5:] * rng.choice([1, 70])]
        )
        # Same shapes with wild values are what an unchecked GPU tensor can hold.
        for i, tensor in enumerate(tensors):
            wild = odd_tensor(rng, tensor.shape, torch.int64, device)
            tensors[i] = rng.choice([tensor] * 4 + [wild] * 4 + [odd_tensor(rng, device=device)])
        size, ops = rng.choice([1, 5, 64]), torch.ops.pymask
        states = output(torch.uint8, case.batch, -(-rows // size), -(-columns // size))
        tables = [output(torch.int32, 2, 1, *shape) for shape in [(rows,), (rows, columns)] * 2]
        dense = output(rng.choice(DTYPES), case.batch, 1, rows, columns)
        for op, arguments in (
            (ops.dense, (dense, tensors, code, rng.choice([-1.0, 0.0, 1e300]), rng.random() < 0.5)),
            (
                ops.tile_states,
                (states, tensors, code, number(rows), number(columns), number(size), number(size)),
            ),
            (ops.block_lists, (*tables, odd_tensor(rng, (2, rows, columns), torch.uint8, device))),
            (
                ops.tree_ranks,
                (
                    output(torch.int64, 2, 2, rows),
                    odd_tensor(rng, rng.choice([None, (2, rows)]), None, device),
                ),
            ),
        ):
            with contextlib.suppress(TypeError, ValueError):
                op(*arguments)
    assert all((arena[:64] == 1).all() and (arena[-64:] == 1).all() for arena in arenas)
