"""Registers the kernels as torch.ops.pymask.*. Each fills outputs that its caller allocated."""

import functools
import math
import struct
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._core.checks import FLOATS, fill_value
from . import extension

_library = torch.library.Library("pymask", "DEF")


@functools.lru_cache(maxsize=64)
def _cell_bits(hidden: float, sign: float, dtype: torch.dtype) -> int:
    """The bits of a hidden cell. Without `sign`, the cache would take -0.0 for 0.0."""
    if dtype not in FLOATS:
        return 0
    value = fill_value(hidden, dtype)
    if dtype is torch.float64:
        return int.from_bytes(struct.pack("<d", value), "little")
    single = struct.pack("<f", value)
    if dtype is torch.float16:
        return int.from_bytes(struct.pack("<e", *struct.unpack("<f", single)), "little")
    bits = int.from_bytes(single, "little")
    # bfloat16 is the upper half, rounded to even.
    return bits if dtype is torch.float32 else (bits + 0x7FFF + (bits >> 16 & 1)) >> 16


def dense_kernel(
    out: Tensor,
    tensors: list[Tensor],
    code: list[int],
    geometry: list[int],
    row_places: Tensor | None,
    column_places: Tensor | None,
    hidden: float,
    unmask_empty_rows: bool,
    is_new: bool,
) -> None:
    """The dense op without torch's dispatcher, which costs as much as a whole decode step."""
    bits = _cell_bits(hidden, math.copysign(1, hidden), out.dtype)
    extension.kernels.dense(
        out, tensors, code, geometry, row_places, column_places, bits, unmask_empty_rows, is_new
    )


def _register(name: str, outputs: list[str], inputs: str, kernel: Callable[..., None] | None = None) -> Any:
    written = ", ".join(f"Tensor({alias}!) {output}" for alias, output in zip("abcd", outputs, strict=False))
    _library.define(f"{name}({written}, {inputs}) -> ()", tags=(torch.Tag.pt2_compliant_tag,))

    def run(*arguments: Any) -> None:
        if extension.import_problem:
            raise RuntimeError(f"pymask::{name} cannot run: {extension.import_problem}")
        (kernel or getattr(extension.kernels, name))(*arguments)
        # Autograd must notice if it had saved what was just overwritten.
        torch.autograd.graph.increment_version(arguments[: len(outputs)])

    _library.impl(name, run, "CPU")
    _library.impl(name, run, "CUDA")
    torch.library.register_fake(f"pymask::{name}", lambda *arguments: None, lib=_library)
    return getattr(torch.ops.pymask, name).default


# Sizes are SymInt: an int would recompile for every length.
PROGRAM_SCHEMA = (
    "Tensor[] tensors, SymInt[] code, SymInt[] geometry, Tensor? row_places, Tensor? column_places"
)
dense = _register(
    "dense", ["out"], f"{PROGRAM_SCHEMA}, float hidden, bool unmask_empty_rows, bool is_new", dense_kernel
)
tile_states = _register(
    "tile_states",
    ["out"],
    f"{PROGRAM_SCHEMA}, SymInt q_len, SymInt kv_len, SymInt tile_rows, SymInt tile_columns",
)
row_runs = _register("row_runs", ["keys", "runs", "starts", "ends"], f"{PROGRAM_SCHEMA}, SymInt kv_len")
kv_ranges = _register(
    "kv_ranges", ["out"], f"{PROGRAM_SCHEMA}, SymInt q_len, SymInt kv_len, int q_block_size, int min_gap"
)
row_clusters = _register(
    "row_clusters", ["out"], f"{PROGRAM_SCHEMA}, SymInt q_len, SymInt kv_len, int[] limits"
)
block_lists = _register(
    "block_lists",
    ["partial_counts", "partial_indices", "full_counts", "full_indices"],
    "Tensor states, bool last_line_is_ragged, bool last_tile_is_ragged",
)
tree_ranks = _register("tree_ranks", ["out"], "Tensor parents")
first_indices = _register("first_indices", ["out"], "Tensor ids")
run_starts = _register("run_starts", ["out"], "Tensor position_ids")

# A copy that Inductor cannot see through. It would otherwise try to compute a table inside a flex kernel.
_library.define("realize(Tensor table) -> Tensor", tags=(torch.Tag.pt2_compliant_tag,))
_library.impl(
    "realize", lambda table: table.clone(memory_format=torch.contiguous_format), "CompositeExplicitAutograd"
)
torch.library.register_autograd("pymask::realize", lambda context, gradient: gradient, lib=_library)
realize = torch.ops.pymask.realize.default
