"""Tiled attention as one node of autograd: a Function in eager code, and an op in traced code.

The op takes the mask as tensors and ints and plans inside, so a compiler sees no plan and no length.
Both save the inputs, the output and its log-sum-exp, and nothing else that grows.
"""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._backends import native
from .._backends.ops import PROGRAM_SCHEMA, realize
from .._backends.request import Request
from .._core.geometry import START
from . import tiles
from .kernels import BackwardArgs
from .plan import Plan
from .planner import plan
from .scoring import ScoreOptions, acc_dtype
from .slicing import new_like


def _without_autocast(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Turns autocast off, since it would narrow the scores."""
    if device.type != "meta" and torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()


def _new_seed(scoring: ScoreOptions) -> Tensor | None:
    """Draws dropout's seed from torch's own generator, so that checkpointing draws it again."""
    return torch.randint(2**62, (), device="cpu") if scoring.dropout_p else None


def _seed_value(seed: Tensor | None) -> int:
    return 0 if seed is None else int(seed)


def eager(
    request: Request,
    planned: Plan,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scoring: ScoreOptions,
    *,
    needs_grad: bool,
) -> tuple[Tensor, Tensor]:
    """Runs a plan in eager code, as one autograd node if it needs gradients."""
    seed = _seed_value(_new_seed(scoring))

    def run(
        query: Tensor, key: Tensor, value: Tensor, slopes: Tensor | None, sinks: Tensor | None
    ) -> tiles.TiledAttention:
        return tiles.TiledAttention(
            request, planned, query, key, value, options._replace(slopes=slopes, sinks=sinks), seed
        )

    # Autograd must be the only one to keep the tensors.
    options = scoring._replace(slopes=None, sinks=None)
    tensors = query, key, value, scoring.slopes, scoring.sinks
    if not needs_grad:
        return run(*tensors).forward(needs_lse=scoring.wants_lse)
    results: tuple[Tensor, Tensor] = _Function.apply(run, *tensors)  # type: ignore[no-untyped-call]
    return results


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Callable[..., tiles.TiledAttention], *tensors: Any) -> tuple[Tensor, Tensor]:
        output, lse = run(*tensors).forward(needs_lse=True)
        output, lse = output.detach(), lse.detach()  # autograd would forbid changing a view in place
        ctx.run = run
        ctx.save_for_backward(output, lse, *tensors)
        ctx.set_materialize_grads(False)
        return output, lse

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor | None, grad_lse: Tensor | None) -> tuple[Tensor | None, ...]:
        output, lse, *tensors = ctx.saved_tensors
        *_, needs_slopes, _ = ctx.needs_input_grad
        saved = BackwardArgs(
            torch.zeros_like(output) if grad_output is None else grad_output, output, lse, grad_lse
        )
        with _without_autocast(output.device):
            return None, *ctx.run(*tensors).backward(saved, needs_slopes=needs_slopes)


class _OpArgs(NamedTuple):
    """The op's arguments, in the order of _INPUTS."""

    query: Tensor
    key: Tensor
    value: Tensor
    slopes: Tensor | None
    sinks: Tensor | None
    seed: Tensor | None  # of the dropout
    tensors: list[Tensor]  # this and the next four are the mask's native.ProgramArgs
    code: list[int]
    geometry: list[int]
    row_places: Tensor | None
    column_places: Tensor | None
    mask_batch: int
    mask_heads: int
    scale: float | None
    dropout_p: float
    softcap: float | None
    wants_lse: bool

    def planned(self) -> tiles.TiledAttention:
        """Rebuilds the request, and plans."""
        query = self.query
        mask = native.ProgramArgs(*(getattr(self, name) for name in native.ProgramArgs._fields))
        shape = self.mask_batch, self.mask_heads, query.shape[2], self.key.shape[2]
        request = native.request_from(mask, shape, query.device)
        scoring = ScoreOptions(
            self.scale, self.dropout_p, self.softcap, self.slopes, self.sinks, self.wants_lse
        )
        kernel = tiles.kernel_for(query, self.value, scoring, needs_grad=True)
        planned = plan(request, query.shape[0], query.shape[1], query.shape[3], kernel)
        return tiles.TiledAttention(
            request, planned, query, self.key, self.value, scoring, _seed_value(self.seed)
        )


_SINGLE_TENSORS = ("query", "key", "value", "slopes", "sinks", "seed", "row_places", "column_places")


def traced(
    request: Request, query: Tensor, key: Tensor, value: Tensor, scoring: ScoreOptions, *, needs_grad: bool
) -> tuple[Tensor, Tensor]:
    """Calls the op, which plans when it runs."""
    tensors, code, geometry, *places = native.program_args(request, START)
    if needs_grad:  # the caller may change the mask's tensors before the backward pass
        tensors = [realize(each) for each in tensors]
        places = [None if each is None else realize(each) for each in places]
    results: tuple[Tensor, Tensor] = _attention(
        *(query, key, value, scoring.slopes, scoring.sinks, _new_seed(scoring)),
        *(tensors, code, geometry, *places),
        *(request.geometry.batch, request.geometry.heads),
        *(scoring.scale, scoring.dropout_p, scoring.softcap, scoring.wants_lse),
    )
    return results


def _laid_out(tensor: Tensor, like: Tensor) -> Tensor:
    """The tensor, with the strides that the fake kernel promised."""
    promised = new_like(like, tensor.shape[3])
    return tensor if tensor.stride() == promised.stride() else promised.copy_(tensor)


def _forward(*inputs: Any) -> tuple[Tensor, Tensor]:
    args = _OpArgs(*inputs)
    with _without_autocast(args.query.device), torch.no_grad():
        output, lse = args.planned().forward(needs_lse=True)
        return _laid_out(output, args.query), lse.clone(memory_format=torch.contiguous_format)


def _fake_forward(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return new_like(query, value.shape[3]), query.new_empty(query.shape[:3], dtype=acc_dtype(query.dtype))


def _backward(
    grad_output: Tensor,
    output: Tensor,
    lse: Tensor,
    grad_lse: Tensor | None,
    needs_slopes: bool,
    *inputs: Any,
) -> list[Tensor]:
    """The gradients of the query, key and value, and then those of the slopes and sinks that have one."""
    args = _OpArgs(*inputs)
    with _without_autocast(output.device), torch.no_grad():
        found = args.planned().backward(
            BackwardArgs(grad_output, output, lse, grad_lse), needs_slopes=needs_slopes
        )
        large = map(_laid_out, (found.query, found.key, found.value), (args.query, args.key, args.value))
        return [*large, *(each.contiguous() for each in (found.slopes, found.sinks) if each is not None)]


def _fake_backward(
    grad_output: Tensor,
    output: Tensor,
    lse: Tensor,
    grad_lse: Tensor | None,
    needs_slopes: bool,
    *inputs: Any,
) -> list[Tensor]:
    args = _OpArgs(*inputs)
    small = [each for each in (args.slopes if needs_slopes else None, args.sinks) if each is not None]
    large = [new_like(like, like.shape[3]) for like in (args.query, args.key, args.value)]
    return large + [each.new_empty(each.shape) for each in small]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    args = _OpArgs(*inputs)
    ctx.others = {
        name: value for name, value in args._asdict().items() if name not in (*_SINGLE_TENSORS, "tensors")
    }
    ctx.save_for_backward(*output, *(getattr(args, name) for name in _SINGLE_TENSORS), *args.tensors)


def _differentiate(ctx: Any, grad_output: Tensor, grad_lse: Tensor) -> tuple[Any, ...]:
    saved = iter(ctx.saved_tensors)
    output, lse = next(saved), next(saved)
    args = _OpArgs(**{name: next(saved) for name in _SINGLE_TENSORS}, tensors=list(saved), **ctx.others)
    needs_slopes = ctx.needs_input_grad[_OpArgs._fields.index("slopes")]
    found = _attention_backward(
        grad_output, output, lse, grad_lse if args.wants_lse else None, needs_slopes, *args
    )
    names = ["query", "key", "value", *["slopes"] * needs_slopes, *["sinks"] * (args.sinks is not None)]
    gradients = dict(zip(names, found, strict=True), tensors=[None] * len(args.tensors))
    return tuple(gradients.get(name) for name in _OpArgs._fields)


_INPUTS = (
    f"Tensor query, Tensor key, Tensor value, Tensor? slopes, Tensor? sinks, Tensor? seed, {PROGRAM_SCHEMA}, "
    "SymInt mask_batch, SymInt mask_heads, float? scale, float dropout_p, float? softcap, bool wants_lse"
)
_BACKWARD_INPUTS = "Tensor grad_output, Tensor output, Tensor lse, Tensor? grad_lse, bool needs_slopes"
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
    "attention_backward", f"({_BACKWARD_INPUTS}, {_INPUTS}) -> Tensor[]", _backward, _fake_backward
)
torch.library.register_autograd("pymask::attention", _differentiate, setup_context=_save, lib=_library)
