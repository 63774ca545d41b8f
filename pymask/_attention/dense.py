"""Attention as one call under ordinary autograd, which every tracer and transform understands."""

import torch.nn.functional as F
from torch import Tensor

from .._backends.request import Request
from .._core.geometry import CPU
from .._core.tracing import PORTABLE, smaller, surely
from .._outputs.sdpa import sdpa_tensor
from . import biases
from .plan import MASKED, TRIANGLE, Part, Piece
from .scoring import Scoring, biased_scores, by_key_head, weighted, wide, with_sinks
from .slicing import gather

Result = tuple[Tensor, Tensor | None]

# Here SDPA takes grouped heads beside a mask. Elsewhere that can make it build every score.
GROUPS_FUSE_ON = ("cpu",)
KEY_MULTIPLE = 128
_ALL = Part(None, None, [])


def unmasked(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring, is_causal: bool) -> Result:
    """For a mask that is proven to need no tensor."""
    if is_causal and not surely(key.shape[2] <= query.shape[2]):  # no row sees the later keys
        count = smaller(query.shape[2], key.shape[2])
        key, value = key.narrow(2, 0, count), value.narrow(2, 0, count)
    return _sdpa(query, key, value, None, is_causal, scoring), None


def whole(request: Request, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Result:
    bias = biases.for_query_heads(sdpa_tensor(request, query.dtype), query.shape[1])
    distance = None
    if scoring.slopes is not None:
        distance = biases.distances(*request.geometry.positions(), wide(query.dtype))
    return attend(request, query, key, value, bias, distance, scoring)


def on_keys(
    request: Request, piece: Piece, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring
) -> Result:
    """Every row against the keys of one piece."""
    if piece.sight is MASKED and piece.keys == (range(key.shape[2]),):
        return whole(request, query, key, value, scoring)
    key, value = gather(key, piece.keys), gather(value, piece.keys)
    return on_piece(request, _ALL, range(query.shape[2]), piece, query, key, value, scoring)


def on_piece(
    request: Request,
    part: Part,
    rows: range,
    piece: Piece,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scoring: Scoring,
    key_count: int = 0,
) -> Result:
    """The tensors are already cut. Hidden keys are added until there are `key_count`."""
    is_padded = key_count > key.shape[2]
    if piece.sight is not MASKED and scoring.suits_sdpa() and not is_padded:
        return unmasked(query, key, value, scoring, piece.sight is TRIANGLE)
    bias = biases.mask_bias(request, part, rows, piece.keys, query.shape[1], query.dtype)
    distance = None
    if scoring.slopes is not None:
        positions = request.geometry.positions()
        distance = biases.distances_in(positions, part, rows, piece.keys, wide(query.dtype))
    if is_padded and scoring.suits_sdpa():
        key, value, bias = _padded(key, value, bias, key_count)
    return attend(request, query, key, value, bias, distance, scoring)


def nothing(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Result:
    """For a call without samples, heads, rows or keys. The zeros stay in the autograd graph."""
    zero = sum(tensor.narrow(2, 0, 0).sum() for tensor in (query, key, value))
    if scoring.slopes is not None:
        zero = zero + scoring.slopes.narrow(1, 0, 0).sum().to(query.dtype)
    output = query.new_zeros(*query.shape[:3], value.shape[3]) + zero
    lse = query.new_full(query.shape[:3], float("-inf"), dtype=wide(query.dtype)) + zero
    return with_sinks(output, lse, scoring.sinks)


def attend(
    request: Request,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor,
    distance: Tensor | None,
    scoring: Scoring,
) -> Result:
    """It writes into `bias`."""
    geometry = request.geometry
    if geometry.device == CPU and geometry.mode is not PORTABLE:
        key, value = biases.without_unseen(key, bias), biases.without_unseen(value, bias)
    # What a row without keys gives depends on SDPA's backend, so it is opened and then zeroed.
    is_empty = biases.empty_rows(bias)
    bias = bias.masked_fill_(is_empty, 0)
    if scoring.suits_sdpa():
        # cuDNN has been reported to give NaN gradients at these key counts.
        needs_grad = query.requires_grad or key.requires_grad or value.requires_grad
        if (
            needs_grad
            and geometry.device != CPU
            and geometry.has_values()
            and key.shape[2] % KEY_MULTIPLE == 64
        ):
            key, value, bias = _padded(key, value, bias, key.shape[2] + 64)
        return _sdpa(query, key, value, bias, False, scoring).masked_fill(is_empty, 0), None
    if scoring.slopes is not None and distance is not None:
        bias = biases.with_alibi(bias.to(distance.dtype), scoring.slopes, distance)
    scores = biased_scores(query, key, bias, scoring)[0]
    weights = scores.softmax(3)
    if scoring.dropout_p:
        weights = F.dropout(weights, scoring.dropout_p)
    output = weighted(weights, value.to(weights.dtype)).masked_fill(is_empty, 0)
    if not scoring.wants_lse and scoring.sinks is None:
        return output.to(query.dtype), None
    lse = scores.logsumexp(3).masked_fill(is_empty.squeeze(3), float("-inf"))
    output, lse = with_sinks(output, lse, scoring.sinks)
    return output.to(query.dtype), lse


def _padded(key: Tensor, value: Tensor, bias: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    more = count - key.shape[2]
    return (
        F.pad(key, (0, 0, 0, more)),
        F.pad(value, (0, 0, 0, more)),
        F.pad(bias, (0, more), value=float("-inf")),
    )


def _sdpa(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, is_causal: bool, scoring: Scoring
) -> Tensor:
    """No fused kernel takes keys that broadcast, so they are expanded."""
    (batch, heads, rows, _), shape = query.shape, query.shape
    if key.shape[0] != batch:
        key, value = key.expand(batch, -1, -1, -1), value.expand(batch, -1, -1, -1)
    is_grouped = is_folded = False
    if key.shape[1] == 1:
        key, value = key.expand(-1, heads, -1, -1), value.expand(-1, heads, -1, -1)
    elif key.shape[1] != heads:
        suits_flash = bias is None and query.element_size() == 2 and key.shape[3] == value.shape[3] <= 256
        if query.device.type in GROUPS_FUSE_ON or (suits_flash and (not is_causal or rows == key.shape[2])):
            is_grouped = True
        elif not is_causal and (bias is None or bias.shape[1] == bias.shape[2] == 1):
            query, is_folded = by_key_head(query, key), True
        else:
            key, value = (
                tensor[:, :, None].expand(-1, -1, heads // key.shape[1], -1, -1).flatten(1, 2)
                for tensor in (key, value)
            )
    output = F.scaled_dot_product_attention(
        query, key, value, bias, scoring.dropout_p, is_causal, scale=scoring.scale, enable_gqa=is_grouped
    )
    return output.reshape(*shape[:3], value.shape[3]) if is_folded else output
