"""Results and gradients, against float64 attention on the dense mask."""

import pytest
import torch
from attention_cases import (
    assert_same_with_gradients,
    random_problem,
    recorded_calls,
    reference,
    scores_in,
    tiny_tiles,
)
from cases import seeds
from hypothesis import given, settings
from torch.nn.attention import SDPBackend, sdpa_kernel

import pymask as pm

LENGTH = 1200
PLACES = torch.arange(LENGTH)
SPARSE = {
    "window": pm.sliding_window(100) & pm.padding((PLACES >= 300).tolist()),
    "sinks": pm.sliding_window(100, sinks=4),
    "documents by sample": pm.causal()
    & pm.documents(position_ids=[(PLACES % 130).tolist(), (PLACES % 250).tolist()]),
}
fewer = settings(max_examples=settings().max_examples // 3)


@given(seeds)
def test_tiles_on_any_formula(device, rng):
    problem = random_problem(rng, device)
    with tiny_tiles(rng):
        problem.check(problem.run(method=rng.choice(["auto", "tiles"])))


@fewer
@given(seeds)
def test_one_dense_call_on_any_formula(device, rng):
    problem = random_problem(rng, device)
    problem.check(problem.run(method="dense"))


@fewer
@given(seeds)
def test_tiles_on_the_fallback(device, monkeypatch, rng):
    monkeypatch.setenv("PYMASK_BACKEND", "python")
    problem = random_problem(rng, device)
    with tiny_tiles(rng):
        problem.check(problem.run(method="tiles"))


@fewer
@given(seeds)
def test_tiles_without_torchs_private_kernel(monkeypatch, rng):
    monkeypatch.setattr("pymask._compat.cpu_flash", None)
    problem = random_problem(rng)
    with tiny_tiles(rng):
        problem.check(problem.run(method="tiles"))


@given(seeds)
def test_what_no_row_sees_does_no_harm(rng):
    dtype, tolerance = rng.choice([(torch.float64, 1e-7), (torch.float32, 1e-3), (torch.bfloat16, 0.3)])
    problem = random_problem(rng, dtype=dtype, shortest=1)
    if dtype is torch.bfloat16:  # distances would magnify its rounding in the slopes' gradient
        problem.options.pop("alibi_slopes", None)
    query, *clean = problem.tensors
    unseen = ~problem.seen.any(1).any(1)[:, None, :, None]
    unseen = unseen.all(0, keepdim=True) if len(clean[0]) == 1 else unseen
    poisons = rng.choice([(torch.nan, 0), (0, torch.nan), (torch.inf, 0), (0, -torch.inf), (torch.nan,) * 2])
    # Adding keeps the gradients of the unseen slots, which must be 0.
    key, value = (
        each + torch.where(unseen, poison, 0.0).to(dtype) for each, poison in zip(clean, poisons, strict=True)
    )
    with tiny_tiles(rng) if rng.random() < 0.7 else torch.enable_grad():
        method = rng.choice(["auto", "auto", "tiles", "dense"])
        actual = pm.attention(
            query, key, value, problem.mask, **problem.geometry, **problem.options, method=method
        )
        problem.check(actual, tolerance)


@pytest.mark.parametrize("options", [{}, {"softcap": 5.0}, {"method": "dense"}], ids=str)
def test_a_row_without_keys_gives_zeros_whatever_the_values_hold(device, options):
    query = torch.randn(2, 2, 300, 16, device=device)
    mask = pm.causal() & pm.padding((torch.arange(300) >= torch.tensor([[70], [5]])).to(device))
    output = pm.attention(query, query, torch.full_like(query, torch.nan), mask, **options)
    assert not output[0, :, :70].any()
    assert not output[1, :, :5].any()
    assert output[0, :, 70:].isnan().all()


@pytest.mark.parametrize(
    ("name", "dtype", "tolerance"),
    [
        ("window", torch.float32, 1e-4),
        ("sinks", torch.bfloat16, 6e-2),
        ("documents by sample", torch.float16, 1e-2),
    ],
)
def test_a_long_sparse_mask_is_tiled(name, dtype, tolerance):
    tensors = [torch.randn(2, 2, LENGTH, 32, dtype=dtype, requires_grad=True) for _ in range(3)]
    with recorded_calls() as calls:
        actual = pm.attention(*tensors, SPARSE[name])
    assert 0 < scores_in(calls) < 0.3 * 2 * LENGTH**2
    assert_same_with_gradients(actual, reference(*tensors, SPARSE[name].to_dense(LENGTH)), tensors, tolerance)


@pytest.mark.parametrize(
    "shape", [(0, 2, 5793, 5793), (0, 2, 2**20, 2**20), (2, 0, 9, 9), (2, 2, 0, 9), (2, 2, 9, 0)]
)
def test_nothing_to_attend_to(device, shape):
    batch, heads, q_len, kv_len = shape
    tensors = [
        torch.ones(batch, heads, n, 4, device=device, requires_grad=True) for n in (q_len, kv_len, kv_len)
    ]
    output, lse = pm.attention(*tensors, pm.sliding_window(3), return_lse=True)
    assert (output.shape, lse.shape) == (tensors[0].shape, tensors[0].shape[:3])
    assert not output.any()
    assert (lse == -torch.inf).all()
    assert not any(gradient.any() for gradient in torch.autograd.grad(output.sum(), tensors))


@pytest.mark.parametrize("method", ["tiles", "dense"])
def test_dropout_drops_and_rescales_only_seen_keys(device, method):
    query = torch.zeros(1, 4, LENGTH, 16, device=device)
    value = torch.ones_like(query, requires_grad=True)
    output, again = (
        pm.attention(query, query, value, pm.sliding_window(2), dropout_p=0.5, method=method)
        for _ in range(2)
    )
    assert output[:, :, 1:].unique().tolist() == [0, 1, 2]
    assert output.mean().item() == pytest.approx(1, abs=0.05)
    assert not torch.equal(output, again)
    assert not torch.equal(output[:, :, 128:256], output[:, :, 256:384]), "each tile draws its own"
    # The backward pass drops the same cells.
    assert torch.autograd.grad(output.sum(), value)[0].sum() == output.sum()


@pytest.mark.parametrize("mask", [pm.causal(), pm.sliding_window(9)], ids=repr)
@pytest.mark.parametrize("method", ["auto", "tiles", "dense"])
def test_dropping_every_weight_gives_zeros(device, mask, method):
    key = torch.randn(1, 2, 64, 16, device=device, dtype=torch.float16, requires_grad=True)
    output = pm.attention(key, key, key, mask, dropout_p=1, method=method)
    assert not output.any()
    assert not torch.autograd.grad(output.sum(), key)[0].any()


@pytest.mark.parametrize("scale", [0.0, -0.3])
@pytest.mark.parametrize("mask", [pm.causal(), pm.sliding_window(9)], ids=repr)
def test_a_scale_of_zero_or_less(device, mask, scale):
    tensors = [
        torch.randn(1, 2, 512, 16, device=device, dtype=torch.float16, requires_grad=True) for _ in range(3)
    ]
    for method in ("auto", *["varlen"] * (device.type == "cuda")):
        expected = reference(*tensors, mask.to_dense(512, device=device), scale=scale)
        assert_same_with_gradients(
            pm.attention(*tensors, mask, scale=scale, method=method), expected, tensors, 2e-2
        )


@pytest.mark.parametrize("method", ["tiles", "dense"])
def test_keys_that_are_widened_in_parts(device, monkeypatch, method):
    monkeypatch.setattr("pymask._attention.scoring._MAX_COPIED", 300)
    tensors = [
        torch.randn(2, h, n, 8, device=device, requires_grad=True) for h, n in ((4, 3), (2, 50), (2, 50))
    ]
    actual = pm.attention(*tensors, pm.causal(), softcap=2.0, enable_gqa=True, method=method)
    expected = reference(*tensors, pm.causal().to_dense(3, 50, device=device), softcap=2.0)
    assert_same_with_gradients(actual, expected, tensors, 1e-4)


QKV = torch.zeros(3, 2, 4, 5, 8)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"softcap": 0}, ValueError, "softcap must be positive"),
        ({"softcap": torch.nan}, ValueError, "softcap must be positive"),
        ({"softcap": "50"}, TypeError, "softcap"),
        ({"alibi_slopes": [1.0] * 4}, TypeError, "alibi_slopes must be a floating tensor"),
        ({"alibi_slopes": torch.ones(3, 4)}, ValueError, r"alibi_slopes must be \[4\] or \[2, 4\]"),
        ({"sink_logits": torch.ones(2, 4)}, ValueError, r"sink_logits must be \[4\],"),
        ({"sink_logits": torch.ones(4, device="meta")}, ValueError, "device"),
        ({"return_lse": 1}, TypeError, "return_lse"),
        ({"method": "flash"}, ValueError, "method must be one of"),
        ({"method": None}, TypeError, "method must be one of"),
        ({"method": "varlen"}, ValueError, 'method="varlen" cannot serve this call: it needs an NVIDIA GPU'),
        ({"method": "flex", "dropout_p": 0.1}, ValueError, "it has no dropout"),
        ({"method": "flex", "return_lse": True}, ValueError, "no log-sum-exp on the CPU"),
    ],
)
def test_a_bad_keyword(options, error, message):
    with pytest.raises(error, match=message):
        pm.attention(*QKV, pm.causal(), **options)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("layout", [torch.jagged, torch.strided])
