"""The method "flex"."""

import pytest
import torch
from attention_cases import (
    assert_same_with_gradients,
    random_problem,
    reference,
)
from cases import seeds
from hypothesis import given, settings

import pymask as pm
from pymask._attention import flex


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
    if device.type == "cpu":
        key[:, :, :first] = value[:, :, :first] = torch.nan
        actual = pm.attention(query, key, value, mask, enable_gqa=True, method="flex", **options)
        assert_same_with_gradients(actual, expected, [], 1e-3)
    # Past the limit on compiles, flex would run eagerly and build every score.
    monkeypatch.setattr(flex, "_MAX_COMPILES", 1)
    with torch._dynamo.config.patch(recompile_limit=1):
        pm.attention(query, query, query, pm.dilated(2), method="flex")  # other masks have their own limits
        with pytest.raises(ValueError, match=r"torch\.compile failed"):
            pm.attention(query, key, value, pm.dilated(2), enable_gqa=True, method="flex")
