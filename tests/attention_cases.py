"""Random attention problems, and their answers from the dense mask in float64."""

import contextlib
import math
from dataclasses import dataclass
from unittest import mock

import torch
from cases import KINDS, random_case

import pymask as pm
from pymask._attention import clusters, dense, kernels, kv_ranges, planner, tiler


def reference(query, key, value, seen, distance=None, **options):
    """The output and log-sum-exp, by the definition. It shares no code with pymask."""
    query, key, value = query.double(), key.double(), value.double()
    heads = query.shape[1]
    key, value, seen = (each.repeat_interleave(heads // each.shape[1], dim=1) for each in (key, value, seen))
    scale = options.get("scale")
    scores = query @ key.mT * (query.shape[3] ** -0.5 if scale is None else scale)
    if softcap := options.get("softcap"):
        scores = softcap * torch.tanh(scores / softcap)
    if (slopes := options.get("alibi_slopes")) is not None:
        scores = scores - slopes.double()[..., None, None] * distance
    scores = scores.masked_fill(~seen, -torch.inf)
    top = torch.cat([scores.detach(), scores.new_full((*scores.shape[:3], 1), -1e300)], 3).amax(
        3, keepdim=True
    )
    if (sinks := options.get("sink_logits")) is not None:
        sinks = sinks.double()[:, None, None]
        top = torch.maximum(top, sinks.detach())
    weights = (scores - top).exp()
    total = weights.sum(3, keepdim=True) + (0 if sinks is None else (sinks - top).exp())
    divisor = total.masked_fill(total == 0, 1)
    return weights / divisor @ value, (divisor.log() + top).masked_fill(total == 0, -torch.inf)[..., 0]


def assert_same_with_gradients(actual, expected, inputs, tolerance=1e-7):
    """Each side is an output, or an output and its log-sum-exp."""
    actual = actual if isinstance(actual, tuple) else (actual,)
    expected = expected[: len(actual)] if isinstance(expected, tuple) else (expected,)
    close = {"atol": tolerance, "rtol": tolerance, "check_dtype": False}
    torch.testing.assert_close(actual, expected, **close)
    wanted = [tensor for tensor in inputs if tensor.requires_grad]
    if wanted:
        weights = [torch.randn_like(result).masked_fill(result.isinf(), 0) for result in actual]

        def gradients(results):
            total = sum(
                (each.nan_to_num(neginf=0) * weight).sum()
                for each, weight in zip(results, weights, strict=True)
            )
            return torch.autograd.grad(total, wanted, materialize_grads=True)

        torch.testing.assert_close(gradients(actual), gradients(expected), **close)


@dataclass
class Problem:
    mask: pm.Mask
    geometry: dict
    tensors: list
    options: dict
    seen: torch.Tensor
    distance: torch.Tensor

    def inputs(self):
        return [*self.tensors, *(each for each in self.options.values() if isinstance(each, torch.Tensor))]

    def run(self, attention=pm.attention, **more):
        return attention(*self.tensors, self.mask, **self.geometry, **self.options, **more)

    def check(self, actual, tolerance=1e-7):
        expected = reference(*self.tensors, self.seen, self.distance, **self.options)
        output = actual[0] if self.options.get("return_lse") else actual
        assert output.dtype == self.tensors[0].dtype
        is_empty = ~self.seen.any(3, keepdim=True).repeat_interleave(output.shape[1] // self.seen.shape[1], 1)
        assert not output.masked_select(is_empty).any()
        assert_same_with_gradients(actual, expected, self.inputs(), tolerance)


def random_problem(
    rng, device="cpu", dtype=torch.float64, size=8, grad=0.7, extras=0.25, shortest=0, kinds=KINDS
):
    case = random_case(rng, device, longest=60, shortest=shortest, kinds=kinds)
    geometry = dict(case.geometry)
    q_len, kv_len, _ = (geometry.pop(name) for name in ("q_len", "kv_len", "device"))
    groups, key_batch = rng.choice([1, 2]), rng.choice([case.batch] * 5 + [1])
    key_heads = rng.choice([case.heads, case.heads // groups]) if case.heads > 1 else 2
    heads = key_heads * groups
    if case.heads in (1, heads) and rng.random() < 0.15:
        key_heads, groups = 1, 1

    def new(*shape, dtype=dtype):
        tensor = torch.randn(shape, dtype=dtype, device=device)
        if len(shape) == 4:
            one, other = rng.choice([(1, 1), (1, 1), (1, 2), (1, 2), (2, 3)])
            tensor = tensor.transpose(one, other).contiguous().transpose(one, other)
            if rng.random() < 0.1 and tensor.numel():  # vectors that overlap, as `unfold` gives them
                strides = [*(rng.choice([0, 1, 3, own]) for own in tensor.contiguous().stride()[:3]), 1]
                tensor = torch.randn(8 * tensor.numel(), dtype=dtype, device=device).as_strided(
                    shape, strides
                )
        return tensor.requires_grad_(rng.random() < grad)

    tensors = [
        new(case.batch, heads, q_len, size),
        new(key_batch, key_heads, kv_len, size),
        new(key_batch, key_heads, kv_len, rng.choice([size] * 4 + [2 * size])),
    ]
    exact = torch.promote_types(dtype, torch.float32)
    further = {
        "softcap": rng.choice([1.5, 1.5, 100.0]),
        "alibi_slopes": new(*rng.choice([[heads], [case.batch, heads]]), dtype=exact),
        "sink_logits": new(heads, dtype=exact),
        "return_lse": True,
    }
    options = {"enable_gqa": groups > 1, "scale": rng.choice([None, None, 0.7, 0.7, 0.0, -0.4])}
    options |= {name: given for name, given in further.items() if rng.random() < extras}
    queries, keys = (
        torch.tensor([[place or 0 for place in row] for row in side], dtype=torch.float64, device=device)
        for side in (case.queries, case.keys)
    )
    distance = (queries[:, None, :, None] - keys[:, None, None, :]).abs()
    return Problem(
        case.mask, geometry, tensors, options, case.dense(backend="python", batch_size=case.batch), distance
    )


@contextlib.contextmanager
def tiny_tiles(rng, may_cluster=True):
    """Costs this small cut a small mask into many tiles, of every kind. A third of plans are clusters."""
    to_beat, plan_clusters = math.inf if rng.random() < 1 / 3 and may_cluster else 0, clusters.plan
    costs = tiler.Costs(
        call=rng.choice([0, 0, 30]),
        extra_rows=rng.choice([0, 2]),
        q_block_size=rng.choice([1, 3, 8]),
        max_rows=rng.choice([16, 64]),
        max_math_rows=16,
        max_cells=rng.choice([64, 4096]),
        min_unmasked=rng.choice([2, 6]),
        min_gap=rng.choice([1, 3]),
        max_gathered_share=rng.choice([1, 1, 0.5]),
        gather_call=rng.choice([0, 0, 500]),
        gather_rows=rng.choice([0, 3, 10]),
        cluster=rng.choice([0, 20]),
        max_cluster_rows=rng.choice([3, 64]),
        max_gathered=rng.choice([200, 2**20]),
    )
    with (
        mock.patch.multiple(planner, CPU_COSTS=costs, GPU_COSTS=costs),
        mock.patch.object(kv_ranges, "_FINEST_KEYS", 2),
        mock.patch.object(
            clusters,
            "plan",
            lambda *given, **options: plan_clusters(*given, **options | {"to_beat": to_beat}),
        ),
    ):
        planner._plan_without_tensors.cache_clear()
        yield


@contextlib.contextmanager
def recorded_calls():
    """The (samples, heads, rows, keys, has a bias, is causal) of each forward call of a kernel."""
    calls = []

    def note(query, key, bias, is_causal):
        calls.append((*query.shape[:3], key.shape[2], bias is not None, is_causal))

    def noting(real):
        return lambda call, scoring: (
            note(call.query, call.key, call.bias, call.is_causal) or real(call, scoring)
        )

    def sdpa(
        query, key, value, bias, dropout_p, is_causal, real=dense.F.scaled_dot_product_attention, **options
    ):
        note(query, key, bias, is_causal)
        return real(query, key, value, bias, dropout_p, is_causal, **options)

    with (
        mock.patch.multiple(
            kernels, **{name: noting(getattr(kernels, name)) for name in ("flash_forward", "math_forward")}
        ),
        mock.patch.object(dense.F, "scaled_dot_product_attention", sdpa),
    ):
        yield calls


def scores_in(calls):
    """For each head."""
    return sum(samples * rows * keys // (1 + is_causal) for samples, _, rows, keys, _, is_causal in calls)
