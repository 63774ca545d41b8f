"""pymask.hf.attach, against an eager model that runs each sample alone, without padding or a cache."""

import copy
import threading

import pytest
import torch
import transformers
from tiny_models import DECODERS, OTHERS, WINDOW, assert_close, left_padded, model_inputs, needs_version, tiny

import pymask as pm

STREAMING = pm.sliding_window(3, sinks=2)
STEPS = {"max_new_tokens": 5, "return_dict_in_generate": True, "output_logits": True}
ATTENTIONS = ["eager", "sdpa", "pymask"]


@pytest.fixture(autouse=True)
def _enabled_only_for_pymask(request):
    if "pymask" in getattr(getattr(request.node, "callspec", None), "params", {}).values():
        request.getfixturevalue("tiny_tiles")


def reference(name, mask_of, device="cpu", **changes):
    """Each layer gets the dense `mask_of(layer, length)`, within its own window or chunks."""
    model = tiny(name, "eager", **changes).to(device)
    kinds = getattr(model.config, "layer_types", None) or ["sliding" * (name == "mistral")] * 2
    own = {"sliding": pm.window(left=WINDOW - 1, right=None), "chunked": pm.chunked(WINDOW)}

    def hook(index):
        def give(module, args, kwargs):
            length = (args[0] if args else kwargs["hidden_states"]).shape[1]
            mask = mask_of(index, length) & own.get(kinds[index].partition("_")[0], pm.full())
            dense = mask.to_dense(length, dtype=torch.float32, device=device)
            dense = dense.repeat_interleave(2, 1) if dense.shape[1] == 2 else dense
            return args, kwargs | {"attention_mask": dense}

        return give

    layers = [each for each in model.modules() if type(each).__name__.endswith("Attention")]
    for index, layer in enumerate(layers):
        layer.register_forward_pre_hook(hook(index), with_kwargs=True)
    return model


