"""`opparity report`, apart from what needs a browser."""

import functools
import json
import math
import shutil
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
from markdown_it import MarkdownIt
from paths import DEVICES
from run_folders import (
    HOSTILE,
    MODEL_SAMPLE,
    SAMPLE,
    cell,
    failing,
    finding,
    hostile_run,
    large_run,
    run_command,
    script_of,
    write_run,
)

import opparity
from opparity._checks.sampling import sample_of
from opparity._judge.comparison import Deviation
from opparity._report import html, junit, markdown
from opparity._report.json import of_result
from opparity._store.details import LONGEST_REPRO, open_details
from opparity._store.folder import RunFolder

ABS = finding("abs")


@pytest.fixture
def report(monkeypatch, capfd):
    return functools.partial(run_command, monkeypatch, capfd, "report")


@pytest.fixture
def folder(tmp_path):
    return write_run(tmp_path / "run", {"abs": failing(ABS), "neg": [cell()]})


def test_a_plain_report_prints_and_leaves_a_page(report, folder):
    for _ in range(2):
        status, out, _ = report(folder)
        assert status == 1 and "neg: 20 pass" in out and out.endswith(f"report: {folder / 'report.html'}\n")
    assert sorted(file.name for file in folder.iterdir()) == ["report.html", "repros", "results.jsonl", "run.json"]
    RunFolder(folder, resume=True).close()


def test_a_folder_that_cannot_be_written_still_prints(report, folder, monkeypatch):
    # Permissions do not stop root, as whom CI runs.
    def refusing(path, mode="r", *rest, real=Path.open, **more):
        if "r" not in mode:
            raise PermissionError(13, "Permission denied")
        return real(path, mode, *rest, **more)

    monkeypatch.setattr(Path, "open", refusing)
    status, out, err = report(folder)
    assert status == 1 and "FAIL: 1 finding" in out and "Permission denied. --html FILE" in err


@pytest.mark.parametrize("linked", [False, True])
def test_someone_elses_page_is_left_alone(report, folder, tmp_path, linked):
    mine = tmp_path / "mine" if linked else folder / "report.html"
    mine.write_text("mine")
    if linked:
        (folder / "report.html").symlink_to(mine)
    assert "opparity did not write it" in report(folder)[2]
    assert mine.read_text() == "mine"


def test_every_format_at_once(report, folder, tmp_path):
    files = {flag: tmp_path / "new" / flag for flag in ("html", "junit", "markdown")}
    status, out, _ = report(folder, "--json", *(f"--{flag}={file}" for flag, file in files.items()))
    (shown,) = json.loads(out)["findings"]
    assert status == 1 and not [name for name in shown if "evidence" in name]
    assert all(ABS.id in file.read_text() for file in files.values()) and not (folder / "report.html").exists()
    assert report(folder, "--junit", "-")[1] == files["junit"].read_text()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--json", "--junit", "-"], "--json and --junit would both write to stdout"),
        (["--html", "x", "--junit", "./x"], "would both write"),
        (["--html", "run"], "is a folder"),
        (["--junit", "run/results.jsonl"], "part of the run"),
        (["--markdown", f"run/repros/{ABS.id}.py"], "part of the run"),
        (["--html", "run/run.json/x"], "cannot be written"),
        (["--finding", ABS.id[:-1]], f"Did you mean {ABS.id}?"),
        (["--finding", ABS.id, "--json"], "needs --markdown FILE"),
        (["absent"], "does not exist"),
        ([MODEL_SAMPLE], "not a sweep or a shard"),
    ],
)
def test_wrong_usage(report, folder, monkeypatch, flags, cause):
    monkeypatch.chdir(folder.parent)
    status, _, err = report("run", *flags)
    assert status == 2 and cause in err
    assert open_details([folder]).repro(open_details([folder]).findings[0]) == script_of(ABS)


def test_a_bug_report_stands_alone(report, folder):
    (folder / "repros" / f"{ABS.id}.bin").touch()
    _, out, _ = report(folder, "--finding", f"[{ABS.id.upper()}]")
    assert out.startswith("# `abs` fails the forward check on `eager`, `cpu`")
    wanted = [
        ABS.message,
        ABS.trigger,
        f"```python\n{script_of(ABS)}```",
        "torch: 2.13.0",
        "cpu: AMD EPYC",
        ".bin file",
    ]
    assert [text for text in wanted if text not in out] == [] and str(folder) not in out


