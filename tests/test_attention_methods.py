"""The choice of method, and the methods that a GPU uses. The CPU runs as much of each as it can."""

import inspect
import itertools
from unittest import mock

import pytest
import torch
from attention_cases import (
    assert_same_with_gradients,
    random_problem,
    recorded_calls,
    reference,
    tiny_tiles,
)
from cases import seeds
from hypothesis import given, settings
from torch.nn.attention import SDPBackend, sdpa_kernel

import pymask as pm
from pymask._attention import attender, chained, dense, flex, plan, varlen
from pymask._attention.choice import Facts, Form, Setting, choose, refusal

H100 = Facts(
    "cuda",
    torch.bfloat16,
    Setting.EAGER,
    Form.BAND,
    (1, 8, 8191, 8191),
    (64, 64),
    has_varlen=True,
    has_triton=True,
)
CPU = {"device": "cpu", "has_varlen": False, "has_triton": False}
fewer = settings(max_examples=settings().max_examples // 3)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, "varlen flex tiles"),
        ({"needs_grad": True, "form": Form.DOCUMENTS}, "varlen flex tiles"),
        ({"form": Form.NO_TENSOR}, "dense"),
        ({"form": Form.NO_TENSOR, "has_dropout": True}, "dense"),
        ({"form": Form.PADDED}, "flex tiles"),
        ({"form": Form.OTHER}, "flex tiles"),
        ({"dtype": torch.float32}, "flex tiles"),
        ({"has_varlen": False}, "flex tiles"),
        ({"head_sizes": (192, 128)}, "flex tiles"),
        ({"changes_scores": True}, "flex tiles"),
        ({"needs_lse": True}, "flex tiles"),
        ({"head_sizes": (8, 8)}, "varlen tiles"),
        ({"dtype": torch.float64}, "tiles"),
        ({"has_dropout": True}, "tiles"),
        ({"form": Form.OTHER, "has_triton": False}, "tiles"),
        ({"device": "mps", "has_varlen": False}, "tiles"),
        ({"shape": (4, 8, 1024, 1024)}, "dense"),
        ({"shape": (4, 8, 1024, 1024), "changes_scores": True}, "flex tiles"),
        ({"shape": (256, 32, 1, 2**17), "form": Form.OTHER}, "dense"),
        ({"setting": Setting.CAPTURED}, "varlen flex tiles"),
        ({"setting": Setting.CAPTURED, "form": Form.PADDED}, "flex tiles"),
        ({"setting": Setting.CAPTURED, "form": Form.DOCUMENTS}, "tiles"),
        ({"setting": Setting.CAPTURED, "form": Form.DOCUMENTS, "dtype": torch.float32}, "flex tiles"),
        ({"setting": Setting.COMPILED}, "flex"),
        ({"setting": Setting.COMPILED, "shape": (1, 8, 1, 9999)}, "dense"),
        ({"setting": Setting.COMPILED, "has_dropout": True}, "dense"),
        ({"setting": Setting.TRANSFORMED}, "tiles"),
        ({"setting": Setting.OPAQUE}, "dense"),
        (CPU, "tiles"),
        (CPU | {"setting": Setting.COMPILED}, "tiles"),
        (CPU | {"setting": Setting.OPAQUE}, "dense"),
        (CPU | {"form": Form.NO_TENSOR}, "dense"),
        (CPU | {"form": Form.NO_TENSOR, "has_dropout": True}, "tiles"),
        (CPU | {"form": Form.NO_TENSOR, "head_sizes": (192, 128)}, "tiles"),
    ],
    ids=str,
)
def test_the_choice(changes, expected):
    facts = H100._replace(**changes)
    assert choose(facts) == expected.split()
    assert not any(refusal(method, facts) for method in choose(facts))


@pytest.fixture
def like_a_gpu(monkeypatch):
    """Takes a GPU's branches on the CPU's tensors."""
    for module in (plan, chained, dense):
        monkeypatch.setattr(module, "CPU", None)
    monkeypatch.setattr(dense, "GROUPS_FUSE_ON", ())
    monkeypatch.setattr(attender, "_FEW_ROWS", 0)
    attend = attender.Attender._attend
    monkeypatch.setattr(attender.Attender, "_attend", lambda *arguments: attend(*arguments[:-1], "cuda"))
    monkeypatch.setattr("pymask._compat.has_triton", lambda: True)


