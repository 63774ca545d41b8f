"""HunyuanVideo from diffusers attends under a sparse mask, in which the text tokens see everything.

The model is a small one with random weights. A pretrained one takes the same hook.
"""

import torch
from diffusers import HunyuanVideoTransformer3DModel

import pymask as pm

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
GRID, TEXT = (8, 16, 16), 24  # frames, rows and columns of patches, and the text tokens that follow them
PATCHES = GRID[0] * GRID[1] * GRID[2]


def attend_under(model, mask):
    """Hooks the joint attention of every block, since this model's forward takes no mask of ours."""

    def add_mask(module, args, kwargs):
        # The model's own mask is [B, 1, 1, K], and hides the prompt's padding.
        return args, kwargs | {"attention_mask": mask & kwargs["attention_mask"]}

    blocks = [*model.transformer_blocks, *model.single_transformer_blocks]
    return [block.attn.register_forward_pre_hook(add_mask, with_kwargs=True) for block in blocks]


@torch.no_grad()
def denoise(mask):
    hooks = attend_under(model, mask)
    output = model(**inputs).sample
    for hook in hooks:
        hook.remove()
    return output


model = HunyuanVideoTransformer3DModel(
    in_channels=4,
    out_channels=4,
    num_attention_heads=2,
    attention_head_dim=32,
    num_layers=2,
    num_single_layers=2,
    num_refiner_layers=1,
    guidance_embeds=False,
    text_embed_dim=16,
    pooled_projection_dim=8,
    rope_axes_dim=(8, 12, 12),
).to(DEVICE)
inputs = {
    "hidden_states": torch.randn(2, 4, GRID[0], 2 * GRID[1], 2 * GRID[2]),
    "timestep": torch.tensor([500, 500]),
    "encoder_hidden_states": torch.randn(2, TEXT, 16),
    "encoder_attention_mask": torch.arange(TEXT) < torch.tensor([[TEXT], [9]]),
    "pooled_projections": torch.randn(2, 8),
}
inputs = {name: tensor.to(DEVICE) for name, tensor in inputs.items()}

is_text = torch.arange(PATCHES + TEXT, device=DEVICE) >= PATCHES
mask = pm.neighborhood(GRID, (3, 5, 5)) | pm.global_tokens(is_text)

output = denoise(mask.to_lazy(PATCHES + TEXT))
torch.testing.assert_close(output, denoise(mask.to_dense(PATCHES + TEXT)), atol=1e-4, rtol=1e-4)
share = mask.count(PATCHES + TEXT).sum() / (PATCHES + TEXT) ** 2
print(f"{share:.1%} of the scores are seen, and the result equals that under the dense mask")
