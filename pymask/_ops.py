"""Registers the kernels as torch.ops.pymask.*. Each op fills outputs that its caller allocated."""

import struct
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import _backend
from ._checks import FLOATS, hidden_value

_library = torch.library.Library("pymask", "DEF")


def cell_bits(value: float, dtype: torch.dtype) -> int:
    if dtype is torch.float64:
        return int.from_bytes(struct.pack("<d", value), "little")
    single = struct.pack("<f", value)
    if dtype is torch.float16:
        return int.from_bytes(struct.pack("<e", *struct.unpack("<f", single)), "little")
    bits = int.from_bytes(single, "little")
    # bfloat16 is the upper half, rounded to even.
    return bits if dtype is torch.float32 else (bits + 0x7FFF + (bits >> 16 & 1)) >> 16


def dense_kernel(out: Tensor, tensors: list[Tensor], code: list[int], hidden: float, unmask: bool) -> None:
    """The dense op without the dispatcher, which costs as much as a whole decode step."""
    dtype = out.dtype
    bits = cell_bits(hidden_value(hidden, dtype), dtype) if dtype in FLOATS else 0
    _backend.extension.dense(out, tensors, code, bits, unmask)


def _register(name: str, outputs: list[str], inputs: str, kernel: Callable[..., None] | None = None) -> Any:
    written = ", ".join(f"Tensor({alias}!) {output}" for alias, output in zip("abcd", outputs, strict=False))
    _library.define(f"{name}({written}, {inputs}) -> ()", tags=(torch.Tag.pt2_compliant_tag,))

    def run(*arguments: Any) -> None:
        if _backend.import_problem:
            raise RuntimeError(f"pymask::{name} cannot run: {_backend.import_problem}")
        (kernel or getattr(_backend.extension, name))(*arguments)
        # Autograd must notice if it had saved what was just overwritten.
        torch.autograd.graph.increment_version(arguments[: len(outputs)])

    _library.impl(name, run, "CPU")
    _library.impl(name, run, "CUDA")
    torch.library.register_fake(f"pymask::{name}", lambda *arguments: None, lib=_library)
    return getattr(torch.ops.pymask, name).default


# Sizes are SymInt: an int would recompile for every length.
dense = _register(
    "dense", ["out"], "Tensor[] tensors, SymInt[] code, float hidden, bool unmask", dense_kernel
)
tile_states = _register(
    "tile_states",
    ["out"],
    "Tensor[] tensors, SymInt[] code, SymInt q_len, SymInt kv_len, SymInt tile_rows, SymInt tile_columns",
)
block_lists = _register(
    "block_lists", ["mixed_counts", "mixed_indices", "full_counts", "full_indices"], "Tensor states"
)
tree_ranks = _register("tree_ranks", ["out"], "Tensor parents")