def assert_generated(output, valid, model_for):
    """Each step's logits are those of the sample's whole text so far."""
    logits, prompt = torch.stack(output.logits, 1), valid.shape[1]
    times = len(logits) // len(valid)
    for row, tokens in enumerate(output.sequences):
        first = int(prompt - valid[row // times].sum())
        expected = model_for(row // times)(tokens[None, first:-1], use_cache=False).logits[0]
        assert_close(logits[row], expected[prompt - first - 1 :])


def padded(device="cpu"):
    return {name: tensor.to(device) for name, tensor in left_padded().items()}


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize(
    ("name", "attention"),
    [
        *(("llama", attention) for attention in ATTENTIONS),
        *((name, "sdpa") for name in ("mistral", "gemma3_text", "gpt2")),
        *((name, "pymask") for name in ("gpt_oss", "llama4_text")),
    ],
)
def test_greedy_decoding_of_a_left_padded_batch(name, attention, cache, device):
    needs_version("5" if name in ("gpt2", "llama4_text") else "4", "this model builds its own masks")
    model, inputs = tiny(name, attention).to(device), padded(device)
    with pm.hf.attach(model, STREAMING):
        output = model.generate(**inputs, **STEPS, cache_implementation=cache, disable_compile=True)
    expected = reference(name, lambda *_: STREAMING, device)
    assert_generated(output, inputs["attention_mask"], lambda _: expected)


IMAGES = torch.tensor([[-1, 0, 0, 0, -1, -1, -1, 1, 1, -1, -1], [-1] * 11, [-1] * 6 + [0, 0, 0, -1, -1]])
IDS = torch.tensor([[0] * 4 + [1] * 7, [0] * 11, [0] * 8 + [1] * 3])
FLAGS, WIDTHS = IMAGES == 0, torch.tensor([2, 5, 3])


def own(tensor, sample, length, fill=None):
    """A sample's real tokens, and then the generated ones."""
    real = tensor[sample, [0, 1, 5][sample] :]
    return torch.cat([real, (real[-1] if fill is None else torch.tensor(fill)).repeat(length)])[:length]


# For the batch, and then for one sample's real tokens.
PER_SAMPLE = {
    "groups": (pm.causal() | pm.groups(IMAGES), lambda b, n: pm.causal() | pm.groups(own(IMAGES, b, n, -1))),
    "documents": (pm.causal() & pm.documents(IDS), lambda b, n: pm.causal() & pm.documents(own(IDS, b, n))),
    "lengths": (
        pm.causal() & pm.documents(lengths=[[4, 7], [11, 0], [8, 3]]),
        lambda b, n: pm.causal() & pm.documents(own(IDS, b, n)),
    ),
    "position_ids": (
        pm.causal() & pm.documents(position_ids=torch.arange(11) - IDS * torch.tensor([[4], [0], [8]])),
        lambda b, n: pm.causal() & pm.documents(own(IDS, b, n)),
    ),
    "padding": (
        pm.causal() & (pm.padding(~FLAGS) & pm.padding(lengths=[10, 11, 9]) | pm.sliding_window(1)),
        lambda b, n: (
            pm.causal()
            & (
                pm.padding(own(~FLAGS & (torch.arange(11) < torch.tensor([[10], [11], [9]])), b, n, True))
                | pm.sliding_window(1)
            )
        ),
    ),
    "global_tokens": (
        pm.causal() & (pm.global_tokens(FLAGS) | pm.sliding_window(2)),
        lambda b, n: pm.causal() & (pm.global_tokens(own(FLAGS, b, n, False)) | pm.sliding_window(2)),
    ),
    "prefix": (pm.causal() | pm.prefix(WIDTHS), lambda b, n: pm.causal() | pm.prefix(WIDTHS[b])),
    "function": (
        pm.from_mask_mod(lambda b, h, q, k: (k <= q) & (q - k < WIDTHS[b]), batch_size=3),
        lambda b, n: pm.sliding_window(WIDTHS[b]),
    ),
}


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("name", PER_SAMPLE)
def test_sampling_carries_each_samples_tensors_over_to_its_sequences(name, cache):
    (mask, alone), model, inputs = PER_SAMPLE[name], tiny("llama", "sdpa"), padded()
    with pm.hf.attach(model, mask):
        output = model.generate(
            **inputs, **STEPS, do_sample=True, num_return_sequences=2, cache_implementation=cache
        )
    assert_generated(output, inputs["attention_mask"], lambda b: reference("llama", lambda _, n: alone(b, n)))


@pytest.mark.parametrize("name", ["llama", "gemma3_text"])
def test_beams(name, device):
    (mask, alone), model, inputs = PER_SAMPLE["documents"], tiny(name, "sdpa").to(device), padded(device)
    options = {"num_beams": 3, "output_scores": True, **STEPS}
    with pm.hf.attach(model, mask):
        output = model.generate(**inputs, **options)
    for b, first in enumerate([0, 1, 5]):
        expected = reference(name, lambda _, n, b=b: alone(b, n), device)
        expected = expected.generate(inputs["input_ids"][b : b + 1, first:], **options, use_cache=False)
        assert torch.equal(output.sequences[b, first:], expected.sequences[0])
        assert_close(output.sequences_scores[b], expected.sequences_scores[0])


@pytest.mark.parametrize("attention", ["sdpa", "pymask"])
@pytest.mark.parametrize("how", ["assistant", "lookup", "chunks", "static chunks", "no cache", "embeddings"])
def test_other_ways_to_generate(how, attention, device):
    needs_version("5" if "chunks" in how else "4", "chunked prefill needs a compiled static cache")
    needs_version("5" if how == "lookup" else "4", "prompt lookup needs an end token")
    model, inputs = tiny("llama", attention).to(device), padded(device)
    options = {
        "assistant": {"assistant_model": tiny("llama", "sdpa").to(device)},
        "lookup": {"prompt_lookup_num_tokens": 3},
        "chunks": {"prefill_chunk_size": 5},
        "static chunks": {"prefill_chunk_size": 4, "cache_implementation": "static", "disable_compile": True},
        "no cache": {"use_cache": False},
        "embeddings": {"inputs_embeds": model.get_input_embeddings()(inputs["input_ids"])},
    }[how]
    if how in ("assistant", "lookup"):
        inputs = {
            "input_ids": inputs["input_ids"][:1, :4].repeat(1, 3)[:, :11],
            "attention_mask": inputs["attention_mask"][:1],
        }
    with pm.hf.attach(model, STREAMING & pm.documents(IDS[0])):
        output = model.generate(**inputs, **STEPS, **options)

    def alone(b):
        return reference("llama", lambda _, n: STREAMING & pm.documents(own(IDS[[0] * 3], b, n)), device)

    # The last sample's padding covers the first document, and the sinks of the others lie in it.
    assert_generated(output, inputs["attention_mask"], alone)


@pytest.mark.parametrize("attention", ATTENTIONS)
@pytest.mark.parametrize("base", [None, STREAMING])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_layers_and_heads(attention, base, cache, device):
    by_key_head = pm.per_head([pm.sliding_window(2), pm.causal()])
    layers = (
        {0: by_key_head} if base is None else {-1: pm.per_head([STREAMING, pm.causal() & pm.dilated(2)] * 2)}
    )
    model, inputs = tiny("gemma3_text", attention).to(device), padded(device)
    with pm.hf.attach(model, base, layers=layers):
        output = model.generate(**inputs, **STEPS, cache_implementation=cache, disable_compile=True)
    masks = [by_key_head, pm.causal()] if base is None else [base, layers[-1]]
    expected = reference("gemma3_text", lambda layer, _: masks[layer], device)
    assert_generated(output, inputs["attention_mask"], lambda _: expected)


@pytest.mark.parametrize("attention", ["sdpa", "pymask"])
def test_compiled_steps(attention, fresh_dynamo, device):
    needs_version("5", "transformers does not compile this")
    model, inputs, graphs = tiny("llama", attention).to(device), padded(device), []
    config = transformers.CompileConfig(fullgraph=True, backend=lambda g, _: graphs.append(g) or g, mode=None)
    config._compile_all_devices = True
    with pm.hf.attach(model, STREAMING, layers={1: pm.sliding_window(2)}):
        output = model.generate(**inputs, **STEPS, cache_implementation="static", compile_config=config)
    assert len(graphs) == 1
    expected = reference("llama", lambda layer, _: [STREAMING, pm.sliding_window(2)][layer], device)
    assert_generated(output, inputs["attention_mask"], lambda _: expected)


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("is_static", [False, True])
@torch.no_grad()
def test_a_decoding_loop_of_ones_own_continues_the_last_document(is_static, is_compiled, fresh_dynamo):
    needs_version("5", "a static cache needs cache_position")
    model, tokens = tiny("llama", "sdpa"), left_padded()["input_ids"][:1]
    step = torch.compile(model, backend="eager", fullgraph=True) if is_compiled else model
    positions, mask = (
        torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4, 5, 6, 7]]),
        STREAMING | pm.groups([-1] * 6 + [0, 0]),
    )
    with pm.hf.attach(model, mask):
        cache = transformers.StaticCache(config=model.config, max_cache_len=16) if is_static else None
        cache = model(tokens[:, :8], position_ids=positions[:, :8], past_key_values=cache).past_key_values
        logits = [
            step(tokens[:, [i]], position_ids=positions[:, [i]], past_key_values=cache).logits
            for i in (8, 9, 10)
        ]
    expected = reference("llama", lambda *_: STREAMING | pm.groups([-1, -1, -1, 0, 0, -1, -1, -1]))
    assert_close(torch.cat(logits, 1), expected(tokens[:, 3:]).logits[:, 5:])


