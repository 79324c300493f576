"""Runs a repro by itself, to see that it fails for the reason that was reported."""

import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

from opparity._checks.outcome import Mismatch

PASSED = "it passed"
_NESTED = "_OPPARITY_CONFIRMING"


def confirm(path: Path, mismatch: Mismatch, seconds: float, python: str | None = None) -> str | None:
    """None if it fails as reported. Otherwise what it did instead. `python` is another interpreter than this one."""
    if os.environ.get(_NESTED):
        return "it was not run, because the file that it loads runs opparity"
    command = [python or sys.executable, str(path)]
    environment = os.environ | {_NESTED: "1", "PYTHONDONTWRITEBYTECODE": "1"}
    with subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        env=environment,
        process_group=0,
    ) as process:
        try:
            errors = process.communicate(timeout=seconds)[1].decode(errors="replace")
        except subprocess.TimeoutExpired:
            return f"it did not finish in {seconds:g} s"
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL) if hasattr(os, "killpg") else process.kill()
    if process.returncode == 0:
        return PASSED
    raised = re.findall(r"^[\w.\[\]]*?(\w+(?:Error|Exception|Failed))\b.*", errors, re.MULTILINE)
    if mismatch.symptom == "timeout":
        as_reported = "Timeout" in errors
    elif mismatch.symptom == "crash":
        as_reported = process.returncode < 0 or "Traceback" not in errors
    else:
        as_reported = mismatch.raises in errors if mismatch.raises else raised[-1:] == ["AssertionError"]
    return None if as_reported else f"it failed in another way: {(errors.strip().splitlines() or [''])[-1][:200]}"
