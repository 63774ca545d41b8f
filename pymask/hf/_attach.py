"""Makes the ordinary calls of one model attend under a Mask."""

import inspect
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._core.checks import integer
from .._core.expression import leaves
from .._core.pattern import Formula
from .._mask import Mask
from .._patterns.documents import DocumentIds
from .._patterns.windows import Causal, Full
from . import _calls
from ._attached_masks import History, Prompt, history_of, request_for
from ._dense_mask import within
from ._layer_masks import (
    COMPLETE,
    Layer,
    cached_tokens,
    in_form,
    keys_of,
)
from ._packing import Packing, Tokens
from ._threads import thread
from ._upstream import Patches, create_masks_for_generate

if TYPE_CHECKING:
    from ._architecture import Architecture

# The masks of single layers travel in the call's keywords, so that a checkpoint's replay gets its own.
_LAYERS = "pymask_layers"
_MASKS = "pymask_masks"  # those of `generate`, past a multimodal model that takes no dict


def attach(
    model: torch.nn.Module, mask: Mask | None = None, *, layers: Mapping[int, Mask] | None = None
) -> "Handle":
    """Makes the ordinary calls of `model`, `generate` included, attend under `mask`.

    Each call's own padding and documents, and each layer's own window or chunks, apply too. Patterns of
    positions count real tokens from the start of each of the call's documents, and token tensors follow the
    columns of `input_ids`. A generated token is valid, joins the last document and belongs to no group.

    Args:
        model: A transformers model, or a module that wraps one. Its attention implementation is "eager",
            "sdpa", "flex_attention" or "pymask". Only the last needs `enable()`.
        mask: What replaces the model's causal or bidirectional rule. None keeps that rule, and only keeps
            packed documents apart. It has 1 head, the queries' heads or the keys'.
        layers: The masks of some layers, by index, in place of `mask`.

    Returns:
        A handle whose `remove()` undoes this. It is a context manager too.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: The model is attached already, has no such layer, or is one that `mask_for` refuses. A
            call raises it too wherever its result would not be exact.
    """
    from ._architecture import describe  # it imports transformers

    if layers is not None and not isinstance(layers, Mapping):
        raise TypeError(f"layers must be a dict from a layer's index to a Mask, got {type(layers).__name__}")
    for given in (*([] if mask is None else [mask]), *(layers or {}).values()):
        if not isinstance(given, Mask):
            raise TypeError(f"a mask must be a pymask.Mask, got {type(given).__name__}")
    architecture = describe(model, "attach")
    architecture.implementation("attach")
    if "pymask_handle" in vars(architecture.stack):
        raise ValueError("the model has a mask attached already. Call remove() on that handle first")
    count = len(architecture.layers)
    by_index = {
        integer("a layer's index", index, -count, count - 1) % count: own
        for index, own in (layers or {}).items()
    }
    return Handle(model, architecture, mask, by_index)


