"""The objects that tests get."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, Unpack

import pytest
import torch

from opparity import _api
from opparity._catalog import lookup
from opparity._checks import subject as subjects
from opparity._checks.subject import Subject
from opparity._core import dtypes as dtype_names
from opparity._core.config import writing
from opparity._core.errors import UsageError
from opparity._core.result import Result
from opparity._core.settings import Keywords, Settings
from opparity._core.vocabulary import Status
from opparity._pipeline import plan
from opparity._pipeline.sources import Source
from opparity._pytest_plugin.selection import Selected
from opparity._pytest_plugin.session import Session, plainly
from opparity._pytest_plugin.staleness import Row
from opparity._store import proposals
from opparity._store.totals import RunTotals

Function = Callable[..., Any]


class Parity:
    """The `parity` fixture."""

    def __init__(self, item: pytest.Item) -> None:
        with plainly():
            self._item, self._session = item, Session.of(item.config)
            settings = self._session.settings({})
        self.target, self.device, self.seed = settings.target, settings.device, settings.seed

    def check(
        self,
        subject: Function,
        *inputs: Any,
        kwargs: Mapping[str, Any] | None = None,
        reference: Function | None = None,
        checks: Iterable[str] | None = None,
        **settings: Unpack[Keywords],
    ) -> Result:
        """As `opparity.check`."""
        chosen = self._session.settings(settings, _api.device_of(subject, inputs, kwargs), checks=checks)
        return self._run(
            subjects.for_inputs(subject, inputs, {} if kwargs is None else kwargs, reference, chosen.seed), chosen
        )

    def check_op(
        self,
        op: str | Function,
        impl: Function | None = None,
        *,
        reference: Function | None = None,
        checks: Iterable[str] | None = None,
        dtypes: Iterable[torch.dtype | str] | None = None,
        cases: int | None = None,
        only: Callable[..., bool] | None = None,
        huge: bool = False,
        **settings: Unpack[Keywords],
    ) -> Result:
        """As `opparity.check_op`. With no function of the test's own to call, it runs in a worker."""
        chosen = self._session.settings(settings, checks=checks, dtypes=dtypes, cases=cases, huge=huge)
        plan.dtypes_named(chosen.dtypes or ())
        entry = lookup.find(op)
        apart = impl is None and reference is None and only is None
        return self._run(subjects.for_op(entry, impl, reference, only), chosen, apart)

    def assert_parity(
        self,
        subject: Function,
        *inputs: Any,
        kwargs: Mapping[str, Any] | None = None,
        reference: Function | None = None,
        checks: Iterable[str] | None = None,
        **settings: Unpack[Keywords],
    ) -> Result:
        """`check`, which then fails the test, skips it, or marks it as an expected failure."""
        __tracebackhide__ = True
        with plainly():
            result = self.check(subject, *inputs, kwargs=kwargs, reference=reference, checks=checks, **settings)
        return self._conclude(result)

    def _run(self, subject: Subject, settings: Settings, apart: bool = False) -> Result:
        session, notes = self._session, self._session.notes(self._item)
        with _api.undisturbed(settings.device):
            if apart and subject.op is not None and session.worker.has(subject.op, settings):
                totals, remarks = session.worker.run(Source(subject.op.name), settings, notes.folder)
            else:
                totals, remarks = _api.run_here(subject, settings, notes.folder, session.imports)
        notes.tried += _rows(totals, settings, session.fails_on_stale)
        self._last = totals, settings
        return replace(totals.result(settings, remarks), stale=())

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
        self._parity = Parity(item)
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


def _rows(totals: RunTotals, settings: Settings, fails: bool) -> Iterator[Row]:
    ((name, tally),) = totals.tallies.items()
    for number, entry in enumerate(settings.known):
        if entry.names(name):
            dtypes = entry.dtype if settings.dtypes is None else map(dtype_names.spelled, settings.dtypes)
            yield Row(
                key=repr((entry, settings.target, settings.device)),
                text=str(entry),
                passed=tally.known_passed[number],
                failed=tally.known_failed[number],
                listed=[*entry.dtype, *map(str, entry.check)],
                reached=[*dtypes, *map(str, entry.check if settings.checks is None else settings.checks)],
                fails=fails,
            )
