"""SDPA and `attention` under a lazy mask."""

import copy
import math
import warnings

import pytest
import torch
import torch.nn.functional as F
from cases import random_case, seeds
from hypothesis import given
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import pymask as pm
from pymask._attention import dispatcher

sdpa = F.scaled_dot_product_attention
IDS = torch.tensor([[0] * 9 + [1] * 15, [0] * 20 + [1] * 4])
MASK = pm.sliding_window(7) & pm.documents(IDS)


def inputs(device="cpu", length=24, dtype=torch.float32):
    return torch.randn(3, 2, 4, length, 16, device=device, dtype=dtype, requires_grad=True)


def with_gradient(attend, x, mask):
    output = attend(*x, mask)
    return output, torch.autograd.grad(output.sin().sum(), x)[0]


@given(rng=seeds)
def test_sdpa_gives_what_it_gives_under_the_dense_mask(rng, device, backend):
    case = random_case(rng, device, longest=40, shortest=1)
    dtype, heads = (
        rng.choice([torch.bool, torch.float32]),
        case.heads * rng.choice([1, 2][: 3 - case.heads] or [1]),
    )
    lazy, seen = case.mask.to_lazy(**case.geometry, dtype=dtype, backend=backend), case.expected().to(device)
    groups = rng.choice([each for each in (1, 2) if heads % each == 0 and case.heads in (1, heads)] or [1])
    heads = heads if case.heads == 1 else case.heads
    query = torch.randn(case.batch, heads, seen.shape[2], 8, device=device, requires_grad=True)
    keys = torch.randn(2, case.batch, heads // groups, seen.shape[3], 8, device=device, requires_grad=True)
    options = {"scale": rng.choice([None, 0.3]), "enable_gqa": groups > 1}
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        expected = sdpa(query, *keys, seen, **options)
    actual = sdpa(query, *keys, attn_mask=lazy, **options)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    gradients = [torch.autograd.grad(each.sin().sum(), (query, keys)) for each in (actual, expected)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.usefixtures("never_built")
def test_inverting_shows_the_empty_slots(backend):
    query, value = torch.zeros(1, 1, 1, 1, requires_grad=True), torch.tensor([1.0, 5.0]).view(1, 1, 2, 1)
    lazy = ~pm.causal().to_lazy(1, q_offset=0, kv_indices=[0, -1], backend=backend)
    assert sdpa(query, value, value, lazy).item() == 5


@pytest.mark.usefixtures("never_built")
def test_aliases_and_copies_share_one_plan(monkeypatch):
    plans = []
    monkeypatch.setattr(dispatcher, "plan", lambda *a, plan=dispatcher.plan: plans.append(a) or plan(*a))
    lazy, x = MASK.to_lazy(24), inputs()
    floating = MASK.to_lazy(24, dtype=torch.float32)
    for each in (lazy, lazy.detach(), lazy.clone(), lazy[..., :24], lazy.expand(2, 4, -1, -1), ~~lazy):
        sdpa(*x, each)
        pm.attention(*x, each)
    assert len(plans) == 1
    for _ in range(3):
        sdpa(x[0, :, :, 4:], *x[1:], floating.half().float()[:, :, 4:])
    assert len(plans) == 2


@pytest.mark.parametrize(
    "call",
    [
        lambda x, mask: sdpa(*x[:, 0], mask[0]),
        lambda x, mask: sdpa(*x[:, None], mask),
        lambda x, mask: sdpa(*x, mask[0, 0]),
        lambda x, mask: sdpa(*x, mask[:, :, -1:]),
        lambda x, mask: sdpa(*x, mask.mT),
        lambda x, mask: sdpa(*x, mask.float()),
        lambda x, mask: sdpa(*x, ~mask),
        lambda x, mask: sdpa(x[0, :1], *x[1:], mask),
        lambda x, mask: sdpa(x[0], x[1], x[2, ..., :5], mask),
        lambda x, mask: torch.func.vmap(sdpa, (0, 0, 0, None))(*x[:, None], mask),
        lambda x, mask: torch.func.grad(lambda q: sdpa(q, *x[1:], mask).sum())(x[0]),
    ],
)
def test_every_form_of_call_that_sdpa_takes_is_served(call):
    x = inputs()
    torch.testing.assert_close(call(x, MASK.to_lazy(24)), call(x, MASK.to_dense(24)))


@pytest.mark.parametrize(
    "call",
    [
        lambda x, mask: sdpa(*x[..., :20, :], mask),
        lambda x, mask: sdpa(x[0], *x[1:, :, :2], mask),
        lambda x, mask: sdpa(*x, mask.long()),
        lambda x, mask: sdpa(x[0].double(), *x[1:], mask),
    ],
)
def test_what_sdpa_refuses_is_refused(call):
    for mask in (MASK.to_dense(24), MASK.to_lazy(24)):
        with pytest.raises(RuntimeError):
            call(inputs(), mask)


@pytest.mark.usefixtures("never_built")
def test_attention_takes_it_with_every_keyword(device):
    x, mask = inputs(device), pm.per_head([MASK, pm.causal()]).to(device)
    options = {
        "softcap": 2.0,
        "alibi_slopes": torch.rand(4, device=device),
        "enable_gqa": True,
        "return_lse": True,
    }
    tensors = x[0, :, :, 10:], *x[1:, :, :2]
    expected = pm.attention(*tensors, mask, **options)
    torch.testing.assert_close(pm.attention(*tensors, mask.to_lazy(24)[:, :, 10:], **options), expected)


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32])
def test_attention_sees_a_write(dtype):
    x, lazy = inputs(), MASK.to_lazy(24, dtype=dtype)
    lazy[..., 0] = True if dtype is torch.bool else 0
    torch.testing.assert_close(pm.attention(*x, lazy), pm.attention(*x, MASK | pm.prefix(1)))


