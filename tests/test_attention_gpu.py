"""The branches of attention that only a GPU takes."""

import contextlib
from unittest import mock

import mock_gpu
import pytest
import torch
from attention_cases import assert_same_with_gradients, random_problem, recorded_calls, reference, tiny_tiles
from cases import NATIVE_KINDS, seeds
from hypothesis import given, settings
from torch.nn.attention import SDPBackend, sdpa_kernel

import pymask as pm
from pymask._attention import choice, dense, dispatcher, flex, kv_ranges, planner

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:pymask:RuntimeWarning")]

MASKS = {
    "band": lambda places: pm.sliding_window(70),
    "documents": lambda places: pm.causal() & pm.documents(position_ids=places % 130),
    "ids": lambda places: pm.documents(places // 130),
    "padded": lambda places: pm.sliding_window(70, sinks=4) & pm.padding(places > 29),
}


def places(length):
    return torch.arange(length, device="cuda")


def inputs(
    rows, keys=None, *, batch=1, heads=(4, 2), size=32, dtype=torch.float16, grad=False, new=torch.randn
):
    shapes = [(heads[0], rows), *[(heads[1], keys or rows)] * 2]
    return [new(batch, *shape, size, dtype=dtype, device="cuda", requires_grad=grad) for shape in shapes]


def assert_right(actual, tensors, mask, tolerance=2e-2, **options):
    seen = mask.to_dense(tensors[0].shape[2], tensors[1].shape[2], device="cuda")
    assert_same_with_gradients(actual, reference(*tensors, seen, **options), tensors, tolerance)


def attend(*arguments, **options):
    return pm.attention(*arguments, enable_gqa=True, **options)


@contextlib.contextmanager
def recorded_methods():
    """The methods that were tried, in order."""
    methods = []

    def run(self, method, *arguments, real=dispatcher.Dispatcher._run):
        methods.append(method)
        return real(self, method, *arguments)

    with mock.patch.object(dispatcher.Dispatcher, "_run", run):
        yield methods


def extra_bytes(work):
    """How far memory rises, in a dry run on the mock."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with mock_gpu.dry_run():
        work()
    return torch.cuda.max_memory_allocated() - before


# Results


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


@pytest.mark.parametrize("rows", [1, 3])
def test_padded_decode_steps_after_the_same_mask_was_built(rows):
    for keys in (9, 10):
        tensors, mask = (
            inputs(rows, keys, batch=2),
            pm.causal() & pm.padding(places(keys) >= places(2)[:, None]),
        )
        mask.to_dense(rows, keys)
        assert_right(attend(*tensors, mask), tensors, mask)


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


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("mapped", [(0, None), (None, 0), (0, 0)], ids=str)
def test_vmap(monkeypatch, mapped, dtype):
    monkeypatch.delenv("PYMASK_BACKEND")
    mask, (query, key, _) = MASKS["padded"](places(99)), inputs(99, batch=3, dtype=dtype)
    given = (
        whole[:1] if axis is None else whole[:, None]
        for whole, axis in zip((query, key), mapped, strict=True)
    )
    actual = torch.vmap(lambda query, key: attend(query, key, key, mask), mapped)(*given)
    query, key = (
        whole[:1].expand_as(whole) if axis is None else whole
        for whole, axis in zip((query, key), mapped, strict=True)
    )
    assert_right(actual[:, 0], [query, key, key], mask)


# Tiles and dense calls


def test_tiles_have_few_shapes_read_no_padding_and_keep_no_bias(monkeypatch):
    monkeypatch.setattr(planner, "_CALLS_WORTH_PLANNING", 0)
    key, saved = torch.randn(1, 1, 8191, 8, device="cuda", requires_grad=True), []
    with (
        recorded_calls() as calls,
        mock.patch.object(kv_ranges, "find", wraps=kv_ranges.find) as find,
        torch.autograd.graph.saved_tensors_hooks(
            lambda each: saved.append(each.numel()) or each, lambda each: each
        ),
    ):
        pm.attention(key, key, key, pm.sliding_window(512) & pm.padding(places(8191) > 99), method="tiles")
    assert {call[2:4] for call in calls} == {(1024, 1024), (1024, 1536), (1023, 1536)}
    assert [call.args[0].program().tensors for call in find.call_args_list] == [[]]
    assert sum(saved) < 5 * key.numel()


@pytest.mark.parametrize(
    ("mask", "q_len", "geometry", "expected"),
    [
        (pm.sliding_window(512), 1, {}, (512, False, False)),
        (pm.sliding_window(512, sinks=4), 1, {}, (516, False, False)),
        (pm.sliding_window(4000, sinks=4), 1, {}, (5000, True, False)),
        (pm.causal(), 1, {"q_offset": 99}, (100, False, False)),
        (pm.causal(), 40, {"q_offset": 0}, (40, False, True)),
        (
            pm.sliding_window(512) & pm.padding([int(k % 9 > 0) for k in range(5000)]),
            1,
            {},
            (512, True, False),
        ),
        (pm.sliding_window(60), 5, {}, (128, True, False)),
    ],
    ids=lambda value: str(value)[:40],
)
def test_keys_that_sizes_hide_are_cut_off(mask, q_len, geometry, expected):
    tensors = inputs(q_len, 5000, heads=(2, 2), dtype=torch.float32, grad=True)
    with recorded_calls() as calls:
        actual = pm.attention(*tensors, mask, **geometry)
    assert calls == [(1, 2, q_len, *expected)]
    seen = mask.to_dense(q_len, 5000, **geometry, device="cuda")
    assert_same_with_gradients(actual, reference(*tensors, seen), tensors, 1e-4)


def test_decode_steps_avoid_cudnn_unless_it_is_asked_for():
    allowed = []

    def sdpa(*arguments, real=dense.F.scaled_dot_product_attention, **options):
        allowed.append(torch.backends.cuda.cudnn_sdp_enabled())
        return real(*arguments, **options)

    with mock.patch.object(dense.F, "scaled_dot_product_attention", sdpa):
        for rows in (1, 8, 200):
            attend(*inputs(rows, 200), MASKS["padded"](places(200)))
        with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.MATH]):
            attend(*inputs(1, 200), pm.causal())
    assert allowed == [False, False, True, True]
    assert torch.backends.cuda.cudnn_sdp_enabled()


# Memory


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


# "auto" goes on where a method cannot serve


def test_when_documents_recur_and_the_compiler_is_off(nothing_is_small):
    tensors, recurring = inputs(50), pm.documents(places(50) % 3)
    with (
        torch.compiler.set_stance("force_eager"),
        pytest.warns(RuntimeWarning, match="using tiles.*torch.compile is switched off"),
    ):
        assert_right(attend(*tensors, recurring), tensors, recurring)
    with pytest.raises(ValueError, match="needs contiguous documents"):
        attend(*tensors, recurring, method="varlen")


@pytest.mark.parametrize("name", ["band", "causal"])
def test_when_flash_is_switched_off(nothing_is_small, name):
    tensors, mask = inputs(300), pm.causal() if name == "causal" else MASKS[name](None)
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION), recorded_methods() as methods:
        assert_right(attend(*tensors, mask), tensors, mask)
    assert methods == ["dense" if name == "causal" else "flex"]


@pytest.mark.parametrize("mask", [pm.causal(), pm.sliding_window(4)], ids=repr)
def test_more_samples_than_a_grid_holds(nothing_is_small, mask):
    tensors = inputs(17, batch=66000, heads=(1, 1), size=16)
    ends = [0, 65534, 65535, 65999]
    assert_right(attend(*tensors, mask)[ends], [each[ends] for each in tensors], mask)


def test_more_documents_than_a_grid_holds():
    tensors, mask = inputs(70000, new=torch.empty), pm.causal() & pm.documents(places(70000))
    with mock_gpu.dry_run(), recorded_methods() as methods:
        attend(*tensors, mask)
    assert methods == ["varlen", "flex"]


def test_flex_decodes_more_heads_of_keys_than_a_grid_holds(fresh_dynamo):
    tensors = inputs(1, 130, batch=8200, heads=(8, 8), size=16, new=torch.empty)
    with mock_gpu.dry_run():
        assert attend(*tensors, pm.sliding_window(9), method="flex").shape == tensors[0].shape


def test_short_prompts_with_grouped_heads(fresh_dynamo):
    """torch has no decoding kernel for more than a block of rows, counted over a group of heads."""
    for rows in (64, 32):
        tensors, mask = inputs(rows, 300, heads=(8, 2)), MASKS["padded"](places(300))
        assert_right(attend(*tensors, mask, method="flex"), tensors, mask)


@pytest.mark.parametrize("stage", ["forward", "backward"])
def test_a_failed_compile_costs_only_that_call(fresh_dynamo, nothing_is_small, monkeypatch, stage):
    from torch._inductor.lowering import lowerings

    def fail(*arguments, **options):
        failures.append(stage)
        raise RuntimeError("no kernel")

    def methods_for(length):
        tensors, mask = inputs(length, grad=True), MASKS["padded"](places(length))
        with recorded_methods() as methods:
            assert_right(attend(*tensors, mask), tensors, mask)
        return methods

    monkeypatch.setattr(flex, "_failures", {})
    op, failures = getattr(torch.ops.higher_order, "flex_attention" + "_backward" * (stage == "backward")), []
    with mock.patch.dict(lowerings, {op: fail}), torch._inductor.config.patch(force_disable_caches=True):
        for _ in range(2):
            with pytest.warns(RuntimeWarning, match="using tiles.*no kernel"):
                assert methods_for(150) == ["flex", "tiles"]
    assert failures == [stage]
    assert methods_for(160) == ["flex"]


# Compiled callers


@pytest.mark.parametrize(
    ("name", "grad"), [("padded", False), ("documents", False), ("ids", False), ("documents", True)]
)
def test_compiled_callers_use_flex_at_every_length(fresh_dynamo, nothing_is_small, name, grad):
    """The second length is symbolic, and too short for torch's usual kernel."""
    compiled = torch.compile(lambda *given: attend(*given[:3], MASKS[name](given[3])), fullgraph=True)
    for length in (200, 90):
        tensors = inputs(length, heads=(8, 2), grad=grad)
        assert_right(compiled(*tensors, places(length)), tensors, MASKS[name](places(length)))


@pytest.mark.parametrize("grad", [False, True])
def test_one_compile_serves_all_lengths_with_every_keyword(fresh_dynamo, grad):
    def own(query, key, value, places, options):
        return attend(query, key, value, MASKS["padded"](places), softcap=2.0, **options)

    compiled = torch.compile(own, fullgraph=True, dynamic=True)
    options = {
        name: torch.rand(6, device="cuda").div(9).requires_grad_(grad)
        for name in ("alibi_slopes", "sink_logits")
    }
    for length, stance in ((300, "default"), (421, "fail_on_recompile")):
        tensors, at = inputs(length, batch=2, heads=(6, 3), dtype=torch.float32, grad=grad), places(length)
        with torch.compiler.set_stance(stance):
            actual = compiled(*tensors, at, options)
        seen, distance = MASKS["padded"](at).to_dense(length), (at[:, None] - at).abs()
        expected = reference(*tensors, seen, distance, softcap=2.0, **options)
        assert_same_with_gradients(actual, expected, [*tensors, *options.values()], 1e-2)


def test_a_compiled_caller_that_flex_cannot_serve_gets_tiles(fresh_dynamo, nothing_is_small, monkeypatch):
    monkeypatch.setattr(choice, "MAX_DENSE_CELLS", 0)
    tensors, mask = inputs(200, dtype=torch.float64, grad=True), MASKS["padded"](places(200))
    with pytest.warns(RuntimeWarning, match="using tiles.*float64"):
        assert_right(torch.compile(attend, fullgraph=True)(*tensors, mask), tensors, mask, 1e-7)


@settings(max_examples=max(4, settings().max_examples // 40))
@given(seeds)
def test_a_compiled_caller_on_any_formula(nothing_is_small, monkeypatch, rng):
    monkeypatch.setattr(choice, "FEW_ROWS", 0)
    problem = random_problem(
        rng, "cuda", torch.float32, 16, grad=rng.choice([0, 0.7]), shortest=1, kinds=NATIVE_KINDS
    )
    torch._dynamo.reset()
    problem.check(problem.run(torch.compile(pm.attention, fullgraph=True)), 1e-2)
