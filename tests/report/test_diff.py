"""`opparity diff`."""

import functools
import itertools
import json
import random
from dataclasses import replace

import pytest
from markdown_it import MarkdownIt
from run_folders import HOSTILE, MODEL_SAMPLE, SAMPLE, cell, failing, finding, hostile_run, run_command, write_run

from opparity import Check

BUG = finding("abs")
OTHER_TRIGGER = finding("abs", "only when: x is transposed", check=Check.LAYOUT)
CLEAN = [cell(cases=30)]


@pytest.fixture
def run(monkeypatch, capfd):
    return functools.partial(run_command, monkeypatch, capfd, "diff")


@pytest.fixture
def diff(run, tmp_path):
    """Takes what each run holds of `abs`, and B's settings. Both have a `neg` that passes."""
    names = itertools.count()

    def compare(a, b, **settings):
        sides = [{"neg": CLEAN} | ({} if items is None else {"abs": items}) for items in (a, b)]
        folders = (
            write_run(tmp_path / str(next(names)), sides[0]),
            write_run(tmp_path / str(next(names)), sides[1], **settings),
        )
        status, out, _ = run(*folders, "--json")
        return status, json.loads(out)

    return compare


def fates(shown):
    return [fate for fate in ("new", "worse", "fixed", "unverified", "unchanged") for _ in shown[fate]]


@pytest.mark.parametrize(
    ("a", "b", "status", "expected"),
    [
        (CLEAN, CLEAN, 0, []),
        (CLEAN, failing(BUG), 1, ["new"]),
        (None, failing(BUG), 1, ["new"]),
        (failing(BUG), CLEAN, 0, ["fixed"]),
        (failing(BUG), failing(BUG), 0, ["unchanged"]),
        (failing(BUG), failing(OTHER_TRIGGER), 0, ["unchanged"]),
        (failing(BUG), failing(replace(BUG, id="other", _evidence=None)), 0, ["unchanged"]),
        (failing(BUG), failing(replace(OTHER_TRIGGER, _evidence=None)), 1, ["new", "fixed"]),
        (failing(BUG), failing(finding("abs", symptom="dtype")), 1, ["new", "fixed"]),
        (failing(BUG), failing(finding("abs", severity="edge")), 0, ["unchanged"]),
        (failing(finding("abs", severity="edge")), failing(BUG), 1, ["worse"]),
        (failing(finding("abs", severity="edge")), failing(OTHER_TRIGGER), 1, ["worse"]),
        (failing(BUG), failing(finding("abs", symptom="crash")), 1, ["new", "unverified"]),
        (failing(BUG), failing(BUG, OTHER_TRIGGER), 1, ["new", "unchanged"]),
        (failing(BUG, finding("abs", "else")), [cell(cases=10), *failing(BUG)], 0, ["fixed", "unchanged"]),
        (failing(BUG, finding("abs", "else")), failing(replace(BUG, cases=20)), 0, ["unverified", "unchanged"]),
        (failing(replace(BUG, cases=20)), failing(BUG, finding("abs", "else")), 0, ["unchanged", "unchanged"]),
    ],
)
def test_what_becomes_of_findings(diff, a, b, status, expected):
    code, shown = diff(a, b)
    assert (code, fates(shown)) == (status, expected)


@pytest.mark.parametrize(
    ("b", "settings", "status", "remark"),
    [
        (None, {}, 0, "B did not run abs"),
        (CLEAN, {"unfinished": ["abs"]}, 3, "B did not finish abs"),
        ([cell(), cell("known", 10, reason="listed")], {}, 0, "B has 10 known in float32: listed"),
        ([cell("unsupported", 30, reason="no")], {}, 1, "B has 30 unsupported in float32: no"),
        ([cell(), cell("unsupported", 10, reason="no")], {}, 0, "B has 10 unsupported in float32: no"),
        ([cell(), cell("inconclusive", 10, reason="noise")], {}, 0, "B has 10 inconclusive in float32: noise"),
        ([cell(), cell("error", 10, reason="ours")], {}, 3, "B has 10 error in float32: ours"),
        ([cell(dtype="int8")], {}, 0, "B ran no case in float32"),
        ([cell(checks=["gradient"])], {}, 0, "B did not judge forward in float32"),
        ([cell(cases=3)], {"cases": 3}, 0, "B drew other cases, and too few to be sure of meeting it"),
    ],
)
def test_what_was_not_looked_at_is_not_fixed(diff, b, settings, status, remark):
    code, shown = diff(failing(BUG), b, **settings)
    assert (code, fates(shown), shown["unverified"][0]["remark"]) == (status, ["unverified"], remark)


