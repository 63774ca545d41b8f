"""A lazy mask under torch.compile and export."""

import pytest
import torch
import torch.nn.functional as F
from cases import some_cases
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx

import pymask as pm
from pymask._lazy.sdpa import described

pytestmark = pytest.mark.usefixtures("fresh_dynamo")
sdpa = F.scaled_dot_product_attention


def packed(ids):
    return pm.sliding_window(9) & pm.documents(ids)


def step(length, device="cpu", rows=None):
    x = torch.randn(2, 4, length, 16, device=device, requires_grad=True)
    return (
        x[:, :, -(rows or length) :].detach().clone(),
        x,
        (torch.rand(2, length, device=device) < 0.1).cumsum(1),
    )


def assert_attends(output, query, key, mask):
    expected = sdpa(query, key, key, mask)
    torch.testing.assert_close(output, expected, atol=1e-4, rtol=1e-4)
    if output.requires_grad:
        gradients = [torch.autograd.grad(each.sin().sum(), key) for each in (output, expected)]
        torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def as_input(query, key, mask):
    return sdpa(query, key, key, mask[..., : key.shape[2]].to(query.device))


def made_inside(query, key, ids):
    return as_input(query, key, packed(ids).to_lazy(query.shape[2], key.shape[2], dtype=query.dtype))


@pytest.mark.usefixtures("never_built")
@pytest.mark.parametrize("rows", [None, 1, 5])
@pytest.mark.parametrize("function", [as_input, made_inside])
@pytest.mark.parametrize("compiler", ["eager", "aot_eager"])
def test_one_compile_serves_all_lengths(function, compiler, rows):
    counter = CompileCounterWithBackend(compiler)
    compiled = torch.compile(function, backend=counter, fullgraph=True, dynamic=True)
    for length in (21, 40, 133):
        query, key, ids = step(length, rows=rows)
        given = ids if function is made_inside else packed(ids).to_lazy(query.shape[2], length)
        assert_attends(compiled(query, key, given), query, key, packed(ids).to_dense(query.shape[2], length))
    assert counter.frame_count == 1


@pytest.mark.usefixtures("never_built")
@pytest.mark.parametrize("needs_grad", [False, True])
@pytest.mark.parametrize("function", [as_input, made_inside])
def test_inductor(function, needs_grad, device):
    compiled = torch.compile(function, fullgraph=True)
    query, key, ids = step(40, device)
    with torch.set_grad_enabled(needs_grad):
        output = compiled(query, key, ids if function is made_inside else packed(ids).to_lazy(40))
        assert_attends(output, query, key, packed(ids).to_dense(40))


@pytest.mark.usefixtures("never_built")
def test_mark_dynamic():
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(as_input, backend=counter, fullgraph=True)
    for length in (21, 40):
        query, key, ids = step(length)
        lazy = packed(ids).to_lazy(length)
        for tensor, dims in ((query, [2]), (key, [2]), (lazy, [2, 3])):
            torch._dynamo.mark_dynamic(tensor, dims)
        assert_attends(compiled(query, key, lazy), query, key, packed(ids).to_dense(length))
    assert counter.frame_count == 1


@pytest.mark.usefixtures("never_built")
@pytest.mark.parametrize(("dim", "dynamic"), [(0, True), (2, None)])
def test_slices_stop_compiling_anew(dim, dynamic):
    counter, ids = CompileCounterWithBackend("aot_eager"), (torch.rand(12, 30) < 0.2).cumsum(1)
    compiled = torch.compile(as_input, backend=counter, fullgraph=True, dynamic=dynamic)
    lazy, dense = packed(ids).to_lazy(30), packed(ids).to_dense(30)
    for first in range(8):
        own = dense.narrow(dim, first, 2)
        query, key = (torch.randn(own.shape[0], 1, length, 8) for length in own.shape[2:])
        part = lazy.narrow(dim, first, 2)
        assert_attends(compiled(query, key, part if dynamic else part.clone()), query, key, own)
    assert counter.frame_count <= 3


@pytest.mark.usefixtures("never_built")
def test_slices_of_one_mask_are_inputs_of_one_compile():
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(as_input, backend=counter, fullgraph=True, dynamic=True)
    query, key, ids = step(64, rows=5)
    lazy, dense = packed(ids).to_lazy(64), packed(ids).to_dense(64)
    for first in (7, 23, 50):
        rows = slice(first, first + 5)
        assert_attends(compiled(query, key, lazy[:, :, rows]), query, key, dense[:, :, rows])
    assert counter.frame_count == 1


