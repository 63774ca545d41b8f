"""Attention as one call under ordinary autograd, which every tracer and transform understands."""

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._backends.request import Request
from .._compat import constant_when_compiled, has_forward_ad, has_transform
from .._core.geometry import Geometry
from .._core.tracing import ATEN_ONLY, EAGER, mode_for, statically_known_true, sym_min
from .._outputs.sdpa import sdpa_tensor
from . import biases
from .choice import FEW_ROWS, MAX_GRID_SIZE
from .plan import CAUSAL, PARTIAL, Block, Partition
from .scoring import ScoreOptions, acc_dtype, biased_scores, by_key_head, weighted, with_sinks
from .slicing import gather, with_separate_rows

Result = tuple[Tensor, Tensor | None]

KEY_MULTIPLE = 128  # the keys in a tile of cuDNN's
_ALIGNMENT = 16  # bytes
_ALL = Partition(None, None, [])


class Bias(NamedTuple):
    """The mask of one call, as 0 and -inf."""

    values: Tensor
    is_empty: Tensor  # which rows see no key
    is_unseen: Tensor | None  # on the CPU, which keys no row sees


# Gets a function that builds the bias, and may answer with that of an earlier call.
BiasCache = Callable[[Callable[[], Bias]], Bias]


def _anew(build: Callable[[], Bias]) -> Bias:
    return build()


def _bias(values: Tensor, geometry: Geometry, scoring: ScoreOptions) -> Bias:
    values = biases.with_aligned_rows(values) if scoring.suits_sdpa() else values
    is_unseen = biases.unseen_keys(values) if values.is_cpu and geometry.mode is not ATEN_ONLY else None
    # What a row without keys gives depends on SDPA's backend, so it is opened and then zeroed.
    is_empty = biases.empty_rows(values)
    return Bias(values.masked_fill_(is_empty, 0) if scoring.sinks is None else values, is_empty, is_unseen)


def attend(
    request: Request,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scoring: ScoreOptions,
    cache: BiasCache = _anew,
) -> Result:
    """Attends under the whole mask."""

    def build() -> Bias:
        values = biases.for_query_heads(sdpa_tensor(request, query.dtype), query.shape[1])
        if query.is_cuda and has_transform():  # under vmap, fused kernels need the mask to be mapped as well
            values = values + (query.new_zeros(()) + key.new_zeros(()) + value.new_zeros(()))
        return _bias(values, request.geometry, scoring)

    distance = None
    if scoring.slopes is not None:
        distance = biases.distances(*request.geometry.positions(), acc_dtype(query.dtype))
    return _attend_with_bias(request.geometry, query, key, value, cache(build), distance, scoring)


def attend_to_keys(
    request: Request,
    block: Block,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scoring: ScoreOptions,
    cache: BiasCache = _anew,
) -> Result:
    """Attends with every row to the keys of one block."""
    if block.kind is PARTIAL and block.keys == (range(key.shape[2]),):
        return attend(request, query, key, value, scoring, cache)
    key, value = gather(key, block.keys), gather(value, block.keys)
    return attend_to_block(request, _ALL, range(query.shape[2]), block, query, key, value, scoring, cache)


def attend_to_block(
    request: Request,
    partition: Partition,
    rows: range,
    block: Block,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scoring: ScoreOptions,
    cache: BiasCache = _anew,
) -> Result:
    """Attends on tensors that are already cut to the partition, the rows and the block."""
    if block.kind is not PARTIAL and uses_sdpa(query, key, value, scoring):
        return sdpa(query, key, value, None, scoring, is_causal=block.kind is CAUSAL), None

    def build() -> Bias:
        values = biases.mask_bias(request, partition, rows, block.keys, query.shape[1], query.dtype)
        return _bias(values, request.geometry, scoring)

    distance = None
    if scoring.slopes is not None:
        positions = request.geometry.positions()
        distance = biases.distances_in(positions, partition, rows, block.keys, acc_dtype(query.dtype))
    return _attend_with_bias(request.geometry, query, key, value, cache(build), distance, scoring)


