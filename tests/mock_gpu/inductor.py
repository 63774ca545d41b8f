"""Inductor on the mock. It lowers each graph and writes its real Triton kernels, with the real errors.

Triton compiles the flex kernels for the mock's GPU. They cannot run, so ATen gives the graph's values,
unless Triton's interpreter was asked for.
"""

import copy
import functools

import torch
import triton
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.triton_heuristics import CachingAutotuner

from . import INTERPRETS, MAX_GRID_YZ, flex, graphs, state, triton_kernels
from .memory import on_host


def install(compile_fx):
    triton.runtime.driver.set_active(_Driver())
    triton_helpers.set_driver_to_gpu = lambda: None
    CachingAutotuner.run = functools.partialmethod(_launch, CachingAutotuner.run)
    if INTERPRETS:
        from . import interpreter

        interpreter.install()
        CachingAutotuner.precompile = lambda *args, **kwargs: None
    else:
        flex.install()
        CachingAutotuner.precompile = _precompile
        compile_fx._compile_fx_inner = functools.partial(_compile, compile_fx._compile_fx_inner)


class _Driver:
    def get_current_target(self):
        return triton_kernels.TARGET


def _compile(real, graph, *args, **kwargs):
    unchanged = copy.deepcopy(graph)
    compiled = real(graph, *args, **kwargs | {"cudagraphs": torch._inductor.utils.BoxedBool(False)})
    wrapper = getattr(compiled, "current_callable", None)

    def call(inputs):
        if state.is_dry:
            return wrapper(inputs)
        given = list(inputs)
        inputs.clear()
        with torch.no_grad():
            return unchanged(*given)

    if wrapper is not None and "cuda" in compiled.device_types:
        compiled.current_callable = call
    return compiled


def _precompile(kernel, *args, **kwargs):
    """Refuses a flex kernel that the GPU could not load. Pointwise kernels and reductions always fit."""
    if "_tem_" in kernel.inductor_meta["kernel_name"]:
        needed = triton_kernels.measure(kernel).shared_bytes
        if needed > state.shared_bytes:
            raise RuntimeError(
                f"No valid triton configs: {needed} bytes of shared memory, over {state.shared_bytes}"
            )


def _launch(kernel, real, *args, **kwargs):
    state.launches += 1
    config = kernel.configs[0]
    if max(kernel._interpret_args_grid(args, config)[1][1:]) > MAX_GRID_YZ:
        raise RuntimeError("Triton Error [CUDA]: invalid argument")
    if INTERPRETS:
        if "XBLOCK" in config.kwargs and "YBLOCK" not in config.kwargs:
            config.kwargs["XBLOCK"] = 512  # fewer programs to interpret
        graphs.launch(lambda: real(kernel, *on_host(args), **kwargs))