@pytest.mark.parametrize("is_inside", [False, True])
def test_random_masks(is_inside):
    for case, dense, _ in some_cases(10, 12):
        torch._dynamo.reset()
        x = torch.randn(case.batch, case.heads, sum(dense.shape[2:]), 8)
        query, key = x.split(dense.shape[2:], 2)

        def attend(lazy, case=case, query=query, key=key):
            lazy = case.mask.to_lazy(**case.geometry) if lazy is None else lazy
            return sdpa(query, key, key, lazy), lazy.sum(3), ~lazy

        compiled = torch.compile(attend, backend="aot_eager", fullgraph=True)
        output, counts, inverted = compiled(None if is_inside else case.mask.to_lazy(**case.geometry))
        assert_attends(output, query, key, dense)
        assert torch.equal(counts, dense.sum(3))
        assert torch.equal(inverted, ~dense)
        assert described(inverted, dense.shape) is not None


@pytest.mark.parametrize("compiler", ["eager", "aot_eager"])
def test_a_write_into_an_input_reaches_its_aliases(compiler):
    def attend(query, key, mask):
        before = sdpa(query, key, key, mask)
        mask[..., 0] = True
        return before + 2 * sdpa(query, key, key, mask)

    compiled, (query, key, ids) = torch.compile(attend, backend=compiler), step(20)
    lazy, dense = packed(ids).to_lazy(20), packed(ids).to_dense(20)
    alias = lazy[1]
    for _ in range(2):
        torch.testing.assert_close(compiled(query, key, lazy), attend(query, key, dense))
        assert torch.equal(alias, dense[1])
        lazy[..., 0] = dense[..., 0] = False


@pytest.mark.parametrize("compiler", ["eager", "aot_eager"])
def test_a_mask_that_is_made_inside_may_be_written_there(compiler):
    def attend(query, key, ids):
        mask = packed(ids).to_lazy(20)
        alias = mask.detach()
        mask[..., 0] = True
        return sdpa(query, key, key, alias), alias

    query, key, ids = step(20)
    output, mask = torch.compile(attend, backend=compiler, fullgraph=True)(query, key, ids)
    expected = (packed(ids) | pm.prefix(1)).to_dense(20)
    assert_attends(output, query, key, expected)
    assert torch.equal(mask, expected)


def test_views_that_leave_a_graph_are_aliases():
    ids = step(20)[2]
    lazy = packed(ids).to_lazy(20)
    torch.compile(lambda mask: mask[:, :, 5:], backend="aot_eager", fullgraph=True)(lazy).zero_()
    assert not lazy[:, :, 5:].any()
    assert torch.equal(lazy[:, :, :5], packed(ids).to_dense(20)[:, :, :5])

    def both(ids):
        mask = packed(ids).to_lazy(20)
        return mask, mask[:, :, 5:]

    whole, part = torch.compile(both, backend="aot_eager", fullgraph=True)(ids)
    assert torch.equal(part, packed(ids).to_dense(20)[:, :, 5:])
    part.zero_()
    assert not whole[:, :, 5:].any()


@pytest.mark.usefixtures("never_built")
def test_a_checkpoint_inside_a_graph():
    def attend(query, key, mask):
        return torch.utils.checkpoint.checkpoint(as_input, query, key, mask, use_reentrant=False)

    query, key, ids = step(20)
    output = torch.compile(attend, backend="aot_eager", fullgraph=True)(query, key, packed(ids).to_lazy(20))
    assert_attends(output, query, key, packed(ids).to_dense(20))


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict):
    class Attend(torch.nn.Module):
        def forward(self, query, key, ids):
            return made_inside(query, key, ids) + pm.attention(query, key, key, packed(ids).to_lazy(20))

    exported = torch.export.export(Attend(), step(20), strict=strict).module()
    query, key, ids = step(20)
    assert_attends(exported(query, key, ids) / 2, query, key, packed(ids).to_dense(20))


class Attention(torch.nn.Module):
    def forward(self, query, mask):
        return sdpa(query, query, query, mask) + pm.attention(query, query, query, mask)


@pytest.mark.parametrize("first", [pm.sliding_window(2), pm.documents([0, 0, 1, 1, 1, 1])])
def test_an_export_does_not_take_its_input_for_a_constant(first):
    query, other = torch.randn(1, 1, 6, 8), pm.chunked(3)
    exported = torch.export.export(Attention(), (query, first.to_lazy(6))).module()
    for mask in (other.to_lazy(6), other.to_dense(6)):
        assert_attends(exported(query, mask) / 2, query, query, other.to_dense(6))
    with pytest.raises(RuntimeError, match="for a constant"):
        make_fx(Attention())(query, first.to_lazy(6))
    traced = make_fx(lambda query: Attention()(query, first.to_lazy(6)))(query)
    assert_attends(traced(query) / 2, query, query, first.to_dense(6))


def test_a_flag_may_come_from_symbolic_sizes():
    def attend(query, key):
        return pm.attention(query, key, key, pm.dilated(2), enable_gqa=query.shape[1] != key.shape[1])

    query, key = torch.randn(1, 4, 9, 8), torch.randn(1, 2, 9, 8)
    compiled = torch.compile(attend, backend="eager", fullgraph=True, dynamic=True)
    torch.testing.assert_close(compiled(query, key), attend(query, key))
