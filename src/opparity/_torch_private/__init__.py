"""Every use of a private PyTorch API, so that an upgrade breaks one package. Those of compilers are in `compilers`."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from opparity._torch_private.compilers import never_compiled


class DispatchMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # The default wraps the handler in a way that imports Dynamo, which takes a second.
        return False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(type(value) is torch.Tensor and is_zero_tensor(value) for value in args) and not op.is_view:
            # A mode runs below the layer that gives these their memory, and a kernel would read a null pointer.
            args = [_with_memory(value) for value in args]
        return self.dispatch(op, args, kwargs or {})

    def dispatch(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


def _with_memory(value: Any) -> Any:
    if type(value) is torch.Tensor and is_zero_tensor(value):
        return torch.zeros(value.shape, dtype=value.dtype, device=value.device)
    return value


def switches() -> dict[str, tuple[Callable[[], Any], Callable[[Any], Any]]]:
    """How to read and write each process-wide switch, by the public statement that sets it.

    A switch that changes others comes before them. The public attributes are slow, and can be frozen.
    """
    native, bind = torch._C, functools.partial

    def named(name: str) -> tuple[Any, Any]:
        return getattr(native, f"_get_{name}"), getattr(native, f"_set_{name}")

    def legacy(name: str) -> tuple[Any, Any]:
        """These cannot be read while `fp32_precision` contradicts them, and are then None."""
        read, write = named(name)

        def read_or_none() -> Any:
            try:
                return read()
            except RuntimeError:
                return None

        return read_or_none, lambda value: value is None or write(value)

    def fp32(*key: str) -> tuple[Any, Any]:
        return bind(native._get_fp32_precision_getter, *key), bind(native._set_fp32_precision_setter, *key)

    def default_device() -> str | None:
        context = torch._GLOBAL_DEVICE_CONTEXT.__dict__.get("device_context")
        return None if context is None else str(context.device)

    table = {
        "set_grad_enabled({!r})": (torch.is_grad_enabled, native._set_grad_enabled),
        "set_default_dtype({!r})": (torch.get_default_dtype, torch.set_default_dtype),
        "set_default_device({!r})": (default_device, torch.set_default_device),
        "set_deterministic_debug_mode({!r})": (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
        "set_flush_denormal({!r})": (lambda: sys.float_info.min / 2 == 0, torch.set_flush_denormal),
        "set_anomaly_enabled({!r})": (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
        "utils.deterministic.fill_uninitialized_memory = {!r}": named("deterministic_fill_uninitialized_memory"),
        "backends.fp32_precision = {!r}": fp32("generic", "all"),
        "backends.cudnn.fp32_precision = {!r}": fp32("cuda", "all"),
        "backends.mkldnn.fp32_precision = {!r}": fp32("mkldnn", "all"),
        "set_float32_matmul_precision({!r})": legacy("float32_matmul_precision"),
        "backends.cudnn.allow_tf32 = {!r}": legacy("cudnn_allow_tf32"),
    }
    for path in ("cuda.matmul", "cudnn.conv", "cudnn.rnn", "mkldnn.matmul", "mkldnn.conv", "mkldnn.rnn"):
        table[f"backends.{path}.fp32_precision = {{!r}}"] = fp32(*path.replace("cudnn", "cuda").split("."))
    for path in ("mkldnn.enabled", "mkldnn.deterministic", "cudnn.enabled", "cudnn.deterministic", "cudnn.benchmark"):
        table[f"backends.{path} = {{!r}}"] = named(path.replace(".", "_"))
    for name in ("fp16_accumulation", "fp16_reduced_precision_reduction", "bf16_reduced_precision_reduction"):
        accessors = named(f"cublas_allow_{name}")[0], bind(setattr, torch.backends.cuda.matmul, f"allow_{name}")
        table[f"backends.cuda.matmul.allow_{name} = {{!r}}"] = accessors
    for name in ("flash", "mem_efficient", "math", "cudnn"):
        accessors = getattr(native, f"_get_{name}_sdp_enabled"), getattr(native, f"_set_sdp_use_{name}")
        table[f"backends.cuda.enable_{name}_sdp({{!r}})"] = accessors
    for device in ("cpu", "cuda", "xpu", "mps", "privateuseone"):
        dtype = bind(torch.get_autocast_dtype, device), bind(torch.set_autocast_dtype, device)
        enabled = bind(torch.is_autocast_enabled, device), bind(torch.set_autocast_enabled, device)
        table[f"set_autocast_dtype({device!r}, {{!r}})"] = dtype
        table[f"set_autocast_enabled({device!r}, {{!r}})"] = enabled
    return {f"torch.{statement}": accessors for statement, accessors in table.items()}


InferenceMode = torch._C._InferenceMode
"""`torch.inference_mode` without its Python wrapper."""
_POSITION = slice(8, 24)
"""In the state of a CPU generator, the bytes after its seed, which count its draws."""
_AT_THE_START = torch.Generator().get_state().numpy()[_POSITION].tobytes()


def has_drawn(state: torch.Tensor, seed: int) -> bool:
    """Whether a CPU generator in this state has been used or seeded again since it got this seed."""
    return state.numpy()[: _POSITION.stop].tobytes() != (seed % 2**64).to_bytes(8, sys.byteorder) + _AT_THE_START


class Parameter(NamedTuple):
    name: str
    default: Any
    written: bool
    is_out: bool
    type: str


def call_kernel(op: Any, device: torch.device, args: Any, kwargs: Any) -> Any:
    """Calls an operator's kernel for this device, past any dispatch mode."""
    key = getattr(torch.DispatchKey, device.type.upper(), torch.DispatchKey.PrivateUse1)
    return op.redispatch(torch.DispatchKeySet(key), *args, **kwargs)


