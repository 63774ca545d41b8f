"""The mask_mod of a BlockMask: how light it is, and that it travels."""

import copy
import pickle
import pickletools
import types
from pathlib import Path

import pytest
import torch
from cases import NATIVE_KINDS, TABLES, assert_same_blocks, random_case, rows_of, seeds
from hypothesis import given, settings
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention.flex_attention import create_block_mask, create_mask

import pymask as pm

PLACES = torch.arange(300)
PACKED = torch.stack([PLACES % 70, PLACES % 110])
INTERVALS = {
    "causal": pm.causal(),
    "window": pm.window(left=9, right=3),
    "sinks": pm.sliding_window(20, sinks=4),
    "prefix": pm.causal() | pm.prefix(30),
    "prefix by sample": pm.causal() | pm.prefix([30, 50]),
    "ids": pm.causal() & pm.documents(PLACES // 70 * 12345 % 11),
    "position_ids": pm.causal() & pm.documents(position_ids=PACKED),
    "cu_seqlens": pm.sliding_window(40) & pm.documents(cu_seqlens=[0, 100, 300]),
    "lengths": pm.documents(lengths=[[100, 200], [7, 9]]),
}
ONE_SIDED = {
    "padding": pm.causal() & pm.padding(PACKED > 3) & pm.query_padding(PACKED > 2),
    "recurring ids": pm.documents(PACKED) | pm.groups(PACKED - 5),
    "tree": pm.tree(PLACES[:200] // 2 - 1, start=100),
    "grid": pm.neighborhood((15, 20), 5) & pm.chunked(7).at(PACKED),
    "heads": pm.per_head([pm.causal(), pm.dilated(3)]),
}


def graph_of(mask, **geometry):
    """As Inductor gets it: the four indices, and then each captured tensor, are the inputs."""
    mask_mod = mask.to_block_mask(300, **geometry).mask_mod
    script, tables = mask_mod.args

    def function(b, h, q, k, *own):
        return mask_mod.func(script, [Indexed(table) for table in own], b, h, q, k)

    return make_fx(function)(*(torch.zeros((), dtype=torch.int32) for _ in range(4)), *tables)


class Indexed:
    def __init__(self, table):
        self.table = table

    def __getitem__(self, index):
        return torch.ops.aten.index(self.table, [index])


@pytest.mark.parametrize("geometry", [{}, {"q_offset": torch.tensor([0, 5])}], ids=["plain", "offsets"])
@pytest.mark.parametrize("name", INTERVALS)
def test_inductors_interval_analysis_accepts(name, geometry):
    packing = pytest.importorskip("torch._inductor.kernel.flex.interval_mask_packing")
    from torch._inductor.sizevars import SizeVarAllocator
    from torch._inductor.virtualized import V

    with V.set_graph_handler(types.SimpleNamespace(sizevars=SizeVarAllocator())):
        assert packing.select_packed_mask_intervals(graph_of(INTERVALS[name], **geometry))
        assert (
            name != "causal" or packing.select_packed_mask_intervals(graph_of(ONE_SIDED["padding"])) is None
        )


@pytest.mark.parametrize("name", INTERVALS | ONE_SIDED)
def test_no_table_is_bool_or_read_by_query_and_key_together(name):
    graph = graph_of((INTERVALS | ONE_SIDED)[name]).graph
    row, column = list(graph.nodes)[2:4]
    sides = {row: {row}, column: {column}}
    for node in graph.nodes:
        sides.setdefault(node, set().union(*(sides[source] for source in node.all_input_nodes)))
    loads = [node for node in graph.nodes if node.target is torch.ops.aten.index.Tensor]
    assert loads
    assert all(len(sides[node]) < 2 and node.meta["val"].dtype is not torch.bool for node in loads)


@pytest.mark.parametrize(
    "mask",
    [
        pm.causal(),
        pm.sliding_window(3, sinks=1),
        pm.chunked(3) | pm.dilated(4),
        pm.block_causal(2) | pm.prefix(3),
    ],
    ids=repr,
)
@pytest.mark.parametrize("offset", [0, -7, 2**60 - 999])
def test_position_patterns_are_right_at_any_length(mask, offset):
    mask_mod = mask.to_block_mask(2, kv_offset=offset).mask_mod
    assert torch.equal(create_mask(mask_mod, 1, 1, 500, 500, "cpu"), mask.to_dense(500, kv_offset=offset))


@settings(max_examples=settings.default.max_examples // 4)
@given(seeds)
def test_it_pickles_copies_and_moves(rng):
    case = random_case(rng, longest=20, shortest=1, kinds=NATIVE_KINDS)
    original, dense = case.mask.to_block_mask(**case.geometry, block_size=4), case.dense()
    for twin in (pickle.loads(pickle.dumps(original)), copy.deepcopy(original), original.to("cpu")):
        assert all(torch.equal(getattr(twin, name), getattr(original, name)) for name in TABLES)
        assert torch.equal(create_mask(twin.mask_mod, *dense.shape, "cpu"), dense)
    assert create_mask(original.to("meta").mask_mod, *dense.shape, "meta").is_meta
    assert all(table.is_meta for table in original.to("meta").mask_mod.args[1])
    assert all(table.is_cpu for table in original.mask_mod.args[1])


def test_other_block_masks_move_as_before():
    pm.causal().to_block_mask(2)
    theirs = create_block_mask(lambda b, h, q, k: k <= q, 1, 1, 2, 2, "cpu")
    assert theirs.to("meta").mask_mod is theirs.mask_mod


def test_a_stored_mask_mod_still_loads_and_names_nothing_private():
    stored = (Path(__file__).parents[1] / "data/mask_mod.pickle").read_bytes()
    assert rows_of(create_mask(pickle.loads(stored), 1, 1, 4, 4, "cpu")) == "1000 1100 1011 0111"
    fresh = pickle.dumps(pm.causal().to_block_mask(4))
    assert {word for _, word, _ in pickletools.genops(fresh) if "pymask" in str(word)[:20]} == {"pymask.flex"}


def packed_blocks(length):
    return (pm.causal() & pm.documents(torch.arange(length) // 3)).to_block_mask(length, block_size=2)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.slow
def test_it_leaves_a_data_loader_worker(method):
    loader = torch.utils.data.DataLoader(
        [4, 6],
        batch_size=None,
        collate_fn=packed_blocks,
        num_workers=1,
        multiprocessing_context=method,
        timeout=120,
    )
    cells = [rows_of(create_mask(mask.mask_mod, *mask.shape, "cpu")) for mask in loader]
    assert cells == ["1000 1100 1110 0001", "100000 110000 111000 000100 000110 000111"]


@settings(max_examples=settings.default.max_examples // 8)
@given(seeds)
def test_long_lists_that_are_searched(monkeypatch, rng):
    """At these sizes they would otherwise become tables."""
    monkeypatch.setattr("pymask._outputs.mask_mod_lookups._SMALL_TABLE", -(2**40))
    case = random_case(rng, longest=20, shortest=1, kinds=("key_ranges", "selected", "causal"))
    dense = case.dense()
    assert torch.equal(
        create_mask(case.mask.to_block_mask(**case.geometry).mask_mod, *dense.shape, "cpu"), dense
    )


@pytest.mark.parametrize("block", [1, (3, 4)])
@pytest.mark.parametrize("kv_offset", [0, 8, -5, [4, -7]])
def test_long_lists_that_become_tables(device, block, kv_offset):
    """Where the keys start on a block's edge, the tiles' states come from that table too."""
    rows = 30 if block == 1 else 10
    mask = pm.selected(torch.randint(-2, 50, (2, 3, rows, 12), device=device), block_size=block)
    geometry = {"q_len": 30, "kv_len": 47, "kv_offset": kv_offset}
    for each in (mask & pm.causal(), ~mask):
        dense, actual = each.to_dense(**geometry), each.to_block_mask(**geometry, block_size=4)
        assert_same_blocks(each, **geometry, block_size=4)
        assert torch.equal(create_mask(actual.mask_mod, *dense.shape, device), dense)


def test_long_lists_take_memory_that_is_linear_in_the_length():
    length = 2**15
    starts = torch.arange(length)[None, :, None] - 4 * torch.arange(9)
    tables = pm.key_ranges(starts, starts + 2).to_block_mask(length).mask_mod.args[1]
    assert sum(table.nbytes for table in tables) < length**2 / 16
