"""Gives ATen's CUDA ops their values.

An op's real CUDA host code runs first. That makes its checks, allocations and launches, and the launches
do nothing. The CPU's kernel then writes the values.
"""

import contextlib
import re
import warnings

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from . import fused_attention, graphs, runtime, state
from .memory import empty_on_device, host_view, on_host

# These launch nothing.
_HOST_ONLY = re.compile(
    r"empty|resize_|set_$|record_stream|is_set_to|_local_scalar_dense|_fused_sdp_choice|_pin_memory|is_pinned"
)
# cuBLAS, cuDNN and NVRTC need a driver, so the host code of these cannot run.
_NEEDS_DRIVER = re.compile(
    r"(add|badd|_grouped_)?b?mm|addmv|v?dot|.*convolution|.*cudnn|_?linalg_(?!vector_norm)|logaddexp|exp2"
)
# These read values from the device before they launch.
_READS_VALUES = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
_INDEXING = ("index", "_index_put_impl_")

_library = torch.library.Library("aten", "IMPL")


def install(torch):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of each kernel that is replaced
        for qualified in torch._C._dispatch_get_all_op_names():
            namespace, name, overload = re.fullmatch(r"(.+)::([^.]+)\.?(.*)", qualified).groups()
            # copy_ launches from a kernel that all devices share.
            launches = qualified == "aten::copy_" or torch._C._dispatch_has_kernel_for_dispatch_key(
                qualified, "CUDA"
            )
            if namespace == "aten" and launches and not _HOST_ONLY.match(name):
                op = getattr(getattr(torch.ops.aten, name), overload or "default")
                if not op.is_view:
                    _library.impl(op, _Kernel(op, name), "CUDA", with_keyset=True)


class _Kernel:
    def __init__(self, op, name):
        self.op, self.name, self.real = op, name, torch.library.get_kernel(op, "CUDA")
        self.parameters = op._schema.arguments
        self.written = [each.name for each in self.parameters if each.alias_info and each.alias_info.is_write]
        # For `2 ** tensor`, the host code makes a kind of tensor that cannot be handed to Python.
        self.needs_driver = _NEEDS_DRIVER.match(name) or op is torch.ops.aten.pow.Scalar
        self.reads_values = _READS_VALUES & set(op.tags)
        self.is_random = torch.Tag.nondeterministic_seeded in op.tags

    def __call__(self, keys, *args, **kwargs):
        if runtime.set_has_stand_in(True):  # another op's host code is calling, and will get its own values
            return self.allocate(keys, args, kwargs)
        try:
            return self.run(keys, args, kwargs)
        finally:
            runtime.set_has_stand_in(False)

    def run(self, keys, args, kwargs):
        seed = _seed_of(kwargs.get("generator")) if self.is_random else None
        result = self.allocate(keys, args, kwargs)
        given = dict(zip((each.name for each in self.parameters), args, strict=False)) | kwargs
        outputs = tree_leaves([given[name] for name in self.written] or result)
        if state.is_dry and any(torch.is_tensor(each) and each.is_floating_point() for each in outputs):
            return result

        def write():
            with _seeded(seed):
                if self.name in fused_attention.OPS:
                    values = fused_attention.run(self.name, _all_on_host(given), on_host(result))
                else:
                    values = self.on_cpu(args, kwargs)
            for output, value in zip(outputs, () if self.written else tree_leaves(values), strict=False):
                if torch.is_tensor(output) and value is not None:
                    host_view(output).copy_(value)

        graphs.launch(write)
        return result

    def allocate(self, keys, args, kwargs):
        """The op's result, without its values. The real host code makes it wherever that can run."""
        if self.syncs(args):
            torch.cuda.current_stream().synchronize()
            return self.like(self.on_cpu, args, kwargs)
        if self.needs_driver:
            if any(torch.is_tensor(each) and each.is_cpu and each.dim() for each in args):
                raise RuntimeError(f"Expected all tensors to be on the same device, in {self.name}")
            # The meta kernel of this one takes fewer dtypes than the real one.
            model = self.on_cpu if self.name == "_grouped_mm" else self.on_meta
            return self.like(fused_attention.SIZES.get(self.name, model), args, kwargs)
        # The real kernel takes no Python number in a tensor's place.
        like = next(filter(torch.is_tensor, args), None)
        args = self.with_tensors(args, lambda number: torch.ones((), dtype=torch.result_type(like, number)))
        return self.real.call_boxed(keys, *args, **kwargs)

    def syncs(self, args):
        if self.name not in _INDEXING:
            return self.reads_values
        is_masked = any(index is not None and index.dtype is torch.bool for index in args[1])
        # With one mask and one number, ATen calls masked_fill_.
        return is_masked and not (self.written and len(args[1]) == 1 and args[2].is_cpu)

    def like(self, model, args, kwargs):
        """A result with the sizes that `model` gives."""
        state.launches += 1
        if not self.written:
            return empty_on_device(model(args, kwargs))
        if self.written[0] not in kwargs:
            return args[0]
        out = kwargs[self.written[0]]
        return out.resize_(model(args, kwargs | {self.written[0]: torch.empty(0, dtype=out.dtype)}).shape)

    def on_meta(self, args, kwargs):
        args, kwargs = tree_map_only(
            torch.Tensor,
            lambda like: torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device="meta"),
            (args, kwargs),
        )
        return self.op(*args, **kwargs)

    def on_cpu(self, args, kwargs):
        if not torch._C._should_allow_numbers_as_tensors(self.name):
            args = self.with_tensors(args, _exact_tensor)
        args, kwargs = on_host(args), _all_on_host(kwargs)
        if "generator" in kwargs:
            kwargs["generator"] = None
        if self.name in ("_softmax", "_log_softmax") and args[2]:  # only CUDA widens as it goes
            args = args[0].float(), args[1], False
        if self.name == "histc":  # only CUDA takes integers
            args = args[0].double(), *args[1:]
        return self.op(*args, **kwargs)

    def with_tensors(self, args, tensor_for):
        with torch._C.DisableTorchFunction():  # whatever the default device
            return tuple(
                tensor_for(given)
                if isinstance(given, (int, float)) and isinstance(parameter.type, torch.TensorType)
                else given
                for given, parameter in zip(args, self.parameters, strict=False)
            )


def _exact_tensor(number):
    return torch.tensor(number, dtype=torch.float64 if isinstance(number, float) else None)


def _all_on_host(named):
    return {name: on_host(value) for name, value in named.items()}


def _seed_of(generator):
    """A number for the state of a CUDA generator, which the op's host code is about to advance."""
    generator = generator or torch.cuda.default_generators[0]
    return hash((generator.initial_seed(), generator.get_offset()))


@contextlib.contextmanager
def _seeded(seed):
    if seed is None:
        yield
        return
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield
