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
NAMES = [pytest.param(name, marks=[pytest.mark.upstream] * (name == "cosh_of_a_list")) for name in TWINS]
WRONG = [(name, number) for name, twins in TWINS.items() for number in range(len(twins.wrong))]


@pytest.mark.parametrize("name", NAMES)
def test_a_right_subject_is_spared_by_its_rule_alone(name, monkeypatch):
    twins = TWINS[name]
    rule, result = RULES[twins.rule], twins.run(twins.right)
    assert result.status in (("pass", "inconclusive") if rule.open else ("inconclusive",)), result
    shown = [each.message for each in result.differences] if rule.open and twins.right else result.notes
    assert any(rule.text in line for line in shown), result
    monkeypatch.setitem(RULES, twins.rule, None)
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


def verdicts(reference, subjects, *inputs, check="forward"):
    return [opparity.check(each, *inputs, reference=reference, checks=[check]) for each in subjects]


def test_a_shape_that_rounding_decides_excuses_no_other_output():
    def kept(x, factor=1.0):
        return x[x.sqrt() > 3].sum(), x * factor

    def other_sum(x):
        return kept(x)[0] * 1.5, x * 1.0

    spared, blamed = verdicts(kept, [other_sum, lambda x: kept(x, 2.0)], torch.arange(1.0, 11))
    assert (spared.status, blamed.status) == ("inconclusive", "fail")
    assert RULES["other-course"].text in str(spared)


@torch.library.custom_op("excuses::careless", mutates_args=())
def careless(x: torch.Tensor) -> torch.Tensor:
    """Doubles its input, but in float32 it adds 1 to the first element."""
    return x * 2 + (x.dtype == torch.float32) * (torch.arange(len(x)) == 0)


def test_eagers_own_fault_excuses_only_its_own_elements():
    subjects = [lambda x, at=at: careless(x) + (torch.arange(9) == at) / 8 for at in (0, 1)]
    spared, blamed = verdicts(careless, subjects, torch.linspace(1, 2, 9))
    assert (spared.status, blamed.status) == ("inconclusive", "fail")
    assert RULES["eager-wrong"].text in str(spared)


def test_a_second_derivative_may_be_slightly_off_and_no_more():
    def curved(factor):
        return lambda x: x.exp() + (x - x.detach()).square() * x.detach().exp() * (factor - 1) / 2

    spared, blamed = verdicts(torch.exp, [curved(1.001), curved(1.5)], torch.linspace(1, 2, 9), check="gradient")
    assert (spared.counts["fail"], spared.counts["inconclusive"], blamed.status) == (0, 1, "fail")
    assert RULES["second-derivative"].text in str(spared)
