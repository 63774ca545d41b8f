"""A caching allocator for large CPU outputs. Faulting new pages in takes far longer than writing a mask.

It holds on to the storages of recent outputs, and reuses one that nothing else holds. They are torch's own,
since a storage over any other memory cannot be resized. And the size must match, since safetensors refuses a
tensor that does not cover its storage.
"""

import contextlib
import math
import os
import sys

import torch
from torch import Tensor

from .._compat import storage_use_count
from .._core.geometry import CPU

_MIB = 2**20
_MIN_BYTES = 4 * _MIB  # malloc reuses smaller blocks well enough
_DEFAULT_LIMIT_MIB = 512


class _Block:
    """A storage, and the references to it when only this object held it."""

    def __init__(self, size: int) -> None:
        self.storage, self.size = torch.UntypedStorage(size, device=CPU), size
        self._own_references = self._references()

    def _references(self) -> tuple[int, int]:
        assert storage_use_count is not None
        return storage_use_count(self.storage), sys.getrefcount(self.storage)

    def has_no_other_owner(self) -> bool:
        return self._references() == self._own_references

    def is_reusable(self) -> bool:
        # Sharing, resizing and NumPy each leave a storage that a new output must not get.
        return (
            self.has_no_other_owner()
            and not self.storage.is_shared()
            and self.storage.nbytes() == self.size
            and self.storage.resizable()
        )


# The oldest comes first. A lock would not survive a fork, so a thread claims a block by removing it.
_blocks: list[_Block] = []


def empty(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """`torch.empty`, for eager code. A large CPU tensor gets the memory of an earlier one, if any is free."""
    size = math.prod(shape) * dtype.itemsize
    if size < _MIN_BYTES or device != CPU or storage_use_count is None:
        return torch.empty(*shape, dtype=dtype, device=device)
    limit = _limit()
    block = _claim(size if size <= limit else None)
    if size > limit:
        return torch.empty(*shape, dtype=dtype, device=device)
    block = block or _Block(size)
    tensor = torch.empty(0, dtype=dtype, device=CPU).set_(block.storage).resize_(shape)
    _blocks.append(block)
    while sum(each.size for each in _blocks.copy()) > limit:
        del _blocks[:1]
    return tensor


def _limit() -> int:
    """The most bytes that may be held."""
    setting = os.environ.get("PYMASK_CPU_CACHE_MIB") or str(_DEFAULT_LIMIT_MIB)
    if not setting.isdecimal():
        raise ValueError(f"PYMASK_CPU_CACHE_MIB must be a whole number of MiB, got {setting!r}")
    return int(setting) * _MIB


def _claim(size: int | None) -> _Block | None:
    """Takes a free block of that size. If there is none it frees the others, so memory never piles up."""
    for block in _blocks.copy():
        if block.size == size and block.is_reusable() and _remove(block) and block.is_reusable():
            return block  # the second look shows that no other thread has used it meanwhile
    for block in _blocks.copy():
        if block.has_no_other_owner():
            _remove(block)
    return None


def _remove(block: _Block) -> bool:
    with contextlib.suppress(ValueError):
        _blocks.remove(block)
        return True
    return False
