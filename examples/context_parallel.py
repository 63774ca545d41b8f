"""Two ranks each build only their own zigzag share of a mask's rows.

Across machines, start `attend` under torchrun instead. Nothing about the mask changes.
"""

import os
import tempfile

import torch
import torch.distributed as dist
import torch.nn.functional as F

import pymask

RANKS, LENGTH = 2, 1024


def zigzag(rank: int) -> torch.Tensor:
    """An early and a late chunk, so that causal work is even."""
    chunks = torch.arange(LENGTH).chunk(2 * RANKS)
    return torch.cat([chunks[rank], chunks[-1 - rank]])


def attend(rank: int, rendezvous: str) -> None:
    dist.init_process_group("gloo", init_method=f"file://{rendezvous}", rank=rank, world_size=RANKS)
    torch.manual_seed(0)
    query, key, value = torch.randn(3, 1, 4, LENGTH, 32)
    mask = pymask.sliding_window(300) & pymask.documents(cu_seqlens=[0, 200, 900, LENGTH])

    rows = zigzag(rank)
    share = mask.to_dense(len(rows), LENGTH, q_indices=rows)
    output = F.scaled_dot_product_attention(query[:, :, rows], key, value, share).contiguous()

    outputs = [torch.empty_like(output) for _ in range(RANKS)]
    dist.all_gather(outputs, output)
    order = torch.cat([zigzag(other) for other in range(RANKS)]).argsort()
    whole = F.scaled_dot_product_attention(query, key, value, mask.to_dense(LENGTH))
    torch.testing.assert_close(torch.cat(outputs, dim=2)[:, :, order], whole)
    print(f"rank {rank} built {list(share.shape)}, and the gathered attention equals one process's")
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(attend, args=(f"{folder}/rendezvous",), nprocs=RANKS)