@settings(max_examples=settings().max_examples // 2)
@given(seeds)
def test_a_gpus_tiles_and_dense_call_on_any_formula(like_a_gpu, rng):
    problem = random_problem(rng, extras=0.1)
    with tiny_tiles(rng):
        problem.check(problem.run(method=rng.choice(["auto", "tiles"])))


def test_a_gpus_tiles_have_few_shapes_read_no_padding_and_keep_no_bias(like_a_gpu, monkeypatch):
    monkeypatch.setattr(plan, "_CALLS_WORTH_A_SURVEY", 0)
    key, saved = torch.randn(1, 1, 8191, 4, requires_grad=True), []
    with (
        recorded_calls() as calls,
        mock.patch.object(plan.survey, "survey", wraps=plan.survey.survey) as survey,
        torch.autograd.graph.saved_tensors_hooks(
            lambda each: saved.append(each.numel()) or each, lambda each: each
        ),
    ):
        pm.attention(
            key, key, key, pm.sliding_window(512) & pm.padding(torch.arange(8191) > 99), method="tiles"
        )
    assert {call[2:4] for call in calls} == {(1024, 1024), (1024, 1536), (1023, 1536)}
    assert [call.args[0].program().tensors for call in survey.call_args_list] == [[]]
    assert sum(saved) < 5 * key.numel()


def test_key_counts_are_few_multiples_of_128():
    counts = {keys: chained.padded_count(keys) for keys in range(1, 2**15, 7)}
    assert all(count % 128 == 0 and keys <= count < 1.5 * keys + 128 for keys, count in counts.items())
    assert len(set(counts.values())) == 16


@pytest.mark.parametrize(
    ("mask", "q_len", "geometry", "expected"),
    [
        (pm.sliding_window(512), 1, {}, (512, False, False)),
        (pm.sliding_window(512, sinks=4), 1, {}, (516, False, False)),
        (pm.causal(), 1, {"q_offset": 99}, (100, False, False)),
        (pm.causal(), 40, {"q_offset": 0}, (40, False, True)),
        (pm.sliding_window(512) & pm.padding(torch.arange(5000) % 9 > 0), 1, {}, (512, True, False)),
        (pm.sliding_window(60), 5, {}, (128, True, False)),
    ],
)
def test_a_gpu_cuts_off_the_keys_that_sizes_hide(like_a_gpu, mask, q_len, geometry, expected):
    query, key = torch.randn(1, 2, q_len, 8, requires_grad=True), torch.randn(1, 2, 5000, 8)
    with recorded_calls() as calls:
        actual = pm.attention(query, key, key, mask, **geometry)
    assert calls == [(1, 2, q_len, *expected)]
    assert_same_with_gradients(
        actual, reference(query, key, key, mask.to_dense(q_len, 5000, **geometry)), [], 1e-5
    )


@pytest.mark.parametrize("method", ["auto", "dense"])
@pytest.mark.parametrize("key_shape", [(1, 4), (2, 1), (1, 1)])
def test_shared_keys_reach_a_fused_kernel(device, method, key_shape):
    query, key = (
        torch.randn(*sizes, 90, 16, device=device, dtype=torch.float16) for sizes in ((2, 4), key_shape)
    )
    for mask in (pm.causal(), pm.sliding_window(9)):
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]):
            actual = pm.attention(query, key, key, mask, method=method)
        assert_same_with_gradients(
            actual, reference(query, key, key, mask.to_dense(90, device=device)), [], 1e-2
        )


def documented_varlen(
    query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, *, scale, window_size, enable_gqa=False
):
    """What the documentation of torch's varlen_attn promises, for self-attention."""
    assert cu_seq_q.dtype is torch.int32
    assert torch.equal(cu_seq_q, cu_seq_k)
    assert max_q == max_k == cu_seq_q.diff().max()
    assert (cu_seq_q[0], cu_seq_q[-1], len(key)) == (0, len(query), len(query))
    assert enable_gqa or key.shape[1] == query.shape[1]
    (left, right), outputs = window_size, []
    for begin, end in itertools.pairwise(cu_seq_q.tolist()):
        ahead = torch.arange(end - begin) - torch.arange(end - begin)[:, None]
        seen = ((ahead >= -left) | (left < 0)) & ((ahead <= right) | (right < 0))
        tensors = (tensor[None, begin:end].transpose(1, 2) for tensor in (query, key, value))
        outputs.append(reference(*tensors, seen[None, None], scale=scale)[0][0].transpose(0, 1))
    return torch.cat(outputs).to(query.dtype)


