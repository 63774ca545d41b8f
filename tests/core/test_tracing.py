"""Masks under torch's compilers, tracers and modes."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from cases import assert_same_bits
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import pymask as pm
from pymask._backends.binding import GeometryArgs, bind
from pymask._backends.native import program_args
from pymask._core.geometry import START


class Masks(torch.nn.Module):
    """Every pattern, and every dense output."""

    def __init__(self, backend="auto"):
        super().__init__()
        self.options = {"backend": backend}

    def forward(self, valid, positions, boundaries, offset):
        length, options = valid.shape[1], self.options
        packed = pm.sliding_window(3, sinks=1).at(positions) & pm.documents(position_ids=positions)
        rest = (pm.chunked(4) & ~pm.dilated(3)) | pm.groups(positions - 2) | pm.tree([-1, 0, 0], start=1)
        rest = (rest | pm.prefix(1)) & pm.documents(cu_seqlens=boundaries) & pm.block_causal(2)
        listed = pm.key_ranges(positions, 2 * positions) | pm.selected(
            positions[..., None], block_size=(1, 2)
        )
        listed |= pm.from_dense(positions[:, None] < positions[..., None]) & pm.neighborhood((3, 4), 2)
        listed |= pm.documents(positions, query_ids=valid) & pm.documents(lengths=boundaries)
        listed |= pm.tree([-1, 0, 0], start=offset)
        return (
            (packed & pm.padding(valid)).to_dense(length, dtype=torch.float16, fill=-1e4, **options),
            (rest & pm.padding(lengths=valid.sum(1))).to_dense(length, unmask_empty_rows=True, **options),
            pm.window(left=5, right=sys.maxsize).to_sdpa(
                length, dtype=torch.float32, device=valid.device, **options
            )["attn_mask"],
            (pm.causal() & pm.padding(valid)).to_sdpa(length, **options)["attn_mask"],
            pm.causal_mask(valid, valid, sliding_window=4, dtype=torch.float32, **options),
            pm.causal_mask(valid[:, :1], valid, past_len=length - 1, **options),
            pm.causal_mask(valid, valid, past_len=offset, kv_len=2 * length, **options),
            pm.padding_mask(valid, 3, **options),
            pm.per_head([pm.causal(), ~packed, pm.causal()]).to_dense(
                length, q_offset=offset, kv_indices=positions - 1, **options
            ),
            (listed & pm.query_padding(valid)).to_dense(length, **options),
        )


def inputs(length, batch=3, device="cpu"):
    places = torch.arange(length, device=device).repeat(batch, 1)
    valid = (places >= torch.arange(batch, device=device)[:, None]).long()
    return (
        valid,
        places % 5,
        torch.tensor([0, 1, 1, 2, 6, length + 6], device=device),
        torch.tensor(1, device=device),
    )


def assert_right(outputs, arguments):
    for actual, expected in zip(outputs, Masks("python")(*arguments), strict=True):
        if expected is None:  # eager mode can tell that this window hides nothing
            assert not actual.any()
        else:
            assert_same_bits(actual.contiguous(), expected.contiguous())


@pytest.mark.parametrize(("compiler", "backend"), [("inductor", "auto"), ("aot_eager", "python")])
def test_compiles_once_for_all_lengths(device, fresh_dynamo, compiler, backend):
    counter = CompileCounterWithBackend(compiler)
    compiled = torch.compile(Masks(backend), fullgraph=True, dynamic=True, backend=counter)
    for length in (9, 2, 3, 4, 16, 130):
        arguments = inputs(length, device=device)
        assert_right(compiled(*arguments), arguments)
    assert counter.frame_count == 1
    assert ("pymask.dense" in counter.graphs[0].code) == (backend == "auto")


def test_int_arguments_may_be_symbolic(fresh_dynamo):
    def step(ids, valid, past_len, window):
        return pm.causal_mask(ids, valid, past_len=past_len, sliding_window=window)

    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend=counter)
    for past_len, window in ((5, 3), (6, 9), (40, 4)):
        arguments = torch.zeros(2, 4), torch.ones(2, past_len + 4), past_len, window
        assert torch.equal(compiled(*arguments), step(*arguments))
    assert counter.frame_count == 1
    with pytest.raises(Exception, match="attention_mask must cover"):
        compiled(torch.zeros(2, 4), torch.ones(2, 7), 5, 3)


@pytest.mark.parametrize(
    "build",
    [
        lambda valid, n: pm.causal_mask(valid[:, :2], valid, past_len=valid.shape[1] - 2, kv_len=20),
        lambda valid, n: pm.causal_mask(valid[:, :2], valid, past_len=n, kv_len=20, kv_offset=n - 2),
        lambda valid, n: (pm.prefix(n) | pm.chunked(n) & pm.dilated(n)).to_dense(9, q_offset=n, batch_size=n),
        lambda valid, n: (pm.tree([], start=n) | pm.window(left=n, right=n)).to_sdpa(40)["attn_mask"],
        lambda valid, n: pm.sliding_window(np.int64(3)).to_dense(valid.shape[1]),
        lambda valid, n: (pm.documents(np.arange(20) // 3) & pm.padding(valid)).to_dense(valid.shape[1]),
    ],
)
def test_every_kind_of_argument_compiles_once(fresh_dynamo, build):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(build, fullgraph=True, dynamic=True, backend=counter)
    for length, n in ((9, 5), (13, 4)):
        assert torch.equal(compiled(inputs(length)[0], n), build(inputs(length)[0], n))
    assert counter.frame_count == 1


def test_a_compiled_causal_mask_needs_no_tensor_and_out_is_filled(fresh_dynamo):
    @torch.compile(fullgraph=True, dynamic=True, backend="aot_eager")
    def build(out):
        pm.sliding_window(2).to_dense(out.shape[2], out=out)
        return pm.causal().to_sdpa(out.shape[2])

    out = torch.empty(2, 1, 5, 5)
    assert build(out) == {"attn_mask": None, "is_causal": True}
    assert torch.equal(out, pm.sliding_window(2).to_dense(5, dtype=torch.float32, batch_size=2))


def export(strict):
    length = {1: torch.export.Dim("length", min=2)}
    return torch.export.export(Masks(), inputs(9), dynamic_shapes=(length, length, None, None), strict=strict)


def assert_holds_only_aten(program):
    targets = [node.target for node in program.graph.nodes if isinstance(node.target, torch._ops.OpOverload)]
    assert {target.namespace for target in targets} == {"aten"}
    for length in (3, 21):
        assert_right(program.module()(*inputs(length)), inputs(length))


def test_a_strict_export_holds_only_aten(fresh_dynamo):
    assert_holds_only_aten(export(strict=True))


def test_an_export_loads_without_pymask_and_converts_to_onnx(fresh_dynamo, tmp_path):
    import onnxruntime

    program = export(strict=False)  # once for all three, since it takes long
    assert_holds_only_aten(program)

    torch.export.save(program, tmp_path / "masks.pt2")
    torch.save(inputs(13), tmp_path / "inputs.pt")
    script = (
        "import sys, torch; sys.modules['pymask'] = None;"
        "torch.save(torch.export.load('masks.pt2').module()(*torch.load('inputs.pt')), 'outputs.pt')"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert_right(torch.load(tmp_path / "outputs.pt"), inputs(13))

    model = torch.onnx.export(program, verbose=False).model_proto.SerializeToString()
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    feed = {slot.name: tensor.numpy() for slot, tensor in zip(session.get_inputs(), inputs(21), strict=True)}
    assert_right(map(torch.from_numpy, session.run(None, feed)), inputs(21))


@pytest.mark.parametrize("mode", ["real", "fake", "symbolic"])
def test_make_fx_sees_the_op(mode):
    def build(valid):
        return pm.causal_mask(valid, valid)

    graph = make_fx(build, tracing_mode=mode)(torch.ones(3, 9, dtype=torch.int64))
    assert "pymask.dense" in graph.code
    valid = inputs(14 if mode == "symbolic" else 9)[0]
    assert torch.equal(graph(valid), build(valid))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no jit.trace")
def test_jit_trace_at_a_second_length():
    assert_right(torch.jit.trace(Masks(), inputs(9))(*inputs(14)), inputs(14))


def test_meta_and_fake_tensors(backend):
    shapes = [mask.shape for mask in Masks()(*inputs(9))]
    assert [mask.shape for mask in Masks(backend)(*inputs(9, device="meta"))] == shapes
    with FakeTensorMode():
        assert [mask.shape for mask in Masks(backend)(*inputs(9))] == shapes


@pytest.mark.parametrize(
    "context", [torch.inference_mode, lambda: torch.autocast("cpu"), torch.profiler.profile]
)
def test_contexts_change_nothing(context, backend):
    with context():
        outputs = Masks(backend)(*inputs(9))
    assert_right(outputs, inputs(9))


def test_the_profiler_sees_the_op():
    valid = inputs(9)[0]
    with torch.profiler.profile() as profile:
        pm.causal_mask(valid, valid)
    assert "pymask::dense" in {event.name for event in profile.events()}


def test_gradients_around_a_mask(backend):
    def loss(scores, valid):
        bias = (pm.tree([-1, 0, 0], start=6) & pm.padding(valid)).to_dense(
            9, dtype=scores.dtype, backend=backend
        )
        return (scores + bias).softmax(-1).square().sum()

    scores, valid = torch.randn(3, 1, 9, 9, requires_grad=True), inputs(9)[0]
    (expected,) = torch.autograd.grad(loss(scores, valid), scores)
    assert torch.equal(torch.func.grad(loss)(scores, valid), expected)
    for reentrant in (False, True):
        scores.grad = None
        checkpoint(loss, scores, valid, use_reentrant=reentrant).backward()
        assert torch.equal(scores.grad, expected)


def test_vmap_over_padding():
    valid = inputs(9)[0]
    mapped = torch.vmap(lambda row: pm.causal_mask(row[None], row[None])[0])(valid)
    assert torch.equal(mapped, pm.causal_mask(valid, valid))


def test_opcheck(device):
    valid = inputs(9, device=device)[0]
    lowered, ops = (
        program_args(bind((pm.causal() & pm.padding(valid))._formula, GeometryArgs(9)), START),
        torch.ops.pymask,
    )

    def zeros(dtype, *shape):
        return torch.zeros(shape, dtype=dtype, device=device)

    tables = [zeros(torch.int32, 3, *shape) for shape in [(2,), (2, 5)] * 2]
    for op, arguments in (
        (ops.dense, (zeros(torch.float32, 3, 1, 9, 9), *lowered, -1.0, True, False)),
        (ops.tile_states, (zeros(torch.uint8, 3, 1, 3, 5), *lowered, 9, 9, 4, 2)),
        (ops.block_lists, (*tables, zeros(torch.uint8, 3, 2, 5) + 1, True, False)),
        (ops.first_indices, (zeros(torch.int32, 3, 9), valid)),
        (ops.run_starts, (zeros(torch.int32, 3, 9), valid)),
        (ops.tree_ranks, (zeros(torch.int64, 3, 1, 9, 3), valid - 1)),
        (
            ops.row_runs,
            (
                zeros(torch.int64, 3, 1, 9),
                *(zeros(torch.int32, 3, 1, 9, *r) for r in ((), (2,), (2,))),
                *lowered,
                9,
            ),
        ),
    ):
        assert set(torch.library.opcheck(op.default, arguments).values()) == {"SUCCESS"}
