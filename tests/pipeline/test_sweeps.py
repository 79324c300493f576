"""One sweep, run in every way that must give the same findings, and the limits that keep a long one alive.

Most runs start from this process, so that they share one fork server and one import of torch.
"""

import contextlib
import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest

from opparity import UsageError, check_op
from opparity._catalog.op import REGISTRY
from opparity._cli.main import app
from opparity._cli.running import ExecutionOptions, Invocation
from opparity._cli.sweep import Command
from opparity._core import events
from opparity._core.settings import settings_from
from opparity._pipeline import executors, failures
from opparity._report.json import of_result
from opparity._store.folder import RunFolder
from opparity._store.reading import open_run
from opparity._store.records import Entry, Shard
from opparity._workers import process

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("sweeps")]

PRELUDE = """
import os, pathlib, tempfile, time, torch
from opparity._pipeline import findings
findings.confirm = lambda *_: "not run in this test"
HERE = pathlib.Path({here!r})
"""
KERNELS = """
from sibling import LONG

def log1p(x):
    with open(HERE / "calls", "a") as calls:
        print(__file__, file=calls)
    return torch.log1p(x) + (x.numel() > LONG)

def exp(x):
    os.abort()

def sin(x):
    if (HERE / "gate").exists():
        (HERE / "waiting").write_text(f"{os.getpid()} {tempfile.mkdtemp()}")
        time.sleep(1000)
    return torch.sin(x)
"""
SETTINGS = settings_from({}, checks=["forward"], dtypes=["float32"], cases=208)


def kernels(folder, source, *names):
    file = folder / "kernels.py"
    file.write_text(PRELUDE.format(here=str(folder)) + source)
    return tuple(Entry(name, name, file, name) for name in names)


def run(request, out=None, jobs=1, scheduler=None, emit=lambda event: None):
    process.start_server()
    with contextlib.closing(RunFolder(out, resume=True)) if out else contextlib.nullcontext() as store:
        command = Command(request, ExecutionOptions(jobs, scheduler, store), emit)
        return command.run(command.suites())


def essence(result):
    report = of_result(result)
    for finding in report["findings"]:
        finding["repro"] = Path(finding["repro"]).read_text()
    return report


@pytest.fixture(scope="module", autouse=True)
def _few_crashes():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(executors.MOST_DEATHS, "crash", 4)
        yield


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    (folder / "sibling.py").write_text("LONG = 60\n")
    return folder


@pytest.fixture(scope="module")
def asked(home):
    return Invocation(settings=SETTINGS, entries=kernels(home, KERNELS, "exp", "log1p", "sin"))


@pytest.fixture(scope="module")
def alone(asked, home):
    return essence(run(asked, home / "alone"))


def cut(source, target, lines):
    """A copy of a run folder as it was after this many records."""
    shutil.copytree(source, target)
    (target / "results.jsonl").write_text("".join((source / "results.jsonl").read_text().splitlines(True)[:lines]))


def eventually(condition):
    return any(condition() or time.sleep(0.1) for _ in range(1200))


def test_an_operator_that_always_crashes_is_stopped_early(alone, home):
    assert [(finding["op"], finding["status"]) for finding in alone["findings"]] == [
        ("exp", "crash"),
        ("log1p", "fail"),
    ]
    assert alone["counts"]["crash"] == alone["findings"][0]["cases"] == 4
    assert "exp was stopped early, after 4 or more cases of crash" in alone["notes"]
    assert essence(open_run([home / "alone"]).result) == alone


def test_more_workers_find_the_same(asked, alone):
    """With more workers than operators, batches past the early stop are under way when it comes."""
    assert essence(run(asked, jobs=4)) == alone


def test_shards_read_as_one_run(asked, alone, tmp_path):
    for index in (1, 2):
        run(replace(asked, shard=Shard(index, 2)), tmp_path / "made")
        (tmp_path / "made").rename(tmp_path / f"moved{index}")
    assert essence(open_run([tmp_path / "moved2", tmp_path / "moved1"]).result) == alone
    assert "no folder was given for shard 2/2" in open_run([tmp_path / "moved1"]).result.notes


