"""torch.compile with any registered backend."""

import contextlib
import itertools
import types
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch

from opparity._cases.case import Case
from opparity._core.errors import summary, unknown
from opparity._core.vocabulary import FURTHER, Check
from opparity._targets.base import Batch, Runner, Script, Target, Unsupported
from opparity._torch_private import compilers

_RECOMPILATIONS = 64
_numbers = itertools.count()


class Compile(Target):
    summary = "torch.compile with a registered backend, such as compile:aot_eager"
    defaults: ClassVar[Mapping[str, Any]] = {"dynamic": False, "fullgraph": True}
    checks = frozenset({Check.FORWARD, Check.GRADIENT, Check.LAYOUT, Check.MUTATION, Check.RNG, Check.REPEAT})
    # Whether an invalid call is rejected is mostly decided by tracing, and each one costs a compilation.
    checks_by_name = FURTHER | {Check.ERRORS}
    shares_random_draws = takes_scalars = True

    def __init__(self, variant: str, options: Mapping[str, Any], device: str) -> None:
        super().__init__(variant, options, device)
        self.verify()

    def verify(self) -> None:
        if self.variant not in compilers.compile_backends():
            hint = "Load one of your own with --import, after registering it with torch._dynamo.register_backend."
            raise unknown("compile backend", self.variant, compilers.compile_backends(), hint)

    def backend(self) -> Callable[..., Any]:
        return compilers.compile_backend(self.variant)

    def backend_for(self, batch: Batch) -> Callable[..., Any]:
        return self.backend()

    def prepare(self, batch: Batch) -> Runner:
        witness = _Witness(self.backend_for(batch))
        compiled = torch.compile(
            _with_own_cache(batch.forward),
            backend=witness,
            fullgraph=self.options["fullgraph"],
            dynamic=self._dynamic(batch.in_sequence),
        )

        def run(*tensors: torch.Tensor) -> list[Any]:
            witness.runs = 0
            try:
                with compilers.no_fallback(_RECOMPILATIONS) if batch.in_sequence else contextlib.nullcontext():
                    results = compiled(*tensors)
            except Exception as error:
                if compilers.dynamo_declined(error):
                    raise Unsupported(f"Dynamo could not trace it as one graph ({summary(error, 100)})") from error
                raise compilers.backend_cause(error) from None
            if not witness.runs:
                raise Unsupported("no compiled graph ran: the call has no operator, or Dynamo fell back to eager")
            return results

        return run

    def script(self, case: Case) -> Script:
        return Script(f"run = torch.compile(fn, backend={self.variant!r}, {self.common_arguments(case)})")

    def common_arguments(self, case: Case) -> str:
        return f"fullgraph={self.options['fullgraph']}, dynamic={self._dynamic(bool(case.history))}"

    def _dynamic(self, in_sequence: bool) -> bool | None:
        """None is PyTorch's default, under which a size turns symbolic when it first changes."""
        return self.is_dynamic or (None if in_sequence else False)


class _Witness:
    """A backend that counts the runs of the graphs it hands out."""

    def __init__(self, backend: Callable[..., Any]) -> None:
        self._backend = backend
        self.runs = 0

    def __call__(self, graph: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        compiled = self._backend(graph, inputs)

        def run(*args: Any) -> Any:
            self.runs += 1
            return compiled(*args)

        return run


def _with_own_cache(method: Any) -> Callable[..., Any]:
    """Dynamo caches graphs by code object, and by its name the sizes that have changed. Each batch gets its own."""
    code = method.__code__.replace(co_name=f"forward_{next(_numbers)}")
    function = types.FunctionType(code, method.__globals__, method.__name__)
    return types.MethodType(function, method.__self__)
