"""Every mask of attention-gym, at about a given length. The tests use these too."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from attn_gym import masks as gym
from attn_gym.masks.vsa import generate_vsa_padding_mask_mod
from torch import Tensor


class GymMask(NamedTuple):
    function: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
    q_len: int
    kv_len: int


def gym_masks(length: int, device: torch.device | str = "cpu") -> dict[str, GymMask]:
    """`length` is a power of two, from 256 up. Square canvases take the largest square within it."""
    generator = torch.Generator().manual_seed(0)

    def random(high: int, *shape: int) -> Tensor:
        return torch.randint(high, shape, generator=generator).to(device)

    side = 2 ** (int(math.log2(length)) // 2)
    area, window, tile = side * side, length // 16, min(128, length // 16)
    inner = random(length - 1, 23).unique() + 1
    offsets = torch.cat([inner.new_zeros(1), inner, inner.new_full((1,), length)]).int()
    documents = torch.arange(len(offsets) - 1, device=device)
    starts = random(length, 8).sort().values
    nodes = min(length // 4, 1024)
    parents = [-1] + [node // 2 for node in range(nodes - 1)]
    frames, video = length // area * 4, (side // 2, side // 2)
    functions = {
        "causal": gym.causal_mask,
        "sliding window": gym.generate_sliding_window(window),
        "dilated window": gym.generate_dilated_sliding_window(window, 4),
        "global and sliding": gym.generate_global_sliding_window(window, random(length // 8, length) == 0),
        "prefix LM": gym.generate_prefix_lm_mask(length // 5),
        "documents": gym.generate_doc_mask_mod(gym.causal_mask, offsets),
        "packed causal": gym.generate_packed_causal_doc_mask_mod(offsets),
        "shared prefix": gym.generate_shared_prefix_mask_mod(offsets, documents // 4 * 4),
        "batchify": gym.batchify_mask_mod(gym.causal_mask, length // 10),
        "block diffusion": gym.generate_block_diffusion_mask(length // 2, 32),
        "Flamingo": gym.generate_vision_cross_attention_mask_mod(
            torch.stack([starts, starts + window], 1), length // 8
        ),
        "JetSpec training": gym.generate_jetspec_training_mask_mod(length // 4, 16),
        "sliding tile 3-D": gym.generate_sta_mask_mod_3d((frames, *video), (2, 4, 4), (1, 2, 2))
        if length < 4096
        else gym.generate_sta_mask_mod_3d((frames, *video), (4, 24, 24), (2, 8, 8)),
        "spatial head": gym.generate_spatial_head_mask_mod(length // 64, 16, window, round_width=8),
        "temporal head": gym.generate_temporal_head_mask_mod(length // 64, 16, window),
        "top-k tiles": gym.generate_vsa_mask_mod(
            random(length // tile, 1, 1, length // tile, 8), tile, random(tile, length // tile) + 1
        ),
        "tile padding": generate_vsa_padding_mask_mod(random(tile, length // tile) + 1, tile),
    }
    on_canvas = {
        "NATTEN": gym.generate_natten(side, side, 13, 13),
        "tiled NATTEN": gym.generate_tiled_natten(side, side, 13, 13, 8, 8),
        "Morton NATTEN": gym.generate_morton_natten(side, side, 13, 13),
        "sliding tile 2-D": gym.generate_sta_mask_mod_2d((side, side), (side // 4,) * 2, (side // 16,) * 2),
    }
    tree = gym.generate_jetspec_tree_causal_mask_mod(
        length - nodes, gym.build_tree_ancestor_matrix(parents, device)
    )
    return {
        **{name: GymMask(function, length, length) for name, function in functions.items()},
        **{name: GymMask(function, area, area) for name, function in on_canvas.items()},
        "JetSpec tree": GymMask(tree, nodes, length),
    }
