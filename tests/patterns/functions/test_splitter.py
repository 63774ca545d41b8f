"""from_mask_mod against torch's own evaluation of the same function."""

import functools
import itertools
import math
import pickle
import random
import traceback

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from cases import rows_of, seeds, splittable, unsplittable
from flex_checks import is_split, torchs_mask
from hypothesis import given, note, settings
from programs import BATCH, HEADS, LONGEST, random_program
from torch.nn.attention.flex_attention import and_masks, create_mask, noop_mask, or_masks

import pymask as pm
from pymask._backends import opaque
from pymask._backends.binding import GeometryArgs, bind
from pymask._core.expression import leaves


@settings(max_examples=settings.default.max_examples * 2)
@given(seeds)
def test_random_programs(monkeypatch, rng):
    monkeypatch.setattr(opaque, "_TILE", 4)
    function, source = random_program(rng)
    note(source)
    whole = torchs_mask(function, BATCH, HEADS, LONGEST, LONGEST)
    if whole is not None:
        mask = pm.from_mask_mod(function, batch_size=BATCH, num_heads=HEADS)
        q, k = rng.choice([0, 0, 9]), rng.choice([0, 0, 5])
        places = rng.choice(
            [{"q_offset": q}, {"q_offset": torch.tensor(q)}, {"q_indices": range(q, LONGEST)}]
        )
        assert torch.equal(
            mask.to_dense(LONGEST - q, LONGEST - k, kv_offset=k, **places), whole[:, :, q:, k:]
        )


def test_most_random_programs_are_accepted_and_many_split():
    """Otherwise the test above would compare torch with itself."""
    functions = [random_program(random.Random(seed))[0] for seed in range(100)]
    accepted = [function for function in functions if torchs_mask(function, BATCH, HEADS, 2, 2) is not None]
    assert len(accepted) >= 80
    assert 30 <= sum(is_split(function, batch_size=BATCH, num_heads=HEADS) for function in accepted) <= 75


IDS = torch.tensor([0, 0, 1, 1, 1, 2] * 7)
EXTREME = torch.tensor([-(2**63), 2**63 - 1, 0, -1, 2**62] * 8)
NARROW = torch.tensor([-128, 127, 100, -100, 0] * 8, dtype=torch.int8)
REAL = torch.tensor([0.1, torch.nan, 2.0**24, 2.0**24 + 2, -0.0] * 8)
UNSIGNED, SCORES = EXTREME.to(torch.uint64), (torch.arange(3200) * 0.37 % 1).view(2, 40, 40)
TABLE = torch.arange(1600).view(40, 40) % 7 < 3


def in_place(b, h, q, k):
    seen = k <= q
    alias = seen
    seen &= q - k < 5
    return alias


def through_a_view(b, h, q, k):
    own = q + 0
    view = own.view(())
    view += 3
    return k <= own


def hides_errors(b, h, q, k):
    try:
        return (k <= q).logical_not_()
    except Exception:
        return k < 0


def asks_about_types(b, h, q, k):
    gap = q - k
    is_eager = isinstance(gap, torch.Tensor) and gap.dim() == 0 and gap.dtype is torch.int64 and q.is_cpu
    return gap >= torch.tensor(0 if is_eager else 5, device=q.device)


def by_keyword(b, h, q, k):
    gap = q - k
    F.relu(gap, inplace=True)
    return gap == 0


def by_position(b, h, q, k):
    own = q - 9
    F.relu(own, True)
    return own >= k


def by_overload(b, h, q, k):
    own = q + 0
    torch.ops.aten.add_.Tensor(own, 3)
    return own >= k


def by_script(b, h, q, k):
    own = q + 0
    scripted_increment()(own)
    return own >= k


@functools.cache
def scripted_increment():
    return torch.jit.CompilationUnit("def increment(x):\n    x.add_(3)\n").increment


def through_bool(b, h, q, k):
    allowed = TABLE[q, k]
    seen = allowed.bool()
    seen &= q >= k
    return allowed


