"""Draws the README's gallery of patterns: `python tools/gallery.py docs/gallery.png`."""

import sys

import torch
from matplotlib.figure import Figure

import pymask

LENGTH = 24
TENSORS = {
    "valid": (torch.arange(LENGTH) >= 5).long(),
    "pos": torch.cat([torch.arange(size) for size in (7, 11, 6)]),
    "images": torch.tensor([-1] * 4 + [0] * 6 + [-1] * 5 + [1] * 6 + [-1] * 3),
    "parents": torch.tensor([-1, 0, 0, 0, 1, 1, 2, 2, 4, 4, 6, 8]),
    "sources": torch.tensor([0] * 5 + [1] * 12 + [2] * 7),
    "targets": torch.tensor([0] * 10 + [1] * 6 + [2] * 8),
    "top": torch.tensor([[[0, 0], [0, 1], [2, 0], [3, 1], [4, 0], [5, 2]]]),
    "starts": torch.arange(LENGTH) // 6 * 4,
    "ends": torch.arange(LENGTH) // 6 * 5 + 9,
    "table": torch.tensor([[True, False, True], [False, True, False], [True, True, False]]),
    "real": torch.arange(LENGTH) < 18,
}
EXPRESSIONS = [
    "causal() & padding(valid)",
    "sliding_window(6, sinks=2)",
    "window(left=3, right=3)",
    "causal() | prefix(8)",
    "causal() &\ndocuments(position_ids=pos)",
    "causal() | groups(images)",
    "causal() & chunked(8)",
    "block_causal(6)",
    "causal() & dilated(3)",
    "tree(parents, start=12)",
    "sliding_window(3, sinks=1).at(pos)\n& documents(position_ids=pos)",
    "neighborhood((4, 6), 3)",
    "neighborhood(24, 8, stride=4)",
    "documents(sources,\nquery_ids=targets)",
    "selected(top, block_size=4)\n& causal()",
    "key_ranges(starts, ends)",
    "from_dense(table, block_size=8)",
    "causal() & query_padding(real)",
    "from_mask_mod(lambda b, h, q, k:\n(q // 6 == k // 6) | (k % 6 == 5))",
]


def main(path: str) -> None:
    figure = Figure(figsize=(15, 12.2), layout="constrained")
    *small, large = figure.subplots(4, 5).flat
    for ax, expression in zip(small, EXPRESSIONS, strict=True):
        eval(f"({expression})", vars(pymask) | TENSORS).plot(LENGTH, ax=ax).set_title(
            expression, size=10, family="monospace"
        )
    packed = pymask.documents(cu_seqlens=[0, 300_000, 450_000, 1_000_000])
    (pymask.sliding_window(200_000) & packed).plot(1_000_000, ax=large).set_title("a million tokens", size=10)
    large.tick_params(labelsize=7)
    for ax in figure.axes:
        ax.set(xlabel="", ylabel="")
    figure.supxlabel("key position")
    figure.supylabel("query position")
    figure.savefig(path, dpi=80)


if __name__ == "__main__":
    main(sys.argv[1])
