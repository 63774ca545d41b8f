"""The Mask class: operators, and one method for each output."""

import copy
import functools
import operator
import sys
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ._backends.binding import Device, Offset, bind, concrete_device
from ._compat import teach_dynamo_to_invert
from ._core.checks import MAX_PATTERNS, describe
from ._core.expression import AllOf, AnyOf, Branch, ByHead, Not, joined, map_leaves, negated
from ._core.operands import POSITIONS, Operand, TensorLike, operand
from ._core.optional import axes, flex_attention
from ._core.pattern import Formula, Pattern, Placed, map_operands, size_within_limit, text
from ._outputs import block_mask, dense, mha, pictures, rows, sdpa, varlen


class Mask:
    """Which keys each query may attend to. Patterns build one, and `&`, `|` and `~` combine them.

    Outputs share these arguments. Column `j` is the key at `kv_offset + j`, or at `kv_indices[..., j]`,
    where a negative entry is an empty slot. Row `i` is the query at `q_offset + i`, or at
    `q_indices[..., i]`; by default the last query is the last key. `device`
    defaults to that of the tensors given, and `backend` is "auto", "native" or "python".
    """

    __slots__ = ("_formula", "_size")

    def __init__(self, _formula: Formula, _size: int = 0, /) -> None:
        """`_size` is no less than the patterns of any head. Without it they are counted."""
        if isinstance(_formula, Pattern):
            _size = 1
        elif not isinstance(_formula, Branch):
            raise TypeError(f"build a Mask with a pattern such as pymask.causal(), got {describe(_formula)}")
        elif not 0 < _size <= MAX_PATTERNS:
            _size = size_within_limit(_formula)
        self._formula: Formula = _formula
        self._size = _size
        if is_dynamo_compiling():
            teach_dynamo_to_invert()

    def __and__(self, other: "Mask") -> "Mask":
        if not isinstance(other, Mask):
            raise _not_a_mask(other)
        return Mask(joined(AllOf, (self._formula, other._formula)), self._size + other._size)

    def __or__(self, other: "Mask") -> "Mask":
        if not isinstance(other, Mask):
            raise _not_a_mask(other)
        return Mask(joined(AnyOf, (self._formula, other._formula)), self._size + other._size)

    # Older dynamo does not derive these.
    __iand__, __ior__ = __and__, __or__

    def __invert__(self) -> "Mask":
        return Mask(negated(self._formula), self._size)

    def __bool__(self) -> NoReturn:
        raise TypeError("a Mask has no truth value. Combine masks with &, | and ~, not `and`, `or` and `not`")

    def __repr__(self) -> str:
        return text(self._formula)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Mask":
        def duplicate(held: Operand) -> Operand:
            return Operand(held.role, copy.deepcopy(held.tensor, memo), held.portable)

        return Mask(map_operands(self._formula, duplicate))

    def __copy__(self) -> "Mask":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles as calls of the public constructors and operators."""
        public, node = sys.modules["pymask"], self._formula
        if isinstance(node, Not):
            return operator.invert, (Mask(node.parts[0]),)
        if isinstance(node, ByHead):
            masks = [Mask(part) for part in node.parts]
            return public.per_head, ([masks[choice] for choice in node.choices],)
        if isinstance(node, Branch):
            join = operator.and_ if isinstance(node, AllOf) else operator.or_
            return functools.reduce, (join, [Mask(part) for part in node.parts])
        if isinstance(node, Placed):
            return operator.methodcaller("at", _as_given(node.positions)), (Mask(node.pattern),)
        arguments = {parameter.name: _as_given(value) for parameter, value in node.given_arguments()}
        return functools.partial(getattr(public, node.name), **arguments), ()

    def at(self, positions: TensorLike) -> "Mask":
        """Makes the position patterns read `positions[b, q]` and `positions[b, k]` for `q` and `k`.

        That gives chunks, sinks or a prefix for each document. The innermost `.at` wins.
        """
        held = operand(POSITIONS, positions)
        return Mask(map_leaves(self._formula, lambda pattern: pattern.at(held)))

    def to(self, device: torch.device | str | int) -> "Mask":
        """The same mask with its tensors on `device`. Those that a function captured do not move."""
        target = concrete_device(device)
        return Mask(
            map_operands(self._formula, lambda held: Operand(held.role, held.to(target).tensor)), self._size
        )

    def to_dense(
        self,
        q_len: int,
        kv_len: int | None = None,
        *,
        q_offset: Offset | None = None,
        q_indices: TensorLike | None = None,
        kv_offset: Offset = 0,
        kv_indices: TensorLike | None = None,
        device: Device = None,
        backend: str = "auto",
        dtype: torch.dtype | None = None,
        fill: float | None = None,
        unmask_empty_rows: bool = False,
        batch_size: int | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        """A `[B, H, Q, K]` tensor: bool, or `0.0` and `fill` (default `finfo(dtype).min`).

        B and H are 1 if nothing varies along them, and `batch_size` expands B as a view.
        `unmask_empty_rows` opens the rows that would see no key. `out` is filled and returned.
        """
        if out is not None:
            dense.check_out(out)
        beside = None if out is None else ("out", out)
        request = bind(
            self._formula,
            q_len,
            kv_len,
            q_offset,
            q_indices,
            kv_offset,
            kv_indices,
            device,
            backend,
            beside,
            False,
            batch_size,
        )
        return dense.to_dense(request, dtype, fill, unmask_empty_rows, batch_size, out)

    def to_sdpa(
        self,
        q_len: int,
        kv_len: int | None = None,
        *,
        q_offset: Offset | None = None,
        q_indices: TensorLike | None = None,
        kv_offset: Offset = 0,
        kv_indices: TensorLike | None = None,
        device: Device = None,
        backend: str = "auto",
        dtype: torch.dtype = torch.bool,
        allow_sync: bool = False,
    ) -> dict[str, Any]:
        """`attn_mask` and `is_causal` for SDPA, with no tensor wherever that is provably exact.

        Padding of all ones is dropped on the CPU, and on a GPU only with `allow_sync`.
        """
        request = bind(
            self._formula, q_len, kv_len, q_offset, q_indices, kv_offset, kv_indices, device, backend
        )
        return sdpa.to_sdpa(request, dtype, allow_sync)

    def to_block_mask(
        self,
        q_len: int,
        kv_len: int | None = None,
        *,
        q_offset: Offset | None = None,
        q_indices: TensorLike | None = None,
        kv_offset: Offset = 0,
        kv_indices: TensorLike | None = None,
        device: Device = None,
        backend: str = "auto",
        block_size: int | tuple[int, int] = 128,
        **options: Any,
    ) -> "flex_attention.BlockMask":
        """A FlexAttention BlockMask equal to `create_block_mask`'s, without the dense mask.

        `options` are those of the installed `create_block_mask`, such as `separate_full_blocks`. The result
        can be pickled, and its `to` moves all that its `mask_mod` reads.
        """
        request = bind(
            self._formula, q_len, kv_len, q_offset, q_indices, kv_offset, kv_indices, device, backend
        )
        return block_mask.to_block_mask(request, block_size, options)

    def to_mha(
        self,
        q_len: int,
        kv_len: int | None = None,
        *,
        q_offset: Offset | None = None,
        q_indices: TensorLike | None = None,
        kv_offset: Offset = 0,
        kv_indices: TensorLike | None = None,
        device: Device = None,
        backend: str = "auto",
        num_heads: int,
        batch_size: int | None = None,
    ) -> Tensor:
        """The `attn_mask` of `nn.MultiheadAttention` and `nn.Transformer*`, in which **True hides**.

        It is `[Q, K]` if nothing varies, and otherwise `[B * num_heads, Q, K]`. Rows with no key are
        opened, so that no NaN arises.
        """
        request = bind(
            self._formula,
            q_len,
            kv_len,
            q_offset,
            q_indices,
            kv_offset,
            kv_indices,
            device,
            backend,
            batch_size=batch_size,
        )
        return mha.to_mha(request, num_heads, batch_size)

    def to_intervals(
        self,
        q_len: int,
        kv_len: int | None = None,
        *,
        q_offset: Offset | None = None,
        q_indices: TensorLike | None = None,
        kv_offset: Offset = 0,
        kv_indices: TensorLike | None = None,
        device: Device = None,
        backend: str = "auto",
    ) -> rows.Intervals:
        """Each row's runs of seen columns, without the dense mask. Counting them syncs a GPU."""
        return rows.to_intervals(
            bind(self._formula, q_len, kv_len, q_offset, q_indices, kv_offset, kv_indices, device, backend)
        )

    def count(
        self,
        q_len: int,
        kv_len: int | None = None,
        *,
        q_offset: Offset | None = None,
        q_indices: TensorLike | None = None,
        kv_offset: Offset = 0,
        kv_indices: TensorLike | None = None,
        device: Device = None,
        backend: str = "auto",
    ) -> Tensor:
        """How many keys each row sees, as int64 `[B, H, Q]`, without the dense mask."""
        return rows.count(
            bind(self._formula, q_len, kv_len, q_offset, q_indices, kv_offset, kv_indices, device, backend)
        )

    def to_varlen(
        self, seq_len: int, *, batch_size: int | None = None, device: Device = None
    ) -> varlen.Varlen:
        """Metadata for FlashAttention's varlen kernels. It reads values, so it syncs a GPU.

        The mask must be an `&` of padding, contiguous documents, causal and windows.
        """
        return varlen.to_varlen(self._formula, seq_len, batch_size, device)

    def draw(
        self,
        q_len: int,
        kv_len: int | None = None,
        *,
        q_offset: Offset | None = None,
        q_indices: TensorLike | None = None,
        kv_offset: Offset = 0,
        kv_indices: TensorLike | None = None,
        device: Device = None,
        backend: str = "auto",
        sample: int = 0,
        head: int = 0,
    ) -> str:
        """One line a row: `■` seen, `·` hidden and, where a large mask is tiled, `▒` partly seen."""
        request = bind(
            self._formula, q_len, kv_len, q_offset, q_indices, kv_offset, kv_indices, device, backend
        )
        return pictures.draw(request, sample, head)

    def plot(
        self,
        q_len: int,
        kv_len: int | None = None,
        *,
        q_offset: Offset | None = None,
        q_indices: TensorLike | None = None,
        kv_offset: Offset = 0,
        kv_indices: TensorLike | None = None,
        device: Device = None,
        backend: str = "auto",
        sample: int = 0,
        head: int = 0,
        ax: "axes.Axes | None" = None,
    ) -> "axes.Axes":
        """Draws on matplotlib axes, labelled in absolute positions. Needs the `plot` extra."""
        request = bind(
            self._formula, q_len, kv_len, q_offset, q_indices, kv_offset, kv_indices, device, backend
        )
        return pictures.plot(request, sample, head, ax)


def _not_a_mask(other: object) -> TypeError:
    return TypeError(
        f"a Mask combines only with another Mask, got {describe(other)}. For a tensor, use pymask.padding"
    )


def _as_given(value: object) -> object:
    if not isinstance(value, Operand):
        return value
    # A list still goes with any device once loaded. Lists lose empty shapes and uint64's top half.
    tensor = value.tensor
    if not value.portable or tensor.dim() == 0:
        return tensor
    return tensor.tolist() if tensor.numel() and tensor.dtype is not torch.uint64 else tensor.numpy()
