"""The choice of method, and each method by name."""

import pytest
import torch
from attention_cases import (
    assert_same_with_gradients,
    random_problem,
    reference,
)
from cases import seeds
from hypothesis import given, settings
from torch.nn.attention import SDPBackend, sdpa_kernel

import pymask as pm
from pymask._attention import flex, sdpa_tiles, varlen
from pymask._attention.choice import AttentionParams, MaskKind, choose, why_unsupported
from pymask._attention.scoring import ScoreOptions
from pymask._core.tracing import Mode

H100 = AttentionParams(
    "cuda",
    torch.bfloat16,
    Mode.EAGER,
    MaskKind.BAND,
    (1, 8, 8191, 8191),
    (64, 64),
    has_varlen=True,
    has_triton=True,
)
CPU = {"device": "cpu", "has_varlen": False, "has_triton": False}


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, "varlen flex tiles"),
        ({"needs_grad": True, "mask_kind": MaskKind.DOCUMENTS}, "varlen flex tiles"),
        ({"mask_kind": MaskKind.NO_TENSOR}, "dense"),
        ({"mask_kind": MaskKind.NO_TENSOR, "has_dropout": True}, "dense"),
        ({"mask_kind": MaskKind.PADDED}, "flex tiles"),
        ({"mask_kind": MaskKind.OTHER}, "flex tiles"),
        ({"dtype": torch.float32}, "flex tiles"),
        ({"has_varlen": False}, "flex tiles"),
        ({"head_sizes": (192, 128)}, "flex tiles"),
        ({"changes_scores": True}, "flex tiles"),
        ({"needs_lse": True}, "flex tiles"),
        ({"head_sizes": (8, 8)}, "varlen tiles"),
        ({"dtype": torch.float64}, "tiles"),
        ({"has_dropout": True}, "tiles"),
        ({"mask_kind": MaskKind.OTHER, "has_triton": False}, "tiles"),
        ({"device": "mps", "has_varlen": False}, "tiles"),
        ({"shape": (4, 8, 1024, 1024)}, "dense"),
        ({"shape": (4, 8, 1024, 1024), "changes_scores": True}, "flex tiles"),
        ({"shape": (256, 32, 1, 2**17), "mask_kind": MaskKind.OTHER}, "dense"),
        ({"is_capturing": True}, "varlen flex tiles"),
        ({"is_capturing": True, "mask_kind": MaskKind.PADDED}, "flex tiles"),
        ({"is_capturing": True, "mask_kind": MaskKind.DOCUMENTS}, "tiles"),
        ({"is_capturing": True, "mask_kind": MaskKind.DOCUMENTS, "dtype": torch.float32}, "flex tiles"),
        ({"mode": Mode.COMPILED}, "flex"),
        ({"mode": Mode.COMPILED, "shape": (1, 8, 1, 9999)}, "dense"),
        ({"mode": Mode.COMPILED, "has_dropout": True}, "dense"),
        ({"mode": Mode.COMPILED, "has_dropout": True, "mask_planes": 2}, "tiles"),
        ({"mode": Mode.COMPILED, "dtype": torch.float64}, "tiles"),
        ({"mode": Mode.TRACED, "shape": (1, 8, 2**15, 2**15)}, "tiles"),
        ({"shape": (70000, 8, 32, 32), "mask_kind": MaskKind.OTHER}, "tiles"),
        ({"shape": (8, 64, 1, 2**12), "needs_lse": True, "key_planes": 64}, "dense"),
        ({"shape": (8, 64, 1, 2**14), "needs_lse": True, "key_planes": 64}, "flex tiles"),
        ({"mode": Mode.TRANSFORMED}, "tiles"),
        ({"mode": Mode.ATEN_ONLY}, "dense"),
        (CPU, "tiles"),
        (CPU | {"mode": Mode.COMPILED}, "tiles"),
        (CPU | {"mode": Mode.ATEN_ONLY}, "dense"),
        (CPU | {"mask_kind": MaskKind.NO_TENSOR}, "dense"),
        (CPU | {"mask_kind": MaskKind.NO_TENSOR, "has_dropout": True}, "tiles"),
        (CPU | {"mask_kind": MaskKind.NO_TENSOR, "head_sizes": (192, 128)}, "tiles"),
    ],
    ids=str,
)
def test_the_choice(changes, expected):
    params = H100._replace(**changes)
    assert choose(params) == expected.split()
    assert not any(why_unsupported(method, params) for method in choose(params))


def test_key_counts_are_few_multiples_of_128():
    counts = {keys: sdpa_tiles.padded_count(keys) for keys in range(1, 2**15, 7)}
    assert all(count % 128 == 0 and keys <= count < 1.5 * keys + 128 for keys, count in counts.items())
    assert len(set(counts.values())) == 16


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


def test_the_installed_varlen_attn_takes_our_call():
    if varlen.kernel() is None:
        pytest.skip("this torch has no varlen_attn with windows")
    query, key = (torch.empty(2, heads, 9, 16, dtype=torch.float16, device="meta") for heads in (4, 2))
    sequences = varlen.Sequences(None, torch.empty(3, dtype=torch.int32, device="meta"), 9, (3, 0))
    assert varlen.attend(sequences, query, key, key, ScoreOptions(scale=0.3))[0].shape == query.shape


@pytest.mark.gpu
@given(seeds)
def test_varlen_is_exact_or_refuses(rng):
    device = "cuda"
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
    for partition in parts:
        mask &= partition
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


@pytest.mark.gpu
@settings(max_examples=max(5, settings().max_examples // 40))
@given(seeds)
def test_flex_on_any_formula(rng):
    problem = random_problem(rng, "cuda", torch.float32, 16, extras=0.5, shortest=1)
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
    monkeypatch.setattr(flex, "_MAX_COMPILES", 1)
    with torch._dynamo.config.patch(recompile_limit=1):
        pm.attention(query, query, query, pm.dilated(2), method="flex")  # other masks have their own limits
        with pytest.raises(ValueError, match=r"torch\.compile failed"):
            pm.attention(query, key, value, pm.dilated(2), enable_gqa=True, method="flex")
