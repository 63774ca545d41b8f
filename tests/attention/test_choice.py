"""The choice of method."""

import pytest
import torch

from pymask._attention.choice import AttentionParams, MaskKind, choose, why_unsupported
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
        ({"mode": Mode.COMPILED}, "varlen flex"),
        ({"mode": Mode.COMPILED, "mask_kind": MaskKind.BOUNDARIES}, "varlen flex"),
        ({"mode": Mode.COMPILED, "mask_kind": MaskKind.DOCUMENTS}, "flex"),
        ({"is_capturing": True, "mask_kind": MaskKind.BOUNDARIES}, "varlen flex tiles"),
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
    needs_matmuls = params.changes_scores or params.needs_lse or params.dtype is torch.float64
    params = params._replace(uses_sdpa=not needs_matmuls)
    assert choose(params) == expected.split()
    assert not any(why_unsupported(method, params) for method in choose(params))
