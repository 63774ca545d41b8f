"""Every private part of torch that pymask uses, and every workaround for a version of torch.

A later torch may rename any of these. So each is looked up by name and has a substitute, which may
be slower but is never wrong, and importing this module cannot fail.
"""

import contextlib
import functools
import importlib
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

_Function = TypeVar("_Function", bound=Callable[..., object])
_Dict = TypeVar("_Dict", bound=dict[Any, Any])
_Tensor = TypeVar("_Tensor", bound=Tensor)


def _find(path: str, substitute: Any = None) -> Any:
    found: Any = torch
    for name in path.split("."):
        found = getattr(found, name, None)
    return substitute if found is None else found


def _load(module: str, name: str) -> Any:
    """Finds a name in a module that is slow to import, and so is imported only now."""
    try:
        return getattr(importlib.import_module(module), name, None)
    except ImportError:
        return None


def _perhaps() -> bool:
    return True


# Each of these reads state that belongs to the calling thread.
has_dispatch_mode: Callable[[], object] = _find("_C._len_torch_dispatch_stack", _perhaps)
has_function_mode: Callable[[], bool] = _find("_C._is_torch_function_mode_enabled", _perhaps)
has_transform: Callable[[], bool] = _find("_C._are_functorch_transforms_active", _perhaps)
has_profiler: Callable[[], bool] = _find("_C._autograd._profiler_enabled", _perhaps)
has_jit_tracer: Callable[[], bool] = _find("_C._is_tracing", torch.jit.is_tracing)  # type: ignore[attr-defined]
is_in_bad_fork: Callable[[], bool] = _find("cuda._is_in_bad_fork", lambda: False)

_transforms = _find("_C._functorch.get_interpreter_stack")
_dispatch_mode = _find("_C._get_dispatch_mode")
_FAKE, _PROXY = _find("_C._TorchDispatchModeKey.FAKE"), _find("_C._TorchDispatchModeKey.PROXY")
_includes_key, _PRE_DISPATCH = (
    _find("_C._dispatch_tls_is_dispatch_key_included"),
    _find("_C.DispatchKey.PreDispatch"),
)
_is_fake = _find(
    "_subclasses.fake_tensor.is_fake", lambda tensor: tensor.untyped_storage().device.type == "meta"
)


_use_count = _find("_C._storage_Use_Count")
# How many tensors and Python objects hold a storage. Where it is None, no CPU memory is cached.
storage_use_count: Callable[[Any], int] | None = _use_count and (lambda storage: _use_count(storage._cdata))


def has_storage(tensor: Tensor) -> bool:
    try:
        tensor.data_ptr()
    except RuntimeError:
        return False
    return True


def is_rewriting(tensors: "list[Tensor] | tuple[Tensor, ...]") -> bool:
    """Whether vmap or functionalize is active. Neither has a rule for pymask's ops."""
    if _transforms is None:
        return not all(map(has_storage, tensors))
    return any(layer.key().name in ("Vmap", "Functionalize") for layer in _transforms() or ())


def is_recording(tensors: "list[Tensor] | tuple[Tensor, ...]") -> bool:
    """Whether this thread's ops go into a graph, or have no values."""
    if any(part is None for part in (_dispatch_mode, _FAKE, _PROXY, _includes_key, _PRE_DISPATCH)):
        from torch.fx.experimental.proxy_tensor import get_proxy_mode

        if get_proxy_mode() is not None or type(torch.empty(0)) is not Tensor:
            return True
    elif (
        _dispatch_mode(_FAKE) is not None
        or _dispatch_mode(_PROXY) is not None
        or _includes_key(_PRE_DISPATCH)
    ):
        return True
    return any(type(tensor) is not Tensor and _is_fake(tensor) for tensor in tensors)


def constant_when_compiled(function: _Function) -> _Function:
    """torch.compiler.assume_constant_result, without its slow import of dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@constant_when_compiled
def is_exporting() -> bool:
    """Whether any thread is exporting. Traced inline, some versions say so under torch.compile too."""
    return torch.compiler.is_exporting()


@constant_when_compiled
def teach_dynamo_to_invert() -> None:
    """Lets dynamo trace `~` on pymask's objects. Before torch 2.14 it does so on no Python object."""
    builtin = getattr(sys.modules.get("torch._dynamo.variables.builtin"), "BuiltinVariable", None)
    if builtin is None or hasattr(builtin, "call_invert"):
        return

    def call_invert(self: Any, translator: Any, operand: Any) -> Any:
        is_ours = type(getattr(operand, "value", None)).__module__.partition(".")[0] == "pymask"
        return operand.call_method(translator, "__invert__", [], {}) if is_ours else None

    builtin.call_invert = call_invert
    getattr(builtin, "call_function_handler_cache", {}).clear()


