"""What array frameworks share: tensors go over as arrays, and gradients come from the framework's own vjp."""

import functools
import inspect
import math
import re
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib import resources, util
from typing import Any, ClassVar

import numpy as np
import torch

from opparity._cases.case import Case, Tensor, dtype_name, leaves, substitute
from opparity._core.errors import UsageError, summary
from opparity._core.vocabulary import Check
from opparity._targets.base import Batch, Died, Runner, Target, Unsupported
from opparity._targets.frameworks import interpreter, preludes, serving

Function = Callable[..., Any]


class Framework(Target):
    """It calls a catalog operator by its name, or the user's own function of arrays."""

    defaults: ClassVar[Mapping[str, Any]] = {"python": None}
    checks = frozenset({Check.FORWARD, Check.GRADIENT})
    batch_size, signatures, draws = 1, 100, 6
    fuses = False
    compile_seconds = 10
    package: ClassVar[str]
    wrappers: ClassVar[Mapping[str, str]] = {}
    """By variant, the source that makes `fn` compiled."""

    def __init__(self, variant: str, options: Mapping[str, Any], device: str) -> None:
        super().__init__(variant, options, device)
        if device != "cpu":
            raise UsageError(f"{self.package} runs on its own default device, so the target takes no --device.")
        self.prelude = resources.files(preludes).joinpath(f"of_{self.package}.py").read_text(encoding="utf-8")
        self.python = self.options["python"] and interpreter.executable(str(self.options["python"]))
        self._other = interpreter.Interpreter(self.python, self.prelude) if self.python else None
        if self._other:
            self._other.answer({"source": "fn = lambda: None", "arrays": [], "seed": 0, "wide": False}, None)
        elif util.find_spec(self.package) is None:
            raise UsageError(
                f"This target needs {self.package}. Install it here, or name an interpreter that has it "
                "with --target-option python=PATH."
            )

    def operator(self, case: Case) -> str:
        """The source of a function that takes the case's arguments. Raises `Unsupported` if there is none."""
        raise NotImplementedError

    def source(self, case: Case, own: bool, names: Sequence[str]) -> str:
        """Defines `fn`, a function of the case's arrays, which have these names. An `own` subject is `subject`."""
        if case.program or case.construction or case.state:
            raise Unsupported(f"{self.package} is called with functions, and this is a module or a program")
        variables = iter(names)
        written = [_written(value, variables) for value in case.args]
        written += [
            f"**{{{key!r}: {_written(v, variables)}}}" if not key.isidentifier() else f"{key}={_written(v, variables)}"
            for key, v in case.kwargs.items()
        ]
        callee = "subject" if own else self.operator(case)
        lines = [f"operator = {callee}\n\n"] if callee.startswith("lambda") else []
        lines += [f"def fn({', '.join(names)}):", f"    return {'operator' if lines else callee}({', '.join(written)})"]
        return "\n".join([*lines, *(["\n", self.wrappers[self.variant]] if self.variant else [])])

    def prepare(self, batch: Batch) -> Runner:
        (case,), (function,) = batch.cases, batch.functions
        if batch.reads_result:
            raise Unsupported("its result is defined only through further calls of PyTorch")
        source = self.source(case, function is not None, [f"x{n}" for n in range(len(case.arguments))])
        if function is not None and self._other:
            source = f"{self.definition(function)}\n{source}"

        def ask(tensors: Sequence[torch.Tensor], **more: Any) -> Any:
            request = {"source": source, "arrays": list(map(_packed, tensors)), "wide": is_wide(case, function), **more}
            return _unpacked(self._answer(request | {"seed": torch.initial_seed() % 2**31}, function))

        def run(*tensors: torch.Tensor) -> list[Any]:
            result = ask(tensors)
            outputs = leaves(result, torch.Tensor)
            if outputs and any(tensor.requires_grad for tensor in tensors):
                tracked = iter(_ByVjp.apply(ask, outputs, *tensors))
                result = substitute(result, torch.Tensor, lambda _: next(tracked))
            return [result]

        return run

    def definition(self, function: Function) -> str:
        """The user's function as source that defines `subject`, for another interpreter."""
        try:
            if inspect.isfunction(function) and function.__name__.isidentifier() and not function.__closure__:
                return f"{textwrap.dedent(inspect.getsource(function))}\n\nsubject = {function.__name__}"
        except OSError:
            pass
        raise Unsupported("another interpreter takes only a plain `def` that imports what it uses")

    @functools.cached_property
    def _runtime(self) -> serving.Runtime:
        return serving.Runtime(self.prelude)

    def _answer(self, request: dict[str, Any], function: Function | None) -> Any:
        try:
            return self._other.answer(request, self.timeout) if self._other else self._runtime.answer(request, function)
        except (Died, UsageError, MemoryError):
            raise
        except Exception as error:
            if function is None and (reason := self.declined(error)):
                raise Unsupported(reason) from error
            raise

    def declined(self, error: Exception) -> str | None:
        """Why an error of a catalog operator means that the framework does not offer the call."""
        said = re.sub(r"(?<![\w.])-?\d+\b", "N", summary(error, 100))
        return f"{self.package} does not take the call ({said})"

    def close(self) -> None:
        if self._other:
            self._other.close()


