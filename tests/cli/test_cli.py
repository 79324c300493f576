"""The command line, run for real, with its workers."""

import functools
import gzip
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from run_folders import run_command

from opparity._cli import options
from opparity._core import settings
from opparity._core.errors import UsageError

pytestmark = pytest.mark.slow

HEALTHY = "import torch\ndef fn(x):\n    return x.exp()\ndef make_inputs():\n    return (torch.randn(4, 5),)\n"
FAULTY = HEALTHY + "def reference(x):\n    return x.expm1()\n"
DEADLY = """
import ctypes, os, signal, time, torch
def exp(x):
    if x.numel() > 60 and x.dtype == torch.float32:
        {}
    return torch.exp(x)
"""
NARROW = ("--check", "forward", "--dtype", "float32", "--jobs", "1")


def run_script(path):
    return subprocess.run([sys.executable, path], capture_output=True, text=True)


def test_a_passing_run_is_readable_when_piped(command):
    done = command("check", "neg", "F.relu", "--cases", "24", "--check", "forward", "--dtype", "int32", "--jobs", "1")
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout == "neg: 24 pass\nnn.functional.relu: 24 pass\n\nPASS: 0 findings in 48 cases (48 pass)\n"


def test_json_and_the_repro_of_a_subject_file(command, tmp_path):
    """The file is saved as Windows saves it, prints to stdout, and has an awkward name."""
    name = "my 'kernel' é.PY"
    (tmp_path / name).write_bytes(b"\xef\xbb\xbf" + ("print('noise')\n" + FAULTY).replace("\n", "\r\n").encode())
    done = command("check", name, "--json", "--out", "found", "--check", "forward")
    report = json.loads(done.stdout)
    assert (done.returncode, report["version"], report["status"], report["cases"]) == (1, 1, "fail", 1)
    assert (report["counts"]["fail"], report["signatures"]) == (1, 1)
    (finding,) = report["findings"]
    assert {"id", "op", "target", "device", "dtype", "check", "status", "severity", "message", "trigger"} < set(finding)
    assert finding["repro_confirmed"]
    assert Path(finding["repro"]).is_relative_to(tmp_path / "found")
    (tmp_path / name).write_text(FAULTY.replace("x.exp()", "x.exp() - 1"))
    assert run_script(finding["repro"]).returncode == 0


@pytest.mark.parametrize(
    ("deed", "words"),
    [
        ("ctypes.string_at(0)", "died of SIGSEGV"),
        ("os.abort()", "died of SIGABRT"),
        ("os.kill(os.getpid(), signal.SIGKILL)", "out of memory"),
    ],
)
def test_a_death_is_pinned_on_its_case_and_shrunk(command, tmp_path, deed, words):
    (tmp_path / "kernel.py").write_text(DEADLY.format(deed))
    done = command("check", "exp", "--impl", "kernel.py:exp", "--cases", "24", "--json", *NARROW)
    report = json.loads(done.stdout)
    (finding,) = report["findings"]
    assert (done.returncode, finding["status"], finding["repro_confirmed"]) == (1, "crash", True)
    assert words in finding["message"]
    assert "61 or more elements" in finding["trigger"] or "64 or more elements" in finding["trigger"]
    assert report["counts"]["crash"] == finding["cases"] > 0
    assert report["counts"]["pass"] == 24 - finding["cases"] > 0


def test_a_hang_is_a_finding(command, tmp_path):
    (tmp_path / "kernel.py").write_text(DEADLY.format("time.sleep(1000)"))
    done = command("check", "exp", "--impl", "kernel.py:exp", "--cases", "8", "--timeout", "1", "--json", *NARROW)
    report = json.loads(done.stdout)
    (finding,) = report["findings"]
    assert (done.returncode, finding["status"], finding["repro_confirmed"]) == (1, "timeout", True)
    assert report["counts"]["pass"] > 0


