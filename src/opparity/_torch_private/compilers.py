"""The private APIs of Dynamo, Inductor and the exporters."""

import contextlib
import copy
import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import torch


def uncompiled() -> contextlib.AbstractContextManager[Any]:
    """Makes torch.compile wrappers run their eager function."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else contextlib.nullcontext()


def exported_enum(kind: str, number: int) -> Any:
    """A `scalar_type`, `layout` or `memory_format`, by its number in a saved program."""
    serialize = importlib.import_module("torch._export.serde.serialize")
    return getattr(serialize, f"_SERIALIZE_TO_TORCH_{'DTYPE' if kind == 'scalar_type' else kind.upper()}")[number]


def never_compiled(function: Any, callees: bool = True) -> Any:
    """Keeps Dynamo out of a function, without importing Dynamo."""
    frames = torch._C._dynamo.eval_frame
    skip, default = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip if callees else default))
    return function


@contextlib.contextmanager
def compiled_calls(at_first: Callable[[], Any] = lambda: None) -> Iterator[list[int]]:
    """Lists how many graphs ran in each call of the user's torch.compile wrappers, and announces the first call."""
    graphs: list[int] = []
    frames: Any = sys.modules.get("torch._dynamo.eval_frame")
    if frames is None:
        yield graphs
        return
    original = frames._callback_from_stance

    # Wrappers pass their callback through this function, and so does the `disable` around each graph.
    def observed(callback: Any) -> Any:
        caller = sys._getframe(2)
        if callback is None:
            if graphs and any(name.startswith("__compiled_fn") for name in caller.f_code.co_names):
                graphs[-1] += 1
        elif not caller.f_globals.get("__name__", "").startswith(("torch._higher_order_ops", "torch.nn.attention")):
            if not graphs:
                at_first()
            graphs.append(0)
        return original(callback)

    frames._callback_from_stance = observed
    try:
        yield graphs
    finally:
        frames._callback_from_stance = original


@contextlib.contextmanager
def no_fallback(recompilations: int) -> Iterator[Callable[[BaseException], bool]]:
    """Makes Dynamo raise where it would give a function up for good. Yields the test for such an exception."""
    dynamo = sys.modules.get("torch._dynamo")
    if dynamo is None:
        yield lambda error: False
        return
    config, errors = dynamo.config, dynamo.exc
    hidden = (errors.FailOnRecompileLimitHit, errors.TorchDynamoException if config.suppress_errors else ())
    limit = max(config.recompile_limit, recompilations)
    with config.patch(suppress_errors=False, fail_on_recompile_limit_hit=True, recompile_limit=limit):
        yield lambda error: isinstance(error, hidden)


@contextlib.contextmanager
def compilations_forgotten() -> Iterator[None]:
    """Afterwards, what was compiled in the block has all its recompilations again, and no axis has turned dynamic."""
    native = torch._C._dynamo.eval_frame

    def entries() -> dict[int, tuple[Any, int]]:
        dynamo = sys.modules.get("torch._dynamo")
        codes = [code for weak in (dynamo.convert_frame.input_codes.seen if dynamo else ()) if (code := weak())]
        return {id(code): (code, len(native._debug_get_cache_entry_list(code))) for code in codes}

    before = entries()
    shapes = copy.deepcopy(getattr(sys.modules.get("torch._dynamo.pgo"), "_CODE_STATE", None))
    try:
        yield
    finally:
        for key, (code, count) in entries().items():
            if count > before.get(key, (code, 0))[1]:
                native.reset_code(code)
                vars(sys.modules["torch._dynamo.pgo"])["_CODE_STATE"] = shapes


def compiled_parts(value: Any) -> tuple[Any, dict[str, Any]] | None:
    """The arguments from which torch.compile made this function or module, if it did."""
    if (context := _compile_context(value)) is None:
        return None
    backend: Any = torch._dynamo.eval_frame.innermost_backend(context.callback)
    if isinstance(backend, torch._TorchCompileInductorWrapper):
        arguments: dict[str, Any] = {"options": backend.config}
    else:
        name = getattr(backend, "compiler_name", None)
        function = getattr(backend, "compiler_fn", backend)
        arguments = {"backend": name if name in compile_backends() else function, **getattr(backend, "kwargs", {})}
    arguments |= {"fullgraph": getattr(context, "fullgraph", False), "dynamic": context._dynamic}
    original = value._orig_mod if isinstance(value, torch.nn.Module) else value.__wrapped__
    # Dynamo wraps PyTorch's own callables once more.
    if inspect.isfunction(original) and original.__globals__["__name__"] == "torch._dynamo.external_utils":
        original = inspect.getclosurevars(original).nonlocals["fn"]
    return original, arguments