def attend_to_nothing(query: Tensor, key: Tensor, value: Tensor, scoring: ScoreOptions) -> Result:
    """Gives zeros for a call without samples, heads, rows or keys. They stay in the autograd graph."""
    zero = sum(tensor.narrow(2, 0, 0).sum() for tensor in (query, key, value))
    if scoring.slopes is not None:
        zero = zero + scoring.slopes.narrow(1, 0, 0).sum().to(query.dtype)
    output = query.new_zeros(*query.shape[:3], value.shape[3]) + zero
    lse = query.new_full(query.shape[:3], float("-inf"), dtype=acc_dtype(query.dtype)) + zero
    return with_sinks(output, lse, scoring.sinks)


def _attend_with_bias(
    geometry: Geometry,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Bias,
    distance: Tensor | None,
    scoring: ScoreOptions,
) -> Result:
    """Attends by SDPA, or by matmuls where that cannot serve."""
    bias, is_empty, is_unseen = mask
    if is_unseen is not None:
        key, value = key.masked_fill(is_unseen, 0), value.masked_fill(is_unseen, 0)
    if uses_sdpa(query, key, value, scoring):
        needs_grad, half = query.requires_grad or key.requires_grad or value.requires_grad, KEY_MULTIPLE // 2
        # cuDNN has been reported to give NaN gradients at these key counts.
        if needs_grad and not query.is_cpu and geometry.has_values() and key.shape[2] % KEY_MULTIPLE == half:
            key, value = F.pad(key, (0, 0, 0, half)), F.pad(value, (0, 0, 0, half))
            bias = F.pad(bias, (0, half), value=float("-inf"))
        output = _sdpa_by_group(query, key, value, bias, scoring, is_causal=False)
        # An opened row's bias is 0, and a scalar would cost a launch. So would joining the groups afterwards.
        flags, zeros = (
            each.expand(-1, query.shape[1], -1, -1).unflatten(1, output.shape[1:3])
            for each in (is_empty, bias[..., :1])
        )
        if needs_grad or mode_for([output]) is not EAGER:
            return torch.where(flags, zeros, output).flatten(1, 2), None
        joined = output.new_empty(output.shape) if output.shape[2] > 1 else output
        return torch.where(flags, zeros, output, out=joined).flatten(1, 2), None
    if scoring.slopes is not None and distance is not None:
        bias = biases.with_alibi(bias.to(distance.dtype), scoring.slopes, distance)
    scores, _ = biased_scores(query, key, bias, scoring)
    logits = None
    if scoring.sinks is not None:  # a sink is one more key, which every row sees and which has no value
        logits, most = scoring.sinks.to(scores.dtype)[:, None], torch.finfo(scores.dtype).max
        scores = torch.cat([scores, logits.clamp(-most, most)[..., None].expand(*scores.shape[:3], 1)], 3)
    weights = scores.softmax(3).narrow(3, 0, key.shape[2])
    if scoring.dropout_p:
        weights = F.dropout(weights, scoring.dropout_p)
    output = torch.where(is_empty, 0, weighted(weights, value)).to(query.dtype)
    if not scoring.wants_lse:
        return output, None
    lse, is_empty = scores.logsumexp(3), is_empty.squeeze(3)
    if logits is None:
        return output, lse.masked_fill(is_empty, float("-inf"))
    return output, torch.where(is_empty | logits.isposinf(), logits, lse)


def uses_sdpa(query: Tensor, key: Tensor, value: Tensor, scoring: ScoreOptions) -> bool:
    """Whether SDPA has every keyword and, on a GPU, a fused kernel. Its fallback would copy the cache."""
    if not scoring.suits_sdpa() or has_forward_ad():  # no fused kernel has a forward derivative
        return False
    if query.is_cpu:
        return True
    may_copy_keys = statically_known_true(key.shape[2] <= query.shape[2])
    return query.dtype is not torch.float64 and (may_copy_keys or (_is_aligned(key) and _is_aligned(value)))


def _is_aligned(tensor: Tensor) -> bool:
    """Whether each of its vectors is contiguous, and starts and ends where a GPU's fused kernels need."""
    *outer, inner = tensor.stride()
    start = 0 if is_dynamo_compiling() else tensor.storage_offset()
    steps = (tensor.shape[3], start, *outer)
    return tensor.numel() == 0 or (
        inner == 1 and all(step * tensor.element_size() % _ALIGNMENT == 0 for step in steps)
    )


