"""What `enable()` changes, and that `disable()` undoes it."""

import copy
import gc
import io
import sys
import threading
import weakref

import pytest
import torch
import transformers
from tiny_models import assert_close, tiny
from transformers import masking_utils as stock
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import pymask as pm

REGISTRY = stock.ALL_MASK_ATTENTION_FUNCTIONS


@pytest.fixture(autouse=True)
def _leave_transformers_alone():
    yield
    pm.hf.disable()


def patchable():
    return [
        dict(each)
        for each in (REGISTRY, ALL_ATTENTION_FUNCTIONS, vars(stock), vars(transformers.PreTrainedModel))
    ]


def additions(model):
    return sum(
        len(each._forward_pre_hooks) + len(each._forward_hooks) + ("forward" in vars(each))
        for each in model.modules()
    )


def test_disable_restores_what_was_there():
    before = patchable()
    pm.hf.enable()
    pm.hf.enable()
    with pm.hf.enabled():
        pass
    assert "pymask" in REGISTRY and REGISTRY["sdpa"] is not stock.sdpa_mask
    pm.hf.disable()
    pm.hf.disable()
    assert patchable() == before


def test_a_programs_own_mask_function_stays_in_force():
    try:
        stock.AttentionMaskInterface.register("sdpa", print)
        with pm.hf.enabled():
            assert REGISTRY["sdpa"] is print
            stock.AttentionMaskInterface.register("eager", print)
        assert REGISTRY["sdpa"] is REGISTRY["eager"] is print
    finally:
        stock.AttentionMaskInterface.register("sdpa", stock.sdpa_mask)
        stock.AttentionMaskInterface.register("eager", stock.eager_mask)


def test_one_thread_leaving_does_not_disable_another():
    entered, may_leave = threading.Event(), threading.Event()

    def request():
        with pm.hf.enabled():
            entered.set(), may_leave.wait()

    first = threading.Thread(target=request)
    first.start(), entered.wait()
    with pm.hf.enabled():
        may_leave.set(), first.join()
        assert "pymask" in REGISTRY
        pm.hf.enable()
    assert "pymask" not in REGISTRY


def test_only_models_that_use_pymask_get_hooks():
    pm.hf.enable()
    plain, ours = tiny("llama", "sdpa"), tiny("llama", "pymask")
    hooks = additions(ours)
    assert additions(plain) == 0 < hooks
    plain.set_attn_implementation("pymask"), ours.set_attn_implementation("eager")
    assert (additions(plain), additions(ours)) == (hooks, 0)
    pm.hf.disable()
    assert additions(plain) == 0
    pm.hf.enable()
    assert (additions(plain), additions(ours)) == (hooks, 0)


def test_a_model_with_hooks_is_copied_saved_and_freed_as_any_other():
    pm.hf.enable()
    model, tokens, file = tiny("llama", "pymask"), torch.tensor([[3, 4, 5]]), io.BytesIO()
    torch.save(model, file)
    assert b"pymask.hf._" not in file.getvalue()
    file.seek(0)
    copies = copy.deepcopy(model), torch.load(file, weights_only=False)
    for each in copies:
        assert_close(each(tokens).logits, model(tokens).logits)
    gc.disable()
    try:
        reference = weakref.ref(tiny("llama", "pymask"))
        assert reference() is None
    finally:
        gc.enable()
    pm.hf.disable()
    assert list(map(additions, copies)) == [0, 0]


@pytest.mark.parametrize(
    "change",
    [
        lambda patch: patch.setattr(stock, "sdpa_mask", lambda batch_size, tokens, **kwargs: None),
        lambda patch: patch.setattr(stock, "_ignore_causal_mask_sdpa", lambda padding_mask, novelty: False),
        lambda patch: patch.setattr(stock, "_preprocess_mask_arguments", lambda config, novelty: None),
        lambda patch: patch.delattr(transformers.PreTrainedModel, "post_init"),
        lambda patch: patch.delattr(stock, "AttentionMaskInterface"),
        lambda patch: patch.setitem(sys.modules, "transformers.masking_utils", None),
    ],
)
def test_an_unknown_interface_is_refused_and_left_alone(monkeypatch, change):
    before = dict(REGISTRY)
    change(monkeypatch)
    with pytest.raises(RuntimeError, match="does not recognise"):
        pm.hf.enable()
    assert dict(REGISTRY) == before
