"""Views the mock's memory from the CPU."""

import torch
from torch.utils._pytree import tree_map_only

CPU = torch.device("cpu")


def host_view(tensor):
    """The same memory as a CPU tensor, which does not keep it alive."""
    if not tensor.is_cuda:
        return tensor
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        storage = tensor.untyped_storage()
        storage = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), CPU, storage.nbytes())
        view = torch.empty(0, dtype=tensor.dtype, device=CPU)
        view.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
        torch._C._set_neg(view, tensor.is_neg())
        torch._C._set_conj(view, tensor.is_conj())
        return view


def on_host(value):
    """An op's argument, with CPU views for its tensors and the CPU for its device."""
    if isinstance(value, torch.Tensor):
        return host_view(value)
    if isinstance(value, (list, tuple)):
        return type(value)(map(on_host, value))
    return CPU if isinstance(value, torch.device) else value


def empty_on_device(results):
    """New CUDA tensors with the sizes, strides and dtypes of these."""
    return tree_map_only(
        torch.Tensor,
        lambda like: torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device="cuda"),
        results,
    )
