"""Attention that skips what the mask hides, as calls of torch's SDPA."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._backends.request import Request
from .._core.geometry import Origin
from .._outputs.dense import write
from .._outputs.proofs import shortcut
from .._outputs.sdpa import sdpa_tensor
from .plan import Plan, Tile, plan
from .slicing import Slicer

# Here SDPA gives zeros for a row without keys, and takes grouped heads beside a mask. Elsewhere the
# first depends on the backend that it picks, and the second can make it build every score.
_FORGIVING_DEVICES = ("cpu",)


class Attender:
    """Attends under one request. With `reuse`, later calls share the first one's plan and masks."""

    def __init__(self, request: Request, reuse: bool = False) -> None:
        self._request = request
        self._is_causal = shortcut(request, allow_sync=False)
        self._planned = False
        self._plan: Plan | None = None
        self._biases: dict[object, tuple[Tensor, Tensor | None]] | None = {} if reuse else None

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        if self._is_causal is not None:
            return _sdpa(query, key, value, None, self._is_causal, **options)
        batch, heads, _, size = query.shape
        if not self._planned:
            self._planned, self._plan = True, plan(self._request, batch, heads * size)
        if self._plan is None:
            return self._masked(query, key, value, None, None, options)
        if not self._plan.per_sample:
            return self._tiled(query, key, value, None, self._plan.tiles[0], options)
        samples = zip(
            *(tensor.expand(batch, -1, -1, -1).split(1) for tensor in (query, key, value)), strict=True
        )
        outputs = (
            self._tiled(queries, keys, values, sample, self._plan.tiles[sample], options)
            for sample, (queries, keys, values) in enumerate(samples)
        )
        return _concatenate(outputs, 0, query)

    def _tiled(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sample: int | None,
        tiles: list[Tile],
        options: dict[str, Any],
    ) -> Tensor:
        keys, values = Slicer(key), Slicer(value)

        def attend(tile: Tile, queries: Tensor) -> Tensor:
            tensors = queries, keys.take(tile.keys), values.take(tile.keys)
            if tile.masked:
                return self._masked(*tensors, sample, tile, options)
            return _sdpa(*tensors, None, False, **options)

        return _concatenate(map(attend, tiles, query.split([len(tile.rows) for tile in tiles], 2)), 2, query)

    def _masked(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sample: int | None,
        tile: Tile | None,
        options: dict[str, Any],
    ) -> Tensor:
        if self._biases is None:
            bias, empty_rows = _bias(self._request, sample, tile, query)
        else:
            name = (sample, tile, query.dtype, query.shape[1])
            if name not in self._biases:
                self._biases[name] = _bias(self._request, sample, tile, query)
            bias, empty_rows = self._biases[name]
        output = _sdpa(query, key, value, bias, False, **options)
        return output if empty_rows is None else output.masked_fill(empty_rows, 0)


def _sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    is_causal: bool,
    enable_gqa: bool,
    **options: Any,
) -> Tensor:
    if enable_gqa and query.device.type not in _FORGIVING_DEVICES:
        suits_flash = bias is None and query.element_size() == 2 and key.shape[3] == value.shape[3] <= 256
        if not suits_flash or (is_causal and query.shape[2] != key.shape[2]):
            groups, enable_gqa = query.shape[1] // key.shape[1], False
            key, value = (
                tensor[:, :, None].expand(-1, -1, groups, -1, -1).flatten(1, 2) for tensor in (key, value)
            )
    return F.scaled_dot_product_attention(
        query, key, value, bias, is_causal=is_causal, enable_gqa=enable_gqa, **options
    )


def _bias(
    request: Request, sample: int | None, tile: Tile | None, query: Tensor
) -> tuple[Tensor, Tensor | None]:
    """An additive mask, and the rows that were opened in it and must be zeroed afterwards."""
    batch, heads = request.geometry.shape()[:2]
    if tile is None:
        bias = sdpa_tensor(request, query.dtype)
    else:
        pieces = [
            write(
                request,
                (batch if sample is None else 1, heads, len(tile.rows), len(span)),
                query.dtype,
                float("-inf"),
                origin=Origin(sample or 0, 0, tile.rows.start, span.start),
            )
            for span in tile.keys
        ]
        bias = pieces[0] if len(pieces) == 1 else torch.cat(pieces, dim=-1)
    if heads != 1 and heads != query.shape[1]:
        bias = bias.repeat_interleave(query.shape[1] // heads, dim=1)
    if request.geometry.device.type in _FORGIVING_DEVICES:
        return bias, None
    empty_rows = bias.amax(-1, keepdim=True) < 0
    return bias.masked_fill_(empty_rows, 0), empty_rows


def _concatenate(outputs: Iterator[Tensor], dim: int, query: Tensor) -> Tensor:
    """Follows the query's memory layout, as SDPA does."""
    first = next(outputs)
    if first.shape[dim] == query.shape[dim]:
        return first
    outputs = itertools.chain([first], outputs)
    rows_dim = 1 if query.stride(1) < query.stride(2) else 2
    if first.requires_grad:
        swapped = [output.transpose(2, rows_dim) for output in outputs]
        return torch.cat(swapped, min(dim, rows_dim)).transpose(2, rows_dim)
    # Nothing keeps the pieces, so each is copied while it is in cache and its memory used again.
    whole = first.new_empty((*query.transpose(2, rows_dim).shape[:3], first.shape[3])).transpose(2, rows_dim)
    done = 0
    for output in outputs:
        whole.narrow(dim, done, output.shape[dim]).copy_(output)
        done += output.shape[dim]
    return whole