@contextlib.contextmanager
def silent_vmap_fallback() -> Iterator[None]:
    """`vmap` warns from C++, where no filter reaches, of each operator that it loops over."""
    torch._C._functorch._set_vmap_fallback_warning_enabled(False)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch._C._functorch._set_vmap_fallback_warning_enabled(True)  # type: ignore[attr-defined]


@contextlib.contextmanager
def transforms_unwound() -> Iterator[None]:
    """A traced graph that raises inside a transform leaves its level open, and no other could be entered after it."""
    forward_ad, functorch = torch.autograd.forward_ad, torch._C._functorch
    level, depth = forward_ad._current_level, functorch.get_dynamic_layer_stack_depth()
    transforms: Any = sys.modules["torch._functorch.eager_transforms"]
    nesting = transforms.JVP_NESTING
    try:
        yield
    except Exception:
        functorch.pop_dynamic_layer_stack_and_undo_to_depth(depth)
        transforms.JVP_NESTING = nesting
        forward_ad._current_level = level
        with contextlib.suppress(RuntimeError):
            torch._C._exit_dual_level(level=level + 1)
        raise


def custom_operator_name(function: Any) -> str | None:
    return function._qualname if isinstance(function, torch.library.CustomOpDef) else None


def op_name(op: Any) -> str:
    """The name with its namespace and without the overload, such as `aten::add_`."""
    return op._schema.name


@functools.cache
def parameters(op: Any) -> tuple[Parameter, ...]:
    return tuple(
        Parameter(a.name, a.default_value, bool(a.alias_info and a.alias_info.is_write), a.is_out, str(a.type))
        for a in op._schema.arguments
    )


def keyword_only(op: Any) -> list[bool]:
    return [argument.kwarg_only for argument in op._schema.arguments]


