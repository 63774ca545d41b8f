"""FlexAttention's `create_block_mask` and `create_mask`, without compiling or visiting every cell.

Change only the import. Signatures, defaults and results are those of the installed torch.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import pymask

from ._backends.binding import GeometryArgs, bind
from ._core.checks import block_sizes, length
from ._core.optional import flex_attention
from ._outputs.block_mask import to_block_mask
from ._outputs.scripts import load_mask_mod
from ._patterns.functions.evaluation import with_both_branches

__all__ = ["create_block_mask", "create_mask", "load_mask_mod"]

# Pickles record this module, which leaves the private ones free to move.
load_mask_mod.__module__ = __name__


def create_block_mask(
    mask_mod: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor],
    B: int | None,
    H: int | None,
    Q_LEN: int,
    KV_LEN: int,
    device: torch.device | str | int | None = None,
    BLOCK_SIZE: int | tuple[int, int] = 128,
    _compile: bool = False,
    separate_full_blocks: bool = True,
    compute_dq_write_order: bool = False,
    dq_kv_order: bool = True,
) -> "flex_attention.BlockMask":
    """torch's `create_block_mask`, at a cost for each block rather than for each cell.

    Args:
        mask_mod: `mask_mod(b, h, q, k)` says whether the key is seen.
        B, H: The numbers of samples and heads. As in torch, None means that the function sees index 0.
        Q_LEN, KV_LEN: The numbers of queries and keys. Both count from 0.
        device: Where the mask is built. It defaults to the accelerator, if there is one.
        BLOCK_SIZE: The rows and columns of a block, as one int or a pair.
        _compile: It is accepted, and has nothing to do.
        separate_full_blocks, compute_dq_write_order, dq_kv_order: As in torch. Anything but the default needs
            a torch that has the option.

    Returns:
        A BlockMask equal to torch's in every tensor, whose `mask_mod` is the caller's own function.

    Raises:
        TypeError, ValueError: An argument is wrong. An error in the function is passed on as it is.
    """
    mask = _mask(mask_mod, B, H)
    tile = block_sizes("block_size", BLOCK_SIZE)
    request = bind(mask._formula, GeometryArgs(Q_LEN, KV_LEN, q_offset=0, device=_device(device)), tile=tile)
    options = {
        "separate_full_blocks": separate_full_blocks,
        "compute_dq_write_order": compute_dq_write_order,
        "dq_kv_order": dq_kv_order,
    }
    return to_block_mask(request, tile, options, mask_mod)


def create_mask(
    mod_fn: Callable[..., Tensor],
    B: int | None,
    H: int | None,
    Q_LEN: int,
    KV_LEN: int,
    device: torch.device | str | int | None = None,
) -> Tensor:
    """torch's `create_mask`, written by the native kernels.

    Args:
        mod_fn: A `mask_mod`. A `score_mod` is left to torch.
        B, H: The numbers of samples and heads. As in torch, None means that the function sees index 0.
        Q_LEN, KV_LEN: The numbers of queries and keys. Both count from 0.
        device: Where the mask is built. It defaults to the accelerator, if there is one.

    Returns:
        A bool `[B, H, Q_LEN, KV_LEN]`, where True attends. As in torch, it is expanded along each axis
        that the function does not use.

    Raises:
        TypeError, ValueError: An argument is wrong. An error in the function is passed on as it is.
    """
    from torch.nn.attention.flex_attention import create_mask as torch_create_mask

    device = _device(device)
    try:
        _mask(mod_fn, B, H)  # it checks the arguments
        sizes = 1 if B is None else B, 1 if H is None else H, length("q_len", Q_LEN), length("kv_len", KV_LEN)
        stored = list(sizes)
        if all(size > 0 for size in sizes):
            # torch stores an axis once if the function does not vary along it, which a corner shows.
            corner = torch_create_mask(with_both_branches(mod_fn), *[min(size, 2) for size in sizes], device)  # type: ignore[call-arg]
            stored = [size if corner.stride(dim) else 1 for dim, size in enumerate(sizes)]
        batch, heads, rows, columns = stored
        return _mask(mod_fn, batch, heads).to_dense(rows, columns, q_offset=0, device=device).expand(sizes)
    except TypeError:  # torch takes functions that give no bool, and raises any real fault itself
        return torch_create_mask(mod_fn, B, H, Q_LEN, KV_LEN, device)


def _mask(function: Callable[..., Tensor], batch: int | None, heads: int | None) -> "pymask.Mask":
    return pymask.from_mask_mod(
        function, batch_size=1 if batch is None else batch, num_heads=1 if heads is None else heads
    )


def _device(device: Any) -> Any:
    return (torch.accelerator.current_accelerator() or "cpu") if device is None else device
