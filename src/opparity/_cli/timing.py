"""`opparity check --bench`: after the run, and one subject at a time, so that no worker competes with the clock."""

import contextlib
from dataclasses import replace

from opparity._cli import sweep
from opparity._cli.request import Request
from opparity._core import events
from opparity._core.result import Result
from opparity._core.timing import Timing
from opparity._core.vocabulary import Status
from opparity._pipeline import timing
from opparity._pipeline.context import RunContext
from opparity._pipeline.isolation import SubprocessExecutor
from opparity._pipeline.sources import unique_names
from opparity._store.coverage import FAILED

# A subject's verdict is the first of these that any of its cases had.
_GRAVEST_FIRST = (*FAILED, Status.KNOWN, Status.ERROR, Status.PASS, Status.UNSUPPORTED)


def run(request: Request, means: sweep.ExecutionOptions, emit: events.Subscriber) -> tuple[Result, list[Timing]]:
    verdicts: dict[str, Status] = {}

    def listen(event: events.Event) -> None:
        if isinstance(event, events.Finished):
            verdict = next((status for status in _GRAVEST_FIRST if event.counts.get(status)), Status.INCONCLUSIVE)
            verdicts[event.name] = Status.FAIL if event.findings and verdict is Status.PASS else verdict
        emit(event)

    result = sweep.run(request, means, listen)
    sources = sweep.sources_of(request)
    with contextlib.closing(
        SubprocessExecutor(RunContext(request.settings, request.imports, request.timeout))
    ) as executor:
        named = zip(unique_names(sources), sources, strict=True)
        timings = [timing.measure(name, source, verdicts[name], executor) for name, source in named if name in verdicts]
    late = [
        f"{t.op} is wrong on the call made for timing, {t.call}: {t.note}"
        for t in timings
        if t.call and t.status in FAILED
    ]
    return replace(result, status=Status.FAIL, notes=(*result.notes, *late)) if late else result, timings
