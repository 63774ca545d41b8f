"""Two ranks share the attention over one packed and padded sequence, with sink logits.

Each rank holds a balanced share of the tokens. It attends with its queries to each rank's keys in turn,
and merges the results. Across machines, start `attend` under torchrun instead.
"""

import os
import tempfile

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Partial, Shard

import pymask as pm

RANKS, LENGTH, PADDING = 2, 2048, 40


def attend(rank: int, rendezvous: str) -> None:
    dist.init_process_group("gloo", init_method=f"file://{rendezvous}", rank=rank, world_size=RANKS)
    torch.manual_seed(0)
    whole, sinks = torch.randn(3, 1, 4, LENGTH, 32, requires_grad=True), torch.randn(4, requires_grad=True)
    valid = torch.arange(LENGTH) >= PADDING
    mask = pm.causal() & pm.documents(cu_seqlens=[0, 200, 1700, LENGTH]) & pm.padding(valid)

    shares = pm.balance(mask, LENGTH, RANKS)[0]
    mine = shares[rank]
    own = whole.detach()[:, :, :, mine].requires_grad_()
    # Every rank adds to the gradient of every key.
    sharded = DTensor.from_local(own[None, 1:], dist.init_device_mesh("cpu", (RANKS,)), [Shard(0)])
    gathered = sharded.full_tensor(grad_placements=[Partial()])
    results = [
        pm.attention(own[0], key, value, mask, q_indices=mine, kv_indices=theirs, return_lse=True)
        for theirs, (key, value) in zip(shares, gathered, strict=True)
    ]
    output, _ = pm.merge_attention(*zip(*results, strict=True), sink_logits=sinks)
    output.sin().sum().backward()
    dist.all_reduce(sinks.grad)

    alone = pm.attention(*whole, mask, sink_logits=sinks)
    of_inputs, of_sinks = torch.autograd.grad(alone.sin().sum(), (whole, sinks))
    expected = alone[:, :, mine], of_inputs[:, :, :, mine], of_sinks
    torch.testing.assert_close((output, own.grad, sinks.grad), expected, atol=1e-4, rtol=1e-4)
    work = mask.count(LENGTH).flatten()
    print(f"rank {rank} did {work[mine].sum() / work.sum():.0%} of the work, and equals one process")
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(attend, args=(f"{folder}/rendezvous",), nprocs=RANKS)
