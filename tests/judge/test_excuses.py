"""Each rule spares the right subject that needs it, and covers nothing that its cause cannot do."""

import math
import re

import pytest
import torch
from corpus_files import load

import opparity
from opparity._aten.table import TABLE
from opparity._judge.rules import RULES

pytestmark = pytest.mark.usefixtures("unconfirmed", "unshrunk")
TWINS = load("excuses").TWINS
WRONG = [(name, number) for name, twins in TWINS.items() for number in range(len(twins.wrong))]


@pytest.mark.parametrize("name", TWINS)
def test_a_right_subject_is_spared_by_its_rule_alone(name, monkeypatch):
    twins = TWINS[name]
    rule, result = RULES[twins.rule], twins.run(twins.right)
    assert result.status in (("pass", "inconclusive") if rule.open else ("inconclusive",)), result
    shown = [each.message for each in result.differences] if rule.open and twins.right else result.notes
    assert any(rule.text in line for line in shown), result
    monkeypatch.delitem(RULES, twins.rule)
    without = twins.run(twins.right)
    assert without.status in ("fail", "inconclusive") and rule.text not in str(without)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "number"), WRONG)
def test_a_fault_beside_an_excuse_still_fails(name, number):
    result = TWINS[name].run(TWINS[name].wrong[number])
    assert result.status == "fail", result


def test_every_rule_of_the_table_exists_and_has_twins():
    named = {rule for _, finders, _ in TABLE for rule, _ in finders}
    assert named <= RULES.keys()
    assert named <= {twins.rule for twins in TWINS.values()}


def test_every_pattern_of_the_table_matches_an_operator():
    schemas = (name.partition("::") for name in torch._C._dispatch_get_all_op_names())
    names = {name.partition(".")[0].removesuffix("_") for space, _, name in schemas if space in ("aten", "prims")}
    patterns = [pattern for row, _, _ in TABLE for pattern in row]
    assert [pattern for pattern in patterns if not any(re.fullmatch(pattern, name) for name in names)] == []


def test_two_causes_may_each_explain_a_part():
    x = torch.tensor([math.nan, 2.0, 3.0, 4.0, 5.0])

    def reference(x):
        return x.sign() + (x * 0).nan_to_num(0).long().pow(torch.tensor([1, -1, 1, 1, 1]))

    result = opparity.check(
        lambda x: reference(x) + torch.tensor([7, 7, 0, 0, 0]), x, reference=reference, checks=["forward"]
    )
    assert (result.status, len(result.differences)) == ("pass", 1)


def test_an_open_difference_is_a_finding_on_request():
    twins = TWINS["sign_of_nan"]
    shown, counted = twins.run(twins.right), twins.run(twins.right, fail_on="open")
    assert (shown.status, shown.findings, len(shown.differences)) == ("pass", (), 1)
    assert (counted.status, [finding.severity for finding in counted.findings]) == ("fail", ["open"])


def test_a_result_that_is_mostly_open_has_not_been_judged():
    result = opparity.check(
        lambda x: x + 0, torch.tensor([math.nan, math.nan, 1]), reference=torch.sign, checks=["forward"]
    )
    assert (result.status, len(result.differences)) == ("inconclusive", 1)
