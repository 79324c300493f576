"""`opparity.profile`."""

import contextlib
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from opparity._core.errors import UsageError, member
from opparity._core.settings import whole
from opparity._profile import steps
from opparity._profile.costs import cost
from opparity._profile.live import devices
from opparity._profile.live.describing import Operator
from opparity._profile.live.memory import Memory
from opparity._profile.live.observer import Observer
from opparity._profile.rows import Row
from opparity._profile.totals import By
from opparity._profile.views import comparison, table


class Profile:
    """What `opparity.profile` recorded. It is complete when the block has ended."""

    def __init__(self) -> None:
        self.rows: list[Row] = []
        """One for each operator call, in order."""
        self._wall_ns: int | None = None

    def table(self, by: str = "op", *, depth: int | None = None, rows: int | None = None, skip: int = 0) -> str:
        """Time, memory, FLOPs, bytes and rates by `call`, `op`, `module`, `tree`, `class`, `phase` or `kernel`.

        `depth` rolls modules up, `rows` limits the table, and `skip` leaves out that many warm-up steps.
        """
        view = table.View(member(By, by, "grouping"), _positive("depth", depth), _positive("rows", rows))
        return table.render(self._after(skip), view, wall_ns=None if skip else self._wall_ns)

    def against(self, before: "Profile", by: str = "op", *, rows: int | None = None, skip: int = 0) -> str:
        """This profile beside an earlier one, the largest change in time first."""
        if not isinstance(before, Profile):
            raise UsageError(f"against takes another profile, not {type(before).__name__}.")
        grouping = comparison.grouping(member(By, by, "grouping"))
        return comparison.render(self._after(skip), before._after(skip), grouping, limit=_positive("rows", rows))

    def _after(self, skip: int) -> list[Row]:
        return steps.after_warm_up(self.rows, whole(0)("skip", skip))

    def __repr__(self) -> str:
        return self.table()


def _positive(name: str, number: int | None) -> int | None:
    return None if number is None else whole(1)(name, number)


@contextlib.contextmanager
def profile(model: torch.nn.Module | None = None) -> Iterator[Profile]:
    """Record every operator in the block. With a `model`, modules have the names of its `named_modules()`."""
    if model is not None and not isinstance(model, torch.nn.Module):
        raise UsageError(f"profile takes the model, or nothing, not {type(model).__name__}.")
    result = Profile()
    with record(result.rows, model) as recorder:
        try:
            yield result
        finally:
            result._wall_ns = recorder.elapsed_ns


@contextlib.contextmanager
def record(rows: list[Row], model: torch.nn.Module | None = None) -> Iterator["Recorder"]:
    try:
        with devices.timing(rows) as marked, (recorder := Recorder(rows, model, marked)).watching():
            yield recorder
    finally:
        # A device's autograd thread may add its rows out of turn.
        rows.sort(key=lambda row: row.index)


class Recorder(Observer):
    def __init__(self, rows: list[Row], model: torch.nn.Module | None, marked: bool) -> None:
        """`marked` is whether a device profiler is listening."""
        super().__init__(model)
        self._rows, self._marked, self._start = rows, marked, time.perf_counter_ns()
        self._memory = Memory()

    @property
    def elapsed_ns(self) -> int:
        return time.perf_counter_ns() - self._start

    def run(self, row: Row, facts: Operator, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        self._rows.append(row)
        row.module_class = self._callers.classes.get(row.module)
        call = devices.marking(op, row) if self._marked else op
        start = time.perf_counter_ns()
        try:
            result = call(*args, **kwargs)
        finally:
            row.host_ns = time.perf_counter_ns() - start
        # A call that raised keeps its time, and has no cost.
        row.flops, row.bytes = cost(row.op, row.arguments)
        self._memory.count(row, (*args, *kwargs.values()), result)
        return result
