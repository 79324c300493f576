"""`opparity.annotate`."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from opparity._core.errors import UsageError
from opparity._profile import payload
from opparity._profile.live.describing import Operator
from opparity._profile.live.observer import Observer
from opparity._profile.rows import Row


@contextlib.contextmanager
def annotate() -> Iterator[None]:
    """Put an NVTX range with a JSON payload around every operator, forward and backward, for Nsight Systems."""
    with _Annotator().watching():
        yield


class _Annotator(Observer):
    def __init__(self) -> None:
        super().__init__()
        try:
            import nvtx
        except ImportError:
            install = 'pip install ".[nvtx]"'
            raise UsageError(f"Annotating needs the nvtx package. In opparity's checkout, run: {install}") from None
        self._push, self._pop = nvtx.push_range, nvtx.pop_range

    def run(self, row: Row, facts: Operator, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        self._push(payload.write(row, facts.names or ()))
        try:
            return op(*args, **kwargs)
        finally:
            self._pop()

    def opened(self, name: str, function: Row | None) -> None:
        self._push(name if function is None else payload.write(function, function=True))

    def closed(self) -> None:
        self._pop()
