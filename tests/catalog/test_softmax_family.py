"""The fused softmax forms, against references that share no code with PyTorch."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch

import opparity
from opparity._cases.generate import Generator, Key, Space
from opparity._cases.values import values_of
from opparity._catalog import lookup
from opparity._catalog.op import FLOATS, REGISTRY

pytestmark = pytest.mark.usefixtures("unconfirmed")
FORMS = pytest.mark.parametrize(
    "name", ["softmax.flattened", "softmax.gradient", "softmax.with_loss", "softmax.spatial_loss"]
)
SMALL = {"dtypes": ["float32", "float64"], "cases": 20}


def first_scaled(result, factor):
    return (result[0] * factor, *result[1:]) if isinstance(result, tuple) else result * factor


def with_function(monkeypatch, name, change):
    """Puts a fault into the entry itself, so that float64 shares it and only a second opinion can see it."""
    entry = lookup.find(name)
    monkeypatch.setitem(REGISTRY, name, replace(entry, fn=lambda *args, **kwargs: change(entry.fn(*args, **kwargs))))


@pytest.mark.slow
@FORMS
@pytest.mark.parametrize("engines", [True, False])
def test_eager_passes(name, engines):
    result = opparity.check_op(name, engines=engines, **SMALL)
    assert result.ok, result


@pytest.mark.slow
@FORMS
def test_numpy_is_consulted(name, monkeypatch):
    with_function(monkeypatch, name, lambda result: first_scaled(result, 1.01))
    assert "from NumPy" in opparity.check_op(name, checks=["forward"], **SMALL).findings[0].message


class Steeper(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * 1.5


@pytest.mark.slow
@FORMS
def test_finite_differences_are_consulted(name, monkeypatch):
    with_function(
        monkeypatch, name, lambda r: tuple(map(Steeper.apply, r)) if isinstance(r, tuple) else Steeper.apply(r)
    )
    assert "by finite differences" in opparity.check_op(name, checks=["gradient"], **SMALL).findings[0].message


def test_the_engines_are_really_off():
    seen = set()
    opparity.check_op(
        "softmax", lambda x, dim: seen.add(torch.backends.mkldnn.enabled) or x.softmax(dim), engines=False, cases=4
    )
    assert seen == {False}
    assert torch.backends.mkldnn.enabled


def test_the_hard_inputs_are_drawn():
    entry = lookup.find("softmax.with_loss")
    generator = Generator(entry.name, entry.generate, Space(FLOATS), 0)
    cases = [generator.case(Key(signature, 0)) for signature in range(200)]
    hard = [values_of(case.args[1]) for case in cases if not case.args[1].inexact and case.args[1].numel]
    assert any(case.args[0].numel == 0 for case in cases)
    assert any(max(case.args[0].shape) >= 20_000 for case in cases)
    assert any((labels == -100).all() for labels in hard)
    assert any(case.kwargs["weights"].domain.high == 0 for case in cases if "weights" in case.kwargs)


def test_a_loss_over_nothing_is_nan_as_in_pytorch():
    entry, logits = lookup.find("softmax.with_loss"), np.ones((2, 3))
    with np.errstate(invalid="ignore"):
        assert math.isnan(entry.numpy(logits, np.full(2, -100))[1])
        assert math.isnan(entry.numpy(logits, np.zeros(2, dtype=int), np.zeros(2))[1])