def use_varlen(monkeypatch, device, takes_groups=True):
    if device.type == "cpu":
        monkeypatch.setattr(attender, "has_varlen", lambda device: True)
        monkeypatch.setattr(varlen, "kernel", lambda: (documented_varlen, takes_groups))
    elif not attender.has_varlen(device):
        pytest.skip("this torch or GPU has no varlen_attn with windows")


def test_the_stand_in_has_torchs_signature():
    if varlen.kernel() is None:
        pytest.skip("this torch has no varlen_attn with windows")
    own, real = (list(inspect.signature(each).parameters) for each in (documented_varlen, varlen.kernel()[0]))
    assert own[:7] == real[:7]
    assert set(own) - set(real) == (set() if varlen.kernel()[1] else {"enable_gqa"})


@given(seeds)
def test_varlen_is_exact_or_refuses(device, monkeypatch, rng):
    use_varlen(monkeypatch, device, takes_groups=rng.random() < 0.7)
    batch, length = rng.randint(1, 3), rng.randint(1, 40)
    places, cut = torch.arange(length), torch.randint(0, length, (batch, 1))
    served = [
        pm.causal(),
        pm.sliding_window(rng.randint(1, 9)),
        pm.window(left=rng.choice([None, 0, 3]), right=rng.choice([None, 2, 2**40])),
        pm.documents((torch.rand(batch, length) < 0.2).cumsum(1).tolist()),
        pm.documents(cu_seqlens=sorted([0, length, rng.randint(0, length)])),
        pm.causal() & pm.padding((places >= cut).tolist()),
    ]
    doubtful = [pm.padding((places <= cut).tolist()), pm.documents((places % 3).tolist()), pm.dilated(2)]
    parts = rng.sample(served, rng.randint(1, 3)) + rng.sample(doubtful, is_doubtful := rng.random() < 0.3)
    mask = pm.full()
    for part in parts:
        mask &= part
    key_shape = rng.choice([1, batch]), rng.choice([1, 2, 4])
    tensors = [
        torch.randn(*sizes, length, 16, dtype=torch.float16, device=device, requires_grad=True)
        for sizes in ((batch, 4), key_shape, key_shape)
    ]
    try:
        actual = pm.attention(*tensors, mask, scale=0.3, enable_gqa=True, method="varlen")
    except ValueError as error:
        assert is_doubtful, error
        return
    expected = reference(*tensors, mask.to_dense(length, device=device), scale=0.3)
    assert_same_with_gradients(actual, expected, tensors, 2e-2)


