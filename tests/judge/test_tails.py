"""A long reference is first rerun from its last operators on. That saves time and changes no value or verdict."""

import math

import pytest
import torch

import opparity
from opparity._aten.precision import AllowedPrecision
from opparity._cases.observation import Slot
from opparity._checks import subject as subjects
from opparity._checks.reference import run_reference
from opparity._checks.trial import evidence_from
from opparity._judge.evidence import WIDTH
from opparity._reference import tails
from opparity._reference.oracles import TapeOracle

pytestmark = pytest.mark.usefixtures("unconfirmed")
X, W = torch.randn(2, 24, 24, generator=torch.Generator().manual_seed(0))
LAST, MIDDLE = Slot("output", "[0]"), Slot("output", "[1]")


def deep(x, w, first=1.0):
    """Views, writes in place and a result from the middle all cross the start of a tail."""
    total, x = torch.zeros_like(x), x * first
    for layer in range(16):
        x = x + (x @ w / 24).tanh()
        total.t()[layer].add_(x[layer])
        if layer == 11:
            middle = x[1:]
    return x + total, middle


def in_double(x, w, first=1.0):
    return tuple(each.float() for each in deep(x.double(), w.double(), first))


def evidence(monkeypatch, least_work):
    monkeypatch.setattr(tails, "_LEAST_WORK", least_work)
    subject = subjects.for_inputs(deep, (X, W), {}, None, 0)
    reference = run_reference(subject, subject.case, "cpu")
    found = evidence_from(subject, reference, AllowedPrecision(), reference.eager, False)
    assert found.weakness is None
    return found


@pytest.fixture
def whole_reruns(monkeypatch):
    calls, rerun = [], TapeOracle.rerun
    monkeypatch.setattr(
        TapeOracle, "rerun", lambda self, style, slots: calls.append(slots) or rerun(self, style, slots)
    )
    return calls


def test_the_oracle_is_the_same_with_tails(monkeypatch):
    split, whole = (evidence(monkeypatch, work).values for work in (0, math.inf))
    torch.testing.assert_close(split, whole, rtol=0, atol=0)


@pytest.mark.parametrize("slot", [LAST, MIDDLE])
def test_a_tail_gives_a_lower_bound_without_a_whole_rerun(slot, monkeypatch, whole_reruns):
    found = evidence(monkeypatch, 0)
    bounds = iter(found.least_spreads(slot))
    *_, bound = (next(bounds) for _ in range(4))
    assert not whole_reruns
    assert 0 < bound.mean() < found.spread(slot, "quick").mean()


def test_a_settled_value_is_left_out_of_reruns_and_still_gets_its_envelope_when_asked(monkeypatch, whole_reruns):
    found = evidence(monkeypatch, 0)
    next(iter(found.least_spreads(LAST)))
    list(found.least_spreads(MIDDLE))
    assert whole_reruns == [[MIDDLE]] * 4
    late, plain = found.spread(LAST, "quick"), evidence(monkeypatch, math.inf).spread(LAST, "quick")
    assert 0.8 < late.mean() / plain.mean() < 1.25
    assert ((deep(X, W)[0] - found.values[LAST]).abs() <= WIDTH * late).all()


@pytest.mark.parametrize(("first", "status"), [(1, "pass"), (1.0001, "fail")])
def test_a_fault_before_the_tail_still_fails(first, status, monkeypatch):
    monkeypatch.setattr(tails, "_LEAST_WORK", 0)
    # A resolution takes whole reruns, and a heavy model gets none.
    monkeypatch.setattr("opparity._cases.case._HEAVY", -1)
    result = opparity.check(lambda x, w: in_double(x, w, first), X, W, reference=deep, checks=["forward"], shrink=False)
    assert result.status == status