@pytest.mark.parametrize(("settings", "status", "fate"), [({}, 1, "worse"), ({"seed": 1}, 0, "unchanged")])
def test_a_fault_that_spreads_is_a_regression_on_the_same_cases(diff, settings, status, fate):
    a, b = [*failing(BUG), cell(dtype="float16")], [*failing(BUG), cell("fail", dtype="float16")]
    code, shown = diff(a, b, **settings)
    assert (code, shown[fate][0]["remark"]) == (status, "the operator now fails in float16, which passed in A")


def test_support_that_is_lost_and_gained(diff):
    both, one = [cell(), cell(dtype="int8")], [cell(), cell("unsupported", dtype="int8", reason="no kernel")]
    shift = [{"op": "abs", "dtype": "int8", "reason": "no kernel"}]
    status, shown = diff(both, one)
    assert (status, shown["lost_support"], shown["gained_support"]) == (1, shift, [])
    status, shown = diff(one, both)
    assert (status, shown["lost_support"], shown["gained_support"]) == (0, [], shift)
    assert diff(both, [*both, *one])[0] == diff(both, [cell()])[0] == 0


def test_fail_on_excuses_a_mild_finding_and_never_a_crash(diff):
    assert diff(CLEAN, failing(finding("abs", severity="edge")), fail_on="wrong")[0] == 0
    crash = failing(finding("abs", severity="edge", symptom="crash"))
    assert diff(CLEAN, crash, fail_on="wrong")[0] == 1
    status, shown = diff(CLEAN, crash, unfinished=["abs"])
    assert (status, shown["pending_crashes"][0]["op"]) == (1, "abs")


def test_across_targets_and_versions(diff):
    status, shown = diff(failing(BUG), failing(replace(BUG, id="other")), target="inductor", torch="2.14.1")
    assert (status, shown["version"], shown["unchanged"][0]["before"]["id"]) == (0, 1, BUG.id)
    assert [tuple(row.values()) for row in shown["differences"]] == [
        ("target", "eager", "inductor"),
        ("torch", "2.13.0", "2.14.1"),
    ]


def test_shards(run, tmp_path):
    whole = write_run(tmp_path / "a,b", {"neg": CLEAN, "abs": failing(BUG)})
    shards = [write_run(tmp_path / "b" / str(i), {"neg": CLEAN, "abs": CLEAN}, shard=(i, 2)) for i in (1, 2)]
    for side in (tmp_path / "b", f"{shards[0]}, {shards[1]}"):
        status, out, _ = run(whole, side)
        assert status == 0 and out.endswith("PASS: 0 regressions (0 new, 1 fixed, 0 unchanged)\n")
    status, out, _ = run(whole, shards[0])
    assert status == 3 and "B did not run abs" in out


def test_runs_with_nothing_in_common_do_not_pass(run, tmp_path):
    status, out, _ = run(*(write_run(tmp_path / name, {name: CLEAN}) for name in "ab"))
    assert status == 3 and "no operator was judged in both runs" in out


@pytest.mark.parametrize("folder", [SAMPLE, MODEL_SAMPLE])
def test_a_run_equals_itself(run, folder):
    status, out, _ = run(folder, folder, "--json")
    assert (status, fates(json.loads(out)), json.loads(out)["differences"]) == (0, ["unchanged"], [])


def test_every_finding_is_accounted_for_once(diff):
    rng = random.Random(0)
    kinds = list(itertools.product("xyz", ["output value", "dtype", "crash"]))
    for _ in range(25):
        a, b = (
            [finding("abs", t, symptom=s, cases=rng.randint(1, 999)) for t, s in rng.sample(kinds, 4)] for _ in "ab"
        )
        _, shown = diff(failing(*a), failing(*b))
        kept = shown["worse"] + shown["unchanged"]
        assert sorted(f["id"] for f in shown["new"] + kept) == sorted(f.id for f in b)
        gone = shown["fixed"] + shown["unverified"]
        assert {f["id"] for f in gone} | {f["before"]["id"] for f in kept} == {f.id for f in a}
        symptoms = {f.id: f._evidence.symptom for f in a + b}
        assert not {symptoms[f["id"]] for f in gone} & {symptoms[f["id"]] for f in shown["new"]}


def test_markup_stays_text(run, tmp_path):
    before = write_run(tmp_path / "a", {HOSTILE: [cell(), cell(dtype=HOSTILE)]})
    status, out, _ = run(before, hostile_run(tmp_path / "b"), "--markdown", tmp_path / "diff.md")
    assert status == 1 and HOSTILE in out and "\x1b" not in out and "Lost support (1)" in out
    page = MarkdownIt().enable("table").render((tmp_path / "diff.md").read_text())
    assert "<img" not in page and "<a " not in page and page.count("<td>") == 7 + 3


def test_wrong_usage(run, tmp_path):
    assert run(SAMPLE, tmp_path)[::2] == (
        2,
        f"opparity: {tmp_path} is not a run folder: it has no run.json. `opparity check --out DIR` makes one.\n",
    )
    assert "both write to stdout" in run(SAMPLE, SAMPLE, "--json", "--markdown", "-")[2]