def test_a_killed_run_leaves_nothing_behind_and_resumes(asked, alone, home, tmp_path):
    cut(home / "alone", tmp_path / "run", 5)  # Up to the first batch of log1p, whose failures must be read back.
    (home / "gate").touch()
    line = [sys.executable, "-m", "opparity", "check", "--out", tmp_path / "run", "--resume", "--jobs", "1"]
    with subprocess.Popen(line, stdout=subprocess.DEVNULL) as coordinator:
        try:
            assert eventually(lambda: (home / "waiting").exists() and (home / "waiting").read_text())
            with pytest.raises(UsageError, match="in use by another run"):
                run(asked, tmp_path / "run")
        finally:
            coordinator.kill()
            (home / "gate").unlink()
    assert eventually(lambda: not Path((home / "waiting").read_text().split(" ", 1)[1]).exists())
    assert "the run is not complete: 1 of 3 to go (sin)" in open_run([tmp_path / "run"]).result.notes
    seen = []
    assert essence(run(asked, tmp_path / "run", emit=seen.append)) == alone
    assert [event for event in seen if isinstance(event, events.Judged)] == [
        events.Judged("sin", 200),
        events.Judged("sin", 8),
    ]


def test_a_cluster_that_loses_a_worker_finds_the_same(asked, alone, home):
    distributed = pytest.importorskip("distributed")
    quiet = {"dashboard_address": "127.0.0.1:0", "scheduler_kwargs": {"dashboard": False}, "silence_logs": 50}
    (home / "calls").unlink()
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", **quiet) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        pids, killed = client.run(os.getpid), []

        def kill_a_busy_worker(event):
            if isinstance(event, events.Judged) and not killed:
                killed.extend([pids[where] for where, tasks in client.processing().items() if tasks][:1])
                for pid in killed:
                    os.kill(pid, signal.SIGKILL)

        assert essence(run(asked, jobs=None, scheduler=cluster.scheduler_address, emit=kill_a_busy_worker)) == alone
        copies = {Path(line) for line in (home / "calls").read_text().splitlines()}
        assert killed and copies and home / "kernels.py" not in copies
        assert eventually(lambda: not any(copy.exists() for copy in copies))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"settings": replace(SETTINGS, seed=1)}, "seed is 0 in one and 1 in the other"),
        ({"shard": Shard(1, 2)}, "holds shard 1/1"),
        ({"entries": (), "subjects": ("neg",)}, "operators or subjects differ; the contents of kernels.py differ"),
    ],
)
def test_another_run_cannot_resume_it(asked, alone, home, change, words):
    with pytest.raises(UsageError, match=words):
        run(replace(asked, **change), home / "alone")


def test_a_full_disk_stops_the_run_and_keeps_its_results(tmp_path, monkeypatch, capfd):
    append, written = RunFolder.append, []

    def until_full(store, record):
        if len(written) == 2:
            with (store.path / "results.jsonl").open("ab") as log:
                log.write(b'{"kind":"batch","subj')
            raise OSError(errno.ENOSPC, "No space left on device")
        written.append(append(store, record))

    def status(*arguments):
        return app([*arguments, str(tmp_path / "run")], standalone_mode=False)

    with monkeypatch.context() as patch:
        patch.setattr(RunFolder, "append", until_full)
        assert status("check", "neg", "--check", "forward", "--cases", "210", "--jobs", "1", "--out") == 3
    assert "no room to write in" in capfd.readouterr().err
    assert status("report") == 3
    assert "INCONCLUSIVE: 0 findings in 200 cases" in capfd.readouterr().out
    assert status("check", "--resume", "--out") == status("report", "--json") == 0
    assert json.loads("{" + capfd.readouterr().out.partition("{")[2])["cases"] == 210


def test_a_poisoned_device_gets_a_fresh_worker(tmp_path):
    source = """
def broken(tensor, *args, to=torch.Tensor.to, **kwargs):
    if "cpu:0" in map(str, args):
        raise RuntimeError("CUDA error: device-side assert triggered")
    return to(tensor, *args, **kwargs)

def exp(x):
    if x.numel() > 60:
        torch.Tensor.to = broken
    return torch.exp(x.to("cpu:0"))
"""
    settings = replace(SETTINGS, device="cpu:0", cases=24, shrink=False)
    result = run(Invocation(settings=settings, entries=kernels(tmp_path, source, "exp")))
    (finding,) = result.findings
    assert "left the device unusable" in finding.message and "device-side assert" in finding.message
    assert 0 < finding.cases == result.counts["crash"] == result.cases - result.counts["pass"] < result.cases


