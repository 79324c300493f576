"""A run passes only if what the user asked about was judged, live and when its folder is opened again."""

from dataclasses import replace

import pytest
import torch
from msgspec import structs
from run_folders import cell, failing, finding, write_run

import opparity
from opparity import Check, Status
from opparity._cases.case import Backward, Case, Tensor
from opparity._checks.outcome import Outcome
from opparity._pipeline.batches import batch_of, filed
from opparity._report import html, junit, markdown
from opparity._report.diff.comparison import compare
from opparity._store.details import open_details
from opparity._store.reading import open_run

DECLINED = cell("unsupported", reason="no kernel")
BOTH = {"checks": frozenset({Check.FORWARD, Check.GRADIENT})}
TWO = {"dtypes": ("float32", "bf16")}


def marked(base, **fields):
    return structs.replace(base, **fields)


GIVEN, EMPTY = marked(cell(cases=1), given=True), marked(cell(), empty=True)
NO_HALF = marked(DECLINED, dtype="bfloat16")
GRADIENTS = cell(checks=["forward", "gradient"])
NO_GRADIENT = marked(DECLINED, doubted=(Check.FORWARD, Check.GRADIENT))
SWAMPED_GRADIENT = marked(cell("inconclusive", checks=["forward"], reason="swamped"), doubted=(Check.GRADIENT,))
REJECTED = cell(checks=["errors"])

GAPS = {
    "given call": ({"f": [marked(DECLINED, given=True), cell()]}, {}, "the given call of f was not judged (no kernel)"),
    "empty given call": ({"f": [marked(EMPTY, given=True), cell()]}, {}, "the given call of f was not judged"),
    "named operator": ({"a": [cell()], "b": [DECLINED]}, {"named": "b"}, "nothing was judged for b (no kernel)"),
    "named operator without cases": ({"a": [cell()], "b": []}, {"named": "b"}, "nothing was judged for b"),
    "only empty": ({"a": [EMPTY, DECLINED]}, {}, "nothing was judged (no kernel; what passed had no elements"),
    "only invalid calls": ({"a": [cell()], "b": [REJECTED, DECLINED]}, {"named": "b"}, "nothing was judged for b"),
    "dtype": ({"a": [cell(), NO_HALF]}, TWO, "nothing was judged in bfloat16 (no kernel)"),
    "dtype only empty": ({"a": [cell(), marked(EMPTY, dtype="bfloat16")]}, TWO, "nothing was judged in bfloat16"),
    "dtype never drawn": ({"a": [cell()]}, TWO | {"named": "a"}, "nothing was judged in bfloat16"),
    "dtype that given inputs lack": ({"f": [GIVEN]}, {"dtypes": ("bf16",)}, "nothing was judged in bfloat16"),
    "dtype of a named operator": (
        {"a": [cell(), cell(dtype="bfloat16")], "b": [cell(), NO_HALF]},
        TWO | {"named": "ab"},
        "nothing was judged for b in bfloat16 (no kernel)",
    ),
    "check": ({"a": [cell(), NO_GRADIENT]}, BOTH, "no case could be judged for the gradient check"),
    "check only empty": ({"a": [cell(), marked(GRADIENTS, empty=True)]}, BOTH, "for the gradient check"),
    "check of a named operator": (
        {"a": [GRADIENTS], "b": [cell(), NO_GRADIENT]},
        BOTH | {"named": "ab"},
        "the gradient check of b was not judged (no kernel)",
    ),
    "swamped gradients": ({"f": [GIVEN, SWAMPED_GRADIENT]}, {}, "the gradient check of f was not judged (swamped)"),
    "mild finding": (
        {"a": [*failing(finding("a", severity="open")), NO_HALF]},
        TWO,
        "nothing was judged in bfloat16",
    ),
}


@pytest.mark.parametrize(("operators", "options", "reason"), GAPS.values(), ids=GAPS)
def test_what_went_unjudged_is_on_the_last_line(tmp_path, operators, options, reason):
    result = open_run([write_run(tmp_path / "run", operators, **options)]).result
    last = str(result).splitlines()[-1]
    assert result.status == "inconclusive" and last.startswith("INCONCLUSIVE") and reason in last
    assert any(reason in note for note in result.notes)


