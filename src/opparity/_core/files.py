"""Replaces a file in one step."""

import os
import shutil
from pathlib import Path

PARTIAL = ".partial"


def replace_file(path: Path, data: bytes) -> None:
    """Leaves either the old contents or all of the new. A file keeps its mode; a link is replaced, not followed."""
    partial = path.with_name(f"{path.name}.{os.getpid()}{PARTIAL}")
    partial.unlink(missing_ok=True)
    try:
        with partial.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