def _aligned(tensor: Tensor) -> Tensor:
    if _is_aligned(tensor):
        return tensor
    padded = F.pad(tensor, (0, -tensor.shape[3] % (_ALIGNMENT // tensor.element_size())))
    return padded.flatten().view(padded.shape)  # `contiguous` would keep any stride where a size is 1


def sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    scoring: ScoreOptions,
    *,
    is_causal: bool = False,
) -> Tensor:
    """Calls SDPA, with its arguments in a form that a fused kernel takes and that copies no cache."""
    return _sdpa_by_group(query, key, value, bias, scoring, is_causal).flatten(1, 2)


def _sdpa_by_group(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, scoring: ScoreOptions, is_causal: bool
) -> Tensor:
    """SDPA's result as `[B, groups, heads in a group, Q, D]`, which takes no copy."""
    batch, heads, rows, _ = query.shape
    if is_causal and not statically_known_true(key.shape[2] <= rows):  # no row sees the later keys
        key, value = (each.narrow(2, 0, sym_min(rows, key.shape[2])) for each in (key, value))
    if query.is_cpu:
        query, key, value = with_separate_rows(query), with_separate_rows(key), with_separate_rows(value)
    elif not (_is_aligned(query) and _is_aligned(key) and _is_aligned(value)):
        scoring = scoring._replace(scale=scoring.scale_for(query))
        output = _sdpa_by_group(_aligned(query), _aligned(key), _aligned(value), bias, scoring, is_causal)
        return output[..., : value.shape[3]]
    if key.shape[0] != batch:
        key, value = key.expand(batch, -1, -1, -1), value.expand(batch, -1, -1, -1)
    if query.is_cuda and statically_known_true(batch > MAX_GRID_SIZE):
        outputs = []
        for first in range(0, batch, MAX_GRID_SIZE):
            own = slice(first, first + MAX_GRID_SIZE)
            own_bias = None if bias is None else bias.expand(batch, -1, -1, -1)[own]
            outputs.append(_sdpa_by_group(query[own], key[own], value[own], own_bias, scoring, is_causal))
        return torch.cat(outputs)
    if key.shape[1] == 1:
        key, value = key.expand(-1, heads, -1, -1), value.expand(-1, heads, -1, -1)
    groups, is_grouped, is_folded = heads // key.shape[1], False, False
    if key.shape[1] != heads:
        if _fuses_groups(query, key, value, bias, is_causal):
            is_grouped = True
        elif is_causal:  # there are no more keys than rows, so a copy is no larger than the query
            key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
        else:
            query, is_folded = by_key_head(query, key), True
            if bias is not None and not bias.shape[1] == bias.shape[2] == 1:
                by_head = bias.expand(-1, groups if bias.shape[1] == 1 else heads, rows, -1)
                bias = biases.with_aligned_rows(by_head).reshape(
                    bias.shape[0], -1, groups * rows, bias.shape[3]
                )
    is_decoding = (
        query.is_cuda
        and not is_dynamo_compiling()
        and statically_known_true(rows <= FEW_ROWS)
        and statically_known_true(rows < key.shape[2])
    )
    with _without_cudnn() if is_decoding else contextlib.nullcontext():
        output = F.scaled_dot_product_attention(
            *(query, key, value, bias, scoring.dropout_p, is_causal),
            scale=scoring.scale,
            enable_gqa=is_grouped,
        )
    return output.unflatten(2, (groups, rows)) if is_folded else output.unsqueeze(2)


def _fuses_groups(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, is_causal: bool) -> bool:
    """Whether SDPA takes grouped heads without building every score. On a GPU, only flash surely does."""
    if not query.is_cuda:
        return query.is_cpu
    fits = bias is None and query.element_size() == 2 and key.shape[3] == value.shape[3] <= 256
    return fits and (not is_causal or query.shape[2] == key.shape[2]) and has_cuda_flash(query.device.index)


@constant_when_compiled
def has_cuda_flash(index: int) -> bool:
    flags = torch.backends.cuda
    return (
        torch.cuda.is_available()  # a fake tensor needs no GPU
        and flags.is_flash_attention_available()
        and flags.flash_sdp_enabled()
        and torch.cuda.get_device_capability(index)[0] >= 8
    )


@contextlib.contextmanager
def _without_cudnn() -> Iterator[None]:
    """Switches cuDNN off, since it plans each new shape, and each generated token brings one.

    The flag is the whole process's. `sdpa_kernel` would leave it off if two threads overlapped.
    """
    flags = torch.backends.cuda
    if not (flags.cudnn_sdp_enabled() and flags.mem_efficient_sdp_enabled()):
        yield
        return
    flags.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        flags.enable_cudnn_sdp(True)
