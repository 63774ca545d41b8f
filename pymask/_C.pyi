from torch import Tensor

cuda_archs: str

def dense(out: Tensor, tensors: list[Tensor], code: list[int], hidden: int, unmask: bool, /) -> None: ...
def padded_window(
    valid: Tensor,
    left: int | None,
    right: int | None,
    q_len: object,
    kv_len: object,
    q_offset: object,
    kv_offset: object,
    dtype: object,
    hidden: int,
    /,
) -> Tensor | None: ...
def tile_states(
    out: Tensor, tensors: list[Tensor], code: list[int], q_len: int, kv_len: int, rows: int, columns: int, /
) -> None: ...
def block_lists(
    mixed_counts: Tensor, mixed_indices: Tensor, full_counts: Tensor, full_indices: Tensor, states: Tensor, /
) -> None: ...
def tree_ranks(out: Tensor, parents: Tensor, /) -> None: ...
def only_zeros_and_ones(valid: Tensor, /) -> bool: ...
def all_nonzero(valid: Tensor, begin: int, end: int, /) -> bool: ...
def cuda_problem(device: int, /) -> str: ...
