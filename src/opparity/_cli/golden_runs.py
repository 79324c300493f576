"""Runs what `opparity record` and `opparity replay` were asked for. Importing this imports torch."""

import contextlib
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any, TextIO

import torch
from msgspec import structs

from opparity._aten.precision import AllowedPrecision, grants
from opparity._cli import sweep
from opparity._cli.request import Request
from opparity._core import events
from opparity._core.config.loading import is_file_name
from opparity._core.result import Result
from opparity._core.vocabulary import Status
from opparity._core.wording import abridged, plural
from opparity._goldens import record as recording
from opparity._goldens import replay as replaying
from opparity._goldens.folder import Damaged, Recording
from opparity._goldens.selection import Selection, select
from opparity._pipeline import plan
from opparity._pipeline.context import RunContext
from opparity._pipeline.executors import Executor
from opparity._pipeline.findings import ReproFolder
from opparity._pipeline.isolation import SubprocessExecutor
from opparity._pipeline.run_log import RunState
from opparity._report.json import VERSION
from opparity._store.folder import RunFolder

_THE_REST = "--json lists them all"


def record(request: Request, path: Path, jobs: int | None, log: TextIO) -> dict[str, Any]:
    """Returns what `--json` prints."""
    plan.dtypes_named(request.settings.dtypes or ())
    context = RunContext(request.settings, request.imports, request.timeout)
    sources, done = sweep.sources_of(request), []
    with contextlib.closing(Recording(path)) as folder:
        with _executors(context, jobs, len(sources)) as executors:
            for summary in recording.run(sources, folder, context, executors):
                done.append(summary)
                print(_described(summary), file=log, flush=True)
        folder.commit()
    done.sort(key=lambda summary: summary.name)
    kept, empty = [summary for summary in done if summary.cases], [s.name for s in done if not s.cases]
    cases, size = sum(summary.cases for summary in kept), sum(summary.bytes for summary in kept)
    if empty:
        print(f"\nnote: nothing was recorded for {abridged(empty, advice=_THE_REST)}", file=log)
    goldens = f"{plural(len(kept), 'golden')} of torch {torch.__version__}"
    print(f"\nrecorded {goldens} in {path}: {cases} cases, {_size(size)}", file=log)
    status = Status.ERROR if any(summary.errors for summary in done) else Status.PASS if kept else Status.UNSUPPORTED
    return {"version": VERSION, "status": status, "cases": cases, "goldens": [asdict(summary) for summary in done]}


def replay(
    request: Request, path: Path, jobs: int | None, store: RunFolder | None, emit: events.Subscriber
) -> tuple[Result, list[Damaged], list[str]]:
    """Also returns the damaged files, and the operators that have no golden."""
    plan.dtypes_named(request.settings.dtypes or ())
    context = RunContext(request.settings, request.imports, request.timeout)
    selection = select(path, sweep.sources_of(request) if request.subjects else [])
    sources = [entry.source for entry in selection.entries]
    header = sweep.header_of(request, sources, sweep.files_of(sources, request.imports) if store else {}, context)
    notes = (*_notes(selection, request), *header.notes)
    if store:
        # With the goldens among its files, `check --resume` cannot take the run for one of its own.
        files = header.sweep.files | {f"{entry.stem}.safetensors": entry.checksum for entry in selection.entries}
        store.begin(structs.replace(header, notes=notes, sweep=structs.replace(header.sweep, files=files)))
    shared = RunState(context, ReproFolder(store.repros if store else None), emit, store=store)
    with _executors(context, jobs, len(sources)) as executors:
        return *replaying.run(selection.entries, shared, executors, notes), selection.missing


@contextlib.contextmanager
def _executors(context: RunContext, jobs: int | None, tasks: int) -> Iterator[list[Executor]]:
    with contextlib.ExitStack() as stack:
        count = min(jobs or sweep.usable_cores(), tasks)
        yield [stack.enter_context(contextlib.closing(SubprocessExecutor(context))) for _ in range(count)]


def _notes(selection: Selection, request: Request) -> Iterator[str]:
    if selection.origins:
        yield f"goldens of {', '.join(selection.origins)}, replayed on torch {torch.__version__}"
    if missing := selection.missing:
        yield f"no golden for {plural(len(missing), 'operator')}: {abridged(missing, advice=_THE_REST)}"
    yield from (entry.obstacle for entry in selection.entries if isinstance(entry.obstacle, str))
    if grants(request.settings.precision, request.settings.device)[0] != AllowedPrecision():
        yield "for the lower precision that is granted, the stored envelopes are widened by reruns on this machine"


def _described(summary: recording.Summary) -> str:
    text = (
        f"{summary.name}: {summary.cases} cases, {_size(summary.bytes)}" if summary.cases else f"{summary.name}: none"
    )
    telling = summary.errors or not summary.cases or is_file_name(summary.name)
    reasons = list(summary.left_out.items())[:3] if telling else []
    return "\n  ".join([text, *(f"{count} left out: {reason}" for reason, count in reasons)])


def _size(size: int) -> str:
    return f"{size / 1e6:,.1f} MB" if size >= 1e6 else f"{size / 1e3:.0f} kB"
