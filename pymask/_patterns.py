"""The public patterns. `q` and `k` are absolute token positions, and True means "may attend"."""

from . import _operands as roles
from ._checks import INT64_MAX, MAX_OFFSET, integer
from ._formula import CAUSAL, EVERYTHING, Leaf
from ._mask import Mask
from ._operands import TensorLike, is_array, operand


def full() -> Mask:
    """Every query sees every key."""
    return Mask(EVERYTHING)


def causal() -> Mask:
    """`k <= q`.

    >>> print(causal().draw(3))
    ■··
    ■■·
    ■■■
    """
    return Mask(CAUSAL)


def sliding_window(size: int, *, sinks: int = 0) -> Mask:
    """`k <= q and (k > q - size or k < sinks)`: `size` keys, the query's own included.

    >>> print(sliding_window(2, sinks=1).draw(5))
    ■····
    ■■···
    ■■■··
    ■·■■·
    ■··■■
    """
    size = integer("size", size, 1, INT64_MAX, ". For no window, use pymask.causal()")
    sinks = integer("sinks", sinks, 0, INT64_MAX)
    return Mask(Leaf("sliding_window", {"size": size, "sinks": sinks}))


def window(*, left: int | None, right: int | None) -> Mask:
    """`q - left <= k <= q + right`, where None is unbounded: FlashAttention's `window_size`.

    >>> print(window(left=1, right=1).draw(4))
    ■■··
    ■■■·
    ·■■■
    ··■■
    """
    advice = ". Use None for no bound"
    left = None if left is None else integer("left", left, 0, INT64_MAX, advice)
    right = None if right is None else integer("right", right, 0, INT64_MAX, advice)
    return Mask(Leaf("window", {"left": left, "right": right}))


def padding(valid: TensorLike | None = None, *, lengths: TensorLike | None = None) -> Mask:
    """`valid[b, k] != 0`, for a tokenizer's `attention_mask`; or `k < lengths[b]`.

    >>> print(padding([0, 1, 1]).draw(2, 3))
    q 1 ·■■  k 0..2
    q 2 ·■■
    """
    if (valid is None) == (lengths is None):
        raise TypeError("padding takes exactly one of valid and lengths")
    if valid is not None:
        return Mask(Leaf("padding", {"valid": operand(roles.VALID, valid)}))
    return Mask(Leaf("padding", {"lengths": operand(roles.LENGTHS, lengths)}))


def documents(
    ids: TensorLike | None = None,
    *,
    position_ids: TensorLike | None = None,
    cu_seqlens: TensorLike | None = None,
) -> Mask:
    """`q` and `k` are in the same document.

    Give `ids`, which may recur; `position_ids`, where a document starts wherever a position is not
    the previous one plus 1; or `cu_seqlens`, the boundaries `[0, ..., total]`.

    >>> print((causal() & documents(position_ids=[0, 1, 0, 1])).draw(4))
    ■···
    ■■··
    ··■·
    ··■■
    """
    if (ids is not None) + (position_ids is not None) + (cu_seqlens is not None) != 1:
        raise TypeError("documents takes exactly one of ids, position_ids and cu_seqlens")
    if ids is not None:
        return Mask(Leaf("documents", {"ids": operand(roles.DOCUMENT_IDS, ids)}))
    if position_ids is not None:
        return Mask(Leaf("documents", {"position_ids": operand(roles.POSITION_IDS, position_ids)}))
    boundaries = operand(roles.CU_SEQLENS, cu_seqlens)
    if boundaries.tensor.shape[0] == 0:
        raise ValueError("cu_seqlens must be [0, ..., total], got no entries")
    return Mask(Leaf("documents", {"cu_seqlens": boundaries}))


def groups(ids: TensorLike) -> Mask:
    """`ids[b, q] == ids[b, k] >= 0`, such as the tokens of one image. Text is -1.

    >>> print((causal() | groups([-1, 0, 0, -1])).draw(4))
    ■···
    ■■■·
    ■■■·
    ■■■■
    """
    return Mask(Leaf("groups", {"ids": operand(roles.GROUP_IDS, ids)}))


def chunked(size: int) -> Mask:
    """`q // size == k // size`.

    >>> print(chunked(2).draw(4))
    ■■··
    ■■··
    ··■■
    ··■■
    """
    return Mask(Leaf("chunked", {"size": integer("size", size, 1, INT64_MAX)}))


def block_causal(size: int) -> Mask:
    """`k // size <= q // size`.

    >>> print(block_causal(2).draw(4))
    ■■··
    ■■··
    ■■■■
    ■■■■
    """
    return Mask(Leaf("block_causal", {"size": integer("size", size, 1, INT64_MAX)}))


def prefix(length: int | TensorLike) -> Mask:
    """`k < length`, for an int or one length for each sample.

    >>> print((causal() | prefix(2)).draw(3))
    ■■·
    ■■·
    ■■■
    """
    if is_array(length):
        return Mask(Leaf("prefix", {"length": operand(roles.LENGTH, length)}))
    return Mask(Leaf("prefix", {"length": integer("length", length, 0, INT64_MAX)}))


def dilated(step: int) -> Mask:
    """`(q - k) % step == 0`.

    >>> print(dilated(2).draw(3))
    ■·■
    ·■·
    ■·■
    """
    return Mask(Leaf("dilated", {"step": integer("step", step, 1, INT64_MAX)}))


def tree(parents: TensorLike, *, start: int = 0) -> Mask:
    """A draft tree. Node `i` is at position `start + i`, and `parents[..., i]` is earlier or -1.

    A node sees every `k < start`, its ancestors and itself. Queries before `start` are causal, and
    tokens after the last node see nothing and are unseen.

    >>> print(tree([-1, 0, 0], start=1).draw(4))
    ■···
    ■■··
    ■■■·
    ■■·■
    """
    arguments = {"parents": operand(roles.PARENTS, parents), "start": integer("start", start, 0, MAX_OFFSET)}
    return Mask(Leaf("tree", arguments))
