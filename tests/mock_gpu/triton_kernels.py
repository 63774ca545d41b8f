"""Compiles Inductor's flex kernels for the mock's GPU, and reads off what they need."""

import contextlib
import re
import subprocess
import tempfile
from typing import NamedTuple
from unittest import mock

import triton
from triton._C.libtriton import ir, nvidia, passes
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia import compiler

from . import CAPABILITY

TARGET = GPUTarget("cuda", CAPABILITY, 32)


class Usage(NamedTuple):
    kernel: str  # "forward", "backward" or "decoding"
    shared_bytes: int  # for each block
    spilled_bytes: int | None  # for each thread. Only machine code can tell


class _Recording(NamedTuple):
    usages: list[Usage]
    spills_of: tuple[str, ...]


_recordings = []


@contextlib.contextmanager
def recorded(spills_of=()):
    """Gives the Usage of each kernel that the block compiles. Those in `spills_of` get machine code."""
    from torch._inductor.utils import fresh_cache

    _recordings.append(_Recording([], spills_of))
    try:
        with fresh_cache():  # or a kernel that was loaded before would not be seen
            yield _recordings[-1].usages
    finally:
        _recordings.pop()


def measure(kernel):
    """The Usage of one of Inductor's templates."""
    name = (
        "backward" if "arg_DQ" in kernel.fn.src else "decoding" if "SPLIT_KV" in kernel.fn.src else "forward"
    )
    if any(name in recording.spills_of for recording in _recordings):
        binary = _compile(kernel)
        usage = Usage(name, binary.metadata.shared, _stack_bytes(binary.asm["cubin"]))
    else:
        usage = Usage(name, _shared_bytes(kernel), None)
    for recording in _recordings:
        recording.usages.append(usage)
    return usage


def _compile(kernel):
    (config,) = kernel.configs
    meta = kernel._create_compile_meta(config)
    source = triton.compiler.ASTSource(kernel.fn, meta["signature"], meta["constants"], meta["configs"][0])
    return triton.compile(source, TARGET, kernel._create_compile_options(config, meta))


class _LaidOut(Exception):
    """Stops Triton once it has laid out shared memory, since LLVM and ptxas take most of its time."""


def _shared_bytes(kernel):
    def lay_out(backend, module, metadata, options, capability):
        manager = ir.pass_manager(module.context)
        passes.ttgpuir.add_combine_tensor_select_and_if(manager)
        passes.ttgpuir.add_allocate_warp_groups(manager)
        passes.convert.add_scf_to_cf(manager)
        version = compiler.get_ptx_version_from_options(options, capability)
        nvidia.passes.ttgpuir.add_allocate_shared_memory_nv(manager, capability, version)
        manager.run(module, "lay_out")
        raise _LaidOut(module.get_int_attr("ttg.shared"))

    try:
        with mock.patch.object(triton.backends.backends["nvidia"].compiler, "make_llir", lay_out):
            return _compile(kernel).metadata.shared  # from Triton's cache
    except _LaidOut as stop:
        return stop.args[0]


def _stack_bytes(cubin):
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True
        )
    return int(re.search(r"STACK:(\d+)", usage)[1])
