"""Runs what `opparity record` and `opparity replay` were asked for. Importing this imports torch."""

import contextlib
from collections import Counter
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, TextIO

import torch

from opparity._aten.precision import AllowedPrecision, grants
from opparity._cli.running import ExecutionOptions, Invocation
from opparity._cli.sweep import Command
from opparity._core import events
from opparity._core.errors import UsageError
from opparity._core.result import Result
from opparity._core.settings import is_file_name
from opparity._core.text import abridged, amount, plural
from opparity._core.vocabulary import Check, Status
from opparity._goldens.folder import Damaged, Recording
from opparity._goldens.record import Recordable, Summary
from opparity._goldens.selection import select
from opparity._pipeline.suites import Suite
from opparity._report.json import VERSION

_THE_REST = "--json lists them all"


def record(asked: Invocation, path: Path, jobs: int | None, log: TextIO) -> dict[str, Any]:
    """Returns what `--json` prints."""

    def show(event: events.Event) -> None:
        if isinstance(event, events.Finished):
            print(_described(suites[event.name].summary), file=log, flush=True)

    command = Command(asked, ExecutionOptions(jobs), show)
    sources = [suite.source for suite in command.suites()]
    if twice := [name for name, count in Counter(source.name for source in sources).items() if count > 1]:
        raise UsageError(f"Two files are named {twice[0]}, and a golden goes by its file's name. Rename one.")
    with contextlib.closing(Recording(path)) as folder:
        suites = {source.name: Recordable(source, folder) for source in sources}
        command.run(list(suites.values()))
        folder.commit()
    done = [suites[name].summary for name in sorted(suites)]
    kept, empty = [summary for summary in done if summary.cases], [s.name for s in done if not s.cases]
    cases, size = sum(summary.cases for summary in kept), sum(summary.bytes for summary in kept)
    if empty:
        print(f"\nnote: nothing was recorded for {abridged(empty, advice=_THE_REST)}", file=log)
    goldens = f"{plural(len(kept), 'golden')} of torch {torch.__version__}"
    print(f"\nrecorded {goldens} in {path}: {cases} cases, {amount(size, 'B')}", file=log)
    status = Status.ERROR if any(summary.errors for summary in done) else Status.PASS if kept else Status.UNSUPPORTED
    return {"version": VERSION, "status": status, "cases": cases, "goldens": [asdict(summary) for summary in done]}


def replay(
    asked: Invocation, path: Path, how: ExecutionOptions, emit: events.Subscriber
) -> tuple[Result, list[Damaged], list[str]]:
    """Also returns the damaged files, and the operators that have no golden."""
    command = Command(asked, how, emit)
    wanted = command.suites() if asked.subjects else []
    goldens, missing = select(path, wanted)
    if asked.settings.checks is None and goldens and all(golden.only_errors for golden in goldens):
        # Rejections alone vouch for nothing, unless they are all that was asked for.
        command = Command(replace(asked, settings=replace(asked.settings, checks=frozenset({Check.ERRORS}))), how, emit)
    notes = []
    if origins := dict.fromkeys(golden.origin for golden in goldens if golden.origin):
        notes.append(f"goldens of {', '.join(origins)}, replayed on torch {torch.__version__}")
    if missing:
        notes.append(f"no golden for {plural(len(missing), 'operator')}: {abridged(missing, advice=_THE_REST)}")
    if grants(asked.settings.precision, asked.settings.device)[0] != AllowedPrecision():
        notes.append(
            "for the lower precision that is granted, the stored envelopes are widened by reruns on this machine"
        )
    # An operator that was asked for by name keeps the run from passing if it has no golden.
    absent = [Suite(suite.source, named=True) for suite in wanted if suite.named and suite.source.op in missing]
    checksums = {f"{golden.stem}.safetensors": golden.checksum for golden in goldens}
    result = command.run([*goldens, *absent], notes, checksums)
    damaged = [golden.obstacle for golden in goldens if isinstance(golden.obstacle, Damaged)]
    return result, sorted(damaged, key=str), missing


def _described(summary: Summary) -> str:
    size = amount(summary.bytes, "B")
    text = f"{summary.name}: {summary.cases} cases, {size}" if summary.cases else f"{summary.name}: none"
    telling = summary.errors or not summary.cases or is_file_name(summary.name)
    reasons = list(summary.left_out.items())[:3] if telling else []
    return "\n  ".join([text, *(f"{count} left out: {reason}" for reason, count in reasons)])
