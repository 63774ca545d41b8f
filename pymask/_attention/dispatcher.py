"""Attends under one request: gathers the facts, and runs the method that they choose."""

import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .. import _compat
from .._backends import native
from .._backends.request import Request
from .._core.tracing import ATEN_ONLY, EAGER, TRACED, is_capturing, statically_known_true
from .._outputs.proofs import prove_is_causal
from . import dense, flex, op, sdpa_tiles, tiles, varlen
from .choice import (
    MAX_DENSE_CELLS,
    AttentionParams,
    MaskKind,
    Setting,
    UnsupportedError,
    choose,
    why_unsupported,
)
from .dense import Result
from .kernels import can_fuse
from .plan import FLASH, SDPA, Block, Kernel, Plan, plan, visible_keys
from .scoring import ScoreOptions
from .snapshot import for_backward

_Found = TypeVar("_Found")
_EAGER, _OPAQUE, _NO_TENSOR, _OTHER = Setting.EAGER, Setting.OPAQUE, MaskKind.NO_TENSOR, MaskKind.OTHER
_FEW_ROWS = 16
_TRACED_SETTINGS = (Setting.COMPILED, Setting.TRACED)


class Dispatcher:
    """Later calls share the first one's plan, BlockMask or boundaries. No dense mask is kept."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._is_saved = False
        self._known: dict[object, Any] = {}

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, scoring: ScoreOptions, method: str = "auto"
    ) -> Result:
        """The log-sum-exp is there if `scoring` wants it. Keys may have fewer heads than queries."""
        # Fused kernels fail on either, or give NaN.
        if scoring.dropout_p == 1:
            output, lse = self(query, key, value, scoring._replace(dropout_p=0.0), method)
            return output * 0, lse
        if scoring.scale is not None and scoring.scale <= 0:
            query = -query if scoring.scale < 0 else query * 0
            scoring = scoring._replace(scale=-scoring.scale or 1.0)
        if method == "auto" and query.is_cpu and self._request.geometry.mode is EAGER:
            quick = self._small_step(query, key, value, scoring)
            if quick is not None:
                return quick, None
        device = query.device.type
        if device == "meta" or not torch.is_autocast_enabled(device):
            return self._attend(query, key, value, scoring, method, device)
        if query.dtype is not torch.float64:
            query, key, value = (each.to(torch.get_autocast_dtype(device)) for each in (query, key, value))
        with torch.autocast(device, enabled=False):
            return self._attend(query, key, value, scoring, method, device)

    def _small_step(self, query: Tensor, key: Tensor, value: Tensor, scoring: ScoreOptions) -> Tensor | None:
        """The CPU's tiles for a few rows of plain inference, without the time that choosing them takes."""
        batch, heads, rows, size = query.shape
        is_simple = (
            0 < rows <= _FEW_ROWS
            and key.numel() * batch > 0
            and not (query.requires_grad or key.requires_grad or value.requires_grad)
            and scoring.suits_sdpa()
            and can_fuse(query, value, scoring)
            and not (torch.is_autocast_enabled("cpu") or _compat.has_forward_ad() or _compat.has_transform())
        )
        if not is_simple or heads == 0:
            return None
        name = batch, heads, size, FLASH
        planned = self._known.get(name)
        if planned is None:
            planned = self._known[name] = plan(self._request, batch, heads, size, FLASH)
        return tiles.in_one_call(self._request, planned, query, key, value, scoring.scale)

    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor, scoring: ScoreOptions, method: str, device: str
    ) -> Result:
        batch, heads, rows, _ = query.shape
        if statically_known_true(batch * heads * rows * key.shape[2] == 0):
            return dense.nothing(query, key, value, scoring)
        params = self._params(query, key, value, scoring, method, device)
        if method != "auto":
            reason = why_unsupported(method, params)
            if not reason:
                try:
                    return self._run(method, params, query, key, value, scoring)
                except UnsupportedError as error:
                    reason = str(error)
            raise ValueError(f'method="{method}" cannot serve this call: {reason}. Use method="auto"')
        *candidates, last = choose(params)
        for candidate in candidates:
            try:
                if candidate != "varlen" or self._suits_varlen(params):
                    return self._run(candidate, params, query, key, value, scoring)
            except UnsupportedError as error:
                if candidate == "flex":
                    _warn_of_tiles(str(error))
        _warn_if_slow(last, params)
        return self._run(last, params, query, key, value, scoring)

    def _suits_varlen(self, params: AttentionParams) -> bool:
        batch, _, rows, _ = params.shape
        return not params.needs_grad or varlen.suits_backward(self._sequences(batch), batch * rows)

    def _sequences(self, batch: int) -> varlen.Sequences:
        sequences = self._once(("sequences", batch), lambda: varlen.sequences_of(self._request, batch))
        if isinstance(sequences, str):
            raise UnsupportedError(sequences)
        return sequences

    def _params(
        self, query: Tensor, key: Tensor, value: Tensor, scoring: ScoreOptions, method: str, device: str
    ) -> AttentionParams:
        """It leaves out what cannot matter to this device or method."""
        (batch, heads, rows, size), keys = query.shape, key.shape[2]
        setting, has_values = self._setting(query), self._request.geometry.has_values()
        may_be_gpu_method = device == "cuda" or method == "varlen"
        # On the CPU, the plan of a decode step finds more than the proof, and as quickly.
        prefers_plan = method == "auto" and device == "cpu" and setting is _EAGER and rows == 1
        mask_kind = _OTHER
        if (
            method in ("auto", "dense")
            and not prefers_plan
            and scoring.suits_sdpa()
            and self._proof() is not None
        ):
            mask_kind = _NO_TENSOR
        elif may_be_gpu_method and has_values:
            mask_kind = varlen.kind_of(self._request)
            if method == "auto":
                keys = sum(map(len, self._visible().keys))
        inputs = query, key, value, scoring.slopes, scoring.sinks
        params = AttentionParams(
            device,
            query.dtype,
            setting,
            mask_kind,
            (batch, heads, rows, keys),
            (size, value.shape[3]),
            changes_scores=scoring.softcap is not None or scoring.slopes is not None,
            needs_lse=scoring.wants_lse or scoring.sinks is not None,
            has_dropout=scoring.dropout_p > 0,
            needs_grad=torch.is_grad_enabled()
            and any(each is not None and each.requires_grad for each in inputs),
            has_varlen=may_be_gpu_method,
            has_triton=may_be_gpu_method,
            mask_planes=self._request.geometry.batch * self._request.geometry.heads,
            key_planes=key.shape[0] * key.shape[1],
        )
        # Looking for Triton imports the compiler, which a call that is dense anyway should not wait for.
        if not may_be_gpu_method or (method == "auto" and choose(params) == ["dense"]):
            return params
        return params._replace(
            has_varlen=has_values and has_varlen(query.device),
            has_triton=device == "cuda" and _compat.has_triton(),
        )

    def _setting(self, query: Tensor) -> Setting:
        request = self._request
        mode = request.geometry.mode
        if mode is ATEN_ONLY or _compat.has_forward_ad():
            return _OPAQUE
        if mode is TRACED:
            if request.backend is not native or _compat.has_transform():
                return _OPAQUE
            return Setting.COMPILED if is_dynamo_compiling() else Setting.TRACED
        # A request may outlive the call that bound it, so its mode is not asked about transforms.
        if _compat.has_transform():
            return _OPAQUE if _compat.is_rewriting([query]) else Setting.TRANSFORMED
        return Setting.CAPTURED if not query.is_cpu and is_capturing(query.device) else _EAGER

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
            return self._tiled(params, query, key, value, scoring)
        if method == "flex":
            blocks = self._once(("blocks", heads), lambda: flex.blocks_of(request, heads))
            return flex.attend(request, blocks, query, key, value, scoring)
        if method == "varlen":
            return varlen.attend(self._sequences(batch), query, key, value, scoring)
        if params.mask_kind is _NO_TENSOR:
            return dense.unmasked(query, key, value, scoring, bool(self._proof()))
        if not request.geometry.has_values():
            return dense.whole(request, query, key, value, scoring)
        return dense.on_keys(request, self._visible(), query, key, value, scoring)

    def _tiled(
        self, params: AttentionParams, query: Tensor, key: Tensor, value: Tensor, scoring: ScoreOptions
    ) -> Result:
        setting = params.setting
        if setting in _TRACED_SETTINGS:
            return op.traced(self._request, query, key, value, scoring)
        if params.needs_grad and not self._is_saved:
            self._request, self._is_saved = for_backward(self._request), True
        if setting is _EAGER and (params.device == "cpu" or not scoring.suits_sdpa()):
            planned = self._plan(query, tiles.kernel_for(query, value, scoring, params.needs_grad))
            return op.eager(self._request, planned, query, key, value, scoring, params.needs_grad)
        recomputes = params.needs_grad and setting is _EAGER
        return sdpa_tiles.attend(
            self._request, self._plan(query, SDPA), query, key, value, scoring, recomputes
        )

    def _plan(self, query: Tensor, kernel: Kernel) -> Plan:
        batch, heads, _, size = query.shape
        return self._once(
            (batch, heads, size, kernel), lambda: plan(self._request, batch, heads, size, kernel)
        )

    def _proof(self) -> bool | None:
        return self._once("proof", lambda: prove_is_causal(self._request, allow_sync=False))

    def _visible(self) -> Block:
        return self._once("visible", lambda: visible_keys(self._request))

    def _once(self, name: object, find: Callable[[], _Found]) -> _Found:
        if not self._request.geometry.has_values():
            return find()
        if name not in self._known:
            self._known[name] = find()
        found: _Found = self._known[name]
        return found