def compiled_like(model: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    """The function, compiled by the very backend of `model`, so that the two share their graphs."""
    return _compile_context(model)(function)


def _compile_context(value: Any) -> Any:
    if isinstance(value, torch.nn.Module):
        context = vars(value).get("dynamo_ctx")
    elif inspect.isfunction(value) and value.__code__.co_name == "compile_wrapper":
        context = inspect.getclosurevars(value).nonlocals.get("self")
    else:
        return None
    return context if getattr(context, "callback", None) else None


def copy_module(module: torch.nn.Module, memo: dict[int, Any]) -> torch.nn.Module:
    """A deep copy that is compiled as the module is. A plain one drops `compile()`, or keeps calling the original."""
    parts = list(module.modules())
    memo |= {id(context): context for part in parts if (context := _compile_context(part))}
    twin = copy.deepcopy(module, memo)
    for part in parts:
        for name, value in vars(part).items():
            if inspect.isfunction(value) and (made := compiled_parts(value)) and id(part) in memo:
                owner = getattr(made[0], "__self__", None)
                if id(owner) in memo:
                    vars(memo[id(part)])[name] = compiled_like(value, copy.deepcopy(made[0], memo))
    return twin


def is_traced(value: Any) -> bool:
    """Whether this is a tensor without elements, left over from tracing."""
    return isinstance(value, torch._subclasses.FakeTensor | torch._subclasses.functional_tensor.FunctionalTensor)


def compile_backends() -> list[str]:
    return torch.compiler.list_backends(exclude_tags=())


def compile_backend(name: str) -> Callable[..., Any]:
    from torch._dynamo import lookup_backend

    return lookup_backend(name)


def inductor_backend(options: Mapping[str, Any], dynamic: bool) -> Callable[..., Any]:
    return torch._TorchCompileInductorWrapper(None, dict(options), dynamic)


@contextlib.contextmanager
def cpp_kernels_from(make: Callable[[Sequence[str], str], Callable[..., None]]) -> Iterator[None]:
    """Inductor hands `make` each C++ kernel's argument types and source, those of the backward pass too."""
    from torch._functorch import config
    from torch._inductor.async_compile import AsyncCompile

    with (
        mock.patch.object(AsyncCompile, "cpp_pybinding", staticmethod(make)),
        config.patch(force_non_lazy_backward_lowering=True),
    ):
        yield


def build_cpp_kernel(types: Sequence[str], source: str) -> Callable[..., None]:
    from torch._inductor.codecache import CppPythonBindingsCodeCache

    return CppPythonBindingsCodeCache.load_pybinding(types, source)


def inductor_mode(mode: str) -> dict[str, Any]:
    from torch._inductor import list_mode_options

    return dict(list_mode_options(mode))


def inductor_freezing() -> contextlib.AbstractContextManager[Any]:
    from torch._inductor import config

    return config.patch(freezing=True)


def settle_inductor_folders() -> None:
    """Inductor derives its cache's and its headers' folders from the temporary folder, on first use and on import."""
    from torch._inductor import codecache

    codecache.cache_dir()


@contextlib.contextmanager
def onnx_registry_reused() -> Iterator[None]:
    """The exporter otherwise parses the source of every translation for each model, which is half of its time."""
    from torch.onnx._internal.exporter._registration import ONNXRegistry

    original = vars(ONNXRegistry)["from_torchlib"]
    setattr(ONNXRegistry, "from_torchlib", classmethod(_remembered(original.__func__)))  # noqa: B010 (mypy refuses `=`)
    try:
        yield
    finally:
        setattr(ONNXRegistry, "from_torchlib", original)  # noqa: B010


def composites_listed_once() -> contextlib.AbstractContextManager[Any]:
    """An export otherwise asks the dispatcher for all its composite operators anew for each of dozens of namespaces."""
    utilities, name = importlib.import_module("torch._export.utils"), "_materialize_cpp_cia_ops"
    return mock.patch.object(utilities, name, functools.cache(getattr(utilities, name)))


@functools.cache
def _remembered(function: Callable[..., Any]) -> Callable[..., Any]:
    return functools.cache(function)


def has_cpp_compiler() -> bool:
    from torch._inductor.cpp_builder import get_cpp_compiler

    try:
        get_cpp_compiler()
    except RuntimeError:
        return False
    return True


def dynamo_declined(error: BaseException) -> bool:
    """Whether Dynamo could not trace the call, as opposed to the backend failing on the graph."""
    from torch._dynamo import exc

    untraceable = (exc.TorchDynamoException, exc.FailOnRecompileLimitHit)
    return isinstance(error, untraceable) and not isinstance(error, exc.ShortenTraceback)


def backend_cause(error: BaseException) -> BaseException:
    """The exception that a compile backend raised, without Dynamo's wrapping."""
    return getattr(error, "inner_exception", error)