def through_an_item(b, h, q, k):
    row = IDS.view(21, 2)[q // 2]
    item = row[0]
    item += 1
    return row[0] == IDS[k]


def divided_in_place(b, h, q, k):
    q //= 4
    k //= 4
    seen = TABLE[q, k]
    seen &= k <= q
    return seen


@torch.library.custom_op("pymask_tests::add", mutates_args=())
def ring_add(x: torch.Tensor, n: int) -> torch.Tensor:
    return (x + n) % 5


ring_add.register_vmap(lambda info, dims, x, n: (ring_add(x, n), dims[0]))

SPLIT = {
    "a custom op named add": lambda b, h, q, k: torch.ops.pymask_tests.add(q, 2) == k,
    "divided in place": divided_in_place,
    "NumPy": lambda b, h, q, k: (q - k < np.int64(5)) & (q // np.int32(7) == k // np.uint8(7)),
    "float bounds": lambda b, h, q, k: (
        (q - k < 10 / 2) & (q - k >= -2.5) & ((q + k) % 4 != 0.5) & (q - k != 3.00000001)
    ),
    "infinite bounds": lambda b, h, q, k: (q - k < math.inf) & ~(q - k <= -math.inf) & (k <= q),
    "a trailing bool": lambda b, h, q, k: ((k <= q) & (q - k < 5)).bool(),
    "slices": lambda b, h, q, k: (IDS.view(7, 6)[q // 6][1:4] == k[None]).any(),
    "noop": noop_mask,
    "and_masks": and_masks(lambda b, h, q, k: k <= q, or_masks(noop_mask, lambda b, h, q, k: k < 3)),
    "wrapping int64": lambda b, h, q, k: (EXTREME[q] - EXTREME[k]).abs() <= 2**62,
    "wrapping int8": lambda b, h, q, k: NARROW[q] + NARROW[k] > NARROW[k],
    "wrapping positions": lambda b, h, q, k: q * 2**62 - k * 2**61 >= 0,
    "negative indices": lambda b, h, q, k: (IDS[q - 3] == IDS[-k]) & TABLE[-q, k - 40],
    "floats on one side": lambda b, h, q, k: (REAL[q] > 0) | ((q / 4).floor().long() == k // 4),
    "residues": lambda b, h, q, k: ((q - k).abs() % 5 < 2) ^ ((q + k) % 3 == 1),
    "NaN": lambda b, h, q, k: ~(REAL[q] < REAL[k]),
    "unsigned ids": lambda b, h, q, k: (
        (UNSIGNED[q] == UNSIGNED[k]) ^ (IDS.to(torch.uint16)[q] != IDS.to(torch.uint16)[k])
    ),
    "int32 against a 0-dim int64": lambda b, h, q, k: IDS.int()[q] - IDS.int()[k] < IDS[5],
    "a transposed table": lambda b, h, q, k: TABLE[k, q] ^ TABLE[k // 3, q // 2],
    "some rows of a table": lambda b, h, q, k: SCORES[1, -q, k] > 0.5,
    "in place": in_place,
    "types": asks_about_types,
}
OPAQUE = {
    "inplace=True": by_keyword,
    "inplace by position": by_position,
    "an in-place overload": by_overload,
    "TorchScript": by_script,
    "an alias by bool": through_bool,
    "an alias by index": through_an_item,
    "int8 against a 0-dim that it cannot hold": lambda b, h, q, k: NARROW[q] - NARROW[k] < torch.tensor(300),
    "product": lambda b, h, q, k: (q * k) % 3 == 0,
    "floats": lambda b, h, q, k: REAL[q] - REAL[k] >= 1,
    "Toeplitz": lambda b, h, q, k: TABLE[0][q - k] & (k <= q),
    "wrapping residue": lambda b, h, q, k: (EXTREME[q] - EXTREME[k]) % 3 == 0,
    "hundreds of terms": or_masks(*(lambda b, h, q, k, n=n: q * 7 - k * 3 == 2 * n for n in range(300))),
    "view": through_a_view,
    "hidden error": hides_errors,
    "nested vmap": lambda b, h, q, k: torch.vmap(lambda x: x >= k)(torch.stack([q, q // 2])).all(),
    "constant": lambda b, h, q, k: torch.tensor(True),
}


@pytest.mark.parametrize("name", SPLIT | OPAQUE)
def test_awkward_functions_give_torchs_answer(kernel_device, monkeypatch, name):
    monkeypatch.setattr(opaque, "_TILE", 8)
    function = (SPLIT | OPAQUE)[name]
    if torch.__version__ < "2.11" and name == "some rows of a table":
        pytest.skip("this torch takes no int in an index")
    if kernel_device.type == "cpu":
        assert torch.equal(
            pm.from_mask_mod(function).to_dense(40), create_mask(function, 1, 1, 40, 40, "cpu")
        )
    assert is_split(function) == (name in SPLIT)


@pytest.mark.parametrize("function", [by_script, by_position, in_place, divided_in_place])
def test_writes_are_seen_in_inference_mode_and_never_reach_the_caller(function):
    expected = create_mask(function, 1, 1, 40, 40, "cpu")
    with torch.inference_mode():
        places = torch.arange(40)
        actual = pm.from_mask_mod(function).to_dense(40, q_indices=places, kv_indices=places)
    assert torch.equal(actual, expected)
    assert places.tolist() == list(range(40))


@pytest.mark.parametrize("name", ["eq", "ne", "le", "lt", "ge", "gt"])
def test_float_bounds_round_as_in_torch(name):
    for bound in (2.0**24 - 1, 2.0**24, 2.0**24 + 1, 2.0**23 + 0.5, -0.0, -1.5, 1e30, math.nan, -math.inf):
        shift = int(bound) if abs(bound) < 2**30 else 0

        def function(b, h, q, k, bound=bound, shift=shift):
            return getattr(q + shift - k, name)(bound)

        assert torch.equal(pm.from_mask_mod(function).to_dense(6), create_mask(function, 1, 1, 6, 6, "cpu"))


@pytest.mark.parametrize("name", ["eq", "ne", "le", "lt", "ge", "gt"])
def test_floats_compare_as_in_torch(name):
    values = torch.tensor(
        [0.0, -0.0, 0.1, -0.1, 1e-42, 2.0**24 + 1, math.nan, math.inf, -math.inf], dtype=torch.float64
    )
    whole = torch.tensor([0, 1, -1, 2**24, 2**24 + 1, 2**53 + 1, 70000, -(2**63), 2**63 - 1])
    sides = [
        whole,
        *(values.to(dtype) for dtype in (torch.float64, torch.float32, torch.float16, torch.bfloat16)),
    ]
    for one, other in itertools.product(sides, sides):

        def function(b, h, q, k, one=one, other=other):
            return getattr(one[q], name)(other[k])

        assert is_split(function, length=9)
        assert torch.equal(pm.from_mask_mod(function).to_dense(9), create_mask(function, 1, 1, 9, 9, "cpu"))


def test_a_transposed_table_of_several_words():
    table = torch.rand(210, 200) < 0.5
    mask = pm.from_mask_mod(lambda b, h, q, k: table[k, q])
    assert torch.equal(mask.to_dense(197, 205, q_offset=3, kv_offset=5)[0, 0], table.T[3:, 5:])
    assert torch.equal(pm.from_dense(table.T).count(200, 210)[0, 0], table.sum(0))
    assert pm.from_dense(table.T.tril(-128).T.contiguous().T).to_block_mask(
        200, 210
    ).kv_num_blocks.tolist() == [[[0, 1]]]


def test_a_compared_table_is_read_only_in_the_rows_asked_for():
    scores = torch.arange(-3, 5).expand(2**24, 8)
    mask = pm.from_mask_mod(lambda b, h, q, k: scores[q, k] > 0)
    assert rows_of(mask.to_dense(1, 8, q_offset=7)) == "00001111"
    tests = leaves(bind(mask._formula, GeometryArgs(1, 8, 7)).lowered())
    assert max(tensor.numel() for test in tests for tensor in test.tensors()) == 8


def branching(b, h, q, k):
    def early():
        return torch.cond(h == 0, lambda k: k <= q, lambda k: IDS[k] == IDS[q], (k,))

    return torch.cond(q < 4, early, lambda: k > q, ())


@pytest.mark.parametrize("is_compiled", [False, True])
def test_cond_chooses_for_each_cell(fresh_dynamo, is_compiled):
    """torch's own create_mask fails on this, or pairs each row with the column of the same index."""
    build = lambda: pm.from_mask_mod(branching, num_heads=2).to_dense(6, 9, q_offset=0)  # noqa: E731
    q, k = torch.arange(6)[:, None], torch.arange(9)
    expected = torch.where(q < 4, torch.stack([k <= q, IDS[k] == IDS[q]]), k > q)[None]
    assert torch.equal(
        (torch.compile(build, fullgraph=True, backend="eager") if is_compiled else build)(), expected
    )
    with pytest.raises(Exception, match="uses h"):
        pm.from_mask_mod(branching).to_dense(6)


def test_position_functions_lower_like_patterns():
    mask = pm.from_mask_mod(lambda b, h, q, k: ((q >= k) & (q - k < 8)) | (k < 1) & (k <= q))
    assert not any(test.reads_tensors() for test in leaves(bind(mask._formula, GeometryArgs(9)).lowered()))
    assert mask.to_sdpa(8) == {"attn_mask": None, "is_causal": True}


def test_a_function_runs_only_on_undecided_tiles():
    cells = []

    def function(b, h, q, k):
        return (k <= q) & (q - k < 100) & ((q * k) % 3 == 0)

    def counting(function, samples, heads, q, k):
        cells.append(q.shape[1] * k.shape[1])
        return evaluate(function, samples, heads, q, k)

    from pymask._patterns.functions.pattern import evaluate

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("pymask._patterns.functions.pattern.evaluate", counting)
        blocks = pm.from_mask_mod(function).to_block_mask(4096)
    assert blocks.kv_num_blocks.flatten().tolist() == [1] + [2] * 31
    assert 0 < sum(cells) <= 63 * 128**2 + 1


def test_a_much_slower_path_says_so(monkeypatch):
    monkeypatch.setattr(opaque, "_CELLS_WORTH_A_WARNING", 300**2)
    with pytest.warns(RuntimeWarning, match="could not split.*`mul`"):
        pm.from_mask_mod(OPAQUE["product"]).to_block_mask(300)


def test_a_closure_is_read_anew():
    width = torch.tensor(1)
    mask = pm.from_mask_mod(lambda b, h, q, k: (q - k).abs() < width)
    assert rows_of(mask.to_dense(2)) == "10 01"
    width += 1
    assert rows_of(mask.to_dense(2)) == "11 11"


@pytest.mark.parametrize(
    ("function", "kind"),
    [
        (lambda b, h, q, k: 1 / 0, ZeroDivisionError),
        (lambda b, h, q, k: IDS[q + 40] == IDS[k], IndexError),
        (lambda b, h, q, k: TABLE[q, k + 38], IndexError),
        (lambda b, h, q, k: k <= q and k > 0, RuntimeError),
    ],
)
def test_an_error_arrives_with_its_traceback(function, kind, backend):
    out = torch.full((1, 1, 4, 4), 7.0)
    with pytest.raises(kind) as caught:
        pm.from_mask_mod(function).to_dense(4, backend=backend, out=out)
    assert function.__code__ in [frame.f_code for frame, _ in traceback.walk_tb(caught.value.__traceback__)]
    assert (out == 7).all()


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (
            lambda o: pm.from_mask_mod(lambda b, h, q, k: k <= q + b).to_dense(3, **o),
            ValueError,
            "uses b.*batch_size",
        ),
        (
            lambda o: pm.from_mask_mod(lambda b, h, q, k: q * k > IDS[h], batch_size=2).to_dense(3, **o),
            ValueError,
            "uses h.*num_heads",
        ),
        (lambda o: pm.from_mask_mod(noop_mask).to_dense(2, 3, **o), ValueError, "pass q_offset=0"),
        (lambda o: pm.from_mask_mod(lambda b, h, q, k: q - k).to_dense(3, **o), TypeError, "0-dim bool"),
        (lambda o: pm.from_mask_mod(lambda s, b, h, q, k: s), TypeError, r"must take \(b, h, q, k\)"),
        (lambda o: pm.from_mask_mod(IDS), TypeError, "function"),
        (lambda o: pm.from_mask_mod(noop_mask, num_heads=-1), ValueError, "num_heads"),
        (
            lambda o: (pm.from_mask_mod(noop_mask, batch_size=3) & pm.prefix([1, 2])).to_dense(3, **o),
            ValueError,
            "batch of 1, or 2",
        ),
    ],
)
def test_mistakes(call, kind, message, backend):
    with pytest.raises(kind, match=message):
        call({"backend": backend})


def test_it_pickles_if_the_function_does():
    assert pickle.loads(pickle.dumps(pm.from_mask_mod(noop_mask, num_heads=2))).to_dense(2).shape == (
        1,
        2,
        2,
        2,
    )
    with pytest.raises((pickle.PicklingError, AttributeError)):
        pickle.dumps(pm.from_mask_mod(lambda b, h, q, k: k <= q))


@pytest.mark.parametrize("function", [splittable, unsplittable])
def test_compiled_outputs_and_attention(fresh_dynamo, function):
    def build(widths, valid, query):
        mask = pm.from_mask_mod(
            lambda b, h, q, k: function(widths, b, h, q, k), batch_size=2, num_heads=2
        ) & pm.padding(valid)
        length = valid.shape[1]
        return mask.to_dense(length), mask.count(length), pm.attention(query, query, query, mask)

    graphs = []
    compiled = torch.compile(
        build, fullgraph=True, dynamic=True, backend=lambda graph, _: graphs.append(graph) or graph
    )
    for length in (70, 33):
        valid = torch.arange(length) >= torch.tensor([[0], [4]])
        arguments = torch.randint(8, (2, 2)), valid, torch.randn(2, 2, length, 8)
        torch.testing.assert_close(compiled(*arguments), build(*arguments))
    assert ["pymask.dense" in graph.code for graph in graphs] == [function is splittable]


@pytest.mark.parametrize(
    "function",
    [
        *(asks_about_types, through_a_view, lambda b, h, q, k: k <= q.real, by_keyword, by_overload),
        *(
            through_bool,
            through_an_item,
            SPLIT["slices"],
            SPLIT["float bounds"],
            SPLIT["NaN"],
            SPLIT["some rows of a table"],
        ),
    ],
)
def test_compiled_code_is_not_fooled_by_stand_ins(fresh_dynamo, function):
    if torch.__version__ < "2.13" and function is asks_about_types:
        pytest.skip("this torch cannot compile `is` on a constant tensor")
    if torch.__version__ < "2.11" and function is SPLIT["some rows of a table"]:
        pytest.skip("this torch takes no int in an index")
    build = torch.compile(lambda: pm.from_mask_mod(function).to_dense(9), fullgraph=True, backend="eager")
    assert torch.equal(build(), create_mask(function, 1, 1, 9, 9, "cpu"))


def test_a_function_that_splits_reads_no_value(monkeypatch):
    """Reading a meta tensor raises. Here pymask takes one for a device whose tensors hold values."""
    monkeypatch.setattr("pymask._backends.binding._META", None)
    ids, table = IDS.to("meta"), TABLE.to("meta")
    mask = pm.from_mask_mod(lambda b, h, q, k: ((ids[q] - ids[k]).abs() < 2) & table[q // 2, k // 2])
    assert mask.to_block_mask(40, device="meta").kv_indices.is_meta


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no jit.trace")
def test_jit_trace_is_sent_to_export():
    with pytest.raises(RuntimeError, match=r"Use torch\.export"):
        torch.jit.trace(lambda x: pm.from_mask_mod(noop_mask).to_dense(x.shape[0]), torch.zeros(3))
