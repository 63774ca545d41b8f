"""Which method a call on a GPU ends in, and what that costs."""

import itertools

import mock_gpu
import pytest
import torch
from attention_cases import random_problem, tiny_tiles
from cases import seeds
from gpu_cases import MASKS, assert_right, attend, extra_bytes, inputs, places, recorded_methods
from hypothesis import given
from torch.nn.attention import SDPBackend, sdpa_kernel

import pymask as pm
from pymask._attention import choice, dispatcher

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:pymask:RuntimeWarning")]


@given(seeds)
def test_fused_kernels_on_any_formula(rng):
    dtype, tolerance = rng.choice([(torch.float16, 3e-2), (torch.float32, 1e-3)])
    problem = random_problem(rng, "cuda", dtype, size=16, extras=0)
    with tiny_tiles(rng):
        problem.check(problem.run(method=rng.choice(["auto", "tiles"])), tolerance)


@pytest.mark.parametrize(
    ("method", "names"),
    [
        ("dense", "band documents padded"),
        ("tiles", "band documents padded"),
        ("flex", "documents padded"),
        ("varlen", "band documents ids"),
    ],
)
def test_each_method_with_grouped_heads(method, names):
    tensors = inputs(1100 if method == "tiles" else 300, grad=True)
    for name in names.split():
        mask = MASKS[name](places(tensors[0].shape[2]))
        assert_right(attend(*tensors, mask, method=method), tensors, mask)


@pytest.mark.parametrize(
    ("name", "method"), [("band", "varlen"), ("documents", "varlen"), ("padded", "flex")]
)
def test_the_method_at_a_real_length(name, method):
    with mock_gpu.dry_run(), recorded_methods() as methods:
        attend(*inputs(4500, heads=(8, 2), new=torch.empty), MASKS[name](places(4500)))
    assert methods == [method]


@pytest.mark.parametrize("name", ["band", "documents", "padded"])
def test_a_long_call_needs_no_sync_and_can_be_captured(nothing_is_small, name):
    mask, tensors = MASKS[name](places(300)), inputs(300)
    attend(*tensors, mask)
    torch.cuda.set_sync_debug_mode("default" if name == "documents" else "error")
    try:
        attend(*tensors, mask)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        actual = attend(*tensors, mask)
    tensors[2].normal_()
    graph.replay()
    assert_right(actual, tensors, mask)


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        (1, {}),
        (8, {}),
        (8, {"window": 30000}),
        (8, {"dtype": torch.float32}),
        (1, {"softcap": 50.0}),
        (1, {"softcap": 50.0, "method": "dense"}),
        (1, {"softcap": 50.0, "method": "tiles"}),
        (64, {}),
        (64, {"dropout_p": 0.1}),
    ],
    ids=str,
)
def test_no_method_copies_the_cache(rows, options):
    options = dict(options)
    sizes = {"batch": 8, "heads": (32, 8), "size": 128, "dtype": options.pop("dtype", torch.bfloat16)}
    tensors = inputs(rows, 32700, **sizes, new=torch.empty)
    mask = pm.sliding_window(options.pop("window", 2**20), sinks=4) & pm.padding(
        places(32700).expand(8, -1) > 9
    )
    assert extra_bytes(lambda: attend(*tensors, mask, **options)) < tensors[1].nbytes / 2


@pytest.mark.parametrize(
    ("dtype", "size", "is_transposed"),
    [
        (torch.float16, 36, False),
        (torch.float32, 50, False),
        (torch.float64, 64, False),
        (torch.float16, 64, True),
    ],
    ids=str,
)
def test_tensors_that_no_fused_kernel_takes(dtype, size, is_transposed):
    """SDPA would build every score of a prompt, and copy the cache in a decode step."""

    def made(*lengths, **options):
        query, key, value = inputs(*lengths, dtype=dtype, size=size, **options)
        return [query, key.mT.contiguous().mT if is_transposed else key, value]

    for rows, mask in itertools.product((1, 99), (pm.causal(), pm.sliding_window(9))):
        tensors = made(rows, 99, grad=True)
        assert_right(attend(*tensors, mask), tensors, mask)
    prompt, step = made(16384, new=torch.empty), made(1, 65536, batch=8, heads=(32, 8), new=torch.empty)
    assert extra_bytes(lambda: attend(*prompt, pm.causal())) < 4 * 16384**2
    assert extra_bytes(lambda: attend(*step, pm.causal())) < step[1].nbytes / 2