# SDPA's own kernel for the CPU, which also gives the log-sum-exp. Without it, matmuls serve.
cpu_flash: Any = _find("_scaled_dot_product_flash_attention_for_cpu")
cpu_flash_backward: Any = _find("ops.aten._scaled_dot_product_flash_attention_for_cpu_backward")


def has_cpu_flash() -> bool:
    """Whether the CPU's flash kernel exists and is enabled. CUDA's flag switches it too."""
    return (
        cpu_flash is not None and cpu_flash_backward is not None and torch.backends.cuda.flash_sdp_enabled()
    )


def has_forward_ad() -> bool:
    """Whether forward-mode AD is on. If this cannot tell, a dual tensor gets torch's own error."""
    return getattr(torch.autograd.forward_ad, "_current_level", -1) >= 0


@constant_when_compiled
def has_triton() -> bool:
    """Whether Inductor has Triton. A wrong True is found out when the compiler fails."""
    return bool((_load("torch.utils._triton", "has_triton") or _perhaps)())


@contextlib.contextmanager
def compile_settings(recompile_limit: int) -> Iterator[None]:
    """Raises dynamo's limit for a while, and compiles each backward pass with its forward pass.

    Without those settings, the limit is met sooner, and a backward pass fails only once it is run.
    """
    with contextlib.ExitStack() as stack:
        for module, name, least in (
            ("torch._dynamo", "recompile_limit", recompile_limit),
            ("torch._functorch", "force_non_lazy_backward_lowering", True),
        ):
            config = _load(module, "config")
            if getattr(config, name, least) < least:
                stack.enter_context(config.patch({name: least}))
        yield


def compile_errors() -> tuple[type[Exception], ...]:
    """What torch.compile raises when it, and not the compiled code, fails."""
    names = "TorchDynamoException", "FailOnRecompileLimitHit"
    return tuple(filter(None, (_load("torch._dynamo.exc", name) for name in names)))


def flex_indexing() -> contextlib.AbstractContextManager[object] | None:
    """The mode under which torch runs a mask_mod, which changes what some indexing means."""
    try:  # dynamo can trace an import statement, and not `_load`
        from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
    except ImportError:
        return None
    return TransformGetItemToIndex()


def schemas_of(op: Any) -> list[Any] | None:
    """The schema of each overload that a member of `torch.ops` may call. It is None for anything else."""
    if hasattr(op, "_schema"):
        return [op._schema]
    return list(op._schemas.values()) if hasattr(op, "_schemas") else None


def version_of(tensor: Tensor) -> int:
    """A number that each write raises. It is 0 in traced code, and for a tensor made in inference mode."""
    return 0 if torch.compiler.is_dynamo_compiling() or tensor.is_inference() else tensor._version


def _assert(condition: Tensor, message: str) -> None:
    if not condition:
        raise RuntimeError(message)


# Stops the program unless a 0-dim tensor is true. It can be traced and captured, and does not sync.
assert_on_device: Callable[[Tensor, str], None] = _find("_assert_async", _assert)


def flatten_as_dict(kind: type[_Dict]) -> type[_Dict]:
    """Lets export, FSDP and the other users of torch's pytrees see into a subclass of dict."""
    register = _find("utils._pytree.register_pytree_node", lambda *_, **__: None)
    register(
        kind,
        lambda entries: (list(entries.values()), list(entries)),
        lambda values, keys: kind(zip(keys, values, strict=True)),
        serialized_type_name=f"pymask.{kind.__name__}",
        flatten_with_keys_fn=lambda entries: (
            [(_find("utils._pytree.MappingKey")(key), value) for key, value in entries.items()],
            list(entries),
        ),
    )
    return kind


def inherit_dynamic(outer: Tensor, inner: list[Tensor]) -> None:
    """Lets the sizes inside a subclass vary, if `mark_dynamic` was called on it."""
    if vars(outer).get("_dynamo_dynamic_indices") or vars(outer).get("_dynamo_weak_dynamic_indices"):
        for tensor in inner:
            _load("torch._dynamo", "maybe_mark_dynamic")(tensor, list(range(tensor.dim())))


