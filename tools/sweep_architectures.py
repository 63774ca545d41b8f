"""Runs every transformers architecture that builds from a small config, with and without pymask.

Each gets a padded batch under `eager` and under its default, mostly `sdpa`. Outputs must be bit-identical
under `pymask.hf.enable()`, and close to one of the two under `attn_implementation="pymask"`.
"""

import argparse
import collections
import inspect
import multiprocessing
import re
import resource
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.connection import Connection
from typing import Any

import torch
import transformers
from torch.utils._pytree import tree_leaves
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_MAPPING_NAMES

import pymask

SECONDS, MOST_PARAMETERS, MOST_BYTES = 180, 150e6, 10 << 30
LENGTH = 320  # enough for several tiles
# Patterns for the names of a config's ints, and what to make them.
LAYERS = r"(num|n)(_hidden|_decoder)?_layers?|(en|de)coder_layers|depth"
EXPERTS = r"(moe_)?num(_local)?_experts|n_routed_experts"
WIDTHS = {
    r"hidden_size(_global)?|d_model|n_embd|(embed_)?dim|embedding_size": 64,
    r"(\w+_)?intermediate_size(_mlp)?|(\w+_)?ffn_(dim|hidden_size)|d_ff|n_inner|hidden_dim|\w+_lora_rank": 32,
    r"head_dim|d_kv|rotary_dim": 16,
    r"(num|n)(_key_value)?_heads?|\w+_attention_heads|sliding_window|attention_chunk_size|local_attention": 4,
}


def shrink(config: Any, widths: bool) -> None:
    given = vars(config)
    layers = getattr(config, "num_hidden_layers", None)
    if widths and "qk_rope_head_dim" in given:
        given.update(qk_rope_head_dim=16, qk_nope_head_dim=16, v_head_dim=16, qk_head_dim=32)
    for name, value in list(given.items()):
        if isinstance(value, transformers.PretrainedConfig):
            shrink(value, widths)
        elif type(value) is int and re.fullmatch(LAYERS, name):
            given[name] = min(value, 4)
        elif type(value) is int and re.fullmatch(EXPERTS, name) and widths:
            given[name] = min(value, 16)
        elif isinstance(value, list) and len(value) == layers and layers > 4:
            given[name] = value[:2] + value[-2:]
        elif type(value) is int and widths:
            given[name] = next((size for names, size in WIDTHS.items() if re.fullmatch(names, name)), value)


def build(name: str, attention: str | None, widths: bool) -> Any:
    config = transformers.AutoConfig.for_model(name)
    shrink(config, widths)
    factory = transformers.AutoModel if name in MODEL_MAPPING_NAMES else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        size = factory.from_config(config, attn_implementation=attention).num_parameters()
    if size > MOST_PARAMETERS:
        raise MemoryError(f"{size} parameters")
    torch.manual_seed(0)
    return factory.from_config(config, attn_implementation=attention).float().eval()


