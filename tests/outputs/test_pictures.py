import pytest
import torch

import pymask as pm


@pytest.fixture
def pyplot():
    """Imported late, since `make gpu-check` collects this file without matplotlib."""
    from matplotlib import pyplot

    pyplot.switch_backend("Agg")
    yield pyplot
    pyplot.close("all")


def test_a_small_mask_is_drawn_cell_by_cell(device, backend):
    mask = pm.causal() & pm.padding(torch.tensor([[1, 1, 1], [0, 1, 1]], device=device))
    assert mask.draw(3, backend=backend) == "■··\n■■·\n■■■"
    assert mask.draw(3, sample=1, backend=backend) == "···\n·■·\n·■■"


def test_offsets_bring_labels():
    assert pm.sliding_window(2).draw(2, 3, kv_offset=8) == "q  9 ■■·  k 8..10\nq 10 ·■■"
    assert pm.causal().draw(2, 3, q_indices=[2, 0]) == "q 2 ■■■  k 0..2\nq 0 ■··"
    assert pm.causal().draw(1, 3, q_offset=torch.tensor([0, 1]), sample=1) == "q 1 ■■·  k 0..2"


def test_a_million_tokens_are_summarised():
    lines = (pm.causal() & pm.documents(cu_seqlens=[0, 2**19, 2**20])).draw(2**20).splitlines()
    assert len(lines) == 64
    assert lines[0] == "q       0 ▒" + "·" * 63 + "  k 0..1048575, tiles of 16384 x 16384"
    assert lines[-1] == "q 1032192 " + "·" * 32 + "■" * 31 + "▒"


@pytest.mark.parametrize("length", [4, 10**6])
def test_plot_axes_are_absolute_positions(pyplot, length):
    ax = pm.sliding_window(2).plot(length, length + 1, kv_offset=100)
    assert (ax.get_xlim(), ax.get_ylim()) == ((99.5, length + 100.5), (length + 100.5, 100.5))
    image = ax.images[0].get_array()
    assert max(image.shape) <= 512
    assert image[0, 0] != image[0, -1] == image[-1, 0]


def test_plot_labels_listed_rows_and_uses_given_axes(pyplot):
    ax = pyplot.subplots()[1]
    assert pm.causal().plot(2, 9, q_indices=[8, 3], ax=ax) is ax
    assert [ax.yaxis.get_major_formatter()(row) for row in (0, 1)] == ["8", "3"]


def test_heads_and_listed_keys(backend, pyplot):
    mask = pm.per_head([pm.causal(), pm.sliding_window(1)])
    assert mask.draw(2, head=1, backend=backend) == "■·\n·■"
    assert pm.causal().draw(2, head=5, backend=backend) == "■·\n■■"
    ring = {"q_len": 1, "q_offset": 4, "kv_indices": [4, 5, 2, -1], "backend": backend}
    assert mask.draw(**ring) == "q 4 ■·■·  k 4 5 2 -1"
    assert [mask.plot(**ring).xaxis.get_major_formatter()(column) for column in (0, 2)] == ["4", "2"]