def has_varlen(device: torch.device) -> bool:
    is_nvidia = device.type == "cuda" and torch.version.hip is None
    return is_nvidia and dense.has_cuda_flash(device.index) and varlen.kernel() is not None


def _warn_if_slow(method: str, params: AttentionParams) -> None:
    """Says so when "auto" is left with a method that takes much more time or memory."""
    if method == "dense":
        needs_mask = params.mask_kind is not _NO_TENSOR
        if (
            params.setting is _OPAQUE
            and needs_mask
            and statically_known_true(params.dense_cells() > MAX_DENSE_CELLS)
        ):
            _warn(
                f"pymask.attention is building the dense mask, and skips nothing, under {_OPAQUE.value}. "
                'Pass method="dense" to choose that without this warning.'
            )
    elif params.device == "cuda":
        # In eager code tiles are fused, and are the usual way to serve what flex never can.
        is_unusual = params.setting in _TRACED_SETTINGS or not why_unsupported(
            "flex", params._replace(has_triton=True)
        )
        if is_unusual and (reason := why_unsupported("flex", params)):
            _warn_of_tiles(reason)


def _warn_of_tiles(reason: str) -> None:
    _warn(
        f"pymask.attention is using tiles, which are slower on a GPU than flex_attention: {reason}. "
        'Pass method="tiles" to choose them without this warning.'
    )


@_compat.constant_when_compiled
def _warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)
