"""Known failures: what an entry covers, what it must not hide, and the way from a run to entries and back."""

import contextlib
import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from paths import SAMPLES
from run_folders import failing, finding, write_run
from typer.testing import CliRunner

from opparity import Check, Severity, Status, UsageError, check_op
from opparity._cli.main import app
from opparity._cli.running import ExecutionOptions, Invocation
from opparity._cli.sweep import Command
from opparity._core import events
from opparity._core.config import loading, text, writing
from opparity._core.known import Facts, KnownFailure, Scope
from opparity._core.settings import settings_from
from opparity._pipeline import failures
from opparity._store.folder import RunFolder
from opparity._store.proposals import entries_for
from opparity._store.reading import open_run
from opparity._store.records import Entry, Shard
from opparity._workers import process

pytestmark = pytest.mark.xdist_group("known")

KERNELS = """
import os, time, torch
from opparity._pipeline import findings
findings.confirm = lambda *_: "not run in this test"

def drops_nan(x):
    return torch.where(x.isnan(), 0, -x)

def also_wrong_when_long(x):
    return drops_nan(x) + (x.numel() > 40)

def also_crashes(x):
    return os.abort() if x.numel() == 0 else drops_nan(x)

def hangs(x):
    time.sleep(1000)

def sound(x):
    return -x

def always_wrong(x):
    return 1 - x
"""
SETTINGS = settings_from({}, checks=["forward"], dtypes=["float32", "float16"], cases=120)
ANY = KnownFailure(op=("neg",), target=("eager",), reason="accepted")
PLAIN = Facts("float32", frozenset({"negative"}), 8)
WITH_NAN = Facts("float32", frozenset({"nan", "extreme"}), 8)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("known")
    (folder / "kernels.py").write_text(KERNELS)
    return folder


def run(home, kernel, known=(), out=None, emit=lambda event: None, timeout=60, **changes):
    entries = (Entry("neg", "neg", home / "kernels.py", kernel),)
    settings = replace(SETTINGS, known=tuple(known), **changes)
    return sweep_of(Invocation(settings=settings, entries=entries, timeout=timeout), out, emit)


def sweep_of(request, out=None, emit=lambda event: None):
    process.start_server()
    with contextlib.closing(RunFolder(out, resume=True)) if out else contextlib.nullcontext() as store:
        command = Command(request, ExecutionOptions(1, None, store), emit)
        return command.run(command.suites())


def entries_of(folder):
    """As they read back from the file."""
    done = open_run([folder])
    source = writing.as_toml(entries_for(done.totals, done.header.sweep.settings, done.header.versions))
    return loading.parse(Path("opparity.toml"), text.Text(source)).known