@pytest.mark.parametrize(("method", "name"), [("varlen", "band"), ("flex", "padded")])
def test_a_long_call_allocates_little_but_its_output(method, name):
    tensors = [
        each.transpose(1, 2).contiguous().transpose(1, 2)
        for each in inputs(4096, heads=(32, 8), size=128, new=torch.empty)
    ]
    mask = MASKS[name](places(4096))
    assert extra_bytes(lambda: attend(*tensors, mask, method=method)) < 1.2 * tensors[0].nbytes


def test_padding_that_looks_like_many_documents_trains_in_little_memory():
    tensors = inputs(16384, heads=(8, 8), size=128, grad=True, new=torch.empty)
    mask = pm.causal() & pm.documents(position_ids=places(16384) % 1024 * (places(16384) < 12384))
    assert extra_bytes(lambda: attend(*tensors, mask).backward(tensors[0].detach())) < 8 * tensors[0].nbytes


def test_compiled_dropout_builds_no_dense_mask_and_says_that_it_is_slow(fresh_dynamo):
    tensors, compiled = inputs(32768, size=64, new=torch.empty), torch.compile(attend, fullgraph=True)
    with pytest.warns(RuntimeWarning, match="using tiles.*no dropout"):
        assert extra_bytes(lambda: compiled(*tensors, pm.sliding_window(512), dropout_p=0.1)) < 2**29


def test_a_dense_mask_at_length_is_never_silent(monkeypatch):
    monkeypatch.delenv("PYMASK_BACKEND")
    monkeypatch.setattr(dispatcher, "MAX_DENSE_CELLS", 50**2)
    keys = torch.randn(2, 1, 2, 51, 16, device="cuda")
    with pytest.warns(RuntimeWarning, match="building the dense mask"):
        torch.vmap(lambda key: pm.attention(key, key, key, pm.sliding_window(9)))(keys)
    torch.vmap(lambda key: pm.attention(key, key, key, pm.sliding_window(9), method="dense"))(keys)
    torch.vmap(lambda key: pm.attention(key, key, key, pm.causal()))(keys)


def test_when_the_compiler_is_off(nothing_is_small):
    tensors, dilated, recurring = inputs(50), pm.dilated(3), pm.documents(places(50) % 3)
    with torch.compiler.set_stance("force_eager"):
        with pytest.warns(RuntimeWarning, match="using tiles.*torch.compile is switched off"):
            assert_right(attend(*tensors, dilated), tensors, dilated)
        assert_right(attend(*tensors, recurring, method="varlen"), tensors, recurring)
    with pytest.raises(ValueError, match="that to_ragged takes"):
        attend(*tensors, dilated, method="varlen")


@pytest.mark.parametrize("name", ["band", "causal"])
def test_when_flash_is_switched_off(nothing_is_small, name):
    tensors, mask = inputs(300), pm.causal() if name == "causal" else MASKS[name](None)
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION), recorded_methods() as methods:
        assert_right(attend(*tensors, mask), tensors, mask)
    assert methods == ["dense" if name == "causal" else "flex"]


def test_more_documents_than_a_grid_holds():
    tensors, mask = inputs(70000, new=torch.empty), pm.causal() & pm.documents(places(70000))
    with mock_gpu.dry_run(), recorded_methods() as methods:
        attend(*tensors, mask)
    assert methods == ["flex"]
    with pytest.raises(ValueError, match="at most 65535 sequences"):
        attend(*tensors, mask, method="varlen")


def test_a_compiled_caller_that_flex_cannot_serve_gets_tiles(fresh_dynamo, nothing_is_small, monkeypatch):
    monkeypatch.setattr(choice, "MAX_DENSE_CELLS", 0)
    tensors, mask = inputs(200, dtype=torch.float64, grad=True), MASKS["padded"](places(200))
    with pytest.warns(RuntimeWarning, match="using tiles.*float64"):
        assert_right(torch.compile(attend, fullgraph=True)(*tensors, mask), tensors, mask, 1e-7)
