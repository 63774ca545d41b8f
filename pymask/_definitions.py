"""What each pattern means, in plain torch. The fallback and FlexAttention's mask_mod both run this.

It is written from the definitions and shares nothing with the lowering, so that the two can be
tested against each other. A pattern first works out what it needs for each query and each key, in
time linear in the length. It returns a rule that only compares those.
"""

from collections.abc import Callable
from typing import Protocol, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from ._checks import INT64_MAX
from ._formula import Formula, Leaf, Not
from ._operands import ORIGINS, Operand
from ._request import Request
from ._tracing import surely


class Cells(Protocol):
    """Some cells of a mask. Each method picks their entries from a `[1 or B, N]` tensor."""

    def query(self, values: Tensor) -> Tensor: ...
    def key(self, values: Tensor) -> Tensor: ...
    def lookup(self, values: Tensor, index: Tensor) -> Tensor: ...


Rule: TypeAlias = Callable[[Cells], Tensor]


def positions(request: Request) -> tuple[Tensor, Tensor]:
    """New tensors of the queries' and the keys' positions."""

    def counted(count: int, offset: int, shift: Operand | None) -> Tensor:
        places = torch.arange(count, device=request.device)[None] + offset
        return places if shift is None else places + _column(shift)

    keys = counted(request.kv_len, request.kv_offset, request.kv_shift)
    if request.q_indices is None:
        return counted(request.q_len, request.q_offset, request.q_shift), keys
    return _rows(request.q_indices.tensor).to(
        torch.int64, memory_format=torch.contiguous_format, copy=True
    ), keys


def rule_for(formula: Formula, q: Tensor, k: Tensor) -> Rule:
    if isinstance(formula, Leaf):
        return _leaf_rule(formula, q, k)
    if isinstance(formula, Not):
        inner = rule_for(formula.inner, q, k)
        return lambda cells: ~inner(cells)
    left, right = rule_for(formula.left, q, k), rule_for(formula.right, q, k)
    if formula.is_and:
        return lambda cells: left(cells) & right(cells)
    return lambda cells: left(cells) | right(cells)


def document_ids(position_ids: Tensor) -> Tensor:
    """Numbers the runs in which each position is the previous one plus 1."""
    current = position_ids.long()
    previous = torch.cat([current[..., :1], current], dim=-1)[..., :-1]
    return ((current - previous != 1) | (current < previous)).cumsum(-1)


def segment_ids(cu_seqlens: Tensor, places: Tensor) -> tuple[Tensor, Tensor]:
    """The document at each place, and whether there is one."""
    boundaries = cu_seqlens.long().contiguous()
    if torch.compiler.is_compiling():  # ONNX has no searchsorted
        passed = (places[..., None] >= boundaries).sum(-1)
    else:
        passed = torch.searchsorted(boundaries, places, right=True)
    return passed, (passed > 0) & (passed < boundaries.shape[0])


def _rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.dim() == 2 else tensor[None]


def _column(per_sample: Operand) -> Tensor:
    return per_sample.tensor.long().reshape(-1, 1)


def _read(table: Tensor, places: Tensor) -> tuple[Tensor, Tensor]:
    """`table[b, places]`, and whether each place is in the table."""
    count = table.shape[-1]
    inside = (places >= 0) & (places < count)
    padded = F.pad(_rows(table).long(), (0, 1))
    samples = torch.arange(padded.shape[0], device=padded.device)[:, None]
    return padded[samples, torch.where(inside, places, count)], inside


def _leaf_rule(leaf: Leaf, q: Tensor, k: Tensor) -> Rule:
    define = _DEFINITIONS[leaf.kind]
    if leaf.at is None:
        return define(q, k, **leaf.arguments)
    if leaf.at.role is ORIGINS:
        return define(q - _column(leaf.at), k - _column(leaf.at), **leaf.arguments)
    (q, q_inside), (k, k_inside) = _read(leaf.at.tensor, q), _read(leaf.at.tensor, k)
    rule = define(q, k, **leaf.arguments)
    if leaf.kind == "prefix":  # it reads no query
        return lambda cells: rule(cells) & cells.key(k_inside)
    return lambda cells: rule(cells) & cells.key(k_inside) & cells.query(q_inside)


def _keys_where(seen: Tensor) -> Rule:
    return lambda cells: cells.key(seen)


def _equal(of_query: Tensor, of_key: Tensor) -> Rule:
    return lambda cells: cells.query(of_query) == cells.key(of_key)


def _equal_where(query: tuple[Tensor, Tensor], key: tuple[Tensor, Tensor]) -> Rule:
    (of_query, query_counts), (of_key, key_counts) = query, key
    return lambda cells: (
        (cells.query(of_query) == cells.key(of_key)) & cells.query(query_counts) & cells.key(key_counts)
    )


def _full(q: Tensor, k: Tensor) -> Rule:
    return _keys_where(torch.ones_like(k, dtype=torch.bool))


def _causal(q: Tensor, k: Tensor) -> Rule:
    return lambda cells: cells.key(k) <= cells.query(q)


