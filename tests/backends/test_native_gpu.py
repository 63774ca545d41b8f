"""Streams, graphs, syncs and SDPA's backends. What only a GPU can show is marked `gpu`."""

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel

import pymask as pm

LENGTH, GPU = 301, "cuda:0"


class Inputs:
    def __init__(self, device):
        places = torch.arange(LENGTH, device=device)
        self.valid = torch.stack([places >= 0, places >= 20]).long()
        self.positions = places % 90
        self.boundaries = places[::100].clone()
        self.parents = places[:30] // 2 - 1
        self.offset = torch.full((), 100, device=device)

    def change_in_place(self):
        self.valid[0, :50].zero_()
        self.positions.remainder_(40)
        self.parents.clamp_(max=3)
        self.offset.add_(7)

    def masks(self, backend="native"):
        geometry = {"q_len": 64, "kv_len": LENGTH, "q_offset": self.offset, "backend": backend}
        packed = pm.documents(position_ids=self.positions) & pm.chunked(16).at(self.positions)
        rest = pm.documents(cu_seqlens=self.boundaries) & pm.tree(self.parents, start=120)
        return [
            pm.causal_mask(
                self.valid[:, :64], self.valid, past_len=self.offset, kv_len=LENGTH, backend=backend
            ),
            pm.causal_mask(
                self.valid, self.valid, dtype=torch.bfloat16, unmask_empty_rows=True, backend=backend
            ),
            pm.per_head([packed, pm.sliding_window(70)]).to_dense(**geometry, kv_indices=self.positions),
            (pm.sliding_window(50) & pm.padding(self.valid)).to_sdpa(**geometry, dtype=torch.float16)[
                "attn_mask"
            ],
            (packed | rest).to_dense(**geometry),
            (packed | rest).to_block_mask(**geometry, block_size=16).q_indices,
        ]

    def assert_gave(self, masks):
        assert all(torch.equal(*pair) for pair in zip(masks, self.masks("python"), strict=True))


@pytest.mark.gpu
@pytest.mark.real_gpu("its work is done at once, so no stream can overtake another")
def test_on_a_side_stream():
    inputs, stream = Inputs(GPU), torch.cuda.Stream()
    inputs.masks()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(200_000_000)  # a kernel on any other stream would read the old inputs
        inputs.change_in_place()
        masks = inputs.masks()
    torch.cuda.synchronize()
    inputs.assert_gave(masks)


def assert_replays(inputs, replay):
    before = inputs.masks()
    inputs.assert_gave(replay())
    inputs.change_in_place()
    inputs.assert_gave(replay())
    assert not any(map(torch.equal, before, replay()))


@pytest.mark.gpu
def test_graph_replay_sees_changes_made_in_place():
    inputs, graph = Inputs(GPU), torch.cuda.CUDAGraph()
    inputs.masks()
    with torch.cuda.graph(graph):
        outputs = inputs.masks()
    assert_replays(inputs, lambda: graph.replay() or outputs)


def test_a_recording_of_the_ops_sees_changes_made_in_place():
    """Like a CUDA graph, it would keep any value that Python had read."""
    inputs = Inputs("cpu")
    assert_replays(inputs, make_fx(lambda: inputs.masks())())


def test_data_on_the_cpu_is_refused_during_capture(monkeypatch):
    monkeypatch.setattr("pymask._core.operands.is_capturing", lambda device: True)
    with pytest.raises(ValueError, match="parents must be a CUDA tensor"):
        pm.tree([-1, 0]).to_dense(2, device="cuda:0", backend="python")


def without_reading(inputs, device):
    query = torch.randn(2, 2, LENGTH, 16, device=device)
    listed = pm.documents([0, 0, 1]).to_dense(3, q_offset=torch.tensor(0), device=device)
    return (
        inputs.masks(),
        listed,
        pm.attention(query, query, query, pm.sliding_window(9) & pm.padding(inputs.valid)),
    )


@pytest.mark.gpu
def test_nothing_waits_for_the_device():
    inputs = Inputs(GPU)
    torch.cuda.set_sync_debug_mode("error")
    try:
        masks, listed, output = without_reading(inputs, GPU)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    inputs.assert_gave(masks)
    assert listed.sum() == 5
    assert not output[1, :, :20].any()


def test_eager_calls_read_no_value_from_another_device(monkeypatch):
    """Reading a meta tensor raises. Here pymask takes one for a device whose tensors hold values."""
    monkeypatch.setattr("pymask._backends.binding._META", None)
    monkeypatch.setattr("pymask._backends.ops.dense_kernel", torch.ops.pymask.dense)
    masks, listed, output = without_reading(Inputs("meta"), "meta")
    assert all(tensor.is_meta for tensor in (*masks, listed, output))
    with pytest.raises((RuntimeError, NotImplementedError), match="meta"):
        pm.padding(torch.ones(3, device="meta")).to_sdpa(3, allow_sync=True)


@pytest.mark.gpu
def test_values_are_checked_on_a_gpu_only_when_asked(monkeypatch):
    valid = torch.tensor([[1, 2, 0]], device=GPU)
    assert pm.causal_mask(valid, valid)[0, 0, 2].tolist() == [True, True, False]
    monkeypatch.setenv("PYMASK_CHECK", "1")
    with pytest.raises(ValueError, match="only 0 and 1"):
        pm.causal_mask(valid, valid)


@pytest.mark.gpu
def test_the_last_device_while_the_first_is_current():
    """A second GPU where there is one, without a skip where there is not."""
    last = torch.device("cuda", torch.cuda.device_count() - 1)
    inputs, current = Inputs(last), torch.cuda.current_device()
    masks = inputs.masks()
    assert {mask.device for mask in masks} == {last}
    assert torch.cuda.current_device() == current
    inputs.assert_gave(masks)


@pytest.mark.parametrize("name", ["MATH", "FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])
@pytest.mark.parametrize("mask_dtype", [torch.bool, torch.float16], ids=str)
def test_every_sdpa_backend(device, name, mask_dtype):
    if device.type == "cpu" and name in ("EFFICIENT_ATTENTION", "CUDNN_ATTENTION"):
        pytest.skip("a GPU backend")
    valid, tensors = (
        Inputs(device).valid,
        torch.randn(3, 2, 4, LENGTH, 64, dtype=torch.float16, device=device),
    )
    masks = [pm.full(), pm.causal()]
    if (device.type, name) != ("cuda", "FLASH_ATTENTION"):  # it takes no tensor
        masks += [pm.sliding_window(50) & pm.padding(valid), pm.padding(valid)]
    for mask in masks:
        dense = mask.to_dense(LENGTH, device=device)
        with sdpa_kernel(SDPBackend.MATH):
            expected = F.scaled_dot_product_attention(*tensors.float(), dense)
        with sdpa_kernel(getattr(SDPBackend, name)):
            direct = F.scaled_dot_product_attention(
                *tensors, **mask.to_sdpa(LENGTH, dtype=mask_dtype, device=device)
            )
            planned = pm.attention(*tensors, mask)
        # Backends differ on rows without keys, and pymask.attention must not.
        for actual in (direct.masked_fill(~dense.any(-1, keepdim=True), 0), planned):
            torch.testing.assert_close(actual.float(), expected, atol=1e-2, rtol=0)
