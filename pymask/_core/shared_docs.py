"""The arguments and errors that the outputs share, written once and shown in the help of each."""

import re
from collections.abc import Callable
from typing import Any, TypeVar

_Method = TypeVar("_Method", bound=Callable[..., Any])

_TEXTS = {
    "geometry": """\
q_len: The number of rows, one for each query.
kv_len: The number of columns, one for each key. It defaults to `q_len`, or to the length of `kv_indices`.
q_offset: The position of the first query, as an int or a 0-dim or `[B]` tensor. By default the last query
    is the last key.
q_indices: In place of `q_offset`, each query's position, `[Q]` or `[B, Q]`.
kv_offset: The position of the first key, in the same forms as `q_offset`.
kv_indices: In place of `kv_offset`, each key's position, `[K]` or `[B, K]`. A negative entry is an empty
    slot. It needs `q_offset` or `q_indices`.
device: Where the mask is built. It defaults to the device of the mask's tensors, or else torch's.
backend: "auto", "native" for the kernels, or "python" for plain torch.""",
    "errors": """\
TypeError: An argument has the wrong type or dtype.
ValueError: A shape, device or value is wrong, or a tensor does not cover the tokens.
RuntimeError: `backend="native"` has no kernels for the device.""",
}


def with_shared_docs(method: _Method) -> _Method:
    """Fills in the lines `{geometry}` and `{errors}` of a docstring."""

    def filled(line: re.Match[str]) -> str:
        return "\n".join(line[1] + own for own in _TEXTS[line[2]].splitlines())

    if method.__doc__:
        method.__doc__ = re.sub(r"^( +)\{(\w+)\}$", filled, method.__doc__, flags=re.MULTILINE)
    return method