HANGS = "def exp(x):\n    time.sleep(1000 * (x.numel() > 60))\n    return torch.exp(x)\n"


def test_a_hang_is_shrunk(tmp_path):
    entries = kernels(tmp_path, HANGS, "exp")
    (finding,) = run(Invocation(settings=replace(SETTINGS, cases=8), timeout=0.4, entries=entries)).findings
    assert finding.status == "timeout"
    assert "61 or more elements" in finding.trigger or "64 or more elements" in finding.trigger


def test_a_hang_cannot_outlast_the_time_limit(alone, tmp_path):
    began = time.monotonic()
    result = run(Invocation(settings=SETTINGS, time=4, entries=kernels(tmp_path, HANGS.replace("> 60", ">= 0"), "exp")))
    assert time.monotonic() - began < 10
    assert not result.ok


def test_failures_past_the_sample_are_still_counted(tmp_path, monkeypatch):
    monkeypatch.setattr(failures, "FIRST_OF_A_KIND", 10)
    entries = kernels(tmp_path, "def sign(x):\n    return x.sign() + 1\n", "sign")
    result = run(Invocation(settings=replace(SETTINGS, cases=60, shrink=False), entries=entries), tmp_path / "run")
    batch = json.loads((tmp_path / "run" / "results.jsonl").read_text().splitlines()[1])
    assert len(batch["failures"]["rows"]) < 30 < result.counts["fail"] == sum(f.cases for f in result.findings)


@pytest.mark.parametrize("limit", ["MOST_GROWTH", "MOST_GRAPHS"])
def test_a_worn_worker_is_replaced(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(process, limit, 0)
    source = "def exp(x):\n    (HERE / f'{os.getpid()}.pid').touch()\n    return x.exp()\n"
    assert run(Invocation(settings=SETTINGS, entries=kernels(tmp_path, source, "exp"))).ok
    assert len(list(tmp_path.glob("*.pid"))) == 2


def test_oversized_inputs_are_refused_before_they_are_copied(tmp_path):
    file = tmp_path / "vast.py"
    file.write_text("import torch\nfn = torch.neg\ndef make_inputs():\n    return torch.ones(1).expand(2**40)\n")
    with pytest.raises(UsageError, match=r"vast.py hold 4,096 GiB. A check needs .* or pass --huge"):
        run(Invocation((str(file),)))


def test_an_oversized_generated_case_is_not_run(unconfirmed, monkeypatch):
    monkeypatch.setattr("opparity._pipeline.limits._ALWAYS_FITS", 0)
    monkeypatch.setattr("opparity._pipeline.limits.free_memory", lambda: 1200)
    result = check_op("neg", checks=["forward"], dtypes=["float32"], cases=24)
    assert result.counts["pass"] and result.counts["inconclusive"]
    assert any("too large for the free memory" in note for note in result.notes)


def test_the_repro_of_a_crash_with_out_passes_out(tmp_path):
    source = "def exp(x, out=None):\n    return torch.exp(x) if out is None else os.abort()\n"
    settings = replace(SETTINGS, checks=settings_from({}, checks=["mutation"]).checks, cases=40)
    (finding,) = run(Invocation(settings=settings, entries=kernels(tmp_path, source, "exp"))).findings
    assert finding.status == "crash"
    assert "out=out" in finding.repro.read_text()


def test_corrupt_memory_is_blamed_on_the_fatal_call_and_spares_the_rest(tmp_path):
    (tmp_path / "corrupting.py").write_text(
        "import os, torch\n"
        "from opparity._catalog import lookup, op\n"
        "from opparity._checks import trial\n"
        "from dataclasses import replace\n"
        "def neg(x):\n"
        "    if x.numel() > 60:\n"
        "        trial.judge = lambda *args, **kwargs: os.abort()\n"
        "    return torch.neg(x)\n"
        "fatal = lambda case: case.tensors['x'].numel > 60\n"
        "op.REGISTRY['corrupting'] = replace(lookup.find('neg'), name='corrupting', fn=neg, fatal=fatal)\n"
    )
    settings = replace(SETTINGS, cases=24, shrink=False)
    try:
        request = Invocation(settings=settings, subjects=("corrupting",), imports=(str(tmp_path / "corrupting.py"),))
        result = run(request)
    finally:
        REGISTRY.pop("corrupting", None)
    assert result.counts["crash"] and result.counts["pass"]
    assert result.counts["crash"] + result.counts["pass"] == result.cases