def aten_overloads() -> tuple[list[str], set[str], set[str]]:
    """All that the dispatcher has, those that are neither composite nor `out=`, and Core ATen's among the latter."""
    every, kernels, core = [], set(), set()
    for name in sorted(name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")):
        packet, _, variant = name.removeprefix("aten::").partition(".")
        every.append(str(op := getattr(getattr(torch.ops.aten, packet), variant or "default")))
        composite = torch._C._dispatch_has_kernel_for_dispatch_key(name, "CompositeImplicitAutograd")
        if not (composite or any(parameter.is_out for parameter in parameters(op))):
            kernels.add(every[-1])
            core |= {every[-1]} if torch.Tag.core in op.tags else set()
    return every, kernels, core


def by_name(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """A call's arguments, the positional ones first."""
    return dict(zip((parameter.name for parameter in parameters(op)), args, strict=False)) | dict(kwargs)


def without_outs(op: Any, arguments: Mapping[str, Any]) -> dict[str, Any]:
    outs = {parameter.name for parameter in parameters(op) if parameter.is_out}
    return {name: value for name, value in arguments.items() if name not in outs}


def softmax_backward(grad_output: torch.Tensor, output: torch.Tensor, dim: int) -> torch.Tensor:
    return torch._softmax_backward_data(grad_output, output, dim, output.dtype)


def decomposition(op: Any) -> Callable[..., Any] | None:
    """None for a scan, whose decomposition takes memory quadratic in the length."""
    from torch._decomp import decomposition_table

    return None if op_name(op).removesuffix("_") in ("aten::cumsum", "aten::cumprod") else decomposition_table.get(op)


@functools.cache
def functional_form(op: Any) -> Any | None:
    """The overload that returns what an in-place or `out=` operator writes."""

    def inputs(overload: Any) -> list[tuple[str, str]]:
        return [(a.name, str(a.type)) for a in overload._schema.arguments if not a.is_out]

    namespace, _, name = op_name(op).partition("::")
    packet = getattr(getattr(torch.ops, namespace), name.removesuffix("_"), None)
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    return next((o for o in overloads if not o._schema.is_mutable and inputs(o) == inputs(op)), None)


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def in_custom_function() -> bool:
    """Inside the forward of an autograd.Function. Unlike no_grad, it also switches forward-mode off."""
    return not torch._C._is_fwd_grad_enabled()


MODULE_CALL = torch.nn.Module._call_impl.__code__
"""The code of the frame whose `self` is a running module."""
BACKWARD_CALL = torch.autograd.graph._engine_run_backward.__code__


def running_node() -> tuple[str, int] | None:
    """The name and sequence number of the autograd node that is being evaluated."""
    node = torch._C._current_autograd_node()
    return None if node is None else (node.name(), node._sequence_nr())


def next_sequence_number() -> int:
    return torch._C._autograd._get_sequence_nr()


def dispatch_modes() -> list[TorchDispatchMode]:
    return torch.utils._python_dispatch._get_current_dispatch_mode_stack()


def is_faking() -> bool:
    """Whether operators only propagate shapes, as they do inside compilers."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def is_composite(op: Any) -> bool:
    """Whether the operator is defined only in terms of others, for dense tensors."""
    name, has = op.name(), torch._C._dispatch_has_kernel_for_dispatch_key
    own = ("CPU", "CUDA", "XPU", "MPS", "PrivateUse1", "CompositeExplicitAutograd")
    known = torch._C._dispatch_has_kernel(name)
    return known and has(name, "CompositeImplicitAutograd") and not any(has(name, key) for key in own)


def call_composite(op: Any, args: Any, kwargs: Mapping[str, Any]) -> Any:
    """Runs eager's own definition, where `decompose` would prefer one written for compilers."""
    return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def is_profiling() -> bool:
    return torch.autograd._profiler_enabled()


def profiler_range(name: str) -> Any:
    """Like `record_function`, without a call of an operator."""
    return torch._C._profiler._RecordFunctionFast(name)


def through_custom_functions(through: Callable[..., Any]) -> contextlib.ExitStack:
    """Until the result is closed, `through(cls, apply, args, kwargs)` makes each call of an autograd.Function."""
    # Up to 2.13, `Function.apply` looks its base's up on every call, so one that was bound earlier is caught too.
    # From 2.14 it is the C++ method itself.
    native = vars(torch._C._FunctionBase)["apply"]
    direct = vars(torch.autograd.Function)["apply"] is native
    base = torch.autograd.Function if direct else torch.autograd.function._SingleLevelFunction

    def forward(cls: Any, *args: Any, **kwargs: Any) -> Any:
        return through(cls, native.__get__(None, cls), args, kwargs)

    undo = contextlib.ExitStack()
    setattr(base, "apply", classmethod(never_compiled(forward, callees=False)))  # noqa: B010 (mypy refuses `=`)
    undo.callback(*((setattr, base, "apply", native) if direct else (delattr, base, "apply")))
    return undo


def public_apply(cls: Any, native: Callable[..., Any]) -> Callable[..., Any]:
    """What `cls.apply` is outside `through_custom_functions`, which gave the `native` one."""
    return cls.apply if cls.apply.__module__ != __name__ else native


def around_custom_functions(around: Callable[[str, bool], Any]) -> contextlib.ExitStack:
    """Until the result is closed, autograd.Functions run inside `with around(name, is_backward)`."""

    def forward(cls: Any, apply: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        with around(cls.__name__, False):
            return apply(*args, **kwargs)

    def backward(self: Any, original: Callable[..., Any], *args: Any) -> Any:
        with around(type(self).__name__, True):
            return original(self, *args)

    undo, node = (
        through_custom_functions(never_compiled(forward, callees=False)),
        torch.autograd.function.BackwardCFunction,
    )
    for name in {"apply", "apply_boxed"} & set(vars(node)):
        undo.callback(setattr, node, name, original := vars(node)[name])
        setattr(node, name, functools.partialmethod(never_compiled(backward, callees=False), original))
    return undo


def is_operator(target: Any) -> bool:
    return isinstance(target, torch._ops.OpOverload)


def is_wrapper(tensor: torch.Tensor) -> bool:
    """A subclass or functorch wrapper, whose elements are not in its own storage."""
    dispatches = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return dispatches or not torch._C._has_storage(tensor)


def op_infos() -> list[Any]:
    """PyTorch's own table of test samples. Importing it forbids setting backend flags, which is undone here."""
    frozen = torch.backends.flags_frozen()
    try:
        from torch.testing._internal.common_methods_invocations import op_db
    finally:
        torch.backends.flags_frozen.__globals__["__allow_nonbracketed_mutation_flag"] = not frozen
    return op_db


def version_of(tensor: torch.Tensor) -> int:
    """Goes up with every write to the tensor or to a view of it, unless it was made in inference mode."""
    return 0 if tensor.is_inference() else tensor._version


def is_zero_tensor(tensor: torch.Tensor) -> bool:
    """Autograd's storage-free tensor of zeros."""
    return tensor._is_zerotensor()


def plans_placements(frame: FrameType) -> bool:
    """Whether this is the part of DTensor that picks a strategy for an operator."""
    return frame.f_globals.get("__name__") == "torch.distributed.tensor._sharding_prop"
