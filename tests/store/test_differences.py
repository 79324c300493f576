"""Results that PyTorch leaves open: how they are summed up, stored and shown."""

import functools
import json
import math
from dataclasses import replace
from xml.etree import ElementTree

import pytest
import torch
from paths import SAMPLES
from run_folders import HOSTILE, cell, difference, failing, finding, run_command, write_run

import opparity
from opparity import Check, Severity, Status
from opparity._cases.case import Case, Tensor
from opparity._checks.outcome import Failure, Mismatch, Outcome
from opparity._core.config import loading, text, writing
from opparity._core.known import Facts, Scope
from opparity._core.settings import Settings
from opparity._pipeline.batches import batch_of
from opparity._report import html, junit, markdown
from opparity._store import model, reading
from opparity._store.details import open_details
from opparity._store.folder import RunFolder
from opparity._store.proposals import entries_for
from opparity._store.reading import open_run
from opparity._store.records import Finished
from opparity._store.totals import RunTotals

OPERATORS = {"amax": [cell(), difference(), difference("nan sign", 2)], "amin": [cell(), difference()]}
OPEN = finding("amax", severity="open", symptom="open: ties")


@pytest.fixture
def command(monkeypatch, capfd):
    return functools.partial(run_command, monkeypatch, capfd)


def differing(size, rule="ties"):
    case = Case("amax", (Tensor((size,), torch.float16),))
    failure = Failure(Mismatch(Check.GRADIENT, f"open: {rule}", f"among {size}"), Severity.OPEN, case, case)
    return Outcome(Status.PASS, judged=frozenset({Check.GRADIENT}), difference=failure)


def test_each_rule_has_one_difference_that_shows_its_smallest_case():
    totals = RunTotals(["amax"])
    totals.add(batch_of("amax", 0, [differing(9), differing(4), differing(7, "nan sign")], set()))
    totals.add(batch_of("amax", 3, [differing(5), differing(2, "nan sign"), differing(6)], set()))
    totals.add(Finished("amax", 6, 0, ()))
    result = totals.result(Settings(), ())
    assert (result.status, result.findings) == ("pass", ())
    assert [(one.message, one.cases) for one in result.differences] == [("among 2", 2), ("among 4", 4)]
    ties = result.differences[1]
    assert (ties.op, ties.severity, ties.check, ties.dtype, ties.repro) == ("amax", "open", "gradient", "float16", None)
    assert "float16[4]" in ties.call and "ties" in ties.trigger and "repro" not in str(ties)


def test_differences_survive_shards_a_resume_and_a_models_folder(tmp_path):
    header, _, whole = open_run([write_run(tmp_path / "whole", OPERATORS)])
    assert len({one.id for one in whole.differences}) == 3
    shards = [write_run(tmp_path / str(index), OPERATORS, shard=(index, 2)) for index in (2, 1)]
    assert open_run(shards).result.differences == whole.differences
    folder, totals = RunFolder(tmp_path / "whole", resume=True), RunTotals(OPERATORS)
    folder.replay(totals.add)
    folder.close()
    assert totals.result(header.sweep.settings, ()).differences == whole.differences
    model.write(tmp_path, header, whole, {}, ())
    assert reading.model_in(tmp_path / model.FILE).result.differences == whole.differences


def test_the_sample_of_format_2_still_reads():
    result = open_run([SAMPLES / "run_v2"]).result
    assert [(one.id, one.op, one.cases) for one in result.differences] == [("9224ace3", "amax", 3)]
    assert str(result).splitlines()[-1] == (
        "INCONCLUSIVE: 0 findings in 101 cases (80 pass, 20 unsupported, 1 inconclusive): "
        "nothing was judged for neg in bfloat16 (no kernel; what passed had no elements to compare); "
        "the given call of model.py was not judged (swamped)"
    )


def test_every_format_counts_them_and_says_how_to_get_repros(tmp_path, command):
    folder = write_run(tmp_path / "run", OPERATORS | {"sort": [cell(), difference(message=HOSTILE)]})
    run = open_details([folder])
    status, printed, _ = command("report", folder)
    suite = ElementTree.fromstring(junit.render(run).encode())[0]
    texts = [printed, str(run.result), html.render(run), markdown.summary(run), suite.find("system-out").text]
    for shown in texts:
        assert "4 differences in 11 cases" in shown and "--fail-on open" in shown
        assert all(one.id in shown for one in run.result.differences)
    assert (status, suite.get("failures"), "<img" in texts[2]) == (0, "0", False)
    first = json.loads(command("report", folder, "--json")[1])["differences"][0]
    assert (first["severity"], first["repro"], first["cases"]) == ("open", None, 2)
    assert "`--fail-on open` writes one" in command("report", folder, "--finding", first["id"])[1]


def test_as_findings_they_fail_and_can_be_accepted(tmp_path, command):
    folder = write_run(tmp_path / "run", {"amax": failing(OPEN)}, fail_on="open")
    status, printed, _ = command("report", folder)
    assert status == 1 and "OPEN amax" in printed and "leaves the result open" in (folder / "report.html").read_text()
    header, totals, _ = open_run([folder])
    entries = writing.as_toml(entries_for(totals, header.sweep.settings, {}))
    file = loading.parse(tmp_path / "opparity.toml", text.Text(f'fail_on = "open"\n{entries}symptom = "open: ties"'))
    (entry,), facts = file.known, Facts("float32", frozenset(), 1)
    assert file.settings({}).fail_on == "open" and entry.covers(facts, Check.FORWARD, "open: ties", Severity.OPEN)
    assert not replace(entry, symptom=()).covers(facts, Check.FORWARD, "output value", Severity.IMPRECISE)


@pytest.mark.parametrize(("after", "fate"), [([difference()], "unchanged"), ([], "fixed")])
def test_diff_does_not_call_an_open_finding_fixed_while_it_still_differs(tmp_path, command, after, fate):
    a = write_run(tmp_path / "a", {"amax": failing(OPEN)}, fail_on="open")
    b = write_run(tmp_path / "b", {"amax": [cell(cases=30), *after]})
    assert [one["op"] for one in json.loads(command("diff", a, b, "--json")[1])[fate]] == ["amax"]


@pytest.mark.parametrize("severity", ["imprecise", "edge", "wrong"])
def test_an_edge_entry_covers_every_failure_on_extreme_inputs_and_no_other(severity):
    def covers(*traits):
        facts = Facts("float32", frozenset(traits), 1)
        return Scope(severity=Severity.EDGE).covers(facts, Check.FORWARD, "output value", Severity(severity))

    assert (covers("extreme"), covers("large")) == (True, severity == "edge")


def test_a_real_difference_passes_until_it_is_asked_to_fail(unconfirmed):
    def check(x, **settings):
        return opparity.check(
            lambda x: x / x.abs(), torch.tensor(x), reference=torch.sign, checks="forward", **settings
        )

    shown = check([math.nan, 2, -3])
    assert (shown.status, shown.findings, [one.severity for one in shown.differences]) == ("pass", (), ["open"])
    failed = check([math.nan, 2, -3], fail_on="open")
    assert (failed.status, failed.differences, [one.severity for one in failed.findings]) == ("fail", (), ["open"])
    assert failed.findings[0].repro.is_file() and check([0.0, 2, -3]).status == "fail"