def padded(length: int) -> torch.Tensor:
    return (torch.arange(length) < torch.tensor([[length], [length * 3 // 4]])).long()


def inputs_for(model: Any) -> dict[str, torch.Tensor]:
    accepted, config = inspect.signature(model.forward).parameters, model.config
    length = min(LENGTH, max(12, (getattr(config.get_text_config(), "max_position_embeddings", 0) or 0) - 4))
    ids, inputs = torch.arange(2 * length).reshape(2, length) % 13 + 3, {}
    if "input_ids" in accepted:
        inputs = {"input_ids": ids, "attention_mask": padded(length)}
    elif "input_values" in accepted:
        inputs = {"input_values": torch.randn(2, 4000), "attention_mask": padded(4000)}
    elif "input_features" in accepted and hasattr(config, "max_source_positions"):
        inputs = {"input_features": torch.randn(2, config.num_mel_bins, 2 * config.max_source_positions)}
    # Text is enough for a language model that can also see.
    if "pixel_values" in accepted and not (inputs and hasattr(config, "image_token_id")):
        vision = getattr(config, "vision_config", config)
        size = getattr(vision, "image_size", None) or 224
        shape = (size, size) if isinstance(size, int) else size
        inputs["pixel_values"] = torch.randn(2, getattr(vision, "num_channels", 3), *shape)
    if "decoder_input_ids" in accepted:
        inputs["decoder_input_ids"] = ids[:, :6]
    return {name: tensor for name, tensor in inputs.items() if name in accepted}


@torch.no_grad()
def forward(model: Any) -> list[torch.Tensor]:
    torch.manual_seed(0)
    return [leaf for leaf in tree_leaves(model(**inputs_for(model))) if isinstance(leaf, torch.Tensor)]


def agree(ours: list[torch.Tensor], theirs: list[torch.Tensor], tolerance: float) -> bool:
    return len(ours) == len(theirs) and all(
        a.shape == b.shape and torch.allclose(a, b, tolerance, tolerance, equal_nan=True)
        for a, b in zip(ours, theirs, strict=True)
    )


def compare(name: str, widths: bool, results: Connection) -> None:
    """Sends each verdict as soon as it is known, so that a crash is blamed on the right side."""
    expected, models = {}, {}
    for attention in ("eager", None):
        try:
            models[attention] = build(name, attention, widths)
            expected[attention] = forward(models[attention])
        except Exception as error:
            if attention == "eager":
                print(f"{name}: {error!r:.150}", file=sys.stderr)
                return
    results.send(("UNFINISHED", "UNFINISHED"))
    pymask.hf.enable()
    if not all(agree(forward(models[attention]), outputs, 0) for attention, outputs in expected.items()):
        results.send(("DIFFERENT", "UNFINISHED"))
        return
    counts = pymask.hf.stats()
    masks = (
        "handed back" if counts["handed_back"] else "identical" if counts["native"] else "asks for no mask"
    )
    results.send((masks, "UNFINISHED"))
    try:
        outputs = forward(build(name, "pymask", widths))
    except Exception as error:
        is_refusal = "cannot serve" in str(error) or error.args == ("pymask",)
        results.send((masks, f"refused: {type(error).__name__}" if is_refusal else "EXCEPTION"))
        print(f"{name}: {error!r:.300}", file=sys.stderr)
    else:
        # Rows without a key are zeros under SDPA, so either reference will do.
        results.send(
            (
                masks,
                "close" if any(agree(outputs, known, 1e-3) for known in expected.values()) else "DIFFERENT",
            )
        )


def isolated(name: str, widths: bool, results: Connection) -> None:
    resource.setrlimit(resource.RLIMIT_AS, (MOST_BYTES, MOST_BYTES))
    compare(name, widths, results)


def verdicts(name: str) -> tuple[str, str]:
    context = multiprocessing.get_context("fork")
    for widths in (True, False):
        reader, writer = context.Pipe(duplex=False)
        child = context.Process(target=isolated, args=(name, widths, writer))
        child.start()
        child.join(SECONDS)
        child.kill()
        latest = None
        while reader.poll():
            latest = reader.recv()
        if latest:
            return latest
    return "not built", "not built"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names", nargs="*", default=sorted({*MODEL_MAPPING_NAMES, *MODEL_FOR_CAUSAL_LM_MAPPING_NAMES})
    )
    names = parser.parse_args().names
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(50)
    with pymask.hf.enabled():  # imports what every child needs
        build("llama", "eager", widths=True)
    totals = collections.Counter(), collections.Counter()
    with ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as pool:
        for name, found in zip(names, pool.map(verdicts, names), strict=True):
            print(name, *found, sep="\t", flush=True)
            for total, verdict in zip(totals, found, strict=True):
                total[verdict] += 1
    print(f'\nenable(): {dict(totals[0])}\nattn_implementation="pymask": {dict(totals[1])}')
    return 1 if any(verdict.isupper() for total in totals for verdict in total) else 0


if __name__ == "__main__":
    sys.exit(main())
