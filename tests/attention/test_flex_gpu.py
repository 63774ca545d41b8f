"""The method "flex" on a GPU, in eager code and inside a compiled caller."""

from unittest import mock

import mock_gpu
import pytest
import torch
from attention_cases import assert_same_with_gradients, random_problem, reference
from cases import NATIVE_KINDS, seeds
from gpu_cases import MASKS, assert_right, attend, inputs, places, recorded_methods
from hypothesis import given, settings

import pymask as pm
from pymask._attention import choice, flex

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:pymask:RuntimeWarning")]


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


def test_a_mask_for_each_key_head_when_the_head_count_is_symbolic(fresh_dynamo):
    masks = [pm.causal(), pm.sliding_window(30)]
    mask, tensors = pm.per_head(masks), inputs(200, heads=(8, 2))
    actual = torch.compile(lambda *given: attend(*given, mask), fullgraph=True, dynamic=True)(*tensors)
    assert_right(actual, tensors, pm.per_head([each for each in masks for _ in range(4)]))


@settings(max_examples=max(4, settings().max_examples // 40))
@given(seeds)
def test_a_compiled_caller_on_any_formula(nothing_is_small, monkeypatch, rng):
    monkeypatch.setattr(choice, "FEW_ROWS", 0)
    problem = random_problem(
        rng, "cuda", torch.float32, 16, grad=rng.choice([0, 0.7]), shortest=1, kinds=NATIVE_KINDS
    )
    torch._dynamo.reset()
    problem.check(problem.run(torch.compile(pm.attention, fullgraph=True)), 1e-2)
