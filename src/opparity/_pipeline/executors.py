"""An executor runs one piece of work at a time: in this process, or in a worker that may die."""

import pickle
import signal
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

from opparity._cases.case import Case
from opparity._checks.assess import failed
from opparity._checks.errors import died
from opparity._checks.outcome import Outcome
from opparity._core.errors import UsageError
from opparity._core.vocabulary import Check, Status
from opparity._pipeline import worker
from opparity._pipeline.batches import filed
from opparity._pipeline.context import Job, Request, RunContext
from opparity._pipeline.sources import Source
from opparity._workers.process import Death, Message, Worker

Parameters = ParamSpec("Parameters")
Returned = TypeVar("Returned")
MOST_DEATHS = {Status.TIMEOUT: 3, Status.CRASH: 40}
"""After this many, the rest of a request, and of its subject's search, is left out."""
_LATE = Outcome(None, reason="the time limit came before it was judged")
_STALLED = "a case of {} had run for seconds when the time limit came; a shorter --timeout would tell if it hangs"
_SUSPICIOUS_SECONDS = 2
_POISON_NOTE = "some invalid calls are rejected in a way that leaves the device unusable"


class WorkerLost(UsageError):
    """A worker died, and no case is to blame."""


class Executor(Protocol):
    context: RunContext
    """The coordinator's."""

    def evaluate(self, request: Request) -> list[Outcome]:
        """One outcome for each item, whatever the subject does."""

    def call(
        self,
        method: Callable[Concatenate[RunContext, Parameters], Returned],
        *args: Parameters.args,
        **kwargs: Parameters.kwargs,
    ) -> Returned:
        """Run a function of the context in which the cases run."""


class InProcessExecutor:
    """In the calling thread, so that lambdas, debuggers and autocast work."""

    def __init__(self, context: RunContext) -> None:
        self.context = context

    def evaluate(self, request: Request) -> list[Outcome]:
        """A running case cannot be stopped here, so a time limit is looked at between cases, or between graphs."""
        if request.until is None or isinstance(request, Job):
            return self.context.evaluate(request)
        outcomes: list[Outcome] = []
        step = 1 if self.context.target.batch_size == 1 else len(request.items)
        while len(outcomes) < len(request.items) and time.monotonic() < request.until:
            outcomes += self.context.evaluate(replace(request, items=request.items[len(outcomes) :][:step]))
        # A generated case that was never drawn is no loss, and a variant of the user's own call is.
        late = replace(_LATE, status=Status.INCONCLUSIVE)
        return outcomes + [
            filed(late, item) if isinstance(item, Case) else _LATE for item in request.items[len(outcomes) :]
        ]

    def call(self, method: Callable[..., Returned], *args: Any, **kwargs: Any) -> Returned:
        return method(self.context, *args, **kwargs)


