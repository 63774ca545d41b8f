"""Tiled attention as one node of autograd: a Function in eager code, and an op in traced code.

The op takes the mask as tensors and ints and plans inside, so a compiler sees no plan and no length.
Both save the inputs, the output and its log-sum-exp, and nothing else that grows.
"""

import contextlib
from typing import Any

import torch
from torch import Tensor

from .._backends import native
from .._backends.ops import PLACED_PROGRAM
from .._backends.request import Request
from .._core.geometry import START
from . import tiles
from .kernels import BackwardArgs
from .plan import Kernel, Plan, plan
from .scoring import ScoreOptions, acc_dtype
from .slicing import new_like


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Autocast would narrow the scores."""
    if device.type != "meta" and torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()


def new_seed(scoring: ScoreOptions) -> Tensor | None:
    """It comes from torch's own generator, so that checkpointing draws it again."""
    return torch.randint(2**62, (), device="cpu") if scoring.dropout_p else None


def _number(seed: Tensor | None) -> int:
    return 0 if seed is None else int(seed)


def eager(
    request: Request,
    planned: Plan,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scoring: ScoreOptions,
    records: bool,
) -> tuple[Tensor, Tensor]:
    seed = _number(new_seed(scoring))
    if not records:
        return tiles.forward(request, planned, query, key, value, scoring, seed, scoring.wants_lse)
    rest = scoring._replace(slopes=None, sinks=None)
    results: tuple[Tensor, Tensor] = _Tiled.apply(  # type: ignore[no-untyped-call]
        query, key, value, scoring.slopes, scoring.sinks, (request, planned, rest, seed)
    )
    return results


class _Tiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor]:
        query, key, value, slopes, sinks, ctx.settings = arguments
        request, planned, scoring, seed = ctx.settings
        scoring = scoring._replace(slopes=slopes, sinks=sinks)
        output, lse = tiles.forward(request, planned, query, key, value, scoring, seed, True)
        output, lse = output.detach(), lse.detach()  # autograd would forbid changing a view in place
        ctx.save_for_backward(query, key, value, slopes, sinks, output, lse)
        ctx.set_materialize_grads(False)
        return output, lse

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor | None, grad_lse: Tensor | None) -> tuple[Tensor | None, ...]:
        query, key, value, slopes, sinks, output, lse = ctx.saved_tensors
        request, planned, scoring, seed = ctx.settings
        saved = BackwardArgs(
            torch.zeros_like(output) if grad_output is None else grad_output, output, lse, grad_lse
        )
        scoring = scoring._replace(slopes=slopes, sinks=sinks)
        with without_autocast(query.device):
            gradients = tiles.backward(
                request, planned, query, key, value, scoring, seed, saved, ctx.needs_input_grad[3]
            )
        return *gradients, None


def traced(
    request: Request, query: Tensor, key: Tensor, value: Tensor, scoring: ScoreOptions
) -> tuple[Tensor, Tensor]:
    geometry = request.geometry
    results: tuple[Tensor, Tensor] = _attention(
        query,
        key,
        value,
        scoring.slopes,
        scoring.sinks,
        new_seed(scoring),
        *native.placed(request, START),
        geometry.batch,
        geometry.heads,
        scoring.scale,
        scoring.dropout_p,
        scoring.softcap,
        scoring.wants_lse,
    )
    return results


def _unpacked(arguments: tuple[Any, ...]) -> tuple[Request, Plan, Tensor, Tensor, Tensor, ScoreOptions, int]:
    query, key, value, slopes, sinks, seed, *placed, samples, heads, scale, dropout_p, softcap, wants_lse = (
        arguments
    )
    request = native.restored(tuple(placed), (samples, heads, query.shape[2], key.shape[2]), query.device)
    scoring = ScoreOptions(scale, dropout_p, softcap, slopes, sinks, wants_lse)
    kernel: Kernel = tiles.kernel_for(query, value, scoring, records=True)
    planned = plan(request, query.shape[0], query.shape[1], query.shape[3], kernel)
    return request, planned, query, key, value, scoring, _number(seed)