@pytest.mark.parametrize("chunk", [None, 4])
def test_a_packed_prompt_is_continued_in_its_last_document(chunk):
    needs_version("5", "generate drops position_ids")
    model, tokens = tiny("llama", "sdpa"), left_padded()["input_ids"][:1, :9]
    positions = torch.tensor([[0, 1, 2, 3, 4, 0, 1, 2, 3]])
    with pm.hf.attach(model):
        output = model.generate(tokens, position_ids=positions, **STEPS, prefill_chunk_size=chunk)
    assert_close(output.logits, model.generate(tokens[:, 5:], **STEPS).logits)


DOCUMENTS = [[5, 6, 7], [8], [9, 10, 11, 12, 13, 14, 15], [16, 17]]


@torch.no_grad()
def test_a_packed_cache_that_is_changed():
    model, eager, ids = tiny("llama", "sdpa"), tiny("llama", "eager"), left_padded()["input_ids"][:1]
    positions = torch.stack([torch.arange(11) % 6, torch.arange(11)])
    pm.hf.attach(model)

    def filled(batch):
        return model(ids[:, :9].expand(batch, -1), position_ids=positions[:batch, :9]).past_key_values

    cache = filled(1)
    cache.crop(-3)
    for at in (6, 7):
        assert_close(model(ids[:, at : at + 1], past_key_values=cache).logits[0, 0], eager(ids).logits[0, at])
    for order in ([1, 0], [1], [0, 0, 1, 1]):
        cache = filled(2)
        cache.batch_select_indices(torch.tensor(order))
        with pytest.raises(ValueError, match="Do not reorder"):
            model(ids[:, 9:].expand(len(order), -1), position_ids=positions[order, 9:], past_key_values=cache)


