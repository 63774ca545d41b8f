"""Inputs and probes for the tests of attention on a GPU."""

import contextlib
from unittest import mock

import mock_gpu
import torch
from attention_cases import assert_same_with_gradients, reference

import pymask as pm
from pymask._attention import dispatcher

MASKS = {
    "band": lambda places: pm.sliding_window(70),
    "documents": lambda places: pm.causal() & pm.documents(position_ids=places % 130),
    "ids": lambda places: pm.documents(places // 130),
    "padded": lambda places: pm.sliding_window(70, sinks=4) & pm.padding(places > 29),
}


def places(length):
    return torch.arange(length, device="cuda")


def inputs(
    rows, keys=None, *, batch=1, heads=(4, 2), size=32, dtype=torch.float16, grad=False, new=torch.randn
):
    shapes = [(heads[0], rows), *[(heads[1], keys or rows)] * 2]
    return [new(batch, *shape, size, dtype=dtype, device="cuda", requires_grad=grad) for shape in shapes]


def assert_right(actual, tensors, mask, tolerance=2e-2, **options):
    seen = mask.to_dense(tensors[0].shape[2], tensors[1].shape[2], device="cuda")
    assert_same_with_gradients(actual, reference(*tensors, seen, **options), tensors, tolerance)


def attend(*arguments, **options):
    return pm.attention(*arguments, enable_gqa=True, **options)


@contextlib.contextmanager
def recorded_methods():
    """The methods that were tried, in order."""
    methods = []

    def run(self, method, *arguments, real=dispatcher.Dispatcher._run):
        methods.append(method)
        return real(self, method, *arguments)

    with mock.patch.object(dispatcher.Dispatcher, "_run", run):
        yield methods


def extra_bytes(work):
    """How far memory rises, in a dry run on the mock."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with mock_gpu.dry_run():
        work()
    return torch.cuda.max_memory_allocated() - before
