"""Inductor's real flex kernels, run by Triton's interpreter, against attention in float64."""

import mock_gpu
import pytest
import torch
from attention_cases import assert_same_with_gradients, reference

import pymask as pm

pytestmark = pytest.mark.skipif(not mock_gpu.INTERPRETS, reason="needs the mock GPU with --interpret")


def packed(places):
    return pm.causal() & pm.documents(position_ids=places % 70) & pm.padding(places >= 9)


def listed(places):
    chosen = torch.randint(-1, 35, (1, len(places), 12), device="cuda")
    return pm.selected(chosen, block_size=(1, 4)) & pm.documents(places // 100)


@pytest.mark.parametrize(
    ("describe", "rows", "kind"),
    [
        (packed, 140, "training"),
        (listed, 140, "training"),
        (packed, 20, "decoding"),
        (packed, 140, "compiled"),
    ],
)
def test_output_and_gradients(fresh_dynamo, nothing_is_small, describe, rows, kind):
    """Rows without keys are among them, which the kernels must zero."""
    places, grad = torch.arange(140, device="cuda"), kind == "training"
    inputs = [
        torch.randn(1, h, n, 16, device="cuda", requires_grad=grad)
        for h, n in ((2, rows), (1, 140), (1, 140))
    ]
    mask, options = describe(places), {}
    if describe is packed:
        slopes, sinks = (torch.rand(2, device="cuda").div(9).requires_grad_(grad) for _ in range(2))
        options = {"softcap": 3.0, "alibi_slopes": slopes, "sink_logits": sinks, "return_lse": True}
        options = {} if kind == "compiled" else options
    attend = torch.compile(pm.attention, fullgraph=True) if kind == "compiled" else pm.attention
    actual = attend(*inputs, mask, enable_gqa=True, method="flex", **options)
    expected = reference(*inputs, mask.to_dense(rows, 140), (places[-rows:, None] - places).abs(), **options)
    assert_same_with_gradients(actual, expected, [*inputs, *filter(torch.is_tensor, options.values())], 1e-3)
