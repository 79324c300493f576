"""The suites that `locate` runs for a subject."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from opparity._checks.subject import Subject
from opparity._core.errors import UsageError
from opparity._core.settings import Settings
from opparity._locate.calls import Calls
from opparity._locate.chart import Chart
from opparity._locate.locating import Model
from opparity._locate.pairs.comparing import Pair
from opparity._pipeline.sources import Source


def suites_for(
    source: Source,
    subject: Subject,
    settings: Settings,
    backward: bool,
    names: Mapping[str, str] | None = None,
    say: Callable[[str], None] = lambda _: None,
    chart: Chart | None = None,
) -> list[Calls]:
    """Two models are compared in eager on the CPU. On another target or device, the subject is then held to itself."""
    if subject.reference is subject.function:
        if names is not None or settings.budget is not None:
            raise UsageError("names and budget are for comparing two models, so they need a reference.")
        return [Model(source, backward, say, chart)]
    pair = Pair(source, backward, names, say, chart)
    if subject.binding or settings.budget is not None or (settings.target.lower(), settings.device) == ("eager", "cpu"):
        return [pair]
    return [pair, Model(replace(source, alone=True), backward, say)]