def _earlier_by(q: Tensor, distance: int) -> Tensor:
    """`q - distance`, stopping at the least int64."""
    room = torch.where(q < 0, q, -1) + INT64_MAX + 1
    return q - torch.where(room < distance, room, distance)


def _sliding_window(q: Tensor, k: Tensor, size: int, sinks: int) -> Rule:
    first = _earlier_by(q, size - 1)
    is_sink = k < sinks
    return lambda cells: (
        (cells.key(k) <= cells.query(q)) & ((cells.key(k) >= cells.query(first)) | cells.key(is_sink))
    )


def _window(q: Tensor, k: Tensor, left: int | None, right: int | None) -> Rule:
    first = torch.full_like(q, -INT64_MAX - 1) if left is None else _earlier_by(q, left)
    # -1 - x mirrors int64 onto itself.
    last = torch.full_like(q, INT64_MAX) if right is None else -1 - _earlier_by(-1 - q, right)
    return lambda cells: (cells.query(first) <= cells.key(k)) & (cells.key(k) <= cells.query(last))


def _padding(q: Tensor, k: Tensor, valid: Operand | None = None, lengths: Operand | None = None) -> Rule:
    if valid is None:
        assert lengths is not None
        return _prefix(q, k, lengths)
    return _keys_where(_read(valid.tensor != 0, k)[0] != 0)


def _documents(
    q: Tensor,
    k: Tensor,
    ids: Operand | None = None,
    position_ids: Operand | None = None,
    cu_seqlens: Operand | None = None,
) -> Rule:
    if cu_seqlens is not None:
        return _equal_where(segment_ids(cu_seqlens.tensor, q), segment_ids(cu_seqlens.tensor, k))
    if ids is not None:
        table = ids.tensor
    else:
        assert position_ids is not None
        table = document_ids(position_ids.tensor)
    return _equal_where(_read(table, q), _read(table, k))


def _groups(q: Tensor, k: Tensor, ids: Operand) -> Rule:
    group, inside = _read(ids.tensor, q)
    return _equal_where((group, inside & (group >= 0)), _read(ids.tensor, k))


def _chunked(q: Tensor, k: Tensor, size: int) -> Rule:
    return _equal(q // size, k // size)


def _block_causal(q: Tensor, k: Tensor, size: int) -> Rule:
    return _causal(q // size, k // size)


def _prefix(q: Tensor, k: Tensor, length: int | Operand) -> Rule:
    return _keys_where(k < (_column(length) if isinstance(length, Operand) else length))


def _dilated(q: Tensor, k: Tensor, step: int) -> Rule:
    return _equal(q % step, k % step)


def _from_zero(q: Tensor, k: Tensor) -> Rule:
    """`q >= 0`. It is private, and always `.at` a table: transformers' bidirectional mask, packed."""
    counts = q >= 0
    return lambda cells: cells.query(counts)


def _tree(q: Tensor, k: Tensor, parents: Operand, start: int) -> Rule:
    """A key is an ancestor if climbing from the query to the key's depth arrives at it."""
    given = _rows(parents.tensor).long()
    count = given.shape[-1]
    nodes = torch.arange(count + 1, device=given.device).expand(given.shape[0], -1)
    # Node `count` stands above every root, and is its own parent.
    above = F.pad(given, (0, 1), value=-1)
    above = torch.where((above >= 0) & (above < nodes), above, count)
    depth = (nodes < count).long()
    jumps = []  # jumps[i] holds every node, then each one's ancestor 2**i levels up
    for level in range(31):
        if surely(count <= 2**level):
            break
        jumps.append(torch.stack([nodes, above], dim=-1).flatten(1))
        depth, above = depth + depth.gather(1, above), above.gather(1, above)

    def node_and_depth(places: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        in_tree = (places >= start) & (places < start + count)
        node = torch.where(in_tree, places, start) - start
        return node, _read(depth, node)[0], in_tree

    (q_node, q_depth, q_in_tree), (k_node, k_depth, k_in_tree) = node_and_depth(q), node_and_depth(k)
    q_exists, k_is_context = q < start + count, k < start

    def rule(cells: Cells) -> Tensor:
        climb = cells.query(q_depth) - cells.key(k_depth)
        node = cells.query(q_node)
        for level, jump in enumerate(jumps):
            node = cells.lookup(jump, 2 * node + climb // 2**level % 2)
        is_ancestor = (
            cells.query(q_in_tree) & cells.key(k_in_tree) & (climb >= 0) & (node == cells.key(k_node))
        )
        return is_ancestor | (
            cells.query(q_exists) & cells.key(k_is_context) & (cells.key(k) <= cells.query(q))
        )

    return rule


_DEFINITIONS: dict[str, Callable[..., Rule]] = {
    "full": _full,
    "causal": _causal,
    "sliding_window": _sliding_window,
    "window": _window,
    "padding": _padding,
    "documents": _documents,
    "groups": _groups,
    "chunked": _chunked,
    "block_causal": _block_causal,
    "prefix": _prefix,
    "dilated": _dilated,
    "tree": _tree,
    "from_zero": _from_zero,
}
