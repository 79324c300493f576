import functools

import pytest
import torch

import opparity

RESULTS, BUFFERS, KEPT, CALLS = {}, {}, [], [0]


@pytest.fixture(autouse=True)
def forget():
    for store in (RESULTS, BUFFERS, KEPT):
        store.clear()


def double(x):
    return x * 2


def drifts(x):
    CALLS[0] += 1
    return x * 2 + CALLS[0]


def cached_by_shape(x):
    return RESULTS.setdefault(x.shape, x * 2).clone()


def one_buffer(x):
    return BUFFERS.setdefault(x.shape, torch.zeros(x.shape)).copy_(x * 2)


def leaks(x):
    KEPT.append(x * 2)
    return x * 2


def reads_new_memory(x):
    return torch.empty_like(x) * 0 + x * 2


def inputs():
    return torch.linspace(1, 3, 12).view(3, 4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("subject", "words"),
    [
        (drifts, "differs between two calls"),
        (cached_by_shape, "stays the same"),
        (one_buffer, "overwritten"),
        (leaks, "more bytes"),
        (reads_new_memory, "uninitialised"),
    ],
)
def test_the_fault_is_caught_and_its_repro_fails(subject, words, monkeypatch):
    monkeypatch.setattr("opparity._explain.shrink.Shrinker.run", lambda self: self.best)
    result = opparity.check(subject, inputs(), reference=double, checks=["repeat"])
    assert [finding.check for finding in result.findings] == ["repeat"], result
    assert words in result.findings[0].message
    assert result.findings[0].repro_confirmed


def test_a_sum_in_another_order_each_time_passes():
    def shuffled_sum(x):
        CALLS[0] += 1
        return x.roll(CALLS[0] * 37).sum()

    x = torch.randn(4000, generator=torch.Generator().manual_seed(0))
    assert opparity.check(shuffled_sum, x, reference=torch.sum, checks=["repeat"]).ok


def test_a_bounded_cache_is_not_a_leak():
    remember = functools.lru_cache(maxsize=128)(double)
    assert opparity.check(lambda x: remember(x) + 0, inputs(), reference=double, checks=["repeat"]).ok


class Counting(torch.nn.Module):
    steps = 0

    def forward(self, x):
        self.steps += 1
        return x * self.steps


@pytest.mark.parametrize("module", [Counting(), torch.nn.BatchNorm1d(4)])
def test_a_module_may_keep_state(module):
    assert opparity.check(module, inputs(), checks=["repeat"]).ok


def test_the_flags_come_back():
    assert opparity.check(double, inputs(), checks=["repeat"]).ok
    assert torch.get_deterministic_debug_mode() == 0
    assert torch.utils.deterministic.fill_uninitialized_memory
