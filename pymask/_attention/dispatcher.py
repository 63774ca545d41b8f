"""Runs attention under one request, by the method that the caller names or that `choose` picks."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from .. import _compat
from .._backends import native
from .._backends.request import Request
from .._core.tracing import (
    ATEN_ONLY,
    EAGER,
    TRANSFORMED,
    Mode,
    has_values,
    is_capturing,
    statically_known_true,
)
from .._outputs.proofs import prove_is_causal
from . import dense, flex, op, sdpa_tiles, tiles, varlen
from .choice import MAX_DENSE_CELLS, AttentionParams, MaskKind, UnsupportedError, choose, why_unsupported
from .dense import Result
from .plan import SDPA, Block, Kernel, Plan
from .planner import plan, visible_keys
from .scoring import ScoreOptions
from .snapshot import for_backward

_Found = TypeVar("_Found")


class Dispatcher:
    """Serves every attention call under one mask, such as those of a model's layers.

    Later calls share the first one's plan, BlockMask or boundaries, and on a GPU its small dense mask.
    """

    def __init__(self, request: Request) -> None:
        self._request = request
        self._has_snapshot = False
        self._cache: dict[object, Any] = {}

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, scoring: ScoreOptions, method: str = "auto"
    ) -> Result:
        """Gives the output, and the log-sum-exp if `scoring` wants it. Keys may have fewer heads."""
        # Fused kernels fail on either of these, or give NaN.
        if scoring.dropout_p == 1:
            output, lse = self(query, key, value, scoring._replace(dropout_p=0.0), method)
            return output * 0, lse
        if scoring.scale is not None and scoring.scale <= 0:
            query = -query if scoring.scale < 0 else query * 0
            scoring = scoring._replace(scale=-scoring.scale or 1.0)
        device = query.device.type
        if device == "meta" or not torch.is_autocast_enabled(device):
            return self._dispatch(query, key, value, scoring, method)
        if query.dtype is not torch.float64:
            query, key, value = (each.to(torch.get_autocast_dtype(device)) for each in (query, key, value))
        with torch.autocast(device, enabled=False):
            return self._dispatch(query, key, value, scoring, method)

    def _dispatch(
        self, query: Tensor, key: Tensor, value: Tensor, scoring: ScoreOptions, method: str
    ) -> Result:
        batch, heads, rows, _ = query.shape
        if statically_known_true(batch * heads * rows * key.shape[2] == 0):
            return dense.attend_to_nothing(query, key, value, scoring)
        params = self._params(query, key, value, scoring, method)
        if method != "auto":
            try:
                if reason := why_unsupported(method, params):
                    raise UnsupportedError(reason)
                return self._run(method, params, query, key, value, scoring)
            except UnsupportedError as error:
                raise ValueError(
                    f'method="{method}" cannot serve this call: {error}. Use method="auto"'
                ) from None
        *candidates, last = choose(params)
        for candidate in candidates:
            try:
                if candidate == "varlen":
                    varlen.check_memory(self._sequences(batch), query, key, params.needs_grad)
                return self._run(candidate, params, query, key, value, scoring)
            except UnsupportedError as error:
                if candidate == "flex":
                    _warn_of_tiles(str(error))
        _warn_if_slow(last, params)
        return self._run(last, params, query, key, value, scoring)

    def _params(
        self, query: Tensor, key: Tensor, value: Tensor, scoring: ScoreOptions, method: str
    ) -> AttentionParams:
        """Describes the call for `choose`. It does not work out what this device or method cannot use."""
        (batch, heads, rows, size), keys = query.shape, key.shape[2]
        geometry, mask_kind = self._request.geometry, MaskKind.OTHER
        uses_sdpa = dense.uses_sdpa(query, key, value, scoring)
        inputs = query, key, value, scoring.slopes, scoring.sinks
        needs_grad = torch.is_grad_enabled() and any(
            each is not None and each.requires_grad for each in inputs
        )
        # SDPA has no second derivative, and whether there is one must not depend on a tensor's values.
        keeps_tiles = method == "auto" and needs_grad and query.is_cpu and len(self._request.operands()) > 0
        if method in ("auto", "dense") and uses_sdpa and not keeps_tiles and self._is_causal() is not None:
            mask_kind = MaskKind.NO_TENSOR
        elif query.is_cuda and geometry.mode is not ATEN_ONLY:
            mask_kind = varlen.kind_of(self._request)
            if method == "auto" and geometry.has_values():
                keys = sum(map(len, self._visible_keys().keys))
        params = AttentionParams(
            device=query.device.type,
            dtype=query.dtype,
            mode=self._mode(query),
            mask_kind=mask_kind,
            shape=(batch, heads, rows, keys),
            head_sizes=(size, value.shape[3]),
            mask_planes=geometry.batch * geometry.heads,
            key_planes=key.shape[0] * key.shape[1],
            uses_sdpa=uses_sdpa,
            changes_scores=scoring.softcap is not None or scoring.slopes is not None,
            needs_lse=scoring.needs_lse(),
            has_dropout=scoring.dropout_p > 0,
            needs_grad=needs_grad,
            is_capturing=geometry.has_values() and is_capturing(query.device),
            has_triton=query.is_cuda,
        )
        # Looking for Triton imports the compiler, which a call that is dense anyway should not wait for.
        if not query.is_cuda or (method == "auto" and choose(params) == ["dense"]):
            return params
        return params._replace(has_varlen=varlen.is_available(query.device), has_triton=_compat.has_triton())

    def _mode(self, query: Tensor) -> Mode:
        """The mode of this call. It may differ from that of the call which bound the request."""
        mode = self._request.geometry.mode
        if mode is ATEN_ONLY or _compat.has_forward_ad():
            return ATEN_ONLY
        if not has_values(mode):  # the op takes only the kernels' program, and has no rule for torch.func
            return mode if self._request.backend is native and not _compat.has_transform() else ATEN_ONLY
        if _compat.has_transform():
            return ATEN_ONLY if _compat.is_rewriting([query]) else TRANSFORMED
        return EAGER

    def _run(
        self,
        method: str,
        params: AttentionParams,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scoring: ScoreOptions,
    ) -> Result:
        request, (batch, heads, _, _) = self._request, params.shape
        if method == "tiles":
            return self._run_tiles(params, query, key, value, scoring)
        if method == "flex":
            mask = self._cached(("flex", heads), lambda: flex.mask_for(request, heads))
            result = flex.attend(request, mask, query, key, value, scoring)
            if query.is_cpu and result[0].sum().isnan():  # it may come from hidden keys, which tiles zero
                return self._run_tiles(params, query, key, value, scoring)
            return result
        if method == "varlen":
            return varlen.attend(self._sequences(batch), query, key, value, scoring)
        if params.mask_kind is MaskKind.NO_TENSOR:
            return dense.sdpa(query, key, value, None, scoring, is_causal=bool(self._is_causal())), None
        if not request.geometry.has_values():
            return dense.attend(request, query, key, value, scoring)
        if query.is_cpu or params.mode is not EAGER or params.dense_cells() > MAX_DENSE_CELLS:
            return dense.attend_to_keys(request, self._visible_keys(), query, key, value, scoring)
        cache = functools.partial(self._cached, ("bias", heads, query.dtype, scoring.sinks is None))
        return dense.attend_to_keys(request, self._visible_keys(), query, key, value, scoring, cache)

    def _run_tiles(
        self, params: AttentionParams, query: Tensor, key: Tensor, value: Tensor, scoring: ScoreOptions
    ) -> Result:
        if not has_values(params.mode):
            return op.traced(self._request, query, key, value, scoring, needs_grad=params.needs_grad)
        if params.needs_grad and not self._has_snapshot:
            self._request, self._has_snapshot = for_backward(self._request), True
        is_eager = params.mode is EAGER and not params.is_capturing
        if is_eager and (query.is_cpu or not params.uses_sdpa):
            planned = self._plan(query, tiles.kernel_for(query, value, scoring, needs_grad=params.needs_grad))
            return op.eager(self._request, planned, query, key, value, scoring, needs_grad=params.needs_grad)
        planned, recomputes = self._plan(query, SDPA), params.needs_grad and is_eager
        return sdpa_tiles.attend(self._request, planned, query, key, value, scoring, recomputes=recomputes)

    def _plan(self, query: Tensor, kernel: Kernel) -> Plan:
        batch, heads, _, size = query.shape
        return self._cached(
            (batch, heads, size, kernel), lambda: plan(self._request, batch, heads, size, kernel)
        )

    def _sequences(self, batch: int) -> varlen.Sequences:
        sequences = self._cached(("varlen", batch), lambda: varlen.sequences_of(self._request, batch))
        if isinstance(sequences, str):
            raise UnsupportedError(sequences)
        return sequences

    def _is_causal(self) -> bool | None:
        return self._cached("is_causal", lambda: prove_is_causal(self._request, allow_sync=False))

    def _visible_keys(self) -> Block:
        return self._cached("visible_keys", lambda: visible_keys(self._request))

    def _cached(self, name: object, find: Callable[[], _Found]) -> _Found:
        if not self._request.geometry.has_values():
            return find()
        if name not in self._cache:
            self._cache[name] = find()
        found: _Found = self._cache[name]
        return found


def _warn_if_slow(method: str, params: AttentionParams) -> None:
    """Says so when "auto" is left with a method that takes much more time or memory."""
    if params.mode is ATEN_ONLY and params.mask_kind is not MaskKind.NO_TENSOR:
        if statically_known_true(params.dense_cells() > MAX_DENSE_CELLS):
            _warn(
                f"pymask.attention is building the dense mask, and skips nothing, under {ATEN_ONLY.value}. "
                'Pass method="dense" to choose that without this warning.'
            )
    elif method == "tiles" and params.device == "cuda" and (reason := why_unsupported("flex", params)):
        # In eager code tiles are fused, and are the usual way to serve what flex never can.
        lacks_only_triton = not why_unsupported("flex", params._replace(has_triton=True))
        if lacks_only_triton or not has_values(params.mode):
            _warn_of_tiles(reason)


def _warn_of_tiles(reason: str) -> None:
    _warn(
        f"pymask.attention is using tiles, which are slower on a GPU than flex_attention: {reason}. "
        'Pass method="tiles" to choose them without this warning.'
    )


@_compat.constant_when_compiled
def _warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)