@pytest.mark.parametrize(
    ("mask", "options", "error", "text"),
    [
        (MASK.to_lazy(24), {"q_offset": 0}, TypeError, "has its geometry"),
        (MASK.to_lazy(24), {"kv_offset": 1}, TypeError, "has its geometry"),
        (MASK.to_lazy(24)[..., :20], {}, ValueError, "must broadcast"),
        (MASK.to_lazy(24).expand(2, 3, -1, -1), {}, ValueError, "1 head"),
        (MASK.to_lazy(24).float(), {}, ValueError, "may be a bias"),
        (MASK.to_lazy(24, device="meta"), {}, ValueError, "device"),
    ],
)
def test_attention_refuses_what_does_not_fit(mask, options, error, text):
    with pytest.raises(error, match=text):
        pm.attention(*inputs(), mask, **options)


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda x: x | torch.eye(1024, dtype=torch.bool), "bitwise_or"),
        (lambda x: x.tril().clone()[..., :1024], "tril"),
        (lambda x: x.tril_(), "tril_"),
        (lambda x: x.mT, "transpose"),
    ],
)
def test_a_large_call_warns_once_of_what_built_the_mask(change, name):
    x, mask = torch.randn(1, 1, 1024, 8), change(pm.sliding_window(5).to_lazy(1024))
    with pytest.warns(RuntimeWarning, match=name) as caught:
        outputs = [sdpa(x, x, x, mask), pm.attention(x, x, x, mask)]
    assert len(caught) == 1
    assert caught[0].filename == __file__
    torch.testing.assert_close(*outputs)
    with warnings.catch_warnings(action="error"):
        sdpa(x[:, :, 1:], x, x, mask[:, :, 1:].clone())


