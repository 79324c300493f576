"""Running a user's script as `python SCRIPT.py ARGS` would."""

import runpy
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path


def run(path: Path, arguments: Sequence[str]) -> str | None:
    """None if it ended well, else how it ended."""
    file = str(path.absolute())
    sys.argv = [file, *arguments]
    sys.path.insert(0, str(path.resolve().parent))
    try:
        runpy.run_path(file, run_name="__main__")
    except SystemExit as stop:
        if stop.code not in (None, 0):
            return f"exited with status {stop.code}" if isinstance(stop.code, int) else f"exited with: {stop.code}"
    except (Exception, KeyboardInterrupt) as error:
        frames = error.__traceback__
        while frames is not None and frames.tb_frame.f_code.co_filename != file:
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        return f"raised {type(error).__name__}"
    return None
