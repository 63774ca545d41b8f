"""Attention under the compiler, autograd's further uses, autocast, transforms and export."""

import functools
import random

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
from cases import NATIVE_KINDS, seeds
from hypothesis import given, settings
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import pymask as pm

LENGTH = 900
SINKS = pm.sliding_window(40, sinks=4)


def tensors(length=LENGTH, batch=1, **options):
    return [torch.randn(batch, 4, length, 16, requires_grad=True, **options) for _ in range(3)]


@pytest.mark.parametrize(("compiler", "has_extras"), [("inductor", False), ("aot_eager", True)])
def test_one_compile_serves_all_lengths_and_still_skips(fresh_dynamo, compiler, has_extras):
    def attend(query, key, value, valid, options):
        mask = pm.sliding_window(40) & pm.padding(valid)
        return pm.attention(query.transpose(1, 2), key, value, mask, enable_gqa=True, **options)

    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend=compiler)
    for length in (500, 33, 600):
        shapes = (3, length, 4, 64), (3, 2, length, 64), (3, 2, length, 64), (4,), (4,)
        query, key, value, slopes, sinks = inputs = [
            torch.rand(shape, requires_grad=True) for shape in shapes
        ]
        options = {"softcap": 3.0, "alibi_slopes": slopes, "sink_logits": sinks, "return_lse": True}
        options = options if has_extras else {}
        places = torch.arange(length)
        valid = places >= torch.tensor([[0], [5], [20]])
        stance = "default" if length == 500 else "fail_on_recompile"
        with recorded_calls() as calls, torch.compiler.set_stance(stance):
            actual = compiled(query, key, value, valid, options)
        assert length == 33 or 0 < scores_in(calls) < 0.4 * 3 * length**2
        seen = (pm.sliding_window(40) & pm.padding(valid)).to_dense(length)
        expected = reference(
            query.transpose(1, 2), key, value, seen, (places[:, None] - places).abs(), **options
        )
        assert_same_with_gradients(actual, expected, inputs, 2e-3)


