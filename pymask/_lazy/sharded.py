"""Attention on DTensors that are sharded by sample or head, where each rank's part needs no other's."""

from typing import Any

import torch
from torch import Tensor

from .._attention.dense import Result
from .._attention.scoring import ScoreOptions
from .._core.checks import ceil_div
from .description import Description
from .indexing import Span, of_heads, of_samples


def has_dtensor(*tensors: object) -> bool:
    return any(type(tensor).__name__ == "DTensor" for tensor in tensors)


def replicated(tensor: Tensor, like: Any) -> Any:
    from torch.distributed.tensor import DTensor, Replicate

    return DTensor.from_local(tensor, like.device_mesh, [Replicate()] * like.device_mesh.ndim)


def attend(
    whole: Description, query: Any, key: Any, value: Any, scoring: ScoreOptions, method: str = "auto"
) -> Result:
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    if not all(isinstance(each, DTensor) for each in (query, key, value)):
        raise TypeError("query, key and value must all be DTensors, or none of them")
    mesh, placements = query.device_mesh, tuple(query.placements)
    if any((each.device_mesh, tuple(each.placements)) != (mesh, placements) for each in (key, value)):
        raise ValueError(
            f"key and value must have the mesh and placements of query, {placements}, got {key.placements}"
        )
    dims = [each.dim if type(each) is Shard else None if each.is_replicate() else -1 for each in placements]
    if any(dim not in (0, 1, None) for dim in dims):
        raise ValueError(
            f"DTensors must be replicated, or sharded by sample or head, got {placements}. For a sharded "
            "sequence, attend on local tensors with q_indices and kv_indices, and use pymask.merge_attention"
        )
    samples, share, shares = Span(0, query.shape[0]), 0, 1
    for dim, count, rank in zip(dims, mesh.shape, mesh.get_coordinate(), strict=True):
        if dim == 0:  # as torch.chunk cuts
            size = ceil_div(samples.length, count)
            skipped = min(rank * size, samples.length)
            samples = Span(samples.start + skipped, min(size, samples.length - skipped))
        elif dim == 1:
            share, shares = share * count + rank, shares * count
    if key.shape[1] % shares:
        raise ValueError(f"key must have heads that divide among {shares} ranks, got {list(key.shape)}")
    if 0 in dims and key.shape[0] != query.shape[0]:
        raise ValueError(f"a key that is sharded by sample must have query's batch, got {list(key.shape)}")

    def own_part() -> Description:
        part, heads = whole, whole.heads // shares
        if whole.heads != 1:
            part = of_heads(part, tuple(range(share * heads, (share + 1) * heads)))
        return of_samples(part, samples.indices(whole.device))

    def local(per_head: Any) -> Tensor | None:
        """This rank's part of `[H]` or `[1 or B, H]`. The gradients of a shared entry are summed."""
        if per_head is None:
            return None
        if not isinstance(per_head, DTensor):
            per_head = replicated(per_head, query)
        by_dim = {1: per_head.dim() - 1, **({0: 0} if per_head.dim() == 2 and per_head.shape[0] != 1 else {})}
        wanted = [Shard(by_dim[dim]) if dim in by_dim else Replicate() for dim in dims]
        summed = [
            Partial() if dim == 0 and own.is_replicate() else own
            for dim, own in zip(dims, wanted, strict=True)
        ]
        part: Tensor = per_head.redistribute(mesh, wanted).to_local(grad_placements=summed)
        return part

    def distributed(part: Tensor) -> Tensor:
        shape = torch.Size((*query.shape[:2], *part.shape[2:]))
        strides = torch.empty(shape, device="meta").stride()
        return DTensor.from_local(part.contiguous(), mesh, placements, shape=shape, stride=strides)

    tensors = query.to_local(), key.to_local(), value.to_local()
    dispatcher = whole.cached(("shard", samples, share, shares), own_part).dispatcher(tensors[0])
    output, lse = dispatcher(
        *tensors, scoring._replace(slopes=local(scoring.slopes), sinks=local(scoring.sinks)), method
    )
    return distributed(output), distributed(lse) if scoring.wants_lse and lse is not None else None