def test_a_time_limit_reaches_every_operator(command):
    done = command("check", "sin", "cos", "--time", "12s", "--jobs", "1", "--check", "forward")
    assert done.returncode == 0
    assert "nothing was judged" not in done.stdout


def test_nothing_judged_exits_3(command):
    assert command("check", "erf", "--dtype", "complex64").returncode == 3


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["check", "acsoh"], "Did you mean acosh"),
        (["check", "exp", "--target", "inductr"], "Did you mean inductor"),
        (["check", "missing.py"], "There is no file missing.py"),
        (["check", "exp", "sin", "--impl", "ok.py:fn"], "exactly one operator"),
        (["check", "exp", "--impl", "ok.py:fun"], "Did you mean fn"),
        (["check", "exp", "--time", "soon"], "such as 90, 90s, 5m"),
        (["check", "exp", "--out", "ok.py"], "cannot be used as a folder"),
        (["check", "wide.py"], "saved as UTF-16"),
        (["check", "packed.py"], "is compressed"),
        (["check", "broken.py"], 'broken.py", line 2, in <module>\n    import no_such_package'),
    ],
)
def test_wrong_usage_exits_2_and_names_the_cause(monkeypatch, capfd, tmp_path, arguments, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ok.py").write_text(HEALTHY)
    (tmp_path / "wide.py").write_text(HEALTHY, encoding="utf-16")
    (tmp_path / "packed.py").write_bytes(gzip.compress(HEALTHY.encode()))
    (tmp_path / "broken.py").write_text("import torch\nimport no_such_package\n")
    status, out, errors = run_command(monkeypatch, capfd, *arguments)
    assert (status, out) == (2, "")
    assert words in errors
    assert "opparity/_" not in errors


def test_inductor_without_a_compiler_says_how_to_get_one(command):
    done = command("check", "exp", "--target", "inductor", CXX="/no/such/compiler")
    assert done.returncode == 2
    assert "needs a C++ compiler" in done.stderr
    assert "apt install g++" in done.stderr


def test_listings(command):
    ops = json.loads(command("ops", "@unary", "--json").stdout)
    assert {"name": "acosh", "family": "unary", "source": "native"} in ops["ops"]
    assert "compile:BACKEND" in command("targets").stdout


@pytest.mark.parametrize("blow", [signal.SIGINT, signal.SIGKILL])
def test_no_worker_outlives_the_run(tmp_path, blow):
    deed = "open('pid', 'w').write(str(os.getpid())); time.sleep(1000)"
    (tmp_path / "kernel.py").write_text(DEADLY.format(deed))
    line = [sys.executable, "-m", "opparity", "check", "exp", "--impl", "kernel.py:exp", *NARROW]
    # A job that was started in the background inherits an ignored SIGINT.
    heed = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(line, cwd=tmp_path, stderr=subprocess.DEVNULL, preexec_fn=heed) as process:
        try:
            assert eventually(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text())
            process.send_signal(blow)
            assert process.wait(60) != 0
        finally:
            process.kill()
    assert eventually(lambda: not is_running(int((tmp_path / "pid").read_text())))


def eventually(condition):
    return any(condition() or time.sleep(0.1) for _ in range(900))


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout
    return pid != os.getpid() and state.strip()[:1] not in ("", "Z")


@pytest.mark.parametrize(
    ("text", "seconds"), [("90", 90), ("1.5s", 1.5), ("5M", 300), ("1h 30m", 5400), ("2 min", 120)]
)
def test_durations(text, seconds):
    assert settings.seconds(text, "--time") == seconds


@pytest.mark.parametrize("text", ["", "0", "-3", "5ms", "nan", "1,5"])
def test_bad_durations(text):
    with pytest.raises(UsageError):
        settings.seconds(text, "--time")


@pytest.mark.parametrize("text", ["0/2", "3/2", "2", "1/0", "a/b", "-1/2", ""])
def test_bad_shards(text):
    with pytest.raises(UsageError, match="such as 2/4"):
        options.shard(text)
