"""BlockMasks against compiled create_block_mask, and against a fill of their own tensors."""

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask

import pymask as pm

from .report import Report, duration
from .timing import in_fresh_process, peak_bytes, seconds


def document_ids(length: int, device: torch.device, mean: int = 1500) -> Tensor:
    sizes = torch.randint(
        mean // 2, mean * 3 // 2, (2 * length // mean + 2,), generator=torch.Generator().manual_seed(0)
    )
    return torch.repeat_interleave(sizes)[:length].to(device)


def tables(mask: BlockMask) -> list[Tensor]:
    return [part for part in mask.as_tuple() if isinstance(part, Tensor)]


def packed(ids: Tensor) -> BlockMask:
    return (pm.causal() & pm.documents(ids)).to_block_mask(len(ids))


def peak_over_tables(device_name: str, length: int) -> float:
    ids = document_ids(length, torch.device(device_name))
    packed(ids[:4096])
    kept = []
    peak = peak_bytes(ids.device, lambda: kept.append(packed(ids)))
    return peak / sum(table.nbytes for table in tables(kept[0]))


def block_masks(report: Report) -> None:
    device, length = report.device, 32768
    ids = document_ids(length, device)

    def mask_mod(b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
        return (k <= q) & (k > q - 1024) & (ids[q] == ids[k])

    compiled = torch.compile(create_block_mask)
    builders = (
        lambda: (pm.sliding_window(1024) & pm.documents(ids)).to_block_mask(length),
        lambda: compiled(mask_mod, 1, 1, length, length, device=device),
    )
    assert all(map(torch.equal, tables(builders[0]()), tables(builders[1]())))
    own, rival = seconds(device, *builders)
    report.table("BlockMask", "pymask", "Rival", "Its time")
    report.row(
        "32k tokens, window 1024, documents", duration(own), "compiled `create_block_mask`", duration(rival)
    )
    report.compare("Windowed documents, 32k tokens", "compiled `create_block_mask`", own, rival)
    report.goal("BlockMask at 32k against compiled `create_block_mask`", rival / own, least=200)

    for name, length in (("128k", 2**17), ("1M", 2**20)):
        ids = document_ids(length, device)
        shapes = [table.shape for table in tables(packed(ids))]
        own, rival = seconds(
            device,
            lambda ids=ids: packed(ids),
            lambda shapes=shapes: [
                torch.full(shape, 1, dtype=torch.int32, device=device) for shape in shapes
            ],
        )
        report.row(
            f"{name} tokens, causal, documents", duration(own), "`torch.full` of its tensors", duration(rival)
        )
    report.compare("Causal documents, 1M tokens", "`torch.full` of its tensors", own, rival)
    report.goal("BlockMask at 1M, time over allocating and filling its tensors", own / rival, most=3)
    peak = in_fresh_process(peak_over_tables, str(device), length)
    report.goal("BlockMask at 1M, peak memory over its tensors", peak, most=1.25)
