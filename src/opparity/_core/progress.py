"""The live bar of a run."""

import contextlib
import threading
from collections.abc import Iterator

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from opparity._core import events

QUIET_SECONDS = 3


class Bar:
    """A subscriber, which shows nothing unless its console is a terminal or a notebook."""

    def __init__(self, console: Console, endless: bool = False) -> None:
        """An `endless` run has no total to count towards."""
        columns = (SpinnerColumn(), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
        self.progress = Progress(
            *columns,
            TextColumn("{task.description}", markup=False),
            console=console,
            transient=True,
            redirect_stdout=False,
            disable=not (console.is_terminal or console.is_jupyter),
        )
        self._task, self._planned, self._endless = self.progress.add_task("starting", total=None), 0, endless

    def __call__(self, event: events.Event) -> None:
        match event:
            case events.Planned(cases) if not self._endless:
                self._planned += cases
                self.progress.update(self._task, total=self._planned)
            case events.Judged(name, drawn):
                self.progress.update(self._task, advance=drawn, description=name)
            case events.Explaining(name):
                self.progress.update(self._task, description=f"shrinking failures of {name}")

    def stop(self) -> None:
        if self.progress.live.is_started:
            self.progress.stop()


@contextlib.contextmanager
def after_a_while() -> Iterator[Bar]:
    """A bar on stderr that appears only if the block takes more than a few seconds."""
    bar = Bar(Console(stderr=True))
    timer = threading.Timer(QUIET_SECONDS, bar.progress.start)
    if not bar.progress.disable:
        timer.start()
    try:
        yield bar
    finally:
        timer.cancel()
        if timer.is_alive():
            timer.join()
        bar.stop()
