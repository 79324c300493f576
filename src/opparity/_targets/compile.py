"""torch.compile with any registered backend."""

import types
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch

from opparity import _torch_private as private
from opparity._cases.case import Case
from opparity._core.errors import summary, unknown
from opparity._core.vocabulary import Check
from opparity._targets.base import Batch, Runner, Script, Target, Unsupported


class Compile(Target):
    summary = "torch.compile with a registered backend, such as compile:aot_eager"
    defaults: ClassVar[Mapping[str, Any]] = {"dynamic": False, "fullgraph": True}
    checks = frozenset({Check.FORWARD, Check.GRADIENT, Check.LAYOUT, Check.MUTATION, Check.RNG, Check.REPEAT})
    # Whether an invalid call is rejected is mostly decided by tracing, and each one costs a compilation.
    checks_by_name = frozenset({Check.ERRORS})
    shares_random_draws = True

    def __init__(self, variant: str, options: Mapping[str, Any], device: str) -> None:
        super().__init__(variant, options, device)
        self.verify()

    def verify(self) -> None:
        if self.variant not in private.compile_backends():
            hint = "Load one of your own with --import, after registering it with torch._dynamo.register_backend."
            raise unknown("compile backend", self.variant, private.compile_backends(), hint)

    def backend(self) -> Callable[..., Any]:
        return private.compile_backend(self.variant)

    def prepare(self, batch: Batch) -> Runner:
        witness = _Witness(self.backend())
        compiled = torch.compile(
            _with_own_cache(batch.forward),
            backend=witness,
            fullgraph=self.options["fullgraph"],
            dynamic=self.options["dynamic"],
        )

        def run(*tensors: torch.Tensor) -> list[Any]:
            witness.runs = 0
            try:
                results = compiled(*tensors)
            except Exception as error:
                if private.dynamo_declined(error):
                    raise Unsupported(f"Dynamo could not trace it as one graph ({summary(error, 100)})") from error
                raise private.backend_cause(error) from None
            if not witness.runs:
                raise Unsupported("no compiled graph ran: the call has no operator, or Dynamo fell back to eager")
            return results

        return run

    def script(self, case: Case) -> Script:
        return Script(f"run = torch.compile(fn, backend={self.variant!r}, {self.common_arguments()})")

    def common_arguments(self) -> str:
        return f"fullgraph={self.options['fullgraph']}, dynamic={self.options['dynamic']}"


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
    """Dynamo caches by code object and falls back to eager after a few entries, so each batch gets its own."""
    function = types.FunctionType(method.__code__.replace(), method.__globals__, method.__name__)
    return types.MethodType(function, method.__self__)