def cli(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture(scope="module")
def first(home):
    return run(home, "drops_nan", out=home / "first")


@pytest.fixture(scope="module")
def written(home, first):
    return entries_of(home / "first")


@pytest.mark.parametrize(
    ("scope", "failure", "covered"),
    [
        (Scope(), (PLAIN, Check.GRADIENT, "raises TypeError", Severity.WRONG), True),
        (Scope(), (PLAIN, Check.FORWARD, "crash", Severity.WRONG), False),
        (Scope(symptom=("*",)), (PLAIN, Check.FORWARD, "timeout", Severity.WRONG), False),
        (Scope(symptom=("crash",)), (PLAIN, Check.FORWARD, "crash", Severity.WRONG), True),
        (Scope(symptom=("crash",)), (PLAIN, Check.FORWARD, "timeout", Severity.WRONG), False),
        (Scope(symptom=("output value",)), (PLAIN, Check.FORWARD, "shape", Severity.WRONG), False),
        (Scope(check=(Check.FORWARD,)), (PLAIN, Check.LAYOUT, "shape", Severity.WRONG), True),
        (Scope(check=(Check.LAYOUT,)), (PLAIN, Check.FORWARD, "shape", Severity.WRONG), False),
        (Scope(dtype=("float16",)), (PLAIN, Check.FORWARD, "shape", Severity.WRONG), False),
        (Scope(severity=Severity.EDGE), (PLAIN, Check.FORWARD, "shape", Severity.WRONG), False),
        (Scope(severity=Severity.EDGE), (PLAIN, Check.FORWARD, "shape", Severity.IMPRECISE), False),
        (Scope(severity=Severity.EDGE), (WITH_NAN, Check.FORWARD, "shape", Severity.IMPRECISE), True),
        (Scope(severity=Severity.IMPRECISE), (WITH_NAN, Check.FORWARD, "shape", Severity.EDGE), False),
        (Scope(when=("nan", "strided")), (WITH_NAN, Check.FORWARD, "shape", Severity.EDGE), False),
        (Scope(min_elements=9), (PLAIN, Check.FORWARD, "shape", Severity.WRONG), False),
    ],
)
def test_what_an_entry_covers(scope, failure, covered):
    assert scope.covers(*failure) is covered


@pytest.mark.slow
def test_the_entry_states_the_trigger(first, written):
    (finding,), (entry,) = first.findings, written
    assert (entry.op, entry.target, entry.check, entry.dtype) == (
        ("neg",),
        ("eager",),
        ("forward",),
        ("float16", "float32"),
    )
    assert (entry.symptom, entry.severity, entry.when) == (("output value",), "edge", ("nan",))
    assert finding.id in entry.reason
    assert loading.is_in_range(entry)


@pytest.mark.parametrize("seed", [0, 1])
def test_with_its_entries_a_run_passes_and_shrinks_nothing(home, first, written, tmp_path, seed):
    seen = []
    result = run(home, "drops_nan", written, tmp_path / "run", seen.append, seed=seed, origin="settings from here")
    assert (result.status, result.findings, result.stale) == ("pass", (), ())
    assert seed or result.counts[Status.KNOWN] == first.counts[Status.FAIL]
    assert f"{result.counts[Status.KNOWN]} known: {written[0].reason}" in result.notes
    assert not any(isinstance(event, events.Explaining) for event in seen)
    assert open_run([tmp_path / "run"]).result == result
    assert "settings from here" in result.notes


@pytest.mark.slow
def test_a_known_edge_case_does_not_hide_a_wrong_result(home, written):
    result = run(home, "also_wrong_when_long", written)
    assert result.counts[Status.KNOWN]
    (finding,) = result.findings
    assert finding.severity == "wrong"
    assert re.fullmatch(r"only when: x has 4\d or more elements", finding.trigger)


@pytest.mark.slow
def test_a_crash_is_hidden_only_by_an_entry_that_names_it(home, tmp_path):
    result = run(home, "also_crashes", [ANY], tmp_path / "run", cases=100)
    assert [finding.status for finding in result.findings] == ["crash"]
    (entry,) = entries_of(tmp_path / "run")
    assert (entry.symptom, entry.when) == (("crash",), ("empty",))
    assert run(home, "also_crashes", [ANY, entry], cases=100).ok


def test_a_known_hang_still_stops_the_search(home):
    result = run(home, "hangs", [replace(ANY, symptom=("timeout",))], timeout=0.05, cases=1000)
    assert (result.status, result.counts[Status.KNOWN]) == ("pass", 3)
    assert any("stopped early" in note for note in result.notes)


@pytest.mark.slow
def test_entries_cover_the_failures_that_were_set_aside(home, tmp_path, monkeypatch):
    monkeypatch.setattr(failures, "FIRST_OF_A_KIND", 1)
    monkeypatch.setattr(failures, "FIRST_OF_A_SORT", 1)
    run(home, "also_wrong_when_long", out=tmp_path / "run")
    assert '"set_aside":[{' in (tmp_path / "run" / "results.jsonl").read_text()
    assert run(home, "also_wrong_when_long", entries_of(tmp_path / "run")).ok


def test_an_entry_is_stale_only_when_cases_that_it_covers_passed(home, first, written, tmp_path):
    untried = [
        replace(ANY, when=("sharded",)),
        replace(ANY, dtype=("float32", "int8")),
        replace(ANY, check=(Check.GRADIENT,)),
        replace(ANY, op=("exp",)),
    ]
    result = run(home, "sound", [*untried, *written], tmp_path / "run")
    (line,) = result.stale
    assert result.ok
    assert written[0].reason in line
    assert f"[{first.counts[Status.FAIL]} cases that it covers passed" in line
    assert open_run([tmp_path / "run"]).result == result
    assert run(home, "sound", written, fail_on_stale=True).status == "fail"


def test_one_shard_cannot_call_stale_what_another_may_fail(home, tmp_path):
    entries = (Entry("abs", "abs"), Entry("neg", "neg", home / "kernels.py", "always_wrong"))
    request = Invocation(settings=replace(SETTINGS, cases=20, known=(replace(ANY, op=("*",)),)), entries=entries)
    for index in (1, 2):
        placed = replace(request.settings, origin=f"settings from machine {index}")
        result = sweep_of(replace(request, settings=placed, shard=Shard(index, 2)), tmp_path / str(index))
        assert (result.status, result.stale, open_run([tmp_path / str(index)]).result.stale) == ("pass", (), ())
    whole = open_run([tmp_path / "1", tmp_path / "2"]).result
    assert (whole.status, whole.stale) == ("pass", ())


def test_the_command_prints_entries_or_adds_each_once(home, written, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert cli("known", home / "first").stdout == writing.as_toml(written)
    assert list(tmp_path.iterdir()) == []
    assert "Added 1 known failure to" in cli("known", home / "first", "--write", "--reason", "Flushes\nNaN").stderr
    assert "already covers" in cli("known", home / "first", "--write").stderr
    assert loading.find(tmp_path).known == (replace(written[0], reason="Flushes NaN"),)
    (tmp_path / "opparity.toml").unlink()
    (tmp_path / "pyproject.toml").write_text("[tool.opparity]\n")
    assert cli("known", home / "first").stdout.startswith("[[tool.opparity.known]]\n")
    with pytest.raises(UsageError, match="--reason is empty"):
        cli("known", home / "first", "--reason", " ")


def test_the_command_takes_the_folder_that_holds_the_shards(tmp_path):
    operators = {name: failing(finding(name)) for name in ("neg", "sin")}
    shards = [write_run(tmp_path / str(index), operators, shard=(index, 2)) for index in (1, 2)]
    printed = cli("known", tmp_path).stdout
    assert (printed, printed.count("[[known]]")) == (cli("known", *shards).stdout, 2)


def test_a_folder_from_before_known_failures_gives_entries_too():
    folder = SAMPLES / "run_v1"
    covered = {(entry.op[0], dtype) for entry in entries_of(folder) for dtype in entry.dtype}
    assert covered == {(finding.op, finding.dtype) for finding in open_run([folder]).result.findings} != set()


@pytest.mark.slow
def test_resume_alone_goes_by_the_folder(home, first, tmp_path, command):
    shutil.copytree(home / "first", tmp_path / "run")
    (tmp_path / "opparity.toml").write_text("seed = broken")
    done = command("check", "--out", "run", "--resume", "--json")
    assert (done.returncode, json.loads(done.stdout)["cases"]) == (1, first.cases)
    refused = command("check", "neg")
    assert (refused.returncode, "opparity.toml: It is not valid TOML" in refused.stderr) == (2, True)


def test_the_functions_read_no_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "opparity.toml").write_text("seed = broken")
    assert check_op("neg", checks=["forward"], dtypes=["float32"], cases=5).ok
