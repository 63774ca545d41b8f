"""The Mask class: operators, and one method for each output."""

import copy
import functools
import operator
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from . import _block_mask, _dense, _pictures, _quick, _sdpa, _varlen
from ._checks import describe
from ._formula import Formula, Leaf, Not, Pair, at_positions, expression, map_operands, negated
from ._operands import POSITIONS, Operand, TensorLike, operand
from ._request import Device, Offset, resolve
from ._tracing import teach_dynamo_to_invert

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from torch.nn.attention.flex_attention import BlockMask


class Mask:
    """Which keys each query may attend to. Patterns build one, and `&`, `|` and `~` combine them.

    Outputs share these arguments. Column `j` is the key at `kv_offset + j`. Row `i` is the query at
    `q_offset + i`, or at `q_indices[..., i]`; by default the last query is the last key. `device`
    defaults to that of the tensors given, and `backend` is "auto", "native" or "python".
    """

    __slots__ = ("_formula",)

    def __init__(self, _formula: Formula, /) -> None:
        if not isinstance(_formula, (Leaf, Not, Pair)):
            raise TypeError(f"build a Mask with a pattern such as pymask.causal(), got {describe(_formula)}")
        self._formula = _formula
        if is_dynamo_compiling():
            teach_dynamo_to_invert()

    def __and__(self, other: "Mask") -> "Mask":
        if not isinstance(other, Mask):
            raise _not_a_mask(other)
        return Mask(Pair(self._formula, other._formula, True))

    def __or__(self, other: "Mask") -> "Mask":
        if not isinstance(other, Mask):
            raise _not_a_mask(other)
        return Mask(Pair(self._formula, other._formula, False))

    # Older dynamo does not derive these.
    __iand__, __ior__ = __and__, __or__

    def __invert__(self) -> "Mask":
        return Mask(negated(self._formula))

    def __bool__(self) -> NoReturn:
        raise TypeError("a Mask has no truth value. Combine masks with &, | and ~, not `and`, `or` and `not`")

    def __repr__(self) -> str:
        return expression(self._formula)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Mask":
        def duplicate(held: Operand) -> Operand:
            return Operand(held.role, copy.deepcopy(held.tensor, memo), held.portable)

        return Mask(map_operands(self._formula, duplicate))

    def __copy__(self) -> "Mask":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles as calls of the public constructors and operators."""
        import pymask

        node = self._formula
        if isinstance(node, Not):
            return operator.invert, (Mask(node.inner),)
        if isinstance(node, Pair):
            return operator.and_ if node.is_and else operator.or_, (Mask(node.left), Mask(node.right))
        if node.at is not None:
            return operator.methodcaller("at", _as_given(node.at)), (Mask(Leaf(node.kind, node.arguments)),)
        arguments = {name: _as_given(value) for name, value in node.arguments.items()}
        return functools.partial(getattr(pymask, node.kind), **arguments), ()

    def at(self, positions: TensorLike) -> "Mask":
        """Makes the position patterns read `positions[b, q]` and `positions[b, k]` for `q` and `k`.

        That gives chunks, sinks or a prefix for each document. The innermost `.at` wins.
        """
        return Mask(at_positions(self._formula, operand(POSITIONS, positions)))

    def to_dense(
        self,
        q_len: int,
        kv_len: int | None = None,
        *,
        q_offset: Offset | None = None,
        q_indices: TensorLike | None = None,
        kv_offset: Offset = 0,
        device: Device = None,
        backend: str = "auto",
        dtype: torch.dtype | None = None,
        fill: float | None = None,
        unmask_empty_rows: bool = False,
        batch_size: int | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        """A `[B, 1, Q, K]` tensor: bool, or `0.0` and `fill` (default `finfo(dtype).min`).

        B is 1 if nothing varies by sample, and `batch_size` expands that as a view.
        `unmask_empty_rows` opens the rows that would see no key. `out` is filled and returned.
        """
        if out is not None:
            _dense.check_out(out)
        elif (
            q_indices is None
            and device is None
            and fill is None
            and batch_size is None
            and unmask_empty_rows is False
            and backend == "auto"
            and not is_compiling()
        ):
            columns, cell = q_len if kv_len is None else kv_len, torch.bool if dtype is None else dtype
            mask = _quick.from_formula(self._formula, q_len, columns, q_offset, kv_offset, cell)
            if mask is not None:
                return mask
        beside = None if out is None else ("out", out)
        request = resolve(
            self._formula, q_len, kv_len, q_offset, q_indices, kv_offset, device, backend, beside
        )
        return _dense.to_dense(request, dtype, fill, unmask_empty_rows, batch_size, out)

    def to_sdpa(
        self,
        q_len: int,
        kv_len: int | None = None,
        *,
        q_offset: Offset | None = None,
        q_indices: TensorLike | None = None,
        kv_offset: Offset = 0,
        device: Device = None,
        backend: str = "auto",
        dtype: torch.dtype = torch.bool,
        allow_sync: bool = False,
    ) -> dict[str, Any]:
        """`attn_mask` and `is_causal` for SDPA, with no tensor wherever that is provably exact.

        Padding of all ones is dropped on the CPU, and on a GPU only with `allow_sync`.
        """
        request = resolve(self._formula, q_len, kv_len, q_offset, q_indices, kv_offset, device, backend)
        return _sdpa.to_sdpa(request, dtype, allow_sync)

    def to_block_mask(
        self,
        q_len: int,
        kv_len: int | None = None,
        *,
        q_offset: Offset | None = None,
        q_indices: TensorLike | None = None,
        kv_offset: Offset = 0,
        device: Device = None,
        backend: str = "auto",
        block_size: int | tuple[int, int] = 128,
    ) -> "BlockMask":
        """A FlexAttention BlockMask equal to `create_block_mask`'s, without the dense mask."""
        request = resolve(self._formula, q_len, kv_len, q_offset, q_indices, kv_offset, device, backend)
        return _block_mask.to_block_mask(request, block_size)

    def to_varlen(
        self, seq_len: int, *, batch_size: int | None = None, device: Device = None
    ) -> _varlen.Varlen:
        """Metadata for FlashAttention's varlen kernels. It reads values, so it syncs a GPU.

        The mask must be an `&` of padding, contiguous documents, causal and windows.
        """
        return _varlen.to_varlen(self._formula, seq_len, batch_size, device)

    def draw(
        self,
        q_len: int,
        kv_len: int | None = None,
        *,
        q_offset: Offset | None = None,
        q_indices: TensorLike | None = None,
        kv_offset: Offset = 0,
        device: Device = None,
        backend: str = "auto",
        sample: int = 0,
    ) -> str:
        """One line a row: `■` seen, `·` hidden and, where a large mask is tiled, `▒` partly seen."""
        request = resolve(self._formula, q_len, kv_len, q_offset, q_indices, kv_offset, device, backend)
        return _pictures.draw(request, sample)

    def plot(
        self,
        q_len: int,
        kv_len: int | None = None,
        *,
        q_offset: Offset | None = None,
        q_indices: TensorLike | None = None,
        kv_offset: Offset = 0,
        device: Device = None,
        backend: str = "auto",
        sample: int = 0,
        ax: "Axes | None" = None,
    ) -> "Axes":
        """Draws on matplotlib axes, labelled in absolute positions. Needs the `plot` extra."""
        request = resolve(self._formula, q_len, kv_len, q_offset, q_indices, kv_offset, device, backend)
        return _pictures.plot(request, sample, ax)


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