@pytest.mark.parametrize("way", ["path", "link", "linked folder", "long"])
def test_a_repro_is_read_only_from_its_place(tmp_path, way):
    secret = tmp_path / "outside" / "secret.py"
    secret.parent.mkdir()
    secret.write_text("private words" + " " * LONGEST_REPRO * (way == "long"))
    folder = write_run(tmp_path / "run", {"abs": failing(replace(ABS, repro=Path("secret.py")))})
    shutil.rmtree(folder / "repros")
    if way == "path":
        from opparity._store import records

        *lines, last = (folder / "results.jsonl").read_bytes().splitlines(True)
        record = json.loads(last)
        record["claims"][0]["finding"]["repro"] = str(secret)
        (folder / "results.jsonl").write_bytes(b"".join(lines) + records.sealed(records.typed(record, records.Record)))
    elif way == "linked folder":
        (folder / "repros").symlink_to(secret.parent)
    else:
        (folder / "repros").mkdir()
        (Path.symlink_to if way == "link" else Path.hardlink_to)(folder / "repros" / "secret.py", secret)
    run = open_details([folder])
    for render in (html.render, junit.render, markdown.summary):
        assert "private words" not in render(run) and "missing from the run folder" in render(run)


def outcomes(folder):
    root = ElementTree.fromstring(junit.render(open_details([folder])).encode())
    found = {case.get("name"): case[0].tag.replace("system-out", "pass") for case in root.iter("testcase")}
    for element in (root, root[0]):
        assert (element.get("skipped") is None) == (element.tag == "testsuites")
        totals = [int(element.get(name) or root[0].get(name)) for name in ("tests", "failures", "errors", "skipped")]
        assert totals == [len(found), *map(list(found.values()).count, ("failure", "error", "skipped"))]
    return found


def test_junit_has_a_test_for_each_operator(tmp_path):
    operators = {
        "failure": failing(ABS),
        "pass": failing(finding("pass", severity="imprecise")),
        "error": [cell(), cell("error", reason="ours")],
        "skipped": [cell("unsupported", reason="no")],
        "known": [cell(), cell("known", reason="listed")],
    }
    folder = write_run(tmp_path / "run", operators, fail_on="edge")
    assert outcomes(folder) == {name: name.replace("known", "skipped") for name in operators}


@pytest.mark.parametrize("unfinished", [["abs"], []])
def test_junit_is_never_green_for_a_run_that_did_not_pass(tmp_path, unfinished):
    folder = write_run(tmp_path / "run", {"abs": [cell("pass" if unfinished else "unsupported")]}, unfinished)
    assert outcomes(folder) == {"abs": "skipped", "the run as a whole": "error"}


def structure(text):
    """Every element that Markdown makes of the text, and what is shown as code."""
    blocks = MarkdownIt().enable("table").parse(text)
    tokens = [token for block in blocks for token in (block, *(block.children or ()))]
    return [t.content if "html" in t.type else t.type for t in tokens], [t.content for t in tokens if t.tag == "code"]


def test_markup_stays_text(tmp_path, report):
    hostile, plain = (open_details([hostile_run(tmp_path / name, text)]) for name, text in (("a", HOSTILE), ("b", "x")))
    for render in (markdown.summary, lambda run: markdown.bug_report(run, run.findings[0])):
        assert structure(render(hostile))[0] == structure(render(plain))[0]
        assert any(HOSTILE in text for text in structure(render(hostile))[1])
    failure = ElementTree.fromstring(junit.render(hostile).encode()).find(".//failure")
    assert failure.get("message") == HOSTILE + r"\x1b[2J\x00\ud800\uffff"
    status, out, _ = report(tmp_path / "a")
    assert status == 1 and HOSTILE in out and "\x1b" not in out


@pytest.mark.slow
def test_a_job_summary_fits(tmp_path):
    assert markdown.summary(open_details([large_run(tmp_path / "large")])).count("| **") == 300
    wordy = {f"op{n}": failing(finding(f"op{n}", "é" * 3000)) for n in range(600)}
    text = markdown.summary(open_details([write_run(tmp_path / "wordy", wordy)]))
    assert 2**19 < len(text.encode()) < 2**20 and text.splitlines()[-1].startswith("The rest is left out")


def test_stale_entries_are_shown_everywhere(folder):
    run = open_details([folder])
    run = replace(run, result=replace(run.result, stale=("cos on eager: mended",)))
    texts = [str(run.result), html.render(run), junit.render(run), markdown.summary(run)]
    assert all("cos on eager: mended" in text for text in texts)
    assert of_result(run.result)["stale"] == ["cos on eager: mended"]