class _ByVjp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ask: Function, outputs: list[torch.Tensor], *tensors: torch.Tensor) -> Any:
        ctx.ask, ctx.tensors = ask, [tensor.detach() for tensor in tensors]
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *cotangents: torch.Tensor | None) -> Any:
        taking = [position for position, needs in enumerate(ctx.needs_input_grad[2:]) if needs]
        if any(t is not None and t.is_complex() for t in (*ctx.tensors, *cotangents)):
            raise Unsupported("frameworks differ in which conjugate is the gradient of complex numbers")
        given = {position: _packed(each) for position, each in enumerate(cotangents) if each is not None}
        found = dict(zip(taking, ctx.ask(ctx.tensors, taking=taking, cotangents=given), strict=True))
        return None, None, *map(found.get, range(len(ctx.tensors)))


def is_wide(case: Case, own: object) -> bool:
    """Whether 64-bit dtypes are switched on. The user's own function gets them only for float64 arguments."""
    return not own or any(spec.dtype in (torch.float64, torch.complex128) for spec in case.arguments.values())


def _packed(tensor: torch.Tensor) -> Any:
    if tensor.is_floating_point() and tensor.itemsize == 1:
        raise Unsupported("float8 cannot be passed through NumPy")
    values = tensor.detach().resolve_conj().resolve_neg()
    return serving.packed(
        (values.float() if values.dtype == torch.bfloat16 else values).numpy(), dtype_name(tensor.dtype)
    )


def _unpacked(value: Any) -> Any:
    """Only packed arrays are tuples."""
    if isinstance(value, dict):
        return {key: _unpacked(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_unpacked, value))
    if not isinstance(value, tuple):
        return value
    data, code, shape, dtype = value
    return torch.from_numpy(np.frombuffer(data, code).reshape(shape).copy()).to(getattr(torch, dtype))


def _written(value: Any, variables: Iterator[str]) -> str:
    if isinstance(value, Tensor):
        return next(variables)
    if isinstance(value, torch.dtype):
        return f"to_array(np.zeros(1, np.float32), {dtype_name(value)!r}).dtype"
    if type(value) in (tuple, list):
        items = "".join(f"{_written(item, variables)}, " for item in value)
        return f"[{items[:-2]}]" if type(value) is list else f"({items[: -1 if len(value) == 1 else -2]})"
    if type(value) is dict:
        return "{" + ", ".join(f"{key!r}: {_written(item, variables)}" for key, item in value.items()) + "}"
    if type(value) is float and not math.isfinite(value):
        return f'float("{value}")'
    if type(value) in (type(None), bool, int, float, complex, str, slice, type(...)):
        return repr(value)
    raise Unsupported(f"an argument of the type {type(value).__name__} has no counterpart")
