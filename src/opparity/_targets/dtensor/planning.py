"""Tells a slow search for placements, which can take a minute for one attention, from a hang."""

import contextlib
import signal
import traceback
from collections.abc import Iterator
from types import FrameType

from opparity import _torch_private as private

_SHARE, _INTERVAL = 0.75, 0.05
"""The part of the time limit after which a rank looks at what it is doing, and the seconds between looks."""


class StillPlanning(BaseException):
    """Not an Exception, which DTensor would take for one strategy's refusal."""


@contextlib.contextmanager
def limited(seconds: float) -> Iterator[None]:
    signal.signal(signal.SIGALRM, _look)
    signal.setitimer(signal.ITIMER_REAL, _SHARE * seconds, _INTERVAL)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def _look(_: int, innermost: FrameType | None) -> None:
    if any(private.plans_placements(frame) for frame, _ in traceback.walk_stack(innermost)):
        raise StillPlanning