def _laid_out(tensor: Tensor, like: Tensor) -> Tensor:
    """The tensor, with the strides that the fake kernel promised."""
    promised = new_like(like, tensor.shape[3])
    return tensor if tensor.stride() == promised.stride() else promised.copy_(tensor)


def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    query = arguments[0]
    with without_autocast(query.device), torch.no_grad():
        output, lse = tiles.forward(*_unpacked(arguments), True)
        return _laid_out(output, query), lse.clone(memory_format=torch.contiguous_format)


def _fake_forward(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return new_like(query, value.shape[3]), query.new_empty(query.shape[:3], dtype=acc_dtype(query.dtype))


def _backward(*arguments: Any) -> list[Tensor]:
    saved, needs_slopes, inputs = BackwardArgs(*arguments[:4]), arguments[4], arguments[5:]
    with without_autocast(inputs[0].device), torch.no_grad():
        gradients = tiles.backward(*_unpacked(inputs), saved, needs_slopes)
        return [
            *(_laid_out(gradient, like) for gradient, like in zip(gradients[:3], inputs, strict=False)),
            *(gradient.contiguous() for gradient in gradients[3:] if gradient is not None),
        ]


def _fake_backward(*arguments: Any) -> list[Tensor]:
    needs_slopes, query, key, value, slopes, sinks = arguments[4:10]
    small = [tensor for tensor in (slopes if needs_slopes else None, sinks) if tensor is not None]
    return [new_like(like, like.shape[3]) for like in (query, key, value)] + [
        tensor.new_empty(tensor.shape) for tensor in small
    ]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    tensors, ctx.code, ctx.geometry, row_places, column_places = inputs[6:11]
    ctx.settings = inputs[11:]
    ctx.save_for_backward(*output, *inputs[:6], row_places, column_places, *tensors)


def _differentiate(ctx: Any, grad_output: Tensor, grad_lse: Tensor) -> tuple[Any, ...]:
    output, lse, *saved = ctx.saved_tensors
    tensors, sinks, wants_lse = saved[8:], saved[4], ctx.settings[-1]
    inputs = (*saved[:6], tensors, ctx.code, ctx.geometry, *saved[6:8], *ctx.settings)
    needs_slopes = ctx.needs_input_grad[3]
    found = _attention_backward(
        grad_output, output, lse, grad_lse if wants_lse else None, needs_slopes, *inputs
    )
    small = found[3] if needs_slopes else None, None if sinks is None else found[-1]
    return *found[:3], *small, None, [None] * len(tensors), *[None] * (len(inputs) - 7)


_INPUTS = (
    f"Tensor query, Tensor key, Tensor value, Tensor? slopes, Tensor? sinks, Tensor? seed, {PLACED_PROGRAM}, "
    "SymInt samples, SymInt heads, float? scale, float dropout_p, float? softcap, bool wants_lse"
)
_UPSTREAM = "Tensor grad_output, Tensor output, Tensor lse, Tensor? grad_lse, bool needs_slopes"
_library = torch.library.Library("pymask", "FRAGMENT")


def _register(name: str, schema: str, kernel: Any, fake: Any) -> Any:
    # Planning reads values on the host, which a CUDA graph cannot replay.
    tags = torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides, torch.Tag.cudagraph_unsafe
    _library.define(name + schema, tags=tags)
    _library.impl(name, kernel, "CPU")
    _library.impl(name, kernel, "CUDA")
    torch.library.register_fake(f"pymask::{name}", fake, lib=_library)
    return getattr(torch.ops.pymask, name).default


_attention = _register("attention", f"({_INPUTS}) -> (Tensor, Tensor)", _forward, _fake_forward)
_attention_backward = _register(
    "attention_backward", f"({_UPSTREAM}, {_INPUTS}) -> Tensor[]", _backward, _fake_backward
)
torch.library.register_autograd("pymask::attention", _differentiate, setup_context=_save, lib=_library)
