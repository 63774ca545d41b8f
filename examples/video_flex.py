"""A hand-written video mask_mod goes into compiled flex_attention. Only the import is pymask's."""

import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import create_mask, flex_attention

from pymask.flex import create_block_mask

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TEXT, FRAMES, HEIGHT, WIDTH = 64, 8, 12, 16
LENGTH = TEXT + FRAMES * HEIGHT * WIDTH


def place(token):
    patch = token - TEXT
    return patch // (HEIGHT * WIDTH), patch // WIDTH % HEIGHT, patch % WIDTH


def video(b, h, q, k):
    """Every token sees the text. A patch also sees those near it, in its own frame and the one before."""
    (q_frame, q_row, q_column), (k_frame, k_row, k_column) = place(q), place(k)
    is_recent = (k_frame <= q_frame) & (q_frame - k_frame <= 1)
    is_near = ((q_row - k_row).abs() <= 2) & ((q_column - k_column).abs() <= 3)
    return (k < TEXT) | ((q >= TEXT) & is_recent & is_near)


blocks = create_block_mask(video, None, None, LENGTH, LENGTH, DEVICE)
query, key, value = torch.randn(3, 1, 4, LENGTH, 64, device=DEVICE)
output = torch.compile(flex_attention)(query, key, value, block_mask=blocks)

dense = create_mask(video, None, None, LENGTH, LENGTH, DEVICE)
expected = F.scaled_dot_product_attention(query, key, value, dense)
torch.testing.assert_close(output, expected, atol=1e-4, rtol=1e-4)
print(f"flex skipped {blocks.sparsity():.0f}% of the blocks, and equals dense attention")