@pytest.mark.parametrize("mask", [None, pm.causal() & pm.dilated(2)])
def test_a_static_cache_in_a_multimodal_model_with_one_kind_of_layer(mask):
    needs_version("5", "PaliGemma builds its own masks")
    sizes = OTHERS["gemma3"]
    config = transformers.PaliGemmaConfig(
        text_config=DECODERS["llama"] | {"model_type": "gemma"}, vision_config=dict(sizes["vision_config"])
    )
    model, inputs = transformers.PaliGemmaForConditionalGeneration(config).eval(), padded()
    with pm.hf.attach(model, mask):
        runs = [
            model.generate(**inputs, **STEPS, cache_implementation=each, disable_compile=True)
            for each in ("static", "dynamic")
        ]
    assert_close(runs[0].logits, runs[1].logits)


def test_guidance_beside_a_token_tensor_is_refused():
    model, ids = tiny("llama", "sdpa"), left_padded()["input_ids"][:1]
    with (
        pm.hf.attach(model, pm.causal() & pm.documents(IDS[:1])),
        pytest.raises(ValueError, match="guidance"),
    ):
        model.generate(ids, guidance_scale=2.0, **STEPS)
    with pm.hf.attach(model, pm.causal()):
        ours = model.generate(ids, guidance_scale=2.0, **STEPS)
    assert_close(ours.logits, model.generate(ids, guidance_scale=2.0, **STEPS).logits)


def flattened(boundaries):
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=boundaries)
    return collate([{"input_ids": ids} for ids in DOCUMENTS])


@pytest.mark.parametrize("boundaries", [False, True])
@pytest.mark.parametrize("name", ["llama", "llama4_text", "bert", "modernbert", "gemma3"])
def test_no_mask_only_keeps_documents_apart(name, boundaries):
    needs_version("5", "several of these build their own masks")
    model, batch = tiny(name, "sdpa"), flattened(boundaries) | {"attention_mask": torch.ones(1, 13)}
    del batch["labels"]
    expected = torch.cat([model(torch.tensor([ids]))[0] for ids in DOCUMENTS], 1)
    with pm.hf.attach(model):
        assert_close(model.forward(**batch)[0], expected)


@pytest.mark.parametrize("mask", [None, "own"])
def test_a_multimodal_model_that_builds_the_masks_for_its_text_stack(mask):
    needs_version("5.17", "Gemma 3's image blocks are a function of its own")
    model, inputs = tiny("gemma3", "sdpa"), model_inputs("gemma3")
    expected, real = model(**inputs)[0], inputs["attention_mask"].bool()
    with pm.hf.attach(model, mask and pm.causal() | pm.groups(inputs["token_type_ids"] - 1)):
        assert_close(model(**inputs)[0][real], expected[real])
    with pm.hf.attach(model, pm.causal()):
        assert not torch.allclose(model(**inputs)[0][real], expected[real], atol=1e-3)
        with pytest.raises(ValueError, match="ready 4D mask"):
            model(**inputs | {"attention_mask": pm.causal().to_dense(11)})


