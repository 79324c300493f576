"""The objects that tests get."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import pytest
import torch

from opparity import _api
from opparity._catalog import lookup
from opparity._checks.subject import Subject
from opparity._core.config import writing
from opparity._core.errors import UsageError
from opparity._core.result import Result
from opparity._core.settings import Settings
from opparity._core.vocabulary import Status
from opparity._pipeline.context import RunContext
from opparity._pipeline.executors import SubprocessExecutor
from opparity._pipeline.pipeline import Pipeline
from opparity._pipeline.sources import Source
from opparity._pipeline.suites import Live
from opparity._pytest_plugin.selection import Selected
from opparity._pytest_plugin.session import Session, plainly
from opparity._pytest_plugin.staleness import rows_of
from opparity._store import proposals

Function = Callable[..., Any]


class Parity(_api.Checker):
    """The `parity` fixture. Its `assert_parity` fails the test, skips it, or marks it as an expected failure."""

    def __init__(self, item: pytest.Item, named: bool = True) -> None:
        """An operator that a marker selected is not `named`, since it need not have each dtype or check."""
        with plainly():
            self._item, self._named, self._session = item, named, Session.of(item.config)
            settings = self._session.settings({})
        self.target, self.device, self.seed = settings.target, settings.device, settings.seed

    @functools.wraps(_api.Checker.assert_parity)
    def assert_parity(self, *inputs: Any, **keywords: Any) -> Result:
        __tracebackhide__ = True
        with plainly():
            return super().assert_parity(*inputs, **keywords)

    def _settings(self, keywords: Mapping[str, Any], device: str = "cpu", **own: Any) -> Settings:
        return self._session.settings(keywords, device, **own)

    def _run(self, subject: Subject, settings: Settings) -> Result:
        """In a worker, if there is no function of the test's own to call."""
        session, notes = self._session, self._session.notes(self._item)
        with _api.undisturbed(settings.device):
            pipeline = Pipeline(settings, session.imports, session.file.timeout, repros=notes.folder)
            if _is_as_declared(subject) and self._executor(pipeline).call(_knows, subject.name):
                result = pipeline.run([Live(Source(subject.name), self._named)], [session.worker])
            else:
                pipeline = Pipeline(settings, session.imports, repros=notes.folder)
                result = pipeline.run([Live(Source(live=subject), self._named)])
        notes.tried += rows_of(pipeline.totals, settings, session.fails_on_stale)
        self._last = pipeline.totals, settings
        return replace(result, stale=())

    def _executor(self, pipeline: Pipeline) -> SubprocessExecutor:
        return SubprocessExecutor(pipeline.context, self._session.worker)

    def _conclude(self, result: Result) -> Result:
        __tracebackhide__ = True
        totals, settings = self._last
        if result.status is Status.UNSUPPORTED:
            reasons = [note for note in result.notes if note != settings.origin]
            pytest.skip(f"unsupported on {settings.target}, {settings.device}: {'; '.join(reasons) or 'no case ran'}")
        if not result.ok:
            pytest.fail(f"{result}\nseed: {settings.seed}{self._advice(result)}", pytrace=False)
        (tally,) = totals.tallies.values()
        met = (entry for number, entry in enumerate(settings.known) if tally.known_failed[number])
        self._session.notes(self._item).known += [entry.reason for entry in met]
        if result.findings:
            self._item.add_report_section("call", "opparity", f"Milder than fail_on:\n\n{result}")
        return result

    def _advice(self, result: Result) -> str:
        """An entry for a lambda would cover every other lambda too."""
        totals, settings = self._last
        if not result.findings or "<lambda>" in totals.tallies:
            return ""
        file, entries = self._session.file, proposals.entries_for(totals, settings, {"torch": torch.__version__})
        return f"\n\nTo accept this, add to {file.path or 'opparity.toml'}:\n\n{writing.as_toml(entries, file.table)}"


class Operator:
    """The `opparity_op` fixture."""

    def __init__(self, item: pytest.Item, selected: Selected | str | None) -> None:
        self._parity = Parity(item, named=False)
        with plainly():
            if selected is None:
                raise UsageError('opparity_op needs a marker that selects operators: @pytest.mark.opparity("softmax").')
            self._selected = selected if isinstance(selected, Selected) else Selected(lookup.find(selected))
        self.name: str = self._selected.op.name
        self.dtype: torch.dtype | None = getattr(torch, self._selected.dtype) if self._selected.dtype else None

    @property
    def function(self) -> Function:
        """PyTorch's own."""
        return self._selected.op.function

    def check(self, impl: Function | None = None, **keywords: Any) -> Result:
        """As `opparity.check_op` on this operator and dtype."""
        marked = {"dtypes": self.dtype, "checks": self._selected.checks, "cases": self._selected.cases}
        return self._parity.check_op(self.name, impl, **marked | keywords)

    def assert_parity(self, impl: Function | None = None, **keywords: Any) -> Result:
        """`check`, which then fails the test, skips it, or marks it as an expected failure."""
        __tracebackhide__ = True
        with plainly():
            result = self.check(impl, **keywords)
        return self._parity._conclude(result)

    def __repr__(self) -> str:
        return f"<operator {self.name}>"


def _is_as_declared(subject: Subject) -> bool:
    op, plain = subject.op, subject.only is None
    return op is not None and plain and (subject.function, subject.reference) == (op.impl or op.function, op.function)


def _knows(context: RunContext, name: str) -> bool:
    """An operator that was declared in this process, and not by an import, is unknown to a worker."""
    return name in lookup.native() or name in lookup.everything()
