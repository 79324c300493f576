import random

import pytest
import torch
import torch.nn.functional as F

import opparity
from opparity._cases.case import Case, Tensor
from opparity._cases.values import with_values
from opparity._checks import two_sample
from opparity._checks.runner import Runner
from opparity._core.settings import settings_from
from opparity._core.vocabulary import Check
from opparity._pipeline.context import RunContext
from opparity._pipeline.sources import Source
from opparity._targets.base import Target


def honest_dropout(x, p=0.5, training=True):
    if not training or p == 0:
        return x
    keep = torch.rand(x.shape) >= p
    return (x.float() * keep * (0 if p == 1 else 1 / (1 - p))).to(x.dtype)


def reference_dropout(x):
    return F.dropout(x, 0.3)


def masked(x, shape=None, p=0.3, scale=1 / 0.7):
    return x * (torch.rand(shape or x.shape) >= p) * scale


class NewMaskBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return masked(x)

    @staticmethod
    def backward(ctx, gradient):
        return masked(gradient)


def tiled(x):
    return x * (torch.rand(100) >= 0.3).repeat(x.numel() // 100 + 1)[: x.numel()].view(x.shape) / 0.7


def dropped_tail(x):
    keep = torch.rand(x.shape) >= 0.3
    keep.view(-1)[-1] = False
    return x * keep / 0.7


def never_advances(x):
    generator = torch.Generator().manual_seed(torch.initial_seed())
    return x * (torch.rand(x.shape, generator=generator) >= 0.3) / 0.7


def ignores_the_seed(x):
    generator = torch.Generator().manual_seed(random.SystemRandom().getrandbits(31))
    return x * (torch.rand(x.shape, generator=generator) >= 0.3) / 0.7


OFFSET = {"calls": 0}


def own_offset(x):
    """Notices a new seed, but not a restored state."""
    fresh = torch.equal(torch.get_rng_state(), torch.Generator().manual_seed(torch.initial_seed()).get_state())
    OFFSET["calls"] = 0 if fresh else OFFSET["calls"] + 1
    torch.rand(1)
    generator = torch.Generator().manual_seed(torch.initial_seed() + 7919 * OFFSET["calls"] + 1)
    return x * (torch.rand(x.shape, generator=generator) >= 0.3) / 0.7


def inputs(*shape):
    return torch.randn(shape or (16, 48), generator=torch.Generator().manual_seed(0))


@pytest.fixture
def unshrunk(monkeypatch):
    monkeypatch.setattr("opparity._explain.shrink.Shrinker.run", lambda self: self.best)


FAULTS = {
    "no rescaling": (lambda x: masked(x, scale=1), "distribution"),
    "wrong probability": (lambda x: masked(x, p=0.35), "distribution"),
    "shared along rows": (lambda x: masked(x, x.shape[-1:]), "distribution"),
    "repeats in tiles": (tiled, "distribution"),
    "last element always dropped": (dropped_tail, "distribution"),
    "not random": (lambda x: x * 1, "successive calls"),
    "never advances": (never_advances, "successive calls"),
    "ignores the seed": (ignores_the_seed, "the same torch.manual_seed"),
    "own offset": (own_offset, "restored"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FAULTS)
def test_a_faulty_dropout_is_caught(name, unshrunk, unconfirmed):
    subject, words = FAULTS[name]
    result = opparity.check(subject, inputs(), reference=reference_dropout, checks=["rng"])
    assert [finding.check for finding in result.findings] == ["rng"]
    assert words in result.findings[0].message


@pytest.mark.slow
@pytest.mark.parametrize(
    ("subject", "reference"),
    [
        (lambda x: masked(x, p=0.3), lambda x: F.dropout1d(x, 0.3)),
        (lambda x: torch.randn_like(x) * 1.1, torch.randn_like),
        (lambda x: (torch.rand_like(x) - 0.5) * 12**0.5, torch.randn_like),
        (lambda x: torch.randint(0, 101, x.shape), lambda x: torch.randint(0, 100, x.shape)),
        (lambda x: torch.bernoulli(1 - x.sigmoid()), lambda x: torch.bernoulli(x.sigmoid())),
        (lambda x: x + torch.randn_like(x), lambda x: x + 1),
    ],
    ids=["mask not shared", "variance", "shape", "off by one", "complement", "only the subject is random"],
)
def test_other_wrong_distributions_are_caught(subject, reference, unshrunk, unconfirmed):
    result = opparity.check(subject, inputs(), reference=reference, checks=["rng"])
    assert [finding.check for finding in result.findings] == ["rng"]


@pytest.mark.slow
def test_a_new_mask_in_backward_is_caught_behind_a_matmul_and_its_repro_fails(unshrunk):
    weight = inputs(12, 5)
    result = opparity.check(
        lambda x, w: NewMaskBackward.apply(x) @ w,
        inputs(4, 12).requires_grad_(),
        weight,
        reference=lambda x, w: F.dropout(x, 0.3) @ w,
        checks=["gradient", "rng"],
    )
    assert result.findings
    assert all("gradient" in finding.message and finding.repro_confirmed for finding in result.findings)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["no rescaling", "never advances", "own offset"])
def test_the_repro_fails_by_itself(name, unshrunk):
    result = opparity.check(FAULTS[name][0], inputs(), reference=reference_dropout, checks=["rng"])
    assert [finding.repro_confirmed for finding in result.findings] == [True]


def test_an_honest_dropout_with_other_draws_passes():
    result = opparity.check_op(F.dropout, honest_dropout, checks=["rng", "gradient"], cases=60)
    assert result.ok, result


def test_a_case_that_is_too_small_is_not_judged():
    result = opparity.check(masked, inputs(1), reference=reference_dropout, checks=["forward", "rng"])
    assert result.status == "inconclusive"


def test_the_confirmation_needs_overwhelming_evidence():
    assert two_sample.confirm([(True, False)] * 35) is None
    assert two_sample.confirm([(True, False)] * 36) == (36, 36, 0)


def test_the_confirmation_keeps_its_bound(monkeypatch):
    monkeypatch.setattr(two_sample, "FALSE_ALARM", 0.05)
    rng = random.Random(0)
    runs = [two_sample.confirm((rng.random() < 0.5, rng.random() < 0.5) for _ in range(240)) for _ in range(1000)]
    assert 0 < sum(run is not None for run in runs) <= 50


def test_a_call_that_draws_only_on_some_values_has_the_stream_to_itself():
    class Batched(Target):
        def prepare(self, batch):
            return batch

    def case(size, value, seed):
        x = with_values(Tensor((size,), torch.float32), torch.full((size,), value))
        return Case("nn.functional.rrelu", (x,), {"training": True}, seed=seed)

    bench = RunContext(settings_from({}))
    cases = [case(size, value, size + seed) for size in (30, 40) for seed, value in enumerate((1.0, -90.0))]
    runner = Runner(Batched("", {}, "cpu"), bench.settings)
    outcomes = runner.evaluate(bench.subject(Source("nn.functional.rrelu")), cases, frozenset({Check.FORWARD}))
    assert [outcome.status for outcome in outcomes] == ["pass"] * 4
