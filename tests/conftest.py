import os
import subprocess
import sys
import tempfile

import pytest

# Tests run two at a time, so each keeps to one core.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")


@pytest.fixture(autouse=True)
def _repros_in_tmp_path(tmp_path, monkeypatch):
    claim = tempfile.mkdtemp

    def mkdtemp(suffix=None, prefix=None, dir=None):
        return claim(suffix, prefix, tmp_path if prefix == "opparity-" else dir)

    monkeypatch.setattr(tempfile, "mkdtemp", mkdtemp)


@pytest.fixture
def unconfirmed(monkeypatch):
    """Skips the run of each repro, which costs an import of torch, in tests that are about something else."""
    monkeypatch.setattr("opparity._engine.findings.confirm", lambda *_: "not run in this test")


@pytest.fixture
def command(tmp_path):
    """Runs the command line in the test's folder."""

    def run(*arguments, **environment):
        line = [sys.executable, "-m", "opparity", *map(str, arguments)]
        return subprocess.run(
            line, cwd=tmp_path, env=os.environ | environment, capture_output=True, text=True, timeout=600
        )

    return run


@pytest.fixture
def scratch_catalog():
    """Forgets the operators that the test declares."""
    from opparity._catalog import lookup

    entries = lookup.native()
    before = dict(entries)
    yield
    entries.clear()
    entries.update(before)