@pytest.mark.usefixtures("never_built")
@pytest.mark.parametrize("dtype", [torch.bool, torch.float32])
def test_autocast(device, dtype):
    x = inputs(device)
    with torch.autocast(device.type, torch.bfloat16):
        actual = sdpa(*x, MASK.to_lazy(24, dtype=dtype, device=device))
        expected = sdpa(*x, MASK.to_dense(24, device=device))
    torch.testing.assert_close(actual, expected, atol=2e-2, rtol=2e-2)


@pytest.mark.usefixtures("never_built")
@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize(
    "pack", [lambda x: torch.empty_like(x, device="cpu").copy_(x.detach()), torch.Tensor.cpu]
)
def test_checkpointing_with_offloading(device, use_reentrant, pack):
    x = inputs(device)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: (x.device, pack(x)), lambda x: x[1].to(x[0])):
        output = checkpoint(sdpa, *x, MASK.to_lazy(24, device=device), use_reentrant=use_reentrant)
    output.sin().sum().backward()
    expected = with_gradient(sdpa, x, MASK.to_dense(24, device=device))
    torch.testing.assert_close((output, x.grad), expected, atol=1e-4, rtol=1e-4)


def test_a_plan_from_inference_mode_does_not_stop_training(device):
    x, lazy = inputs(device), MASK.to_lazy(24, device=device)
    with torch.inference_mode():
        sdpa(*x, lazy)
    expected = with_gradient(sdpa, x, MASK.to_dense(24, device=device))
    torch.testing.assert_close(with_gradient(sdpa, x, lazy), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.usefixtures("never_built")
def test_multihead_attention_takes_a_float_one():
    layer, x = torch.nn.MultiheadAttention(16, 4), torch.randn(24, 2, 16)
    lazy = MASK.to_lazy(24, dtype=torch.float32).expand(2, 4, -1, -1).flatten(0, 1)
    expected = layer(x, x, x, attn_mask=MASK.to_mha(24, num_heads=4))[0]
    torch.testing.assert_close(layer(x, x, x, attn_mask=lazy, need_weights=False)[0], expected)


@torch.no_grad()
def test_torchs_fused_encoder_layer_warns_that_it_builds_the_mask():
    layer, lazy = (
        torch.nn.TransformerEncoderLayer(8, 2, 8, batch_first=True),
        pm.causal().to_lazy(1024, dtype=torch.float32),
    )
    with pytest.warns(RuntimeWarning, match="_transformer_encoder_layer_fwd"):
        layer.eval()(torch.randn(1, 1024, 8), lazy[0, 0])


def collate(samples):
    return {"mask": (pm.sliding_window(7) & pm.documents(torch.stack(samples))).to_lazy(24)}


@pytest.mark.usefixtures("never_built")
def test_it_comes_from_a_worker_to_the_device(device):
    is_gpu, x = device.type == "cuda", inputs(device)
    (batch,) = DataLoader(list(IDS), batch_size=2, collate_fn=collate, num_workers=1, pin_memory=is_gpu)
    assert batch["mask"].is_pinned() == is_gpu
    actual = sdpa(*x, batch["mask"].to(device, non_blocking=True))
    torch.testing.assert_close(actual, sdpa(*x, MASK.to_dense(24, device=device)), atol=1e-4, rtol=1e-4)


def test_a_worker_stacks_the_masks_of_single_samples():
    lazy = MASK.to_lazy(24)
    (batch,) = DataLoader([lazy[0], lazy[1]], batch_size=2, num_workers=1)
    assert torch.equal(batch, MASK.to_dense(24))


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(16, 16)

    def forward(self, x, mask):
        return sdpa(self.linear(x), x, x, mask)


@pytest.fixture
def process_group(tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


def sharded(layer):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = torch.distributed.init_device_mesh("cpu", (1,))
    return fully_shard(layer, mesh=mesh, mp_policy=MixedPrecisionPolicy(param_dtype=torch.bfloat16))


@pytest.mark.usefixtures("never_built", "process_group")
@pytest.mark.parametrize("wrap", [torch.nn.parallel.DistributedDataParallel, sharded])
def test_data_parallel_wrappers(wrap):
    layer, x = wrap(Layer()), inputs()[0]
    masks = MASK.to_lazy(24, dtype=torch.float32), MASK.to_dense(24, dtype=torch.float32, fill=-math.inf)
    results = [with_gradient(layer, x[None], mask) for mask in masks]
    torch.testing.assert_close(*results, atol=5e-2, rtol=5e-2)


@pytest.mark.usefixtures("process_group")
def test_a_collective_may_write_into_it():
    lazy, other = MASK.to_lazy(24), pm.causal().to_dense(24, batch_size=2).contiguous()
    torch.distributed.all_gather([lazy], other)
    assert torch.equal(lazy, other)


@pytest.mark.gpu
def test_a_graph_reads_a_mask_that_was_made_in_its_capture():
    ids, x = IDS.cuda(), inputs("cuda").detach()
    mask, graph = pm.documents(ids), torch.cuda.CUDAGraph()
    sdpa(*x, mask.to_lazy(24))
    with torch.cuda.graph(graph):
        output = sdpa(*x, mask.to_lazy(24))
    ids.copy_(ids.flip(0))
    graph.replay()
    torch.testing.assert_close(output, sdpa(*x, mask.to_dense(24)), atol=1e-4, rtol=1e-4)


@pytest.mark.gpu
def test_outside_its_graph_a_captured_mask_follows_each_replay_and_its_copies_do_not():
    ids, x = IDS.cuda(), inputs("cuda").detach().half()
    mask, graph = pm.documents(ids), torch.cuda.CUDAGraph()
    mask.to_lazy(24)
    with torch.cuda.graph(graph):
        lazy = mask.to_lazy(24)
    copies = []
    for size in (5, 7):
        ids.copy_(torch.arange(24) // size)
        graph.replay()
        dense = mask.to_dense(24)
        assert torch.equal(lazy.cpu(), dense.cpu())
        for method in ("auto", "varlen"):
            torch.testing.assert_close(
                pm.attention(*x, lazy, method=method), sdpa(*x, dense), atol=1e-2, rtol=1e-2
            )
        copies += [(lazy.clone(), dense), (~lazy, ~dense), (copy.deepcopy(lazy), dense)]
    assert all(torch.equal(*pair) for pair in copies)
    with pytest.raises(RuntimeError, match="a CUDA graph refills"):
        lazy.data_ptr()


@pytest.mark.gpu
def test_a_write_that_a_graph_would_miss_is_refused():
    lazy, x, graph = MASK.to_lazy(24, device="cuda"), inputs("cuda").detach(), torch.cuda.CUDAGraph()
    expected = sdpa(*x, lazy)
    with torch.cuda.graph(graph):
        output = sdpa(*x, lazy)
    graph.replay()
    torch.testing.assert_close(output, expected)
    with pytest.raises(RuntimeError, match="a replay would miss"):
        lazy.copy_(~lazy)


def test_a_tangent_of_the_mask_reaches_the_output():
    x, tangent = inputs("cpu").detach(), torch.randn(MASK.to_dense(24).shape)
    with sdpa_kernel(SDPBackend.MATH), forward_ad.dual_level():
        actual, expected = (
            forward_ad.unpack_dual(sdpa(*x, forward_ad.make_dual(mask, tangent))).tangent
            for mask in (MASK.to_lazy(24, dtype=torch.float32), MASK.to_dense(24).float().log())
        )
    assert expected.any()
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("attend", [sdpa, pm.attention])
def test_it_can_be_made_under_torch_func(attend):
    query, key, value = inputs("cpu").detach()
    actual = torch.func.grad(lambda query: attend(query, key, value, MASK.to_lazy(24)).sum())(query)
    expected = torch.func.grad(lambda query: sdpa(query, key, value, MASK.to_dense(24)).sum())(query)
    torch.testing.assert_close(actual, expected)