@pytest.mark.parametrize("attention", ["sdpa", "pymask"])
@pytest.mark.parametrize("how", ["plain", "reentrant", "checkpointed", "compiled"])
def test_training_counts_positions_from_each_document(how, attention, never_built, fresh_dynamo, device):
    needs_version("5" if how == "compiled" else "4", "transformers does not compile this")
    model = tiny("mistral", attention, use_cache=False).to(device).train()
    expected = reference("mistral", lambda layer, _: [STREAMING, pm.causal() & pm.chunked(2)][layer], device)
    if how in ("reentrant", "checkpointed"):
        model.gradient_checkpointing_enable({"use_reentrant": how == "reentrant"})
    forward = torch.compile(model, backend="aot_eager", fullgraph=True) if how == "compiled" else model
    batch = flattened(False)
    with pm.hf.attach(model, STREAMING, layers={1: pm.causal() & pm.chunked(2)}):
        loss = (
            forward(batch["input_ids"].to(device), position_ids=batch["position_ids"].to(device))
            .logits.sin()
            .mean()
        )
        model(batch["input_ids"][:, :5].to(device))  # a replay must not get this call's masks
        loss.backward()
    rows = [torch.tensor([ids], device=device) for ids in DOCUMENTS]
    torch.cat([expected(row).logits for row in rows], 1).sin().mean().backward()
    assert_close(*([weight.grad for weight in each.parameters()] for each in (model, expected)))


@pytest.mark.slow
@torch.no_grad()
def test_flex_attention(fresh_dynamo):
    needs_version("5", "its flex attention takes no padded BlockMask on the CPU")
    model, inputs = tiny("llama", "flex_attention"), left_padded(140)
    mask = pm.per_head([STREAMING, pm.causal()])
    with pm.hf.attach(model, mask):
        logits = model(**inputs).logits
    assert_close(logits[2:, 70:], reference("llama", lambda *_: mask)(inputs["input_ids"][2:, 70:]).logits)


def test_lora_and_the_trainer(tmp_path):
    needs_version("5.27", "PEFT and accelerate are installed for that version alone")
    import peft

    def trained(model, collate, samples):
        torch.manual_seed(0)
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))
        options = {
            "max_steps": 2,
            "optim": "sgd",
            "learning_rate": 0.5,
            "save_strategy": "no",
            "use_cpu": True,
        }
        arguments = transformers.TrainingArguments(tmp_path, report_to=[], disable_tqdm=True, **options)
        transformers.Trainer(model, arguments, collate, samples).train()
        return model.eval()

    def right_padded(samples):
        ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(each["input_ids"]) for each in samples], True)
        return {"input_ids": ids, "labels": ids.masked_fill(ids == 0, -100)}

    model, samples, inputs = tiny("llama", "sdpa"), [{"input_ids": ids} for ids in DOCUMENTS], padded()
    pm.hf.attach(model, STREAMING)
    model = trained(model, transformers.DataCollatorWithFlattening(), samples)
    expected = trained(reference("llama", lambda *_: STREAMING), right_padded, samples)
    assert_close(model.state_dict(), expected.state_dict())
    assert_generated(model.generate(**inputs, **STEPS), inputs["attention_mask"], lambda _: expected)


@pytest.mark.parametrize("kind", ["PromptTuningConfig", "PrefixTuningConfig"])
def test_virtual_tokens_beside_a_token_tensor_are_refused(kind):
    needs_version("5.27", "PEFT is installed for that version alone")
    import peft

    model, tokens, mask = (
        tiny("llama", "sdpa"),
        left_padded()["input_ids"][:1],
        pm.causal() & pm.documents(IDS[0]),
    )
    tuned = peft.get_peft_model(model, getattr(peft, kind)(task_type="CAUSAL_LM", num_virtual_tokens=2))
    with pytest.raises(ValueError, match="virtual tokens"):
        pm.hf.attach(tuned, mask)
    with pm.hf.attach(model, mask):
        with pytest.raises(ValueError, match="13 tokens"):
            tuned(tokens)
        with pytest.raises(ValueError, match="virtual tokens"):
            tuned.generate(input_ids=tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=2)


TABLE = torch.arange(11)