def has_proxy_mode() -> bool:
    """Whether `make_fx` is recording."""
    return bool(has_dispatch_mode()) and _dispatch_mode is not None and _dispatch_mode(_PROXY) is not None


def mark_static(tensor: Tensor) -> None:
    """Keeps torch.compile from making the tensor's sizes symbolic."""
    mark = _load("torch._dynamo", "mark_static")
    if mark is not None:
        mark(tensor)


def add_write_order(block_mask: Any, kv_order: bool) -> None:
    """What `create_block_mask(compute_dq_write_order=True)` adds to a BlockMask."""
    compute = _load("torch.nn.attention.flex_attention", "_compute_dq_write_order_from_block_mask")
    if compute is None:
        raise RuntimeError(f"pymask does not know how torch {torch.__version__} computes dq_write_order")
    block_mask.dq_write_order, block_mask.dq_write_order_full = compute(block_mask, dq_kv_order=kv_order)
    block_mask.dq_kv_order_spt = kv_order


def teach_block_masks_to_move(move: Callable[[Any, Any], Any]) -> None:
    """Makes `BlockMask.to` call `move(mask_mod, device)`, where it would leave a mask_mod's tensors behind.

    A subclass would be lost in every copy that torch makes, and unknown to pytrees.
    """
    from torch.nn.attention.flex_attention import BlockMask

    plain = BlockMask.to
    if getattr(plain, "move", None) is move:
        return

    @functools.wraps(plain)
    def to(self: Any, device: Any, *arguments: Any, **options: Any) -> Any:
        moved = plain(self, device, *arguments, **options)
        moved.mask_mod = move(moved.mask_mod, device)
        return moved

    to.move = move  # type: ignore[attr-defined]
    BlockMask.to = to  # type: ignore[method-assign]


# What a tensor subclass without memory is made with. If any is missing, `to_lazy` builds its mask.
_make_wrapper = _find("Tensor._make_wrapper_subclass")
_forbid_access = _find("_C._set_throw_on_mutable_data_ptr")
share_storage: Any = _find("_functionalize_unsafe_set")
without_subclass_functions: Any = _find("_C.DisableTorchFunctionSubclass")
without_dispatch_modes: Any = _find("utils._python_dispatch._disable_current_modes")
# torch.compiler.disable, which imports dynamo only when the function is first called.
never_compiled: Callable[[_Function], _Function] = _find("_disable_dynamo", lambda function: function)
# Dynamo breaks its graph at an op that raises this.
untraceable: Any = _find("_subclasses.fake_tensor.UnsupportedOperatorException")
HAS_WRAPPER_TENSORS = all(
    (
        _make_wrapper,
        _forbid_access,
        share_storage,
        without_subclass_functions,
        without_dispatch_modes,
        untraceable,
    )
)


def new_wrapper_tensor(kind: type[_Tensor], *layout: Any, **options: Any) -> _Tensor:
    """A tensor without memory. Native code that asks for its address raises."""
    tensor: _Tensor = _make_wrapper(kind, *layout, storage_size=0, **options)
    _forbid_access(tensor)
    return tensor


def refuse_as_data(kind: type[Tensor]) -> object:
    """Makes `plain.data = wrapper` raise while the result is kept, since reading `plain` would crash.

    The assignment asks no subclass on its right. It does call this op, and only subclasses have this key.
    """
    op, key = _find("ops.aten._has_compatible_shallow_copy_type.default"), "PythonTLSSnapshot"
    if op is None or _find(f"_C.DispatchKey.{key}") is None:
        return None
    library, original = torch.library.Library("aten", "IMPL"), torch.library.get_kernel(op, key)

    def kernel(keys: Any, tensor: Tensor, other: Tensor) -> Any:
        is_refused = isinstance(other, kind) and not isinstance(tensor, kind)
        return not is_refused and original.call_boxed(keys, tensor, other)

    library.impl(op, kernel, key, with_keyset=True)
    return library


def written_arguments(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that an op may write into, now or by an alias. Collectives and `set_` declare too few."""
    schema, writes_all = op._schema, op.namespace == "c10d" or op.overloadpacket is torch.ops.aten.set_
    given = dict(zip([argument.name for argument in schema.arguments], args, strict=False)) | kwargs
    return [
        given.get(argument.name)
        for argument in schema.arguments
        if writes_all or (argument.alias_info is not None and argument.alias_info.is_write)
    ]


# Importing dynamo is slow, so if it is not loaded yet, this waits for a Mask to be built under it.
teach_dynamo_to_invert()
