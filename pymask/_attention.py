"""Attention that skips what the mask hides, as calls of torch's SDPA."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from . import _checks
from ._definitions import document_ids
from ._formula import Leaf, map_leaves
from ._mask import Mask
from ._operands import DOCUMENT_IDS, Operand, TensorLike
from ._plan import Plan, Tile, plan
from ._proofs import shortcut
from ._request import Offset, Request, fit_batch, resolve
from ._sdpa import sdpa_tensor
from ._slicing import Slicer

# Here SDPA gives zeros for a row without keys, and takes grouped heads beside a mask. Elsewhere the
# first depends on the backend that it picks, and the second can make it build every score.
_FORGIVING_DEVICES = ("cpu",)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Mask,
    *,
    q_offset: Offset | None = None,
    q_indices: TensorLike | None = None,
    kv_offset: Offset = 0,
    scale: float | None = None,
    dropout_p: float = 0.0,
    enable_gqa: bool = False,
) -> Tensor:
    """SDPA under `mask`, on `[B, H, L, D]` tensors, without computing most hidden scores.

    A query that sees no key gives zeros.
    """
    if not isinstance(mask, Mask):
        raise TypeError(f"mask must be a pymask.Mask, got {_checks.describe(mask)}")
    _check_tensors(query, key, value, _checks.flag("enable_gqa", enable_gqa))
    if not 0 <= _checks.real("dropout_p", dropout_p) <= 1:
        raise ValueError(f"dropout_p must be from 0 to 1, got {dropout_p}")
    if scale is not None:
        scale = _checks.real("scale", scale)
    request = resolve(
        mask._formula,
        query.shape[2],
        key.shape[2],
        q_offset,
        q_indices,
        kv_offset,
        None,
        "auto",
        beside=("query", query),
    )
    fit_batch(request, query.shape[0], "query")
    return Attender(request)(query, key, value, scale=scale, dropout_p=dropout_p, enable_gqa=bool(enable_gqa))


def _check_tensors(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> None:
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        if not isinstance(tensor, Tensor) or tensor.dtype not in _checks.FLOATS:
            raise TypeError(f"{name} must be a floating tensor, got {_checks.describe(tensor)}")
        if tensor.dim() != 4:
            raise ValueError(f"{name} must be [B, H, L, D], got shape {list(tensor.shape)}")
        if tensor.device != query.device:
            raise ValueError(f"{name} must be on the device of query, {query.device}, got {tensor.device}")
        if tensor.dtype != query.dtype and not torch.is_autocast_enabled(query.device.type):
            raise TypeError(f"{name} must have the dtype of query, {query.dtype}, got {tensor.dtype}")
    (batch, heads, _, size), shape = query.shape, key.shape
    heads_fit = shape[1] == heads or shape[1] == 1 or (enable_gqa and shape[1] > 0 and heads % shape[1] == 0)
    if (shape[0] != batch and shape[0] != 1) or not heads_fit or shape[3] != size:
        raise ValueError(
            f"key must be [{batch}, {heads}, K, {size}], or have fewer heads with enable_gqa, "
            f"got {list(shape)}"
        )
    if value.shape[:3] != shape[:3]:
        raise ValueError(
            f"value must start with key's sizes, {list(shape[:3])}, got shape {list(value.shape)}"
        )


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
            if self._plan is not None:
                self._request = replace(self._request, formula=map_leaves(self._request.formula, _with_ids))
        if self._plan is None:
            return self._masked(query, key, value, self._request, None, None, options)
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
        request = self._request if sample is None else self._request.of_sample(sample)
        keys, values = Slicer(key), Slicer(value)

        def attend(tile: Tile, queries: Tensor) -> Tensor:
            tensors = queries, keys.take(tile.keys), values.take(tile.keys)
            if tile.masked:
                return self._masked(*tensors, request, sample, tile, options)
            return _sdpa(*tensors, None, False, **options)

        return _concatenate(map(attend, tiles, query.split([len(tile.rows) for tile in tiles], 2)), 2, query)

    def _masked(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        request: Request,
        sample: int | None,
        tile: Tile | None,
        options: dict[str, Any],
    ) -> Tensor:
        if self._biases is None:
            bias, empty_rows = _bias(request, tile, query.dtype)
        else:
            name = (sample, tile, query.dtype)
            if name not in self._biases:
                self._biases[name] = _bias(request, tile, query.dtype)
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


def _with_ids(leaf: Leaf) -> Leaf:
    """Numbers the documents once, rather than for every tile."""
    if "position_ids" not in leaf.arguments:
        return leaf
    return Leaf(
        "documents", {"ids": Operand(DOCUMENT_IDS, document_ids(leaf.arguments["position_ids"].tensor))}
    )


def _bias(request: Request, tile: Tile | None, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """An additive mask, and the rows that were opened in it and must be zeroed afterwards."""
    parts = [request] if tile is None else [request.part(tile.rows, span) for span in tile.keys]
    pieces = [sdpa_tensor(part, dtype) for part in parts]
    bias = pieces[0] if len(pieces) == 1 else torch.cat(pieces, dim=-1)
    if request.device.type in _FORGIVING_DEVICES:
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