NO_GAPS = {
    "declined variants": ({"f": [GIVEN, DECLINED]}, {}, "pass"),
    "one judged gradient": ({"f": [GIVEN, SWAMPED_GRADIENT, GRADIENTS]}, {}, "pass"),
    "gradients declined unasked": ({"f": [GIVEN, NO_GRADIENT]}, {}, "pass"),
    "operator of a glob": ({"a": [cell()], "b": [DECLINED]}, {}, "pass"),
    "dtype that a glob lacks": ({"a": [cell()], "b": [cell()]}, TWO, "pass"),
    "given inputs in one of the dtypes": ({"f": [GIVEN]}, TWO | {"named": "f"}, "pass"),
    "dtype that one lacks": ({"a": [cell(), cell(dtype="bfloat16")], "b": [cell()]}, TWO | {"named": "ab"}, "pass"),
    "dtype counted under a mask": ({"a": [cell(dtype="bool")]}, {"dtypes": ("int32", "bool"), "named": "a"}, "pass"),
    "check that one lacks": ({"a": [GRADIENTS], "b": [cell()]}, BOTH | {"named": "ab"}, "pass"),
    "check that a glob lacks": ({"a": [cell()]}, BOTH, "unsupported"),
    "known failures": ({"a": [cell("known", reason="old")]}, {"named": "a"}, "pass"),
    "errors alone": ({"a": [REJECTED]}, {"checks": frozenset({Check.ERRORS}), "named": "a"}, "pass"),
    "a finding": ({"a": [*failing(finding("a")), NO_HALF]}, TWO, "fail"),
    "nothing accepted": ({"a": [DECLINED]}, {"named": "a"}, "unsupported"),
    "nothing valid accepted": ({"a": [DECLINED, REJECTED]}, {"named": "a"}, "unsupported"),
    "format 1": ({"a": [cell(), NO_HALF]}, TWO | {"version": 1}, "pass"),
    "format 1 without a check": ({"a": [cell()]}, BOTH | {"version": 1}, "unsupported"),
}


@pytest.mark.parametrize(("operators", "options", "status"), NO_GAPS.values(), ids=NO_GAPS)
def test_other_runs_are_not_inconclusive(tmp_path, operators, options, status):
    assert open_run([write_run(tmp_path / "run", operators, **options)]).result.status == status


def test_every_report_and_diff_give_the_reason(tmp_path):
    before = open_details([write_run(tmp_path / "a", {"a": [cell()], "b": [cell()]}, named="ab")])
    run = open_details([write_run(tmp_path / "b", {"a": [cell()], "b": [EMPTY]}, named="ab")])
    for render in (html.render, markdown.summary, junit.render):
        assert "The run is inconclusive: nothing was judged for b" in render(run)
    assert (compare(before, run).status, compare(run, run).status) == ("inconclusive", "pass")


def test_a_reason_of_several_lines_stays_on_the_last(tmp_path):
    operators = {name: [cell("unsupported", reason="no\nkernel")] for name in "abcde"} | {"f": [cell()]}
    result = open_run([write_run(tmp_path / "run", operators, named="abcde")]).result
    assert str(result).splitlines()[-1].endswith("nothing was judged for c (no kernel); and 2 more in the notes")
    assert "note: nothing was judged for e (no kernel)" in str(result)


def test_a_declined_case_says_which_checks_it_was_for():
    case = Case("f", (Tensor((2,), torch.float32),), backward=Backward())
    declined = [filed(Outcome(Status.UNSUPPORTED), one) for one in (case, replace(case, backward=None, given=True))]
    cells = batch_of("f", 0, declined, set()).cells
    assert [(one.doubted, one.given) for one in cells] == [(("forward", "gradient"), False), (("forward",), True)]


@pytest.mark.parametrize(("declined", "status"), [(torch.bfloat16, "inconclusive"), (torch.float16, "pass")])
def test_a_named_dtype_that_a_kernel_declines(declined, status):
    def kernel(x):
        if x.dtype == declined:
            raise NotImplementedError
        return x.neg()

    result = opparity.check_op("neg", kernel, dtypes=["float32", "bfloat16"], checks=["forward"], cases=24)
    assert result.status == status


@pytest.mark.parametrize(("takes_contiguous", "status"), [(False, "inconclusive"), (True, "pass")])
def test_a_given_call_that_a_kernel_declines(takes_contiguous, status):
    def kernel(x):
        if x.is_contiguous() != takes_contiguous:
            raise NotImplementedError
        return x.neg()

    assert opparity.check(kernel, torch.ones(4, 8).cumsum(1), reference=torch.neg).status == status


@pytest.mark.parametrize("subject", [lambda x: None, lambda x: x[:0] * 2], ids=["nothing", "empty"])
def test_a_call_with_nothing_to_compare(subject):
    result = opparity.check(subject, torch.ones(4), reference=lambda x: subject(x))
    assert result.status == "inconclusive" and "the given call" in str(result).splitlines()[-1]