def test_a_folder_of_shards_is_one_run(report, tmp_path):
    for index in (1, 2):
        write_run(tmp_path / "all" / str(index), {"abs": [cell()], "neg": [cell()]}, shard=(index, 2))
    status, out, _ = report(tmp_path / "all")
    assert status == 0 and "in 40 cases" in out and (tmp_path / "all" / "report.html").exists()


def test_a_folder_without_samples_still_makes_a_page():
    page = html.render(open_details([SAMPLE]))
    assert "got nan, expected 0.620405" in page and "<h4>Error against" not in page


def test_reports_need_no_torch(command, folder):
    done = command("report", folder, "--html", "a", "--junit", "b", "--markdown", "c", PYTHONPROFILEIMPORTTIME="1")
    assert done.returncode == 1 and " torch\n" not in done.stderr and " jinja2\n" in done.stderr


def sample_from(subject, x):
    result = opparity.check(subject, x, reference=torch.clone, checks=["forward"])
    return result.findings[0]._evidence.sample


def test_a_sample_is_bounded_and_holds_the_wrong_elements(unconfirmed):
    x = torch.linspace(1, 2, 5000)
    sample = sample_from(lambda x: x + 0.25 * (torch.arange(x.numel()).view(x.shape) == 1234), x)
    (wrong,) = (point for point in sample.points if point.wrong)
    assert (wrong.position, wrong.error, sample.wrong, sample.elements) == (1234, 0.25, 1, 5000)
    assert 0 < wrong.allowed < 1e-5 and sample.relative == 0.125 and len(sample.points) == 41


def test_an_overflow_is_an_infinite_error(unconfirmed):
    sample = sample_from(lambda x: x * 4 / 4, torch.tensor([1.0, 2e38]))
    assert [point.error for point in sample.points] == [0, None] and sample.relative is None


@pytest.mark.parametrize("shape", [(), (3, 2)])
@pytest.mark.parametrize("name", ["bool", "uint8", "bfloat16", "complex64"])
def test_any_dtype_is_sampled(unconfirmed, name, shape):
    sample = sample_from(torch.zeros_like, torch.ones(shape).to(getattr(torch, name)))
    assert [(point.error, point.wrong) for point in sample.points] == [(1, True)] * math.prod(shape)


def test_a_sample_of_integers_gives_their_distance(unconfirmed):
    assert {point.error for point in sample_from(lambda x: x + 7, torch.arange(9)).points} == {7}


@pytest.mark.parametrize("got", [math.nan, math.inf, 1.7976e308, complex(1e308, 1.7e308)])
def test_a_sample_holds_only_what_json_can(got):
    (point,) = sample_of(Deviation((1, 2), got, 1.0, 1e-6, 1, (2, 3), False)).points
    assert point == (5, 1.0, None, 1e-6, True)


MODEL = f"""
import sys
sys.path.insert(0, {str(DEVICES)!r})
import torch, toy_device

toy_device.KERNELS["softplus"] = lambda op, x, *rest, **out: op(x, *rest, **out) * 1.25
toy_device.KERNELS["tanh"] = lambda op, x, **out: op(x, **out) * (1 + 2**-22)
fn = torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Tanh(), torch.nn.Softplus())

def make_inputs():
    return (torch.randn(2, 4),)
"""


@pytest.mark.slow
def test_locate_leaves_a_report_among_other_files(command, report, tmp_path):
    (tmp_path / "model.py").write_text(MODEL)
    (tmp_path / "run.json").write_text("mine")
    flags = ["--device", "toy", "--import", "model.py", "--no-shrink", "--json"]
    located = command("locate", "model.py", *flags, "--out", ".")
    assert json.loads(report(tmp_path, "--json")[1]) == json.loads(located.stdout)
    run = open_details([tmp_path])
    assert [(stop.module, stop.status) for stop in run.path] == [("0", "pass"), ("1", "pass"), ("2", "fail")]
    assert [stop.error for stop in run.path] == [0, pytest.approx(2**-22, rel=0.6), 0.25]
    assert "softplus" in run.repro(run.findings[0]) and (tmp_path / "run.json").read_text() == "mine"


@pytest.mark.slow
def test_a_workload_leaves_a_report(command, tmp_path):
    (tmp_path / "train.py").write_text("import torch\ntorch.ones(5, 3).cumsum(1)")
    assert command("check", "--from", "train.py", "--out", "out").returncode == 0
    run = open_details([tmp_path / "out"])
    assert run.result.ok and run.rows["Tensor.cumsum"].dtypes["float32"].counts == {"pass": 3}