@pytest.mark.parametrize(
    ("mask", "options", "text"),
    [
        (pm.from_dense(torch.ones(11, 11).bool()), {}, "says nothing of later tokens"),
        (pm.tree([-1] * 11), {}, "says nothing of later tokens"),
        (pm.causal().at(TABLE), {}, "cannot be extended"),
        (pm.from_mask_mod(lambda b, h, q, k: TABLE[k] <= TABLE[q]), {}, "cannot serve 12 tokens"),
        (pm.causal() & pm.documents(IDS[:, :9]), {}, "must cover the prompt's 11"),
        (pm.causal() & pm.documents(IDS[:1].repeat(6, 1)), {"num_beams": 2}, "3 like the prompt"),
        (pm.full(), {}, "sees a later one"),
        (pm.block_causal(4), {}, "sees a later one"),
        (pm.causal() | pm.groups(IMAGES), {"prefill_chunk_size": 2}, "sees a later one"),
        (pm.per_head([pm.causal()] * 3), {}, "1 head"),
        (STREAMING, {"cache_implementation": "paged"}, "continuous batching"),
    ],
)
def test_what_generate_could_not_serve_exactly_is_refused(mask, options, text):
    needs_version("5" if options.keys() - {"num_beams"} else "4", "that way to generate differs")
    model = tiny("llama", "sdpa")
    with pm.hf.attach(model, mask), pytest.raises(ValueError, match=text):
        model.generate(**padded(), max_new_tokens=3, **options)


def test_wrong_arguments():
    model = tiny("llama", "sdpa")
    for error, text, arguments, options in [
        (TypeError, "model must", (torch.nn.Identity(),), {}),
        (TypeError, "must be a pymask.Mask", (model, torch.ones(2)), {}),
        (TypeError, "must be a pymask.Mask", (model,), {"layers": {0: None}}),
        (TypeError, "layers must", (model,), {"layers": [STREAMING]}),
        (ValueError, "from -2 to 1", (model,), {"layers": {2: STREAMING}}),
        (ValueError, "attach cannot serve T5", (tiny("t5", "eager"),), {}),
    ]:
        with pytest.raises(error, match=text):
            pm.hf.attach(*arguments, **options)
    with pm.hf.attach(model):
        with pytest.raises(ValueError, match="already"):
            pm.hf.attach(model.model)
        with pytest.raises(ValueError, match="ready 4D mask"):
            model(torch.tensor([[1, 2]]), pm.causal().to_dense(2))


def test_only_that_model_changes_and_remove_leaves_nothing():
    def state():
        return [
            (set(vars(each)), len(each._forward_pre_hooks), len(each._forward_hooks))
            for each in model.modules()
        ]

    model, tokens = tiny("llama", "sdpa"), left_padded()["input_ids"][:1]
    twin = type(model)(model.config).eval()  # it shares the config
    twin.load_state_dict(model.state_dict())
    plain, before = model(tokens).logits, state()
    handle = pm.hf.attach(model, STREAMING, layers={0: pm.sliding_window(1)})
    attached, copied = model(tokens).logits, copy.deepcopy(model)
    assert torch.equal(twin(tokens).logits, plain)
    replica = model.model._replicate_for_data_parallel()
    replica._modules["norm"] = torch.nn.Identity()
    assert not torch.equal(replica(tokens)[0], model.model(tokens)[0])
    assert torch.equal(model.model.norm(replica(tokens)[0]), model.model(tokens)[0])
    handle.remove(), handle.remove()
    assert state() == before
    assert torch.equal(model(tokens).logits, plain)
    assert torch.equal(copied(tokens).logits, attached)
    assert not torch.allclose(attached, plain, atol=1e-3)


def test_remove_under_another_librarys_wrapper():
    model, tokens = tiny("llama", "sdpa").model, left_padded()["input_ids"]
    plain, handle = model(tokens)[0], pm.hf.attach(model, STREAMING)
    model.forward = lambda *args, forward=model.forward, **kwargs: forward(*args, **kwargs)
    handle.remove()
    assert torch.equal(model(tokens)[0], plain)


def test_threads_generate_at_once():
    model, outputs = tiny("llama", "sdpa"), {}
    prompts = {beams: left_padded(6 + beams)["input_ids"][:1] for beams in (1, 2, 3)}

    def run(beams):
        outputs[beams] = model.generate(prompts[beams], num_beams=beams, max_new_tokens=8)

    with pm.hf.attach(model, STREAMING | pm.groups([0, 0, 0] + [-1] * 6)):
        threads = [threading.Thread(target=run, args=(beams,)) for beams in prompts]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
        for beams, prompt in prompts.items():
            assert torch.equal(outputs[beams], model.generate(prompt, num_beams=beams, max_new_tokens=8))
