"""An executor runs one piece of work at a time: in this process, or in a worker that may die."""

from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

from opparity._checks.outcome import Outcome
from opparity._core.errors import UsageError
from opparity._core.vocabulary import Status
from opparity._pipeline.context import Request, RunContext

Parameters = ParamSpec("Parameters")
Returned = TypeVar("Returned")
MOST_DEATHS = {Status.TIMEOUT: 3, Status.CRASH: 40}
"""After this many, the rest of a request, and of its subject's search, is left out."""


class WorkerLost(UsageError):
    """A worker died, and no case is to blame."""


class Executor(Protocol):
    def evaluate(self, request: Request) -> list[Outcome]:
        """One outcome for each item, whatever the subject does."""

    def call(
        self,
        method: Callable[Concatenate[RunContext, Parameters], Returned],
        *args: Parameters.args,
        **kwargs: Parameters.kwargs,
    ) -> Returned:
        """Run a method of the executor's own context."""

    def close(self) -> None: ...


class InProcessExecutor:
    """In the calling thread, so that lambdas, debuggers and autocast work."""

    def __init__(self, context: RunContext) -> None:
        self._context = context

    def evaluate(self, request: Request) -> list[Outcome]:
        return self._context.evaluate(request)

    def call(self, method: Callable[..., Returned], *args: Any, **kwargs: Any) -> Returned:
        return method(self._context, *args, **kwargs)

    def close(self) -> None:
        self._context.target.close()
