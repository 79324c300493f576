"""Recording and replaying in the test's own process, and several commands for the price of one start."""

import contextlib
import io
import json
import subprocess
import sys
from typing import NamedTuple
from unittest import mock

from paths import HELPERS, SAMPLES

from opparity._cli import golden_runs
from opparity._cli.running import ExecutionOptions, Invocation
from opparity._cli.sweep import Command
from opparity._core.settings import settings_from
from opparity._goldens import folder, schema
from opparity._pipeline import user_files

FROZEN = SAMPLES / "goldens_v1"
SUBJECT = HELPERS / "golden_subject.py"


class Replayed(NamedTuple):
    result: object
    damaged: list
    missing: list


def _asked(subjects, impl=None, checks=None, dtypes=None, cases=None, **keywords):
    for cached in vars(user_files).values():
        getattr(cached, "cache_clear", lambda: None)()
    settings = settings_from(keywords, checks=checks, dtypes=dtypes, cases=cases)
    return Invocation(tuple(map(str, subjects)), impl, settings)


def _without_workers():
    return mock.patch.object(Command, "workers", lambda self, files: contextlib.nullcontext([]))


def record(path, *subjects, **settings):
    with _without_workers():
        return golden_runs.record(_asked(subjects, **settings), path, 1, io.StringIO())


def replay(path, *subjects, **settings):
    with _without_workers():
        return Replayed(*golden_runs.replay(_asked(subjects, **settings), path, ExecutionOptions(), lambda event: None))


def files_of(path, name, kind="operator"):
    stem = folder.stem_of(kind, name)
    return path / f"{stem}.json", path / f"{stem}.safetensors"


def copy_of(name, path, kind="operator"):
    path.mkdir(exist_ok=True)
    for file in files_of(FROZEN, name, kind):
        (path / file.name).write_bytes(file.read_bytes())
    return files_of(path, name, kind)


def forge(file, change):
    """Changes a golden and gives it a checksum to match, as someone who means harm would."""
    data = json.loads(file.read_bytes())
    del data["sha256"]
    change(data)
    file.write_text(json.dumps(data | {"sha256": schema._checksum(data)}))


_DRIVER = """
import json, os, sys
from opparity._cli.main import main

for number, line in enumerate(json.loads(sys.argv[1])):
    for stream in (1, 2):
        os.dup2(os.open(f".said-{number}-{stream}", os.O_WRONLY | os.O_CREAT), stream)
    sys.argv = line
    try:
        main()
    except SystemExit as stop:
        sys.stdout.flush()
        with open(f".said-{number}-0", "w") as file:
            file.write(str(stop.code or 0))
"""


def commands(cwd, lines):
    """Each line starts with `opparity`. Returns its exit status, stdout and stderr."""
    subprocess.run([sys.executable, "-c", _DRIVER, json.dumps(lines)], cwd=cwd, check=True, timeout=900)
    said = [[(cwd / f".said-{number}-{stream}").read_text() for stream in range(3)] for number in range(len(lines))]
    return [subprocess.CompletedProcess(line, int(s[0]), *s[1:]) for line, s in zip(lines, said, strict=True)]
