"""Runs every transformers architecture that builds from a small config, with and without pymask.

Each check gives a verdict. One in capitals is a failure, and makes the exit status 1.
"""

import argparse
import ast
import collections
import contextlib
import copy
import gc
import inspect
import multiprocessing
import re
import resource
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from torch import Tensor
from torch.utils._pytree import tree_leaves
from transformers.models.auto.configuration_auto import model_type_to_module_name
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_MAPPING_NAMES

import pymask as pm
from pymask._attention import dispatcher, planner
from pymask.hf import _layers
from pymask.hf._attention import attention_forward

SECONDS, MOST_PARAMETERS, MOST_BYTES, TOLERANCE = 300, 60e6, 10 << 30, 1e-3
# Whether to narrow the config, and the length. The first that transformers itself can run is taken.
ATTEMPTS = ((True, 160), (False, 24))
KNOWN = (
    _layers.REDUNDANT | _layers.PASSING_BY | _layers.SCORING | _layers.FOR_EAGER | _layers.FOR_SPECIAL_KERNELS
)
NO_MASK, NOT_BUILT = "asks for no mask", "not built"
# Patterns for the names of a config's ints, and what to make them.
LAYERS = r"(num|n)(_hidden|_decoder)?_layers?|(en|de)coder_layers|depth"
EXPERTS = r"(moe_)?num(_local)?_experts|n_routed_experts"
VOCABULARY = 512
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
        elif type(value) is int and re.search(r"vocab_size|token_(id|index)$", name):
            given[name] = (
                min(value, VOCABULARY) if "vocab" in name else min(value, VOCABULARY - 9 + value % 9)
            )
        elif type(value) is int and name == "image_size" and type(given.get("patch_size")) is int and widths:
            given[name] = min(value, 8 * given["patch_size"])
        elif type(value) is int and widths:
            given[name] = next((size for names, size in WIDTHS.items() if re.fullmatch(names, name)), value)


def build(name: str, attention: str | None, widths: bool, factory: Any = None, **changes: Any) -> Any:
    config = transformers.AutoConfig.for_model(name)
    shrink(config, widths)
    vars(config).update({name: value for name, value in changes.items() if hasattr(config, name)})
    if factory is None:
        factory = transformers.AutoModel if name in MODEL_MAPPING_NAMES else transformers.AutoModelForCausalLM
    if attention == "eager":
        with torch.device("meta"):
            size = factory.from_config(config, attn_implementation=attention).num_parameters()
        if size > MOST_PARAMETERS:
            raise MemoryError(f"{size} parameters")
    torch.manual_seed(0)
    return factory.from_config(config, attn_implementation=attention).float().eval()


