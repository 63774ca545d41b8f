"""The values of FlexAttention on the mock: torch's dense definition, made to obey a BlockMask's lists.

The real kernels read only the listed blocks, and call the mask_mod only in the partial ones.
"""

import torch
from torch._higher_order_ops.flex_attention import (
    flex_attention,
    flex_attention_backward,
    sdpa_dense,
    sdpa_dense_backward,
)
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from . import MAX_GRID_YZ, graphs, state
from .memory import empty_on_device, host_view, on_host


def install():
    @flex_attention.py_impl(torch._C.DispatchKey.CUDA)
    def forward(*arguments):
        return _on_cpu(_forward, arguments)

    @flex_attention_backward.py_impl(torch._C.DispatchKey.CUDA)
    def backward(*arguments):
        return _on_cpu(_backward, arguments)


def _forward(query, key, value, score_mod, block_mask, *rest):
    partial, full = (_listed(*block_mask[at : at + 2]) for at in (2, 4))
    return sdpa_dense(query, key, value, score_mod, _obeying(block_mask, partial, full), *rest)


def _backward(*arguments):
    """The gradients of keys and values come from the lists of each block of keys."""
    joint_graph, block_mask, captured = arguments[8], arguments[9], arguments[12]
    # The definition asks the tensors, which have lost their flags, what the lowering reads off the graph.
    for tensor, gradient in zip(captured, joint_graph.graph.output_node().args[0][5:], strict=True):
        if gradient is not None:
            tensor.requires_grad_()
    partial, full = (_listed(*block_mask[at : at + 2]).mT for at in (6, 8))
    return sdpa_dense_backward(*arguments[:9], _obeying(block_mask, partial, full), *arguments[10:])


class _OnHost(TorchFunctionMode):
    """A traced score_mod or mask_mod may name its device."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        return function(*args, **{name: on_host(value) for name, value in (kwargs or {}).items()})


def _on_cpu(definition, arguments):
    if max(arguments[0].shape[:2]) > MAX_GRID_YZ:
        raise RuntimeError("Triton Error [CUDA]: invalid argument")
    state.launches += 1
    results = []

    def write():
        viewed = tree_map_only(torch.Tensor, host_view, arguments)
        with _OnHost(), torch.no_grad():
            values = definition(*viewed)
        if not results:
            results.append(empty_on_device(values))
        for result, value in zip(tree_leaves(results[0]), tree_leaves(values), strict=True):
            if value is not None:
                host_view(result).copy_(value)

    graphs.launch(write)
    return results[0]


def _listed(counts, indices):
    """Whether each block is in its line's list."""
    if counts is None:
        return torch.zeros(1, 1, 1, 1, dtype=torch.bool)
    is_used = torch.arange(indices.shape[3]) < counts[..., None]
    return torch.zeros_like(indices).scatter_add(3, indices.long() * is_used, is_used.int()) > 0


def _obeying(block_mask, partial, full):
    *tables, rows, columns, mask_mod = block_mask

    def obeying(sample, head, row, column, *captured):
        block = sample, head, row // rows, column // columns
        is_partial, is_full = (
            blocks[tuple(index % size for index, size in zip(block, blocks.shape, strict=True))]
            for blocks in (partial, full)
        )
        return is_full | (is_partial & mask_mod(sample, head, row, column, *captured))

    return *tables, rows, columns, obeying
