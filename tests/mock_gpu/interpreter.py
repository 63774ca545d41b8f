"""Fills the gaps that keep Triton's interpreter from running Inductor's kernels."""

import functools

import numpy as np
import triton.language as tl
from triton.language.extra import libdevice
from triton.language.extra.cuda import libdevice as cuda_libdevice
from triton.runtime import interpreter

_FUNCTIONS = ("tanh", "exp", "exp2", "log", "log2", "log1p", "isinf", "isnan")


def install():
    np.seterr(all="ignore")  # kernels compute with -inf on purpose
    for name in _FUNCTIONS:
        for library in (libdevice, cuda_libdevice):
            setattr(library, name, functools.partial(_elementwise, getattr(np, name)))
    interpreter._patch_lang_tensor = functools.partial(_patch_tensor, interpreter._patch_lang_tensor)
    interpreter._patch_lang = functools.partial(_patch_once, interpreter._patch_lang, set())


def _elementwise(function, tensor):
    values = function(tensor.handle.data)
    dtype = tl.int1 if values.dtype == bool else tensor.dtype
    kind = tl.block_type(dtype, tensor.shape) if tensor.shape else dtype
    return tl.tensor(interpreter.TensorHandle(values, dtype), kind)


def _patch_tensor(real, tensor, scope):
    """A scalar is an array of one entry there, which NumPy 2.4 no longer takes for an int."""
    real(tensor, scope)
    tensor.__index__ = lambda self: int(self.handle.data.item())


def _patch_once(real, patched, function):
    """Triton would patch its whole language again at each nested call."""
    if id(function.__globals__) not in patched:
        patched.add(id(function.__globals__))
        real(function)
    return interpreter._LangPatchScope()
