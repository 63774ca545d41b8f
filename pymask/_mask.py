"""The Mask class: operators, and one method for each output."""

import copy
import functools
import operator
import sys
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ._backends.binding import Device, GeometryArgs, Offset, bind, concrete_device
from ._backends.request import Request
from ._compat import teach_dynamo_to_invert
from ._core.checks import MAX_LENGTH, MAX_PATTERNS, block_sizes, describe, flag, integer, length, mask_dtype
from ._core.expression import AllOf, AnyOf, Branch, ByHead, Not, joined, leaves, map_leaves, negated
from ._core.operands import POSITIONS, Operand, TensorLike, operand
from ._core.optional import axes, flex_attention
from ._core.pattern import AtPositions, Formula, Pattern, map_operands, size_within_limit, text
from ._core.selection import checked_index, selected
from ._core.shared_docs import with_shared_docs
from ._core.tracing import has_values, mode_for
from ._core.warnings import warn_at_caller
from ._lazy.storage import Values
from ._lazy.tensor import to_lazy
from ._outputs import (
    block_mask,
    counts,
    dense,
    explanation,
    intervals,
    mha,
    pictures,
    ragged,
    sdpa,
    slices,
    varlen,
)


class Mask:
    """Which keys each query may attend to. Patterns build one, and `&`, `|` and `~` combine them.

    A Mask is immutable and has no size. Each output gives it rows and columns, and reads its tensors anew.
    It holds up to 64 patterns for each head. A geometry that looks like a mistake raises a MaskWarning.

    >>> print((causal() & padding([0, 1, 1])).draw(3))
    ···
    ·■·
    ·■■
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
        if isinstance(node, AtPositions):
            return operator.methodcaller("at", _as_given(node.positions)), (Mask(node.pattern),)
        arguments = {parameter.name: _as_given(value) for parameter, value in node.given_arguments()}
        return functools.partial(getattr(public, node.name), **arguments), ()

    def at(self, positions: TensorLike) -> "Mask":
        """Makes the position patterns read `positions[b, q]` and `positions[b, k]` for `q` and `k`.

        Those are `causal`, both windows, `chunked`, `block_causal`, `prefix`, `dilated`, `neighborhood` and
        `from_mask_mod`. That gives chunks, sinks or a prefix for each document. The innermost `.at` wins.

        Args:
            positions: Integers, `[N]` or `[B, N]`, with one for each token of the sequence.

        Returns:
            A new Mask.

        Raises:
            TypeError: `positions` does not hold integers.
            ValueError: It has another rank.

        Warns:
            MaskWarning: The mask has no such pattern, so nothing changes.
        """
        held = operand(POSITIONS, positions)
        placed = map_leaves(self._formula, lambda pattern: pattern.at(held))
        if has_values(mode_for([held.tensor])) and leaves(placed) == leaves(self._formula):
            warn_at_caller(
                f".at changes nothing in {self!r}, since only patterns of positions read it, and the "
                "innermost .at wins. To reorder patterns of tokens, pass q_indices and kv_indices to the "
                "output. Patterns of rows ignore q_indices, so reorder their tensors. If nothing is to "
                "change, leave .at out"
            )
        return Mask(placed)

    def to(self, device: torch.device | str | int, *, non_blocking: bool = False) -> "Mask":
        """The same mask with its tensors on another device. Those that a function captured do not move.

        Args:
            device: A `torch.device`, its name or a GPU's index.
            non_blocking: As for a tensor.

        Returns:
            A new Mask. A tensor that is already there is shared, and not copied.

        Raises:
            TypeError, ValueError: `device` names no device.
        """
        target, non_blocking = concrete_device(device), flag("non_blocking", non_blocking)
        moved = map_operands(
            self._formula, lambda held: Operand(held.role, held.to(target, non_blocking).tensor)
        )
        return Mask(moved, self._size)

    def pin_memory(self) -> "Mask":
        """The same mask with its CPU tensors in pinned memory, as a DataLoader asks for.

        Returns:
            A new Mask.
        """

        def pinned(held: Operand) -> Operand:
            return (
                Operand(held.role, held.tensor.contiguous().pin_memory(), held.portable)
                if held.tensor.is_cpu
                else held
            )

        return Mask(map_operands(self._formula, pinned), self._size)

    def select(
        self, *, samples: slice | TensorLike | None = None, heads: slice | TensorLike | None = None
    ) -> "Mask":
        """The mask of some samples or heads, for microbatches and tensor parallelism.

        Whatever has one sample or head goes with any number, and stays as it is.

        Args:
            samples, heads: Each is a slice or a 1-D tensor of indices. None keeps all.

        Returns:
            A new Mask.

        Raises:
            TypeError: An argument is neither.
            ValueError: An index is out of range, or the patterns disagree on the number of samples or heads.
        """
        return Mask(selected(self._formula, checked_index("samples", samples), checked_index("heads", heads)))

    @with_shared_docs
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
        """The mask as a tensor, for eager attention or any kernel that takes one.

        Args:
            {geometry}
            dtype: bool by default, where True attends. A floating type gives an additive mask, where 0 does.
            fill: What a hidden cell of an additive mask holds. The default is `finfo(dtype).min`.
            unmask_empty_rows: Whether a row that would see no key sees all of them.
            batch_size: Expands a batch of 1 to this size, as a view.
            out: A tensor to fill and return. It sets the dtype, the device and the batch.

        Returns:
            `[B, H, Q, K]`. B and H are 1 if nothing varies along them.

        Raises:
            {errors}
        """
        if out is not None:
            dense.check_out(out)
        beside = None if out is None else ("out", out)
        args = GeometryArgs(q_len, kv_len, q_offset, q_indices, kv_offset, kv_indices, device, backend)
        request = bind(self._formula, args, beside=beside, batch_size=batch_size, warns=True, tile=(1, 1))
        return dense.to_dense(request, dtype, fill, unmask_empty_rows, batch_size, out)

    @with_shared_docs
    def to_lazy(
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
        batch_size: int | None = None,
    ) -> Tensor:
        """A tensor that holds no cells, and under which `scaled_dot_product_attention` skips hidden keys.

        To every other operation it is the dense mask. It holds copies of the mask's tensors, and the
        calls that share it share one plan.

        Args:
            {geometry}
            dtype: bool, where True attends, or a floating type, for 0 and `-inf`.
            batch_size: Repeats a batch of 1 to this size.

        Returns:
            `[B, H, Q, K]`. B and H are 1 if nothing varies along them.

        Raises:
            {errors}
        """
        values = Values.of(mask_dtype(dtype))
        args = GeometryArgs(q_len, kv_len, q_offset, q_indices, kv_offset, kv_indices, device, backend)
        return to_lazy(*_with_batch(self._formula, args, batch_size), values, backend)

    @with_shared_docs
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
        """Keywords for `scaled_dot_product_attention`, with no tensor wherever that is provably exact.

        Args:
            {geometry}
            dtype: bool, or the queries' dtype for an additive mask of `-inf`, which SDPA need not convert.
            allow_sync: Whether padding on a GPU may be read, to drop it if it is all ones. On the CPU it
                always is.

        Returns:
            A dict of `attn_mask` and `is_causal`.

        Raises:
            {errors}
        """
        args = GeometryArgs(q_len, kv_len, q_offset, q_indices, kv_offset, kv_indices, device, backend)
        return sdpa.to_sdpa(bind(self._formula, args, warns=True), dtype, allow_sync)

    @with_shared_docs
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

        Args:
            {geometry}
            block_size: The rows and columns of a block, as one int or a pair.
            options: Those of the installed `create_block_mask`, such as `separate_full_blocks`.

        Returns:
            A BlockMask whose `mask_mod` holds copies of what it reads. It can be pickled, and its `to` moves
            those tensors too.

        Raises:
            {errors}
        """
        args = GeometryArgs(q_len, kv_len, q_offset, q_indices, kv_offset, kv_indices, device, backend)
        tile = block_sizes("block_size", block_size)
        return block_mask.to_block_mask(bind(self._formula, args, warns=True, tile=tile), tile, options)

    @with_shared_docs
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

        Args:
            {geometry}
            num_heads: The module's number of heads.
            batch_size: The input's batch. It is needed if the mask varies by head but not by sample.

        Returns:
            A bool `[Q, K]` if nothing varies, and otherwise `[B * num_heads, Q, K]`. A row with no key is
            opened, so that no NaN arises.

        Raises:
            {errors}
        """
        args = GeometryArgs(q_len, kv_len, q_offset, q_indices, kv_offset, kv_indices, device, backend)
        request = bind(self._formula, args, batch_size=batch_size, warns=True, tile=(1, 1))
        return mha.to_mha(request, num_heads, batch_size)

    @with_shared_docs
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
        max_runs: int | None = None,
    ) -> intervals.Intervals:
        """Each row's runs of seen columns, without the dense mask. Sizing the result syncs a GPU.

        Args:
            {geometry}
            max_runs: The size R. With it nothing syncs, and the call can be traced. A row with more runs is a
                ValueError on the CPU, and a device-side assertion on a GPU and in traced code.

        Returns:
            `Intervals(start, end)`, each int32 `[B, H, Q, R]`, where R is the most runs that a row has.

        Raises:
            {errors}
                Without `max_runs`, it also cannot be traced.
        """
        args = GeometryArgs(q_len, kv_len, q_offset, q_indices, kv_offset, kv_indices, device, backend)
        return intervals.to_intervals(bind(self._formula, args, warns=True), _limit("max_runs", max_runs))

    @with_shared_docs
    def to_ragged(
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
        batch_size: int | None = None,
        max_sequences: int | None = None,
        max_seqlen: int | None = None,
    ) -> ragged.Ragged:
        """Metadata under which a varlen kernel gives exactly this mask. Sizing the result syncs a GPU.

        It serves an `&` of padding, query padding, documents, chunks, causal and windows, and the mask of
        `shared_prompts`. Rows that see no key are left out.

        Args:
            {geometry}
            batch_size: The number of samples, if the mask's tensors do not give it.
            max_sequences: For packed self-attention, the room for sequences. With it the result has a fixed
                shape, nothing syncs, and the call can be traced. Each run of padding is a sequence too.
            max_seqlen: Beside that, a bound on a document's length. The default is the length of a row. Too
                small a bound of either kind is a ValueError on the CPU, and else a device-side assertion.

        Returns:
            `Ragged(rows, columns, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, window_size)`.

        Raises:
            {errors}
                Any other mask is a ValueError too.
        """
        limits = _limit("max_sequences", max_sequences), _limit("max_seqlen", max_seqlen)
        args = GeometryArgs(q_len, kv_len, q_offset, q_indices, kv_offset, kv_indices, device, backend)
        return ragged.to_ragged(*_with_batch(self._formula, args, batch_size), *limits)

    @with_shared_docs
    def to_slices(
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
        batch_size: int | None = None,
    ) -> slices.Slices:
        """The mask as MagiAttention's slices, over the flattened batch. Sizing the result syncs a GPU.

        Args:
            {geometry}
            batch_size: The number of samples, if the mask's tensors do not give it.

        Returns:
            `Slices(q_ranges, k_ranges, types)`, in int32. No two slices share a cell.

        Raises:
            {errors}
                It also refuses a mask with heads, and cannot be traced.
        """
        args = GeometryArgs(q_len, kv_len, q_offset, q_indices, kv_offset, kv_indices, device, backend)
        return slices.to_slices(*_with_batch(self._formula, args, batch_size))

    @with_shared_docs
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
        """How many keys each row sees, without the dense mask.

        Args:
            {geometry}

        Returns:
            An int64 `[B, H, Q]`.

        Raises:
            {errors}
        """
        args = GeometryArgs(q_len, kv_len, q_offset, q_indices, kv_offset, kv_indices, device, backend)
        return counts.count(bind(self._formula, args, warns=True))

    def to_varlen(
        self, seq_len: int, *, batch_size: int | None = None, device: Device = None
    ) -> varlen.Varlen:
        """Metadata for FlashAttention's and torch's varlen kernels. It reads values, so it syncs a GPU.

        Args:
            seq_len: The length of each padded sample.
            batch_size: The number of samples, if the mask's tensors do not give it.
            device: Where the result goes. It defaults to the device of the mask's tensors.

        Returns:
            `Varlen(indices, cu_seqlens, max_seqlen, window_size)`. Empty sequences are left out. An unbounded
            side of the window is -1, for which FlashAttention 4 must be given None.

        Raises:
            TypeError: An argument has the wrong type.
            ValueError: The mask is not an `&` of padding, contiguous documents, causal and windows, or a
                window spans a hole in the padding.
            RuntimeError: The call is being traced.
        """
        return varlen.to_varlen(self._formula, seq_len, batch_size, device)

    @with_shared_docs
    def explain(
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
        cell: tuple[int, int],
        sample: int = 0,
        head: int = 0,
    ) -> str:
        """Says why one cell is seen or hidden.

        Args:
            {geometry}
            cell: Its row and column.
            sample, head: Whose cell it is.

        Returns:
            A sentence with the verdict, and then a line for each pattern, which holds there or hides it.

        Raises:
            {errors}
        """
        args = GeometryArgs(q_len, kv_len, q_offset, q_indices, kv_offset, kv_indices, device, backend)
        return explanation.explain(bind(self._formula, args, warns=True), cell, sample, head)

    @with_shared_docs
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
        """The mask as text. A side of over 100 tokens is summed up in 64 tiles.

        Args:
            {geometry}
            sample, head: Which one to draw.

        Returns:
            One line for each row, where `■` is seen, `·` is hidden and `▒` is a tile that is partly seen.

        Raises:
            {errors}
        """
        args = GeometryArgs(q_len, kv_len, q_offset, q_indices, kv_offset, kv_indices, device, backend)
        return pictures.draw(bind(self._formula, pictures.within_limit(args)), sample, head)

    @with_shared_docs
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
        """Draws the mask with matplotlib, in up to 512 tiles a side, labelled with token positions.

        Args:
            {geometry}
            sample, head: Which one to draw.
            ax: The axes to draw on. By default a new figure is made.

        Returns:
            The axes.

        Raises:
            {errors}
            ImportError: matplotlib, the `plot` extra, is not installed.
        """
        args = GeometryArgs(q_len, kv_len, q_offset, q_indices, kv_offset, kv_indices, device, backend)
        return pictures.plot(bind(self._formula, pictures.within_limit(args)), sample, head, ax)


def _with_batch(formula: Formula, args: GeometryArgs, batch_size: int | None) -> tuple[Request, int]:
    request = bind(formula, args, batch_size=batch_size, warns=True)
    batch = request.geometry.batch if batch_size is None else length("batch_size", batch_size)
    request.fit_batch(batch, "batch_size")
    return request, batch


def _limit(name: str, value: int | None) -> int | None:
    return None if value is None else integer(name, value, 1, MAX_LENGTH)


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
