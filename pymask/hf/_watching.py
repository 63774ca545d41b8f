"""Keeps hooks on the models whose attention implementation is "pymask", and on no others."""

import weakref
from typing import Any

from transformers import PreTrainedModel

from ._architecture import limits_of
from ._calls import Hooks, Limits
from ._upstream import implementation_of

_known: "weakref.WeakSet[Any]" = weakref.WeakSet()


def watch(model: Any) -> None:
    """Adds or removes the hooks of a model and of those inside it, after its implementation was set."""
    for each in model.modules():
        if isinstance(each, PreTrainedModel) and implementation_of(each.config) != "pymask":
            _unhook(each)
        elif isinstance(each, PreTrainedModel):
            _known.add(each)
            if "pymask_hooks" not in vars(each):
                vars(each)["pymask_hooks"] = Hooks(each, limits_of(each))


def limits_if_watched(model: object) -> Limits | None:
    """The limits of a running transformers model. One that was copied, or set by its config, gets hooks."""
    if not isinstance(model, PreTrainedModel):
        return None
    if implementation_of(model.config) == "pymask" and not (
        model in _known and "pymask_hooks" in vars(model)
    ):
        watch(model)
    return Limits(*getattr(vars(model).get("pymask_hooks"), "limits", ()))


def watch_known() -> None:
    for model in list(_known):
        watch(model)


def stop_watching() -> None:
    for model in list(_known):
        _unhook(model)


def _unhook(model: Any) -> None:
    if "pymask_hooks" in vars(model):
        vars(model).pop("pymask_hooks").remove()