class Handle:
    """A mask that is attached to a model. A deep copy of the model gets a handle of its own."""

    def __init__(
        self, model: torch.nn.Module, architecture: "Architecture", mask: Mask | None, layers: dict[int, Mask]
    ) -> None:
        from ._architecture import limits_of

        self._architecture, self._mask, self._layers = architecture, mask, layers
        stack, self._patches = architecture.stack, Patches()
        self._names, self._hooks = _calls.parameters(stack), list[Any]()
        self._refuse_virtual_tokens(*model.modules())
        for index, block in enumerate(architecture.blocks() if layers else ()):
            self._hooks.append(block.register_forward_pre_hook(_LayerHook(index, block), with_kwargs=True))
        self._patches.set(stack, "pymask_handle", self)
        self._patches.wrap_forward(stack, self._forward)
        for outer in architecture.models:
            if outer is not stack:
                limits = limits_of(outer)
                if limits.is_multimodal:
                    self._hooks.append(outer.register_forward_pre_hook(_unwrap_only_mask, with_kwargs=True))
                self._hooks.append(_calls.Hooks(outer, limits))
            if outer.can_generate():
                self._patches.wrap(outer, "generate", self._generate)
                self._patches.wrap(
                    outer, "create_masks_for_generate", self._for_generate, create_masks_for_generate()
                )
                self._patches.set(outer, "init_continuous_batching", _refuse_continuous_batching)

    def remove(self) -> None:
        """Gives the model its own masks back. A second call does nothing."""
        self._patches.undo()
        for hook in self._hooks:
            hook.remove()

    def __enter__(self) -> "Handle":
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()

    def _has_tensors(self) -> bool:
        masks = [*([] if self._mask is None else [self._mask]), *self._layers.values()]
        return any(pattern.operands for mask in masks for pattern in leaves(mask._formula))

    def _refuse_guidance(self, options: dict[str, Any]) -> None:
        """Classifier-free guidance runs a second text, which a mask's tensors do not describe."""
        config = options.get("generation_config") or next(
            each.generation_config for each in self._architecture.models if each.can_generate()
        )
        scales = [options.get("guidance_scale", config.guidance_scale)]
        scales += [getattr(each, "guidance_scale", None) for each in options.get("logits_processor") or ()]
        if any(scale not in (None, 1) for scale in scales) and self._has_tensors():
            raise ValueError(
                "attach cannot serve a mask's tensors beside guidance_scale, whose second prompt they do not "
                "describe. Use patterns of positions"
            )

    def _refuse_virtual_tokens(self, *modules: Any) -> None:
        """PEFT's prompt and prefix tuning shift the columns."""
        if self._has_tensors():
            for module in modules:
                if getattr(getattr(module, "active_peft_config", None), "is_prompt_learning", False):
                    raise ValueError(
                        "attach cannot serve a mask's tensors beside PEFT's virtual tokens, which shift the "
                        "columns. Use patterns of positions, which then count the virtual tokens too"
                    )

    def _generate(self, generate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._refuse_guidance(kwargs)
        for model in self._architecture.models:
            self._refuse_virtual_tokens(
                getattr(vars(model).get("prepare_inputs_for_generation"), "__self__", None)
            )
        given = (*args[:1], *(kwargs.get(name) for name in ("inputs_embeds", "inputs", "input_ids")))
        inputs, outer = next((each for each in given if isinstance(each, Tensor)), None), thread.state.prompt
        if outer is None or outer.handle is not self:  # a model may be its own assistant
            batch, length = (1, 1) if inputs is None else inputs.shape[:2]
            valid = kwargs.get("attention_mask")  # beside a cache, the inputs may be only the new tokens
            thread.state.prompt = Prompt(self, batch, length if valid is None else valid.shape[-1])
        try:
            return generate(*args, **kwargs)
        finally:
            thread.state.prompt = outer

    def _for_generate(self, own_masks: Callable[..., Any], **given: Any) -> Any:
        """Beside a static cache, `generate` builds the masks outside its compiled step."""
        tokens = _calls.tokens_of({"inputs_embeds": given.get("input_embeds"), **given})
        assert tokens is not None
        tokens = tokens._replace(device=self._architecture.stack.device)
        tokens = tokens._replace(valid=None if tokens.valid is None else tokens.valid.to(tokens.device))
        masks, by_layer, _ = self._masks(tokens, Packing(given.get("position_ids")), _calls.cache_of(given))
        return {**self._by_kind(own_masks(**given) if masks is None else masks), _LAYERS: by_layer}

    def _by_kind(self, masks: Any) -> dict[str, Any]:
        return (
            masks
            if isinstance(masks, dict)
            else {layer.kind: masks for layer in self._architecture.first_layers}
        )

    def _forward(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        arguments, history = _calls.named(self._names, args, kwargs), None
        masks, tokens = kwargs.pop(_MASKS, arguments.get("attention_mask")), _calls.tokens_of(arguments)
        if isinstance(masks, dict) and _LAYERS in masks:
            masks, by_layer = {kind: mask for kind, mask in masks.items() if kind != _LAYERS}, masks[_LAYERS]
        elif tokens is None:
            return forward(*args, **kwargs)  # it raises its own error
        else:
            masks, by_layer, history = self._for_call(arguments, tokens)
        if isinstance(masks, dict) and len(self._architecture.first_layers) == 1:
            masks = next(iter(masks.values()))
        at = self._names.index("attention_mask")
        if len(args) > at:
            args = (*args[:at], masks, *args[at + 1 :])
        else:
            kwargs = {**kwargs, "attention_mask": masks}
        output = forward(*args, **({**kwargs, _LAYERS: by_layer} if self._layers else kwargs))
        if history is not None and _calls.cache_of(arguments) is None:  # the model may have made one
            for part in output.values() if isinstance(output, dict) else output:
                if hasattr(part, "get_mask_sizes"):
                    history.keep_in(part)
        return output

    def _for_call(
        self, arguments: dict[str, Any], tokens: Tokens
    ) -> tuple[Any, dict[int, Any], History | None]:
        architecture, given = self._architecture, arguments.get("attention_mask")
        stack, cache = architecture.stack, _calls.cache_of(arguments)
        outer = _calls.running(stack.config)
        call = outermost = _calls.call_of(stack, stack.config, architecture.limits, arguments, outer)
        is_built = given is not None and tokens.valid is None
        if is_built:  # a multimodal model builds the masks itself, from the padding that it was given
            while outermost.outer is not None:
                outermost = outermost.outer
            valid = outermost.attention_mask
            if valid is not None and not (isinstance(valid, Tensor) and valid.dim() == 2):
                raise ValueError(
                    "attach cannot serve a ready 4D mask as well. Pass the [B, N] padding as attention_mask, "
                    "or remove the handle. Beside a static cache, attach to the model that has generate"
                )
            tokens = tokens._replace(valid=None if valid is None else valid.to(tokens.device, torch.bool))
        if arguments.get("position_ids") is None:
            architecture.check_without_positions("attach")
        _calls.check(call, arguments)
        masks, by_layer, history = self._masks(tokens, call.packing, cache)
        if masks is not None and is_built and self._mask is None and not cached_tokens(cache, 0):
            assert history is not None and history.documents is not None
            # Its own rule may be more than causal, as among an image's tokens.
            documents = DocumentIds(history.documents)
            built = self._by_kind(given)
            masks = {
                kind: mask if built[kind] is None else within(built[kind], documents)
                for kind, mask in masks.items()
            }
        return given if masks is None else masks, by_layer, history

    def _masks(
        self, tokens: Tokens, packing: Packing, cache: Any
    ) -> tuple[Any, dict[int, Any], History | None]:
        """The masks by layer type, or None if the model's own will do, and then those of single layers."""
        architecture = self._architecture
        implementation = architecture.implementation("attach")
        if cache is not None and not hasattr(cache, "get_mask_sizes"):
            raise ValueError(f"attach cannot serve a {type(cache).__name__}, which does not tell its keys")
        past = cached_tokens(cache, 0)
        if isinstance(past, Tensor) and not (is_dynamo_compiling() and tokens.q_len == 1):
            past = int(past)
        tokens = tokens._replace(past=past)
        if tokens.valid is not None and tokens.device.type == "cpu" and tokens.can_be_read():
            is_unpadded = tokens.valid.shape[1] == past + tokens.q_len and tokens.valid.all()
            tokens = tokens._replace(valid=None) if is_unpadded else tokens
        prompt = thread.state.prompt
        prompt = prompt if prompt is not None and prompt.handle is self else None
        history = history_of(tokens, packing, cache, prompt)
        built: list[tuple[Formula, Layer, Any]] = []

        def mask_of(rule: Formula, layer: Layer) -> Any:
            for known_rule, known_layer, mask in built:
                if known_rule is rule and known_layer == layer:
                    return mask
            keys = keys_of(cache, architecture.first_layers[layer], tokens)
            request = request_for(rule, layer, tokens, keys, history, prompt, architecture.stack.config)
            dtype, is_lazy = architecture.stack.dtype, tokens.q_len > 1
            # A compiled decode step would record a CUDA graph for each offset that a lazy mask holds.
            is_lazy = is_lazy or (implementation == "pymask" and not getattr(cache, "is_compileable", False))
            built.append(
                (
                    rule,
                    layer,
                    in_form(request, implementation, tokens.batch, dtype, is_lazy=is_lazy, tag=COMPLETE),
                )
            )
            return built[-1][2]

        by_layer = {
            index: mask_of(own._formula, architecture.layers[index]) for index, own in self._layers.items()
        }
        if self._mask is None and (history is None or history.documents is None):
            return None, by_layer, history
        rule = (
            (Causal() if architecture.is_decoder else Full()) if self._mask is None else self._mask._formula
        )
        return {layer.kind: mask_of(rule, layer) for layer in architecture.first_layers}, by_layer, history


class _LayerHook:
    """Gives one layer its own mask."""

    def __init__(self, index: int, block: torch.nn.Module) -> None:
        self._index, self._at = (
            index,
            list(inspect.signature(block.forward).parameters).index("attention_mask"),
        )

    def __call__(self, block: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if _LAYERS not in kwargs:
            raise ValueError(f"attach cannot serve layers=, since no keyword reaches {type(block).__name__}")
        mask, kwargs = (
            kwargs[_LAYERS].get(self._index),
            {name: value for name, value in kwargs.items() if name != _LAYERS},
        )
        if mask is None:
            return args, kwargs
        if len(args) > self._at:
            return (*args[: self._at], mask, *args[self._at + 1 :]), kwargs
        return args, {**kwargs, "attention_mask": mask}


def _unwrap_only_mask(model: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A model with one kind of layer expects `generate` to give it a tensor."""
    masks = kwargs.get("attention_mask")
    if isinstance(masks, dict) and _LAYERS in masks and len(masks) == 2:
        return args, {**kwargs, "attention_mask": next(iter(masks.values())), _MASKS: masks}
    return None


def _refuse_continuous_batching(*args: Any, **kwargs: Any) -> NoReturn:
    raise ValueError("attach cannot serve continuous batching, which builds masks of its own. Use generate")