def test_nested_tensors_are_sent_to_documents(layout):
    nested = torch.nested.nested_tensor([torch.ones(3, 2, 8), torch.ones(5, 2, 8)], layout=layout)
    with pytest.raises(TypeError, match=r"pymask\.documents"):
        pm.attention(*[nested.transpose(1, 2)] * 3, pm.causal())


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


@pytest.mark.parametrize("method", ["dense", "tiles"])
def test_an_infinite_sink_takes_all_the_weight(device, method):
    tensors = torch.randn(3, 1, 2, 4, 8, device=device, requires_grad=True)
    sinks = torch.tensor([torch.inf, -torch.inf], device=device, requires_grad=True)
    mask = pm.sliding_window(2) & pm.padding([0, 1, 1, 1])
    output, lse = pm.attention(*tensors, mask, sink_logits=sinks, return_lse=True, method=method)
    assert not output[0, 0].any()
    assert lse[0, 0].isposinf().all()
    assert lse[0, 1].isneginf().tolist() == [True, False, False, False]
    torch.testing.assert_close(output[0, 1], pm.attention(*tensors, mask)[0, 1])
    of_tensors, of_sinks = torch.autograd.grad(output.sum() + lse[0, 0].sum(), (tensors, sinks))
    assert of_sinks.tolist() == [4, 0]
    assert of_tensors.isfinite().all()
    assert not of_tensors[:, 0, 0].any()