class SubprocessExecutor:
    """In a worker. A crash or hang is pinned on one case, and the rest are still judged."""

    def __init__(self, context: RunContext, process: Worker, source: Source | None = None) -> None:
        """A `source` with a file gets a process that has run nothing else, and that runs nothing else afterwards."""
        assert context.timeout is not None
        self.context, self._worker, self._scope = context, process, ""
        owner = f"{source.file}:{source.symbol}" if source and source.file else ""
        # Only the coordinator reads the dtypes, so one process serves runs that differ in them.
        settings = replace(context.settings, dtypes=None)
        self._setup = pickle.dumps(worker.Setup(settings, context.imports, context.timeout, owner))

    def call(self, method: Callable[..., Returned], *args: Any, **kwargs: Any) -> Returned:
        answer = self._ask(method, args, kwargs)
        if isinstance(answer, Death):
            raise WorkerLost(f"A worker {_fate(answer)} while loading the subject.{_last_words(answer)}")
        return answer

    def evaluate(self, request: Request) -> list[Outcome]:
        self._scope = request.scope
        outcomes: dict[int, Outcome] = {}
        deaths: Counter[Status | None] = Counter()
        pending = [list(range(len(request.items)))]
        left_out = _LATE
        while pending and (request.until is None or time.monotonic() < request.until):
            part = pending.pop()
            items = tuple(request.items[position] for position in part)
            answer = self._ask(worker.evaluate, (replace(request, items=items),), {}, request.until)
            if not isinstance(answer, Death):
                outcomes |= zip(part, answer, strict=True)
                continue
            suspects = [part[position] for position in answer.positions]
            if answer.stalled is not None:
                if len(suspects) == 1 and answer.stalled > _SUSPICIOUS_SECONDS + self.context.target.compile_seconds:
                    outcomes[suspects[0]] = Outcome(Status.INCONCLUSIVE, reason=_STALLED.format(request.source.name))
                break
            if not suspects:
                raise WorkerLost(f"A worker {_fate(answer)} before any case ran.{_last_words(answer)}")
            if len(suspects) == 1:
                outcomes[suspects[0]] = self._death(request, suspects[0], answer)
                deaths[status := _status(answer)] += 1
                if deaths[status] >= MOST_DEATHS[status]:
                    left_out = Outcome(None, reason=f"{deaths[status]} cases before it ended in a {status}")
                    break
            # What ran before the death is run again, apart from what has not run, so the work stays linear.
            cut = suspects[len(suspects) // 2]
            halves = ([i for i in part if i >= cut and i not in outcomes], [i for i in part if i < cut])
            pending += [half for half in halves if half]
        return [outcomes.get(position, left_out) for position in range(len(request.items))]

    def _ask(self, method: Callable[..., Any], args: Any, kwargs: Any, until: float | None = None) -> Any:
        """A death that no case is to blame for may be the work of an earlier request, so it gets a second try."""
        payload = pickle.dumps((method, args, kwargs))
        for _ in range(2):
            seconds = None if until is None else max(until - time.monotonic(), 0)
            answer = self._worker.ask(Message(self._setup, payload, self._scope, seconds))
            if (
                not isinstance(answer, Death)
                or answer.positions
                or answer.stalled is not None
                or _status(answer) is Status.TIMEOUT
            ):
                break
        value = pickle.loads(answer) if isinstance(answer, bytes) else answer
        if isinstance(value, Exception):
            raise value
        return value

    def _death(self, request: Request, position: int, death: Death) -> Outcome:
        if death.phase == "reference":
            return Outcome(Status.INCONCLUSIVE, reason=f"the reference {_fate(death)}")
        if death.phase == "judge":
            return Outcome(Status.ERROR, reason=f"the judge {_fate(death)}")
        (case,) = self.context.cases(replace(request, items=(request.items[position],)))
        if death.poisoned and case.invalid is not None:
            return filed(Outcome(Status.PASS, case.digest, frozenset({Check.ERRORS}), notes=(_POISON_NOTE,)), case)
        status = _status(death)
        if status is Status.TIMEOUT:
            message = f"the process did not finish within {self.context.timeout:g} s"
        else:
            message = f"the process {_fate(death)}.{_last_words(death, lines=1)}".replace("\n", " ").rstrip(".")
        return filed(failed(died(case, status, message), case, status=status), case)


def _status(death: Death) -> Status:
    return Status.TIMEOUT if death.code == -signal.SIGALRM else Status.CRASH


def _last_words(death: Death, lines: int = 10) -> str:
    said = [line for line in death.output.splitlines() if line.strip()][-lines:]
    return "\nIts last output:\n" + "\n".join(line[:200] for line in said) if said else ""


def _fate(death: Death) -> str:
    if death.poisoned:
        return "left the device unusable"
    if death.code == -signal.SIGALRM:
        return "ran out of time"
    if death.code == -signal.SIGKILL:
        return "was killed by SIGKILL, which usually means that it ran out of memory"
    return f"died of {signal.Signals(-death.code).name}" if death.code < 0 else f"exited with status {death.code}"
