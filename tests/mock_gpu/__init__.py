"""A mock "cuda" device for a CUDA build of torch. docs/building.md says what it can and cannot show.

`python tests/mock_gpu COMMAND` runs a command on it, with every Python process that the command starts.
This module does not import torch, since the runtime has to be loaded first.
"""

import collections
import contextlib
import ctypes
import importlib
import os

# The shared memory that one block may use, by compute capability.
SHARED_BYTES = {80: 166912, 86: 101376, 90: 232448, 100: 232448}
MAX_GRID_YZ = 65535

IS_ACTIVE = "PYMASK_MOCK_RUNTIME" in os.environ
CAPABILITY = int(os.environ.get("PYMASK_MOCK_CAPABILITY", 90))
INTERPRETS = IS_ACTIVE and os.environ.get("TRITON_INTERPRET") == "1"

COUNTERS = ("launches", "uploads", "downloads", "syncs")


class State(ctypes.Structure):
    """Mirrors runtime.cpp."""

    _fields_ = tuple(
        (name, ctypes.c_int64) for name in ("capability", "shared_bytes", "is_capturing", "is_dry", *COUNTERS)
    )


if IS_ACTIVE:
    # Its symbols come before those of the real runtime, which torch loads later.
    runtime = ctypes.CDLL(os.environ["PYMASK_MOCK_RUNTIME"], ctypes.RTLD_GLOBAL)
    runtime.set_has_stand_in.restype = ctypes.c_bool
    state = State.in_dll(runtime, "state")
    state.capability, state.shared_bytes = CAPABILITY, SHARED_BYTES[CAPABILITY]


def install():
    """Adds each part of the mock as soon as the module that it serves has been imported."""
    import wrapt

    def add(part):
        return lambda module: importlib.import_module(f"{__name__}.{part}").install(module)

    for module, part in (
        ("torch", "aten"),
        ("torch", "graphs"),
        ("pymask._C", "extension"),
        ("torch._inductor.compile_fx", "inductor"),
    ):
        wrapt.register_post_import_hook(add(part), module)


@contextlib.contextmanager
def dry_run():
    """Leaves out floating-point arithmetic, so that memory and launches can be studied at any size.

    Compiled code then runs Inductor's own wrapper, and writes nothing. On a real GPU this changes nothing.
    """
    with contextlib.ExitStack() as stack:
        if IS_ACTIVE:
            stack.callback(setattr, state, "is_dry", state.is_dry)
            state.is_dry = True
        yield


@contextlib.contextmanager
def counted():
    """Gives a Counter that holds the block's launches, uploads, downloads and syncs once it has ended."""
    counts, before = collections.Counter(), {name: getattr(state, name) for name in COUNTERS}
    yield counts
    counts.update({name: getattr(state, name) - before[name] for name in COUNTERS})
