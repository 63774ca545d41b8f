"""transformers models on a GPU, under attn_implementation="pymask" and with the planner's real costs."""

from unittest import mock

import pytest
import torch
import transformers
from tiny_models import assert_close, generate, left_padded, tiny

import pymask as pm
from pymask._attention import dispatcher
from pymask.testing import assert_same_generation

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.usefixtures("real_costs"),
    pytest.mark.filterwarnings("error:.*pymask:RuntimeWarning"),
]


def on_gpu(inputs):
    return {name: value.cuda() if torch.is_tensor(value) else value for name, value in inputs.items()}


def generations(name, attention="pymask", length=11, **options):
    """Under that attention, and then under transformers' own eager attention."""
    inputs = on_gpu(left_padded(length))
    actual = generate(tiny(name, attention).cuda(), inputs, **options)
    pm.hf.disable()
    return actual, generate(tiny(name, "eager").cuda(), inputs, **options | {"disable_compile": True})


def assert_same(actual, expected):
    assert_same_generation(actual, expected)
    assert_close(actual.logits, expected.logits)


@pytest.mark.parametrize("name", ["llama", "mistral", "gemma3_text", "gpt_oss", "gpt2"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate(name, cache):
    """Gemma 3 and gpt-oss have hybrid caches."""
    assert_same(*generations(name, cache_implementation=cache, disable_compile=True))


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_generate_with_served_masks(attention):
    assert_same(*generations("gemma3_text", attention))
    assert pm.hf.stats()["native"] > 0 == pm.hf.stats()["handed_back"]


@pytest.mark.parametrize("name", ["llama", "gemma3_text"])
def test_beams(name):
    actual, expected = generations(name, num_beams=3, output_scores=True)
    assert torch.equal(actual.sequences, expected.sequences)
    assert_close(actual.sequences_scores, expected.sequences_scores)


def test_generate_compiles_its_steps_beside_a_static_cache(fresh_dynamo):
    before = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    assert_same(*generations("gemma3_text", cache_implementation="static"))
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > before


def test_generate_after_a_prompt_that_takes_flex(nothing_is_small):
    assert_same(*generations("mistral", length=150))


@pytest.mark.parametrize("whole", [True, False], ids=["whole", "by layer"])
def test_compiled_inference(fresh_dynamo, nothing_is_small, whole):
    inputs = on_gpu(left_padded(150)) | {"use_cache": False}
    model, real = tiny("mistral", "pymask").cuda(), inputs["attention_mask"].bool()
    for module in [model] if whole else model.model.layers:
        module.compile()
    with torch.no_grad():
        assert_close(model(**inputs).logits[real], tiny("mistral", "eager").cuda()(**inputs).logits[real])


@pytest.mark.parametrize(
    ("method", "checkpoints"),
    [("dense", False), ("tiles", True), ("flex", True), ("varlen", True), ("auto", False)],
)
def test_a_training_step_on_packed_documents(nothing_is_small, method, checkpoints):
    """Under a window, with grouped heads, against the documents alone in float32."""
    documents = [torch.randint(3, 60, (length,)).tolist() for length in (130, 70, 100)]
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)

    def model_for(attention):
        return tiny("mistral", attention, head_dim=32, sliding_window=50, use_cache=False).cuda().train()

    def gradients(model, loss):
        (loss * 256).backward()  # as a GradScaler would
        return [parameter.grad / 256 for parameter in model.parameters()]

    model, alone = model_for("pymask"), model_for("eager")
    if checkpoints:
        model.gradient_checkpointing_enable()
    choose = dispatcher.choose if method == "auto" else lambda params: [method]
    with mock.patch.object(dispatcher, "choose", wraps=choose) as chosen:
        with torch.autocast("cuda", torch.float16):
            loss = model(**on_gpu(collate([{"input_ids": tokens} for tokens in documents]))).loss
        actual = gradients(model, loss)
    assert chosen.called
    rows = [torch.tensor([tokens], device="cuda") for tokens in documents]
    expected = sum(alone(row, labels=row).loss * (row.shape[1] - 1) for row in rows) / 297
    torch.testing.assert_close((loss, actual), (expected, gradients(alone, expected)), atol=2e-3, rtol=1e-2)


@pytest.mark.download
def test_a_pretrained_model_generates_from_a_left_padded_batch():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    inputs = tokenizer(
        ["Masks are", "The capital of France, on the Seine, is"], padding=True, return_tensors="pt"
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, attn_implementation="pymask"
    )
    actual = generate(model.cuda(), on_gpu(inputs))
    model.set_attn_implementation("eager")
    pm.hf.disable()
    assert not inputs.attention_mask.all()
    assert torch.equal(actual.sequences, generate(model, on_gpu(inputs)).sequences)
