"""Unchanged models give under a lazy mask what they give under the dense one, and never build it."""

import pytest
import torch
import transformers

import pymask as pm

pytestmark = pytest.mark.usefixtures("never_built")
NEEDS_DIFFUSERS = [pytest.mark.diffusers, pytest.mark.real_gpu("convolutions and fused norms")]
GRID, TEXT = (3, 4, 4), 5
SMALL = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 2, "in_channels": 4}


def hooked(modules, hook, run):
    handles = [module.register_forward_pre_hook(hook, with_kwargs=True) for module in modules]
    output = run()
    for handle in handles:
        handle.remove()
    return output


def flux():
    from diffusers import FluxTransformer2DModel

    sizes = {"joint_attention_dim": 8, "pooled_projection_dim": 8, "axes_dims_rope": (4, 6, 6)}
    model = FluxTransformer2DModel(**SMALL, **sizes, num_single_layers=1)
    inputs = torch.randn(2, 48, 4), torch.randn(2, TEXT, 8), torch.randn(2, 8), torch.rand(2)
    ids, places = {"img_ids": torch.rand(48, 3), "txt_ids": torch.zeros(TEXT, 3)}, torch.arange(48 + TEXT)
    mask = pm.neighborhood((6, 8), 3).at(places - TEXT) | pm.global_tokens(places < TEXT)
    return (
        model,
        mask,
        48 + TEXT,
        lambda m: model(*inputs, **ids, joint_attention_kwargs={"attention_mask": m}),
    )


def wan():
    from diffusers import WanTransformer3DModel

    model = WanTransformer3DModel(**SMALL, out_channels=4, text_dim=8, freq_dim=8, ffn_dim=16)
    inputs = torch.randn(2, 4, 3, 8, 8), torch.tensor([1, 900]), torch.randn(2, TEXT, 8)

    def run(mask):
        layers = [block.attn1 for block in model.blocks]
        return hooked(layers, lambda _, a, k: ((*a[:2], mask, *a[3:]), k), lambda: model(*inputs))

    return model, pm.neighborhood(GRID, 3), 48, run


def hunyuan_video():
    from diffusers import HunyuanVideoTransformer3DModel

    sizes = {"text_embed_dim": 8, "pooled_projection_dim": 8, "rope_axes_dim": (4, 6, 6), "out_channels": 4}
    model = HunyuanVideoTransformer3DModel(**SMALL, **sizes, num_single_layers=1, guidance_embeds=False)
    text = torch.randn(2, TEXT, 8), torch.arange(TEXT) < torch.tensor([[TEXT], [2]]), torch.randn(2, 8)
    inputs = torch.randn(2, 4, 3, 8, 8), torch.tensor([1, 900]), *text

    def run(mask):
        def add_mask(_, args, kwargs):
            return args, kwargs | {"attention_mask": mask & kwargs["attention_mask"]}

        layers = [block.attn for block in (*model.transformer_blocks, *model.single_transformer_blocks)]
        return hooked(layers, add_mask, lambda: model(*inputs))

    return model, pm.neighborhood(GRID, 3) | pm.global_tokens(torch.arange(48 + TEXT) >= 48), 48 + TEXT, run


def text_model(name, **sizes):
    sizes |= {"vocab_size": 32, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.AutoConfig.for_model(name, intermediate_size=16, **sizes)
    model = transformers.AutoModel.from_config(config, attn_implementation="sdpa")
    tokens, ids = torch.randint(32, (2, 40)), torch.arange(40) // torch.tensor([[7], [30]])
    return (
        model,
        pm.sliding_window(5, sinks=1) & pm.documents(ids),
        40,
        lambda m: model(tokens, attention_mask=m),
    )


DIFFUSION = {"flux": flux, "wan": wan, "hunyuan_video": hunyuan_video}
MODELS = DIFFUSION | {
    "llama": lambda: text_model("llama", num_key_value_heads=2),
    "gpt2": lambda: text_model("gpt2"),
    "bert": lambda: text_model("bert"),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=NEEDS_DIFFUSERS * (name in DIFFUSION)) for name in MODELS]
)
def test_outputs_and_gradients(name, device):
    with device:
        model, mask, length, run = MODELS[name]()
    model.eval()

    def results(given):
        output = run(given)[0]
        return output, torch.autograd.grad(output.sin().sum(), next(model.parameters()))

    expected = results(mask.to_dense(length, device=device))
    torch.testing.assert_close(results(mask.to_lazy(length, device=device)), expected, atol=1e-3, rtol=1e-3)
    assert not torch.allclose(run(pm.full().to_dense(length, device=device))[0], expected[0], atol=1e-4)