@settings(max_examples=settings().max_examples // 3)
@given(seeds)
def test_the_op_on_any_formula(device, monkeypatch, rng):
    """Traced code reaches the op, which rebuilds the mask from tensors and ints."""
    monkeypatch.setattr(
        "pymask._attention.dispatcher.Dispatcher._mode", lambda *_: pm._core.tracing.Mode.TRACED
    )
    problem = random_problem(rng, device, kinds=NATIVE_KINDS)  # an opaque function never reaches the op
    with tiny_tiles(rng):
        problem.check(problem.run(method="tiles"))


def test_the_op_keeps_its_promises_to_the_compiler():
    query, key, value = (
        each.transpose(1, 2).contiguous().transpose(1, 2).detach() for each in tensors(70, 2)
    )
    valid, sinks = torch.arange(70) > 3, torch.randn(4)

    def attend(query, key, value, sinks, valid):
        return pm.attention(query, key, value, SINKS & pm.padding(valid), sink_logits=sinks, return_lse=True)

    inputs = query, key[:1], value[:1], sinks, valid
    graph = make_fx(attend)(*inputs).graph
    (node,) = (node for node in graph.nodes if node.target is torch.ops.pymask.attention.default)
    given = dict(zip(graph.find_nodes(op="placeholder"), inputs, strict=True))
    arguments = torch.fx.map_arg(
        node.args, lambda own: given[own].requires_grad_(given[own].is_floating_point())
    )
    torch.library.opcheck(
        node.target, tuple(list(each) if isinstance(each, list) else each for each in arguments)
    )


@pytest.mark.parametrize("name", ["the fallback", "torch.func.grad", "vmap"])
def test_what_the_op_cannot_serve_is_right_when_compiled(fresh_dynamo, monkeypatch, name):
    monkeypatch.setenv("PYMASK_BACKEND", "python" if name == "the fallback" else "auto")

    def loss(key):
        return pm.attention(key, key, key, SINKS).square().sum()

    function = {"torch.func.grad": torch.func.grad(loss), "vmap": torch.vmap(loss)}.get(name, loss)
    key = torch.randn(*[2] * (name == "vmap"), 1, 2, 90, 8)
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(key), function(key), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("dropout_p", [0, 0.3])
def test_a_second_backward_and_checkpointing(fresh_dynamo, dropout_p):
    inputs = tensors()

    def loss(*inputs):
        return pm.attention(*inputs, SINKS, dropout_p=dropout_p).square().sum()

    def seeded(function, *arguments, **options):
        torch.manual_seed(1)
        return function(*arguments, **options)

    total = seeded(loss, *inputs)
    first = torch.autograd.grad(total, inputs, retain_graph=True)
    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    for again in (total, seeded(checkpoint, loss, *inputs, use_reentrant=False), seeded(compiled, *inputs)):
        torch.testing.assert_close(torch.autograd.grad(again, inputs), first)


@settings(max_examples=settings().max_examples // 8)
@given(seeds)
def test_selective_checkpointing_may_keep_what_the_kernels_give(rng):
    problem, aten = random_problem(rng, grad=1, shortest=1), torch.ops.aten
    kept = [aten._scaled_dot_product_flash_attention_for_cpu.default, aten.bmm.default]
    with tiny_tiles(rng):
        actual = checkpoint(
            problem.run, use_reentrant=False, context_fn=lambda: create_selective_checkpoint_contexts(kept)
        )
        problem.check(actual)


@pytest.mark.parametrize("extras", [{}, {"softcap": 2.0, "dropout_p": 0.3, "return_lse": True}], ids=str)
def test_second_derivatives_and_batched_gradients(extras):
    inputs = [torch.randn(1, 2, 12, 2, dtype=torch.float64, requires_grad=True) for _ in range(3)]
    inputs += [torch.rand(2, dtype=torch.float64, requires_grad=True) for _ in range(2 * bool(extras))]
    mask = pm.causal() & pm.padding(torch.arange(12) > 1)

    def attend(query, key, value, slopes=None, sinks=None):
        torch.manual_seed(1)
        return pm.attention(query, key, value, mask, alibi_slopes=slopes, sink_logits=sinks, **extras)

    with tiny_tiles(random.Random(2)), recorded_calls() as calls:
        attend(*inputs)
        assert len(calls) > 1
        assert torch.autograd.gradcheck(attend, inputs, fast_mode=True, check_batched_grad=not extras)
        assert torch.autograd.gradgradcheck(attend, inputs, fast_mode=True)


@settings(max_examples=settings().max_examples // 3)
@given(seeds)
def test_torch_func_on_any_formula(rng):
    problem = random_problem(rng, grad=1, shortest=1)

    def loss(attend):
        def total(*inputs):
            results = attend(*inputs)
            return results[0].square().sum() + results[1].nan_to_num(neginf=0).sum()

        return torch.func.grad(total, (0, 1, 2))(*(tensor.detach() for tensor in problem.tensors))

    def own(*inputs):
        results = pm.attention(*inputs, problem.mask, **problem.geometry, **problem.options)
        return results if isinstance(results, tuple) else (results, torch.zeros(()))

    def expected(*inputs):
        output, lse = reference(*inputs, problem.seen, problem.distance, **problem.options)
        return output, lse if problem.options.get("return_lse") else torch.zeros(())

    with tiny_tiles(rng):
        torch.testing.assert_close(loss(own), loss(expected))


def test_torch_func_grad_skips_and_vmap_and_jvp_agree(monkeypatch):
    monkeypatch.delenv("PYMASK_BACKEND")

    def loss(key, **options):
        return pm.attention(key, key, key, SINKS, **options).square().sum()

    keys = torch.randn(2, 1, 4, LENGTH, 16, dtype=torch.float64)
    with recorded_calls() as calls:
        gradient = torch.func.grad(loss)(keys[1])
    assert 0 < scores_in(calls) < 0.4 * LENGTH**2
    torch.testing.assert_close(torch.func.vmap(torch.func.grad(loss))(keys)[1], gradient)
    _, slope = torch.func.jvp(loss, (keys[1],), (keys[0],))
    torch.testing.assert_close(slope, (gradient * keys[0]).sum())
    with pytest.raises(ValueError, match="does not run under export, vmap"):
        torch.vmap(lambda key: loss(key, method="tiles"))(keys)


@pytest.mark.parametrize("strict", [False, True])
def test_an_export_holds_only_aten_ops(monkeypatch, strict):
    monkeypatch.delenv("PYMASK_BACKEND")

    class Layer(torch.nn.Module):
        def forward(self, key, sinks):
            plain = pm.attention(key, key, key, SINKS)
            return plain, pm.attention(
                key, key, key, SINKS, softcap=2.0, sink_logits=sinks, alibi_slopes=sinks
            )

    sinks, length = torch.rand(2), torch.export.Dim("length", min=2, max=4096)
    program = torch.export.export(
        Layer(), (torch.randn(1, 2, 60, 8), sinks), dynamic_shapes=({2: length}, None), strict=strict
    )
    assert not any(str(node.target).startswith("pymask") for node in program.graph.nodes)
    key = torch.randn(1, 2, 300, 8)
    torch.testing.assert_close(program.module()(key, sinks), Layer()(key, sinks), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("softcap", [None, 9.0])
def test_autocast(dtype, softcap):
    inputs = tensors(dtype=dtype)
    with torch.autocast("cpu", torch.bfloat16):
        actual = pm.attention(*inputs, SINKS, softcap=softcap)
    assert actual.dtype is torch.bfloat16
    expected = reference(*inputs, SINKS.to_dense(LENGTH), softcap=softcap)
    assert_same_with_gradients(actual, expected, inputs, 8e-2)


def test_the_backward_pass_keeps_no_mask_and_ignores_later_changes_to_it():
    inputs, valid, saved = tensors(batch=2), torch.rand(2, LENGTH) > 0.1, []
    mask = pm.causal() & pm.padding(valid)
    expected = reference(*inputs, mask.to_dense(LENGTH))
    with torch.autograd.graph.saved_tensors_hooks(
        lambda each: saved.append(each.numel()) or each, lambda each: each
    ):
        actual = pm.attention(*inputs, mask)
    assert sum(saved) == 4 * actual.numel() + 2 * 4 * LENGTH, "the inputs, the output and its log-sum-exp"
    valid.fill_(True)
    assert_same_with_gradients(actual, expected, inputs, 1e-4)


@pytest.mark.parametrize(
    "function",
    [
        lambda ids, b, h, q, k: ids[q] == ids[k],
        lambda ids, b, h, q, k: ids[q] - 1 <= ids[k],
        lambda ids, b, h, q, k: ids.view(12, 12)[q // 12, k % 12] > 3,
    ],
)
def test_the_backward_pass_ignores_later_changes_to_what_a_function_captured(function):
    inputs, ids, valid = tensors(144), torch.arange(144) // 20, torch.rand(144) > 0.1
    mask = pm.from_mask_mod(functools.partial(function, ids)) & pm.padding(valid)
    expected, actual = reference(*inputs, mask.to_dense(144)), pm.attention(*inputs, mask, method="tiles")
    ids.zero_(), valid.fill_(True)
    assert_same_with_gradients(actual, expected, inputs, 1e-4)


@pytest.mark.parametrize("case", ["cannot be split", "placed", "on the fallback"])
def test_the_backward_pass_refuses_a_function_that_it_must_call_and_that_has_changed(monkeypatch, case):
    inputs, ids = tensors(144), torch.arange(144) % 6
    mask = pm.from_mask_mod(lambda b, h, q, k: ids[q] * ids[k] % 3 == 0)
    if case == "placed":
        mask = mask.at(torch.arange(144).flip(0))
    if case == "on the fallback":
        monkeypatch.setenv("PYMASK_BACKEND", "python")
        mask = pm.from_mask_mod(lambda b, h, q, k: ids[q] == ids[k])
    expected = reference(*inputs, mask.to_dense(144))
    assert_same_with_gradients(pm.attention(*inputs, mask, method="tiles"), expected, inputs, 1e-4)
    output = pm.attention(*inputs, mask, method="tiles")
    ids[:2] = ids[:2].flip(0)
    with pytest.raises(RuntimeError, match="another mask in the backward pass"):
        output.sum().backward()
