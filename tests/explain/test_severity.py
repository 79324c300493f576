"""A gross failure is `edge` only if extreme values cause it."""

import math

import pytest
import torch
import torch.nn.functional as F

from opparity._checks import subject as subjects
from opparity._checks.reference import run_reference
from opparity._checks.runner import Runner
from opparity._checks.severity import severity_of
from opparity._core.settings import settings_from
from opparity._core.vocabulary import Check
from opparity._targets import registry

attention = F.scaled_dot_product_attention


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def holding(value, dtype=torch.float32):
    values = randn(4, 8).to(dtype)
    values[1, 2] = value
    return values


def severity(function, reference, *inputs, live=True, name=None):
    subject = subjects.for_inputs(function, inputs, {}, reference, 0, name)
    runner = Runner(registry.create("eager", {}, "cpu"), settings_from({}))

    def mismatch_of(case):
        (outcome,) = runner.evaluate(subject, [case], frozenset({Check.FORWARD}))
        assert outcome.status != "error", outcome.reason
        return outcome.failure and outcome.failure.mismatch

    experiment = run_reference(subject, subject.case, "cpu").experiment
    return severity_of(mismatch_of(subject.case), subject.case, *((mismatch_of, experiment) if live else (None,)))


@pytest.mark.parametrize(
    "values",
    [
        holding(1e-20),
        holding(1e30),
        holding(math.nan),
        holding(-math.inf),
        holding(3e4, torch.float16),
        holding(1e-20, torch.complex64),
        holding(100).softmax(-1),
        torch.full((4,), 1e20),
        torch.tensor([3, 255], dtype=torch.uint8),
        torch.tensor([2**40]),
    ],
)
def test_a_fault_that_ordinary_values_show_too_is_wrong(values):
    assert severity(lambda x: x + x + 1, lambda x: x + 1, values) == "wrong"


@pytest.mark.parametrize(
    ("function", "reference", "values"),
    [
        (lambda x: x.where(x > 0, 0), torch.relu, holding(math.nan)),
        (lambda x: (x + (x * x - 1).sqrt()).log(), torch.acosh, holding(1e30).abs() + 1),
        (lambda x: x.exp().where(x.isfinite(), math.nan), torch.exp, holding(-math.inf)),
        (lambda x: x.where(x > 1e-15, 0).log(), torch.log, holding(1e-30).abs()),
        (lambda x: x.int().long(), torch.clone, torch.tensor([1, 2**40])),
    ],
)
@pytest.mark.parametrize("live", [True, False])
def test_a_fault_that_needs_the_extreme_values_is_edge(function, reference, values, live):
    assert severity(function, reference, values, live=live) == "edge"


def by_hand(q, k, v, mask):
    scores = q @ k.mT / 2 + mask
    weights = (scores - scores.amax(-1, keepdim=True)).exp()
    return weights / weights.sum(-1, keepdim=True) @ v


@pytest.mark.parametrize("reference", [attention, by_hand, lambda q, k, v, m: (q @ k.mT / 2 + m).softmax(-1) @ v])
@pytest.mark.parametrize("low", [-math.inf, torch.finfo(torch.float32).min, -1e9])
def test_a_mask_is_an_ordinary_input(low, reference):
    def spoiled_by_a_mask(q, k, v, mask):
        return attention(q, k, v, mask.where(mask > -1e6, math.nan))

    q, k, v = (randn(1, 2, 8, 4, seed=seed) for seed in range(3))
    assert severity(spoiled_by_a_mask, reference, q, k, v, torch.full((8, 8), low).triu(1)) == "wrong"


def test_a_very_negative_value_beside_a_mask_is_not_a_mask():
    def clamps_values(q, k, v, mask):
        return attention(q, k, v.clamp(min=-1e6), mask)

    q, k, v = (randn(1, 2, 8, 4, seed=seed) for seed in range(3))
    v[0, 0, 0, 0] = -1e30
    assert severity(clamps_values, attention, q, k, v, torch.full((8, 8), -math.inf).triu(1)) == "edge"


def test_without_a_live_reference_a_mask_is_known_by_the_operator_and_a_tiny_element_is_harmless():
    def softmax(x):
        return x.softmax(-1)

    assert severity(lambda x: softmax(x + x * 0), softmax, holding(-math.inf), live=False, name="softmax") == "wrong"
    assert severity(lambda x: x + 2, lambda x: x + 1, holding(1e-20), live=False) == "wrong"
