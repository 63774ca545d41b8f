"""Malformed calls may raise, but never crash. `make sanitize` runs these under ASan and UBSan."""

import inspect
import math

import numpy as np
import torch
from cases import DTYPES, INT64_MAX, INT64_MIN, NATIVE_KINDS, TABLES, random_case, seeds
from hypothesis import given

import pymask as pm
from pymask._backends.native import program_args
from pymask._core.geometry import START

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
    names = [name for name in inspect.signature(function).parameters if name != "options"]
    return {**good, **{name: junk(rng) for name in rng.sample(names, min(len(names), rng.randint(1, 2)))}}


def outcome(function, arguments):
    """The tensors of a result, or the text of a picture or of an error of pymask's own kinds."""
    try:
        result = function(**arguments)
        result = result.to_dense(3) if isinstance(result, pm.Mask) else result
    except (TypeError, ValueError) as error:
        assert type(error) in (TypeError, ValueError)
        return repr(error)
    return [getattr(result, name) for name in TABLES] if hasattr(result, "mask_mod") else result


@given(seeds)
def test_both_backends_give_one_result_or_one_error(monkeypatch, rng):
    case, ids = random_case(rng, longest=12), torch.zeros(2, 3, dtype=torch.int64)
    mask, geometry = case.mask, {name: value for name, value in case.geometry.items() if name != "device"}
    query = torch.zeros(2, 2, 3, 4)
    for function, good in (
        *((method, geometry) for method in (mask.to_dense, mask.to_sdpa, mask.to_block_mask, mask.draw)),
        (mask.to_varlen, {"seq_len": 3}),
        (mask.at, {}),
        *((make, {}) for make in (pm.per_head, pm.query_padding, pm.from_mask_mod, mask.to)),
        *((method, geometry) for method in (mask.count, mask.to_intervals)),
        (mask.to_mha, {**geometry, "num_heads": 4}),
        (pm.neighborhood, {"shape": (2, 2), "size": 1}),
        (pm.key_ranges, {"start": ids, "end": ids + 2}),
        (pm.selected, {"indices": ids[..., None]}),
        (pm.from_dense, {"table": torch.eye(3).bool()}),
        (pm.documents, {"ids": ids, "query_ids": ids}),
        (pm.documents, {"cu_seqlens": [0, 2, 6], "seq_len": 3}),
        (pm.tree_positions, {"parents": [-1, 0]}),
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
            arguments["device"] = "cpu"
        results = []
        for backend in ("native", "python"):
            monkeypatch.setenv("PYMASK_BACKEND", backend)
            results.append(outcome(function, arguments))
        if isinstance(results[0], str) or isinstance(results[1], str):
            assert results[0] == results[1]
        else:
            torch.testing.assert_close(*results, equal_nan=True)


@given(seeds)
def test_ops_stay_inside_their_outputs(kernel_device, rng):
    case, device = random_case(rng, kernel_device, longest=40, kinds=NATIVE_KINDS), kernel_device
    good_tensors, good_code, good_geometry, *good_places = program_args(case.request(), START)
    rows, columns, planes = case.geometry["q_len"], case.geometry["kv_len"], (case.batch, case.heads)
    arenas = []

    def output(dtype, *shape):
        if spoils and rng.random() < 0.08:
            return odd_tensor(rng, rng.choice([None, shape]), rng.choice([None, dtype]), device)
        arenas.append(torch.full((math.prod(shape) + 128,), 1, dtype=dtype, device=device))
        return arenas[-1][64:-64].view(shape)

    def number(good):
        return rng.choice(EDGES) if spoils and rng.random() < 0.05 else good

    def held(tensor):
        """Same shapes with wild values are what an unchecked GPU tensor can hold."""
        if tensor is None:
            return None
        wild = odd_tensor(rng, tensor.shape, torch.int64, device)
        return rng.choice([tensor] * 4 + [wild] * 4 + [odd_tensor(rng, device=device)] * spoils)

    for spoils in (False, True, True, True):
        code = list(good_code)
        for _ in range(rng.randint(0, 3 * spoils)):
            code[rng.randrange(len(code))] = rng.choice([rng.choice(EDGES), rng.randint(0, 17)])
        code = rng.choice([code] * 9 + [code[: rng.randrange(len(code))], code * 2] * spoils)
        program = (
            list(map(held, good_tensors)),
            code,
            list(map(number, good_geometry)),
            *map(held, good_places),
        )
        size, slots, ops = rng.choice([1, 5, 64]), rng.choice([0, 1, 3]), torch.ops.pymask
        states = output(torch.uint8, *planes, -(-rows // size), -(-columns // size))
        tables = [output(torch.int32, 2, *shape) for shape in [(rows,), (rows, columns)] * 2]
        runs = [output(torch.int64, *planes, rows), output(torch.int32, *planes, rows)]
        runs += [output(torch.int32, *planes, rows, slots) for _ in range(2)]
        dense = output(rng.choice(DTYPES), *planes, rows, columns)
        hidden = rng.choice([-1.0, 0.0] + [1e300] * spoils)
        parents = odd_tensor(rng, *rng.choice([((2, rows), torch.int64)] + [(None, None)] * spoils), device)
        for op, arguments in (
            (ops.dense, (dense, *program, hidden, rng.random() < 0.5, False)),
            (ops.tile_states, (states, *program, *map(number, (rows, columns, size, size)))),
            (
                ops.block_lists,
                (*tables, odd_tensor(rng, (2, rows, columns), torch.uint8, device), True, spoils),
            ),
            (ops.tree_ranks, (output(torch.int64, 2, 1, rows, 3), parents)),
            (ops.first_indices, (output(torch.int32, 2, rows), parents)),
            (ops.run_starts, (output(torch.int32, 2, rows), parents)),
            *[(ops.row_runs, (*runs, *program, columns))] * (columns > 0),
        ):
            try:
                op(*arguments)
            except (TypeError, ValueError):
                assert spoils, "wild values alone must reach the kernel"
    assert all((arena[:64] == 1).all() and (arena[-64:] == 1).all() for arena in arenas)