def test_auto_goes_on_when_a_method_finds_that_it_cannot_serve(like_a_gpu, monkeypatch):
    use_varlen(monkeypatch, torch.device("cpu"))
    monkeypatch.setattr("pymask._attention.choice._FEW_FUSED_SCORES", 0)
    monkeypatch.setattr(flex, "_compiled", lambda is_cpu: flex._only_compiled)  # as if dynamo were off
    key, recurring = torch.randn(1, 2, 50, 16, dtype=torch.float16), pm.documents(torch.arange(50) % 3)
    with pytest.warns(RuntimeWarning, match="using tiles.*torch.compile is switched off"):
        actual = pm.attention(key, key, key, recurring)
    assert_same_with_gradients(actual, reference(key, key, key, recurring.to_dense(50)), [], 1e-2)
    with pytest.raises(ValueError, match="needs contiguous documents"):
        pm.attention(key, key, key, recurring, method="varlen")


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@settings(max_examples=settings().max_examples // 40)
@given(seeds)
def test_flex_on_any_formula(device, monkeypatch, rng):
    """The CPU has only uncompiled flex for the log-sum-exp, and no gradients."""
    is_cpu = device.type == "cpu"
    problem = random_problem(
        rng, device, torch.float32, 16, grad=0 if is_cpu else 0.7, extras=0.5, shortest=1
    )
    if is_cpu:
        monkeypatch.setattr(flex, "CPU", None)
        monkeypatch.setattr(flex, "_compiled", lambda is_cpu: flex.flex)
        monkeypatch.setattr(attender, "refusal", lambda method, facts: "")
    torch._dynamo.reset()
    problem.check(problem.run(method="flex"), 1e-2)


@pytest.mark.toolchain
def test_compiled_flex(device, fresh_dynamo, monkeypatch):
    monkeypatch.setattr(flex, "_failures", {})
    query, key, value = (torch.randn(2, heads, 300, 16, device=device) for heads in (4, 2, 2))
    places, slopes = torch.arange(300, device=device), torch.rand(4, device=device) / 9
    for first, softcap in ((7, 2.0), (140, 3.0)):
        mask = pm.per_head([pm.sliding_window(70), pm.causal()]) & pm.padding(places >= first)
        options = {"softcap": softcap, "alibi_slopes": slopes}
        with torch.compiler.set_stance("default" if first == 7 else "fail_on_recompile"):
            actual = pm.attention(query, key, value, mask, enable_gqa=True, method="flex", **options)
        expected = reference(
            query, key, value, mask.to_dense(300), (places[:, None] - places).abs(), **options
        )
        assert_same_with_gradients(actual, expected, [], 1e-3)
    # Past the limit on compiles, flex would run eagerly and build every score.
    monkeypatch.setattr(flex, "_MOST_COMPILES", 1)
    with (
        torch._dynamo.config.patch(recompile_limit=1),
        pytest.raises(ValueError, match=r"torch\.compile failed"),
    ):
        pm.attention(query, query, query, pm.dilated(2), method="flex")


def test_flex_is_traced_into_the_callers_graph(like_a_gpu, fresh_dynamo, monkeypatch):
    monkeypatch.setattr(flex, "CPU", None)
    graphs = []

    def attend(key, valid, sinks):
        return pm.attention(
            key, key, key, pm.sliding_window(70) & pm.padding(valid), softcap=2.0, sink_logits=sinks
        )

    compiled = torch.compile(
        attend, fullgraph=True, dynamic=True, backend=lambda graph, _: graphs.append(graph) or graph
    )
    for length in (300, 421):
        key, valid, sinks = torch.randn(2, 3, length, 16), torch.arange(length) > 8, torch.randn(3)
        seen = (pm.sliding_window(70) & pm.padding(valid)).to_dense(length)
        expected = reference(key, key, key, seen, softcap=2.0, sink_logits=sinks)
        assert_same_with_gradients(compiled(key, valid, sinks), expected, [], 1e-4)
    assert ["flex_attention" in graph.code for graph in graphs] == [True]


def long_problem(name):
    places = torch.arange(4500, device="cuda")
    mask = {
        "band": pm.sliding_window(300),
        "documents": pm.causal() & pm.documents(places // 700),
        "padded": pm.sliding_window(300, sinks=4) & pm.padding(places > 99),
    }[name]
    shapes = [(1, heads, 4500, 64) for heads in (8, 2, 2)]
    return mask, [
        torch.randn(shape, dtype=torch.float16, device="cuda", requires_grad=True) for shape in shapes
    ]


@pytest.mark.gpu
@pytest.mark.parametrize("method", ["auto", "dense", "tiles", "flex", "varlen", "compiled"])
def test_each_method_with_grouped_heads_on_a_gpu(fresh_dynamo, monkeypatch, method):
    if method == "varlen":
        use_varlen(monkeypatch, torch.device("cuda"))
    attend = torch.compile(pm.attention, fullgraph=True) if method == "compiled" else pm.attention
    for name in ("band", "documents", *["padded"] * (method != "varlen")):
        mask, tensors = long_problem(name)
        actual = attend(*tensors, mask, enable_gqa=True, method=method.replace("compiled", "auto"))
        assert_same_with_gradients(
            actual, reference(*tensors, mask.to_dense(4500, device="cuda")), tensors, 3e-2
        )


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["band", "documents", "padded"])
def test_a_long_call_needs_no_sync_and_can_be_captured(name):
    mask, tensors = long_problem(name)
    tensors = [tensor.detach() for tensor in tensors]
    pm.attention(*tensors, mask, enable_gqa=True)
    torch.cuda.set_sync_debug_mode("default" if name == "documents" else "error")
    try:
        pm.attention(*tensors, mask, enable_gqa=True)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        actual = pm.attention(*tensors, mask, enable_gqa=True)
    tensors[2].normal_()
    graph.replay()
    assert_same_with_gradients(actual, reference(*tensors, mask.to_dense(4500, device="cuda")), [], 2e-2)
