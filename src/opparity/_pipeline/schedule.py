"""Until the tests that use it have moved to `Pipeline`."""

from typing import Any

from opparity._pipeline.pipeline import Pipeline
from opparity._pipeline.suites import Live


def run(sources: Any, state: Any, executors: Any, threaded: bool) -> Any:
    return Pipeline(state.context.settings, repros=state.folder, emit=state.emit).run(list(map(Live, sources)))
