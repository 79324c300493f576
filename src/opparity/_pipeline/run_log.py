"""Until the tests that use it have moved to `Pipeline`."""

from typing import Any, NamedTuple


class RunState(NamedTuple):
    context: Any
    folder: Any
    emit: Any
