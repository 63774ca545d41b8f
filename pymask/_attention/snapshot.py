"""Keeps a mask as it was, for code that builds it after its inputs may have changed."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from .._backends import native
from .._backends.request import Request
from .._core.expression import leaves
from .._core.operands import Operand
from .._core.primitives import map_tensors

_PRIME = 2**31 - 1


@dataclass(slots=True)
class CheckedRequest(Request):
    """A request that calls a function anew for each block, and raises if the result has changed."""

    checksums: dict[object, Tensor] = field(default_factory=dict)  # of each block's first bias

    def check(self, block: object, bias: Tensor) -> None:
        checksum = _checksum(bias == 0)
        first = self.checksums.setdefault(block, checksum)
        if first is not checksum and not torch.equal(first, checksum):
            raise RuntimeError(
                "a mask_mod gave another mask in the backward pass than in the forward pass, so the "
                "gradients would be wrong. Leave what it captures unchanged until then, or capture a copy"
            )


def snapshot(request: Request) -> Request:
    """A request with copies of all that it reads, except what a function off the kernels captures."""
    copied = request.with_operands(lambda held: Operand(held.role, held.tensor.clone()))
    if request.backend is not native or not request.geometry.has_values() or not _calls_function(request):
        return copied
    return copied.with_lowering(map_tensors(request.lowered(), lambda tensor, _: tensor.clone()))


def for_backward(request: Request) -> Request:
    """A snapshot that notices a change in what it could not copy."""
    copied = snapshot(request)
    if request.backend is native or not _calls_function(request):
        return copied
    return CheckedRequest(copied.formula, copied.geometry, copied.backend)


def _calls_function(request: Request) -> bool:
    return any(pattern.calls_function for pattern in leaves(request.formula))


def _checksum(seen: Tensor) -> Tensor:
    """Weighs each seen cell by a scrambled number for its column, and by another for its row."""

    def weights(count: int) -> Tensor:
        scaled = torch.arange(1, count + 1, device=seen.device) * 48271 % _PRIME
        return (scaled * scaled % _PRIME * scaled + 1) % _PRIME

    of_rows = torch.where(seen, weights(seen.shape[3]), 0).sum(3).flatten() % _PRIME
    return (of_rows * weights(len(of_rows)) % _PRIME).sum()
