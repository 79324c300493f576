"""A stored argument can ask an operator for any amount of memory, so a worker that replays gets only so much."""

import contextlib
import multiprocessing
import re
import resource
from pathlib import Path

_SPARE_BYTES, _COPIES = 4 * 2**30, 100
_GIVEN = resource.getrlimit(resource.RLIMIT_DATA)


def limit(stored: int | None) -> None:
    """Leaves room to judge `stored` bytes; None lifts the limit. It passes to the repros that the worker runs.

    The limit is on data and not on address space, of which accelerators reserve terabytes.
    """
    if multiprocessing.parent_process() is None:
        return
    with contextlib.suppress(OSError, ValueError):
        soft, hard = _GIVEN
        if stored is not None and (used := re.search(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())):
            most = int(used[1]) * 1024 + _SPARE_BYTES + min(_COPIES * stored, _SPARE_BYTES)
            soft = most if soft == resource.RLIM_INFINITY else min(soft, most)
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))
