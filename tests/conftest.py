import gc
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

# Tests run two at a time, so each keeps to one core.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
# Each full collection walks all of PyTorch's modules and compiled graphs.
gc.set_threshold(50_000)


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("upstream"):
            item.add_marker(pytest.mark.xfail(reason="needs a bug that may have been fixed upstream", strict=False))


@pytest.fixture(scope="session", autouse=True)
def _no_settings_file_by_accident(tmp_path_factory):
    """The search for one stops at the root of a repository, so the tests' folders are made to lie in one."""
    from opparity._core.config import loading

    (tmp_path_factory.getbasetemp() / ".git").mkdir(exist_ok=True)
    if stray := loading.find(Path.cwd()).path:
        pytest.exit(f"{stray} would change what the tests run. Move it away.", pytest.ExitCode.USAGE_ERROR)


@pytest.fixture(autouse=True)
def _repros_in_tmp_path(tmp_path, monkeypatch):
    claim = tempfile.mkdtemp

    def mkdtemp(suffix=None, prefix=None, dir=None):
        return claim(suffix, prefix, tmp_path if prefix == "opparity-" else dir)

    monkeypatch.setattr(tempfile, "mkdtemp", mkdtemp)


@pytest.fixture
def unconfirmed(monkeypatch):
    """Skips the run of each repro, which costs an import of torch, in tests that are about something else."""
    monkeypatch.setattr("opparity._pipeline.findings.confirm", lambda *_: "not run in this test")


@pytest.fixture
def unshrunk(monkeypatch):
    """Reports each failure as it was met, in tests of the verdict alone."""
    from opparity._explain.causes import Cause, Explainer, Trigger

    monkeypatch.setattr(Explainer, "_explain", lambda self, failure: Cause(failure, Trigger()))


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
