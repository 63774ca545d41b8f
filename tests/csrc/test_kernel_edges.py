"""Sizes and shapes that small random masks do not reach: a kernel's later turns, groups and tiles."""

import itertools

import pytest
import torch
from cases import DTYPES, assert_same_bits, assert_same_blocks, random_case, seeds
from hypothesis import given, settings
from usual_masks import MASKS

import pymask as pm
from pymask._backends import extension, native, reference
from pymask._backends.binding import GeometryArgs, bind
from pymask._core.geometry import Origin
from pymask._outputs.dense import write


def choose_tile_width(multiprocessors):
    """CUDA's tiles are wider on a smaller GPU. With no SMs at all, every mask gets the widest."""
    if hasattr(extension.kernels, "controls"):
        extension.kernels.controls.multiprocessors = multiprocessors


def assert_same_dense(mask, *lengths, **options):
    assert_same_bits(*(mask.to_dense(*lengths, **options, backend=name) for name in ("native", "python")))


@settings(max_examples=settings.default.max_examples // 4)
@given(seeds)
def test_some_rows_of_a_wide_mask(kernel_device, rng):
    choose_tile_width(rng.choice([0, 0, 1, 2]))
    case = random_case(rng, kernel_device, longest=rng.choice([1100, 2200]), shortest=1030)
    q_len, kv_len = case.geometry["q_len"], case.geometry["kv_len"]
    origin = Origin(0, 0, rng.randrange(q_len), 0)
    columns = max(1, rng.choice([kv_len, kv_len // 16 * 16]))
    shape = (case.batch, case.heads, min(rng.randint(1, 40), q_len - origin.row), columns)
    options = {"origin": origin, "dtype": rng.choice([torch.bool, rng.choice(DTYPES)])}
    if options["dtype"] is not torch.bool:
        options["hidden"] = -3.0
    assert_same_bits(*(write(case.request(name), shape, **options) for name in ("native", "python")))


@pytest.mark.parametrize("name", MASKS)
def test_usual_masks_in_the_widest_tiles(kernel_device, name):
    """A real GPU takes those for large masks only."""
    choose_tile_width(0)
    batch, rows = (8, 4099) if kernel_device.type == "cuda" else (1, 70)
    mask = MASKS[name][0](batch, 4099)
    assert_same_dense(mask, rows, 4099, q_offset=0 if rows > 70 else 2000, device=kernel_device)


@settings(max_examples=settings.default.max_examples // 4)
@given(seeds)
def test_many_short_rows_under_one_band(kernel_device, rng):
    """In CUDA one warp takes up to 256 of them."""
    choose_tile_width(rng.choice([0, 0, 1]))
    rows, columns = rng.choice([33, 257, 600]), rng.choice([rng.randint(1, 130), 128, 511, 512])
    left, right = (rng.choice([None, 0, rng.randint(0, 400), 2**63 - 1]) for _ in range(2))
    valid = torch.rand(2, columns, device=kernel_device) < rng.choice([0, 0.7, 1])
    mask = pm.per_head([pm.window(left=left, right=right), pm.causal()]) & pm.padding(valid)
    offset = rng.choice([-rng.randint(0, rows + 300), rng.randint(0, 700), [-255, -257], 2**60])
    assert_same_dense(mask, rows, columns, q_offset=offset, dtype=rng.choice(DTYPES))


@pytest.mark.parametrize("step", [1, 2, 3, 31, 32, 33, 700, 2049, 2**62])
@pytest.mark.parametrize("columns", [1024, 1039, 2101])
def test_dilation_across_wide_tiles(kernel_device, step, columns):
    choose_tile_width(0)
    geometry = {"kv_offset": [-1000, 5], "q_offset": 20, "device": kernel_device}
    for mask in (pm.dilated(step), ~pm.dilated(step)):
        assert_same_dense(mask, 37, columns, **geometry)
        assert_same_blocks(mask, 2, columns, **geometry, block_size=(1, 65))


@pytest.mark.parametrize("dtype", [torch.int64, torch.int16], ids=str)
def test_a_ring_buffer_across_wide_tiles(kernel_device, dtype):
    choose_tile_width(0)
    slots = (torch.arange(2099, device=kernel_device) + 700) % 2099 - 50
    slots[[1023, 1500, 2098]] = 900
    for mask in (pm.sliding_window(300, sinks=4), pm.chunked(128)):
        assert_same_dense(mask, 70, 2099, q_offset=880, kv_indices=slots.to(dtype))


@pytest.mark.parametrize("multiprocessors", [0, 132])
def test_listed_ranges_in_tiles_that_overhang(kernel_device, multiprocessors):
    """At an odd length a tile fills every word of its stack, and the next word is another warp's."""
    choose_tile_width(multiprocessors)
    starts = torch.randint(2099, (1, 70, 5), device=kernel_device)
    for mask in (pm.key_ranges(starts, starts + 300), pm.selected(starts // 100, block_size=(1, 100))):
        assert_same_dense(mask, 70, 2099)


@pytest.mark.parametrize("columns", [1024, 1025, 1039, 1040, 1056, 2063])
@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.int16], ids=str)
def test_one_odd_key_anywhere_in_a_tile(kernel_device, columns, dtype):
    """Runs of equal keys are tested once, so each word's one change must be noticed."""
    choose_tile_width(0)
    odd_ones = torch.tensor([*range(0, columns, 31), columns - 1], device=kernel_device)
    is_odd = torch.arange(columns, device=kernel_device) == odd_ones[:, None]
    ids = torch.where(is_odd, -7, 256 - 7).to(dtype)
    for mask in (pm.documents(ids), pm.padding(is_odd), pm.padding(~is_odd)):
        assert_same_dense(mask, 1, columns, q_indices=odd_ones[:, None])


@pytest.mark.parametrize("columns", [35, 128, 163, 256])
@pytest.mark.parametrize(
    "mask", [pm.causal(), pm.window(left=0, right=None), ~pm.window(left=0, right=0)], ids=repr
)
def test_an_edge_anywhere_in_a_tile(kernel_device, mask, columns):
    """With one row to a sample, no other row keeps a tile from being taken for full or empty."""
    assert_same_dense(mask, 1, columns, q_offset=torch.arange(-1, columns + 1, device=kernel_device))


@pytest.mark.parametrize("dtype", DTYPES[:4:2], ids=str)
def test_unmasking_finds_a_lone_key_anywhere_in_a_row(kernel_device, dtype):
    """Each sample's rows see one key, or none."""
    keys = torch.arange(800, device=kernel_device)
    valid = keys == torch.tensor([-1, *range(0, 800, 13), 799, 800], device=kernel_device)[:, None]
    assert_same_dense(pm.padding(valid), 2, 800, q_offset=400, dtype=dtype, unmask_empty_rows=True)


@pytest.mark.parametrize(("samples", "nodes"), [(70, 5), (2, 255), (2, 257), (3, 1100)])
@pytest.mark.parametrize("reach", [1, 3, 300, 2000])
def test_tree_ranks_nest(kernel_device, samples, nodes, reach):
    """Parents lie up to `reach` back. One that is no earlier node makes a root."""
    own = torch.arange(nodes)
    given = own - torch.randint(1, reach + 1, (samples, nodes))
    given[-1, 3::200] = torch.tensor([3, 900, 403, 604, 2**40, -5])[: len(own[3::200])]
    entry, last, parents = native.rank_tree(given.to(kernel_device))[:, 0].cpu().unbind(-1)
    assert torch.equal(parents, given.where((given >= 0) & (given < own), -1))
    assert torch.equal(entry.sort().values, own.expand(samples, nodes))
    for sample, of_sample in enumerate(parents.tolist()):
        sizes = [1] * (nodes + 1)
        for node in reversed(range(nodes)):
            sizes[of_sample[node]] += sizes[node]
        assert (last - entry + 1)[sample].tolist() == sizes[:nodes]
    above = parents.clamp(min=0)
    assert ((parents < 0) | (entry.gather(1, above) < entry) & (last <= last.gather(1, above))).all()


@pytest.mark.parametrize(("samples", "length"), [(1, 1), (40, 5), (2, 33), (3, 1024), (2, 1025), (2, 4500)])
@pytest.mark.parametrize("document", [1, 7, 900])
def test_where_documents_start(kernel_device, samples, length, document):
    """Ids recur, and differ in their high bits alone. A position does not wrap around."""
    breaks = (torch.rand(samples, length) < 1 / document).cumsum(1)
    ids = (torch.randint(length // document + 2, (length + 1,)) << 40)[breaks] - 5
    positions = torch.arange(length) + 3 * breaks + (2**63 - 1 - length // 2)
    firsts, starts = [], []
    for own_ids, own_positions in zip(ids.tolist(), positions.tolist(), strict=True):
        known = {}
        firsts.append([known.setdefault(id, index) for index, id in enumerate(own_ids)])
        starts.append([0])
        for index, (previous, position) in enumerate(itertools.pairwise(own_positions), 1):
            starts[-1].append(starts[-1][-1] if position == previous + 1 else index)
    for backend in (native, reference):
        assert backend.first_indices(ids.T.contiguous().T.to(kernel_device)).tolist() == firsts
    assert native.run_starts(positions.to(kernel_device)).tolist() == starts


@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 33, 31), (2, 70, 257), (1, 520, 64), (40, 2, 3)], ids=str)
def test_block_lists_of_many_lines(kernel_device, shape):
    states = torch.randint(1, 4, shape, dtype=torch.uint8, device=kernel_device)
    for view, *is_ragged in itertools.product((states, states.transpose(1, 2)), *[(False, True)] * 2):
        for actual, expected in zip(
            native.block_lists(view, is_ragged), reference.block_lists(view, is_ragged), strict=True
        ):
            assert_same_bits(actual, expected)


def scattered_documents(device, length):
    """Bounds decide few of its tiles, since the ids are in no order."""
    ids = (torch.arange(length, device=device) + torch.tensor([[0], [70]], device=device)) // 150 * 7 % 11
    return pm.documents(ids) & ~pm.window(left=2, right=1)


@pytest.mark.parametrize("block_size", [(8, 8), (70, 300), (200, 32)], ids=str)
def test_block_masks_that_bounds_leave_open(kernel_device, block_size):
    assert_same_blocks(scattered_documents(kernel_device, 900), 400, 900, block_size=block_size)


@pytest.mark.parametrize(("rows", "columns"), [(6, 4), (70, 600)])
def test_one_odd_cell_anywhere_in_a_block(kernel_device, rows, columns):
    """Each sample is one block, which a skipped row or stretch of keys would make full or empty."""
    samples = torch.arange(24, device=kernel_device)
    row, column = samples * 7 % rows, samples * columns // 24
    is_odd = torch.zeros(24, 1, rows, columns, dtype=torch.bool, device=kernel_device)
    is_odd[samples, 0, row, column] = True
    starts = column[:, None, None].expand(24, rows, 1)
    ranges = pm.key_ranges(starts, starts + is_odd[:, 0].any(-1, keepdim=True))
    for mask in (pm.from_dense(is_odd), pm.from_dense(~is_odd), ranges, ~ranges):
        assert_same_blocks(mask, rows, columns, q_offset=0, block_size=(rows, columns))


@pytest.mark.parametrize(("rows", "columns"), [(37, 8300), (600, 129)])
@pytest.mark.parametrize("slots", [0, 2, 9])
def test_runs_of_long_and_many_rows(kernel_device, rows, columns, slots):
    mask = scattered_documents(kernel_device, max(rows, columns)) | pm.prefix(130 * (columns > 200))
    request = bind(mask._formula, GeometryArgs(rows, columns, q_offset=0, backend="native"))
    for actual, expected in zip(
        native.row_runs(request, slots), reference.row_runs(request, slots), strict=True
    ):
        assert_same_bits(actual, expected)


@pytest.mark.parametrize("page", [8, 16, 23])
def test_scattered_rows_over_shuffled_pages(kernel_device, page):
    """Each word of keys holds a few pages, and few of a group's rows see any of them."""
    torch.manual_seed(page)
    slots = torch.arange(40 * page).view(40, page)[torch.randperm(40)].flatten()
    geometry = {"q_indices": torch.randperm(40 * page)[:150], "kv_indices": slots.where(slots % 97 > 0, -1)}
    geometry = {name: each.to(kernel_device) for name, each in geometry.items()}
    ends = torch.tensor([0, *range(page + 3, 40 * page, 37), 40 * page], device=kernel_device)
    documents, window = pm.documents(cu_seqlens=ends), pm.sliding_window(5)
    for mask in (
        documents,
        window,
        pm.causal() & documents,
        window | documents,
        documents & ~window,
        ~window,
    ):
        assert_same_dense(mask, 150, 40 * page, **geometry)