@pytest.mark.parametrize("mask", [pm.causal(), pm.sliding_window(4)], ids=repr)
@pytest.mark.parametrize("which", range(3))
def test_vectors_that_overlap(mask, which):
    tensors = list(torch.randn(3, 1, 2, 16, 32))
    tensors[which] = torch.randn(1, 2, 47).unfold(2, 32, 1)
    expected = pm.attention(*(each.contiguous() for each in tensors), mask)
    torch.testing.assert_close(pm.attention(*tensors, mask), expected)


@pytest.mark.parametrize("valid", [[1] * 8, [0] + [1] * 7])
def test_a_second_derivative_does_not_depend_on_the_padding(valid):
    x, mask = (
        torch.randn(1, 1, 8, 4, dtype=torch.float64, requires_grad=True),
        pm.causal() & pm.padding(valid),
    )
    assert torch.autograd.gradgradcheck(lambda x: pm.attention(x, x, x, mask), x, fast_mode=True)


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_a_compiled_step_may_refill_the_ids_after_attending(fresh_dynamo, compiler):
    query = torch.randn(1, 1, 64, 8, requires_grad=True)

    def step(ids):
        output = pm.attention(query, query, query, pm.documents(ids))
        ids.zero_()
        return output.square().sum()

    expected, actual = (
        torch.autograd.grad(run(torch.arange(64) // 8), query)
        for run in (step, torch.compile(step, backend=compiler))
    )
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("method", ["dense", "tiles"])
def test_an_empty_rows_lse_passes_no_gradient_on(method):
    """Whatever is computed from its -inf sends NaN back."""
    tensors, mask = (
        torch.randn(3, 1, 1, 6, 8, requires_grad=True),
        pm.causal() & pm.padding([0, 0, 1, 1, 1, 1]),
    )
    _, lse = pm.attention(*tensors, mask, return_lse=True, method=method)
    upstream = torch.tensor([[[torch.nan, torch.inf, 1, 1, 1, 1]]])
    (actual,) = torch.autograd.grad(lse, tensors, upstream, retain_graph=True)
    torch.testing.assert_close(actual, torch.autograd.grad(lse[..., 2:].sum(), tensors)[0])