def padded(length: int) -> Tensor:
    return (torch.arange(length) < torch.tensor([[length], [length * 3 // 4]])).long()


def inputs_for(model: Any, length: int) -> dict[str, Tensor]:
    accepted, config = inspect.signature(model.forward).parameters, model.config
    most = getattr(config.get_text_config(), "max_position_embeddings", None) or 0
    length = min(length, most - 4) if most >= 28 else length
    length = 12 if hasattr(config, "speaking_rate") else length  # each token becomes thousands of samples
    torch.manual_seed(0)
    ids, inputs = torch.randint(3, 16, (2, length)), {}
    if "input_ids" in accepted:
        inputs = {"input_ids": ids, "attention_mask": padded(length)}
    elif "input_values" in accepted:
        inputs = {"input_values": torch.randn(2, 100 * length), "attention_mask": padded(100 * length)}
    elif "input_features" in accepted and hasattr(config, "max_source_positions"):
        inputs = {"input_features": torch.randn(2, config.num_mel_bins, 2 * config.max_source_positions)}
    # Text is enough for a language model that can also see.
    if "pixel_values" in accepted and not (inputs and hasattr(config, "image_token_id")):
        vision = getattr(config, "vision_config", config)
        size = getattr(vision, "image_size", None) or 224
        shape = (size, size) if isinstance(size, int) else size
        inputs["pixel_values"] = torch.randn(2, getattr(vision, "num_channels", 3), *shape)
    if "decoder_input_ids" in accepted:
        inputs["decoder_input_ids"] = ids.flip(1)
    return {name: tensor for name, tensor in inputs.items() if name in accepted}


def run(model: Any, **inputs: Any) -> list[Tensor]:
    torch.manual_seed(0)
    return [leaf for leaf in tree_leaves(model(**inputs)) if isinstance(leaf, Tensor)]


def agree(ours: list[Tensor], theirs: list[Tensor], tolerance: float = TOLERANCE) -> bool:
    return len(ours) == len(theirs) and all(
        a.shape == b.shape and torch.allclose(a, b, tolerance, tolerance, equal_nan=True)
        for a, b in zip(ours, theirs, strict=True)
    )


def if_it_runs(compute: Callable[[], list[Tensor]]) -> list[Tensor]:
    """For what transformers does without pymask."""
    try:
        return compute()
    except Exception:
        return []


@contextlib.contextmanager
def attention_calls(additive: bool = False) -> Iterator[list[dict[str, Any]]]:
    """Records the keywords of each call of pymask's attention function. It can make bool masks additive."""
    calls = []

    def record(module: Any, query: Any, key: Any, value: Any, attention_mask: Any, **given: Any) -> Any:
        calls.append({name: value for name, value in given.items() if value is not None})
        if additive and isinstance(attention_mask, Tensor) and attention_mask.dtype is torch.bool:
            attention_mask = torch.where(attention_mask, 0.0, -torch.inf)
        return attention_forward(module, query, key, value, attention_mask, **given)

    with mock.patch.dict(transformers.AttentionInterface._global_mapping, pymask=record):
        yield calls


class Checks:
    """Building it runs only transformers. Each check returns its verdict."""

    NAMES = (
        "masks",
        "forward",
        "gradients",
        "bool_mask",
        "flattened",
        "positions",
        "cross",
        "checkpoints",
        "mask_for",
        "attach",
        "attached_packing",
    )

    def __init__(self, name: str, widths: bool, length: int) -> None:
        self.name, self.widths = name, widths
        self.eager = build(name, "eager", widths)
        self.inputs = inputs_for(self.eager, length)
        self.expected = {self.eager: run(self.eager, **self.inputs)}
        with contextlib.suppress(Exception):
            if self.eager._supports_sdpa:
                default = build(name, None, widths)
                self.expected[default] = run(default, **self.inputs)
        self.ours: Any = None
        self.keeps_documents_apart = False
        self.ids = self.inputs.get("input_ids")
        self.is_text = self.ids is not None and "attention_mask" in self.inputs

    def at_real_tokens(self, outputs: list[Tensor]) -> list[Tensor]:
        """A padding token may see no key, which gives zeros under SDPA and a mean under eager attention."""
        valid = self.inputs.get("attention_mask")
        if valid is None:
            return outputs
        return [each[valid.bool()] if each.shape[:2] == valid.shape else each for each in outputs]

    def masks(self) -> str:
        """`enable()` changes no bit."""
        pm.hf.enable()
        if not all(agree(run(model, **self.inputs), known, 0) for model, known in self.expected.items()):
            return "DIFFERENT"
        counts = pm.hf.stats()
        return "handed back" if counts["handed_back"] else "identical" if counts["native"] else NO_MASK

    def forward(self) -> str:
        """A padded batch, with the keywords that Trainer adds if the model takes them."""
        try:
            model = build(self.name, "pymask", self.widths)
        except KeyError as error:
            if error.args != ("pymask",):
                raise
            return "refused by transformers"
        plans = []

        def plan(*arguments: Any, real: Any = dispatcher.plan) -> Any:
            plans.append(real(*arguments))
            return plans[-1]

        extra = {"num_items_in_batch": torch.tensor(9)}
        if not if_it_runs(lambda: run(self.eager, **self.inputs, **extra)):
            extra = {}
        with attention_calls() as calls, mock.patch.object(dispatcher, "plan", plan):
            outputs = self.at_real_tokens(run(model, **self.inputs, **extra))
        self.ours = model
        unknown = {name for call in calls for name in call} - KNOWN - {"dropout", "scaling"}
        if not any(agree(outputs, self.at_real_tokens(known)) for known in self.expected.values()):
            return "DIFFERENT"
        if unknown:
            return f"NEW KEYWORDS {sorted(unknown)}"
        is_tiled = any(len(each) > 1 or len(each[0].tiles) > 1 for each in plans)
        return "close, in tiles" if is_tiled else "close" if calls else "close, by its own attention"

    def gradients(self) -> str:
        def of(model: Any) -> list[Tensor]:
            weights = [each for each in model.parameters() if each.requires_grad and each.numel() < 2**20]
            with torch.enable_grad():
                outputs = [
                    each for each in self.at_real_tokens(run(model, **self.inputs)) if each.requires_grad
                ]
                loss = (outputs[0] * torch.randn(outputs[0].shape)).sum()
                found = torch.autograd.grad(loss, weights, allow_unused=True, materialize_grads=True)
            # Each is judged by its own size, unless it is only rounding beside the largest.
            nonlocal scales
            sizes = [each.abs().max() if each.numel() else 0 for each in found]
            scales = scales or [max(size, max(sizes) * 1e-3, 1e-30) for size in sizes]
            return [each / scale for each, scale in zip(found, scales, strict=True)]

        scales: list[Any] = []
        expected = if_it_runs(lambda: of(self.eager))
        if not expected:
            return "none in transformers"
        ours = of(self.ours)
        others = (if_it_runs(lambda: of(model)) for model in list(self.expected)[1:])  # noqa: B023
        is_close = agree(ours, expected, 1e-2) or any(agree(ours, other, 1e-2) for other in others)
        return "close" if is_close else "DIFFERENT"

    def bool_mask(self) -> str:
        """It means what the additive mask means to eager attention, also when weights are asked for."""
        if not self.is_text:
            return "not text"
        length = self.ids.shape[1]
        rule = pm.causal() & pm.chunked(length // 3)
        seen, bias = (
            rule.to_dense(length, dtype=dtype, batch_size=2) for dtype in (torch.bool, torch.float32)
        )
        expected = if_it_runs(lambda: run(self.eager, **self.inputs | {"attention_mask": bias})[:1])
        if not expected:
            return "takes no 4D mask"
        inputs = self.inputs | {"attention_mask": seen}
        for options in ({}, {"output_attentions": True}):
            if options and not if_it_runs(lambda: run(self.eager, **inputs, **options)):  # noqa: B023
                continue
            outputs = run(self.ours, **inputs, **options)[:1]
            if not agree(outputs, expected):
                with attention_calls(additive=True):
                    is_outside = agree(outputs, run(self.ours, **inputs, **options)[:1])
                default = list(self.expected)[-1]
                works_without_us = agree(if_it_runs(lambda: run(default, **inputs)[:1]), expected)  # noqa: B023
                is_excused = is_outside and (bool(options) or not works_without_us)
                return "the model reads it first" if is_excused else "DIFFERENT"
        return "close"

    def packed(self, boundaries: bool) -> tuple[dict[str, Any], list[Tensor]]:
        """The collator's batch, and its documents."""
        length = self.ids.shape[1]
        documents = self.ids[:1].split([length // 3, 2, length - length // 3 - 2], dim=1)
        collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=boundaries)
        batch = collate([{"input_ids": each[0].tolist()} for each in documents])
        del batch["labels"]
        return batch, list(documents)

    def flattened(self, boundaries: bool = True) -> str:
        """That batch against each document alone. A model that gives anything else must say so."""
        models = [self.eager, self.ours]
        if (
            "decoder_input_ids" in self.inputs
            and self.is_text
            and self.name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        ):
            factory = transformers.AutoModelForCausalLM  # its decoder alone
            models = if_it_runs(
                lambda: [build(self.name, each, self.widths, factory) for each in ("eager", "pymask")]
            )
        elif self.inputs.keys() != {"input_ids", "attention_mask"}:
            models = []
        if not models:
            return "not text alone"
        eager, ours = models
        batch, documents = self.packed(boundaries)
        batch["attention_mask"] = torch.ones_like(batch["input_ids"])  # so transformers splits nothing
        alone = if_it_runs(lambda: [torch.cat([run(eager, input_ids=ids)[0] for ids in documents], 1)])
        if not alone or not if_it_runs(lambda: run(eager, **batch)):
            return "takes no such batch"
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            is_apart = agree(run(ours, **batch)[:1], alone)
        self.keeps_documents_apart = is_apart
        if any("packed batch" in str(each.message) for each in caught):
            return "apart, but warns" if is_apart else "warns"
        return "apart" if is_apart else "SILENT"

    def positions(self) -> str:
        return self.flattened(boundaries=False)

    def cross(self) -> str:
        """A left-padded decoder sees all of a source that is as long."""
        accepted, inputs = inspect.signature(self.eager.forward).parameters, dict(self.inputs)
        if not self.is_text or not {"decoder_input_ids", "encoder_hidden_states"} & accepted.keys():
            return "has none"
        valid, models = inputs["attention_mask"].flip(1), (self.eager, self.ours)
        own = {"attention_mask": valid, "position_ids": (valid.cumsum(1) - 1).clamp(min=0)}
        if "decoder_input_ids" in accepted:
            variants = [
                inputs
                | {f"decoder_{name}": value for name, value in own.items() if f"decoder_{name}" in accepted}
            ]
        else:
            changes = {"is_decoder": True, "add_cross_attention": True}
            models = if_it_runs(
                lambda: [build(self.name, each, self.widths, **changes) for each in ("eager", "pymask")]
            )
            source = torch.randn(*valid.shape, getattr(self.eager.config, "hidden_size", 1))
            inputs |= own | {"encoder_hidden_states": source}
            variants = [inputs, inputs | {"encoder_attention_mask": valid.flip(1)}]
        for given in variants:
            expected = if_it_runs(lambda: [run(models[0], **given)[0][valid.bool()]])  # noqa: B023
            if not expected:
                return "transformers cannot run it"
            if not agree([run(models[1], **given)[0][valid.bool()]], expected):
                return "DIFFERENT"
        return "close"

    def checkpoints(self) -> str:
        """A packed batch's gradients, when checkpoints save copies of their inputs."""
        if not self.keeps_documents_apart:
            return "is not packed"
        batch = self.packed(boundaries=False)[0] | {"attention_mask": torch.ones_like(self.ids[:1])}

        def gradient(model: Any, use_reentrant: bool | None) -> list[Tensor]:
            model = copy.deepcopy(model).train()
            if use_reentrant is not None:
                model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
            hooks = torch.autograd.graph.saved_tensors_hooks(
                lambda x: torch.empty_like(x).copy_(x.detach()), lambda x: x
            )
            with torch.enable_grad(), hooks:
                output = run(model, **batch)[0]
                (output * torch.randn(output.shape)).sum().backward()
            found = model.get_input_embeddings().weight.grad
            return [found / found.abs().max().clamp(min=1e-30)]

        def are_alike(model: Any) -> list[Tensor]:
            plain = gradient(model, None)
            return plain if all(agree(gradient(model, each), plain, 1e-2) for each in (True, False)) else []

        if if_it_runs(lambda: are_alike(self.ours)):
            return "close"
        return "DIFFERENT" if if_it_runs(lambda: are_alike(self.eager)) else "transformers cannot run it"

    def attach(self) -> str:
        """`generate` from a left-padded batch, against the padded sample's whole text under `mask_for`."""
        if self.name not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or not self.is_text:
            return "does not generate"
        options = {
            "max_new_tokens": 3,
            "min_new_tokens": 3,
            "return_dict_in_generate": True,
            "output_logits": True,
        }
        inputs = {"input_ids": self.ids[:, :12], "attention_mask": padded(12).flip(1)}

        def generated(model: Any) -> tuple[Tensor, Tensor]:
            output = model.generate(**inputs, **options, do_sample=False, num_beams=1, pad_token_id=0)
            return output.sequences[1:, 3:-1], torch.stack(output.logits, 1)[1:]

        def made(attention: str) -> Any:
            return build(
                self.name, attention, self.widths, transformers.AutoModelForCausalLM, is_decoder=True
            )

        pm.hf.attach(self.eager).remove()  # a refusal comes before any slow step
        try:
            eager = made("eager")
            text, logits = generated(eager)
            if not agree([logits], [eager(input_ids=text).logits[:, -3:]]):
                return "transformers' own cache differs"
        except Exception:
            return "transformers cannot run it"
        rule = pm.sliding_window(3, sinks=2)
        for model in (eager, made("pymask")):
            with pm.hf.attach(model, rule, layers={0: rule}):
                text, logits = generated(model)
            given = {"position_ids": torch.arange(text.shape[1])[None]} if self.name == "opt" else {}
            mask = pm.hf.mask_for(eager, rule, text, **given)
            if not agree([logits], [eager(input_ids=text, attention_mask=mask, **given).logits[:, -3:]]):
                return "DIFFERENT"
        return "exact"

    def attached_packing(self) -> str:
        """Without a mask, `attach` keeps the model's own rule within each document."""
        if self.inputs.keys() != {"input_ids", "attention_mask"}:
            return "not text alone"
        with mock.patch.object(self, "ours", copy.deepcopy(self.eager)), pm.hf.attach(self.ours):
            return self.positions()

    def mask_for(self) -> str:
        """The model's own rule gives its own result, and any other rule decides what a token depends on."""
        if self.inputs.keys() - {"decoder_input_ids"} != {"input_ids", "attention_mask"}:
            return "not text alone"
        ids, real = self.ids, pm.padding(self.inputs["attention_mask"])
        split = ids.shape[1] // 2
        changed = torch.cat([ids[:, :split] + 1, ids[:, split:]], 1)
        later = torch.cat([ids[:, :1], ids[:, 1:] + 1], 1)
        for model in (self.eager, self.ours):

            def under(rule: pm.Mask, tokens: Tensor, model: Any = model) -> Tensor:
                return run(model, input_ids=tokens, attention_mask=pm.hf.mask_for(model, rule, tokens))[0]

            own = self.at_real_tokens(self.expected[self.eager][:1])
            if not any(
                agree(self.at_real_tokens([under(rule & real, ids)]), own)
                for rule in (pm.causal(), pm.full())
            ):
                return "DIFFERENT"
            apart = pm.chunked(split)
            before = under(apart, ids)
            if not agree([before[:, split:]], [under(apart, changed)[:, split:]], 1e-4):
                return "LEAKS"
            if torch.equal(before[:, 0], under(apart, later)[:, 0]):
                return "STAYS CAUSAL"
        return "exact"


def never_meets_pymask(name: str) -> bool:
    """Whether its source names none of transformers' shared masks and attention, and no other model."""
    folder = Path(transformers.__file__).parent / "models" / model_type_to_module_name(name)
    sources = [path.read_text() for path in folder.glob("modeling_*.py")]
    shared = r"masking_utils|ALL_ATTENTION_FUNCTIONS|from \.\.\w|get_extended_attention_mask"
    return bool(sources) and not any(re.search(shared, source) for source in sources)


def check(name: str, results: Connection) -> None:
    """Sends each verdict as soon as it is known, so that a crash is blamed on the right check."""
    resource.setrlimit(resource.RLIMIT_AS, (MOST_BYTES, MOST_BYTES))
    if never_meets_pymask(name):
        results.send({"masks": NO_MASK})
        return
    torch.set_grad_enabled(False)
    # These models are so narrow that no tile would pay for its call. This plans them as wide ones.
    planner.CPU_COSTS = planner.CPU_COSTS._replace(call=planner.CPU_COSTS.call / 128)
    for widths, length in ATTEMPTS:
        with contextlib.suppress(Exception):
            checks = Checks(name, widths, length)
            break
    else:
        return
    for each in Checks.NAMES:
        if each not in ("masks", "forward") and checks.ours is None:
            return
        results.send({each: "UNFINISHED"})
        try:
            verdict = getattr(checks, each)()
        except Exception as error:
            verdict = (
                "refused" if isinstance(error, ValueError) and "cannot serve" in str(error) else "EXCEPTION"
            )
            if verdict == "EXCEPTION":
                print(f"{name}, {each}:", *traceback.format_exception(error, limit=-2), file=sys.stderr)
        results.send({each: verdict})


def verdicts(name: str) -> dict[str, str]:
    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)
    child = context.Process(target=check, args=(name, writer))
    child.start()
    child.join(SECONDS)
    child.kill()
    found = {"masks": NOT_BUILT}
    while reader.poll():
        found |= reader.recv()
    return found


def gaps_in_the_tables() -> Iterator[str]:
    """Reads the source of every model, also of those that do not build here."""
    for path in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py")):
        source = path.read_text()
        if "ALL_ATTENTION_FUNCTIONS" not in source:
            continue
        body = ast.parse(source).body
        eagers = {n.name: n for n in body if isinstance(n, ast.FunctionDef) and "eager_attention" in n.name}
        for eager in eagers.values():
            for keyword in re.findall(r"kwargs(?:\.get\(|\.pop\(|\[)'(\w+)'", ast.unparse(eager)):
                if keyword not in _layers.FOR_EAGER:
                    yield f"{path.name}: {eager.name} reads {keyword}"
        for layer in (node for node in body if isinstance(node, ast.ClassDef)):
            for node in ast.walk(layer):
                is_eager = isinstance(node, ast.Name) and node.id in eagers
                if is_eager and len(eagers) > 1 and _layers.EAGER_NAMES.get(layer.name) != node.id:
                    yield f"{path.name}: {layer.name} uses {node.id}"
                if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "attention_interface":
                    usual = {None, "query", "key", "value", "attention_mask", "dropout", "scaling"}
                    for keyword in {each.arg for each in node.keywords} - KNOWN - usual:
                        yield f"{path.name}: {layer.name} passes {keyword}"


def is_failure(verdict: str) -> bool:
    return verdict.split()[0].isupper()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="model types; by default all")
    parser.add_argument("--workers", type=int, default=2)
    options = parser.parse_args()
    names = options.names or sorted({*MODEL_MAPPING_NAMES, *MODEL_FOR_CAUSAL_LM_MAPPING_NAMES})
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(50)
    failed = []
    with pm.hf.enabled():  # imports what every child needs
        run(build("llama", "pymask", widths=True), input_ids=torch.tensor([[1, 2]]))[0].sum().backward()
        transformers.DataCollatorWithFlattening()
        build("llama", "eager", widths=True)
    gc.freeze()  # or each child's collector would copy the whole heap
    totals: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    print("model", *Checks.NAMES, sep="\t", flush=True)
    with ProcessPoolExecutor(options.workers, multiprocessing.get_context("fork")) as pool:
        for name, found in zip(names, pool.map(verdicts, names), strict=True):
            print(name, *found.values(), sep="\t", flush=True)
            failed += [f"{name}, {each}: {verdict}" for each, verdict in found.items() if is_failure(verdict)]
            if found["masks"] in (NO_MASK, NOT_BUILT):
                totals["left out of the counts"][found["masks"]] += 1
                continue
            for each, verdict in found.items():
                totals[each][verdict] += 1
    if not options.names:
        failed += gaps_in_the_tables()
    print(*(f"\n{each}: {dict(total.most_common())}" for each, total in totals.items()))
    print(f"\n{len(failed)} failures", *failed, sep="\n")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
