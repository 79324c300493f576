"""The contract of check, check_op, assert_parity and Result."""

import copy
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import opparity


@pytest.mark.slow
def test_the_callers_state_comes_back_untouched():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout())
    x = torch.randn(6, 4, requires_grad=True)
    scratch = torch.ones(3)
    before = copy.deepcopy(model.state_dict()), x.detach().clone(), torch.get_rng_state()
    for subject in (model, model.forward, lambda x: model(x)):
        assert opparity.check(subject, x).ok
    assert opparity.check(lambda x: x.mul_(2), scratch).ok
    assert all(torch.equal(value, before[0][name]) for name, value in model.state_dict().items())
    assert all(parameter.grad is None for parameter in (x, *model.parameters()))
    assert torch.equal(x, before[1])
    assert torch.equal(torch.get_rng_state(), before[2])
    assert torch.equal(scratch, torch.ones(3))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_ambient_modes(mode):
    with mode():
        result = opparity.check(nn.Linear(4, 4), torch.randn(3, 4), checks=["forward", "gradient"])
    assert result.ok, result


def test_keyword_arguments():
    assert opparity.check(F.softmax, torch.randn(3, 4), kwargs={"dim": 0}, reference=lambda x, dim: x.softmax(dim)).ok


def test_a_result_reads_well(unconfirmed):
    result = opparity.check(torch.cos, torch.randn(4), reference=torch.sin, checks=["forward"])
    assert (result.status, result.ok, bool(result), result.counts["fail"], result.cases) == ("fail", False, False, 1, 1)
    assert str(result).startswith("WRONG cos on eager, cpu: forward")
    assert str(result).endswith("FAIL: 1 finding in 1 case (1 fail)")


def test_assert_parity(unconfirmed):
    assert opparity.assert_parity(torch.sin, torch.randn(4)).ok
    with pytest.raises(AssertionError, match=r"got .*, expected"):
        opparity.assert_parity(torch.cos, torch.randn(4), reference=torch.sin)


@pytest.mark.slow
@pytest.mark.parametrize("name", [F.softmax, "nn.functional.softmax", "F.softmax", "torch.nn.functional.softmax"])
def test_spellings_of_an_operator(name, unconfirmed):
    result = opparity.check_op(name, lambda x, dim: x.softmax(dim) * 2, cases=8, checks=["forward"])
    assert {finding.op for finding in result.findings} == {"nn.functional.softmax"}


def test_calls_that_the_implementation_never_promised_are_unsupported():
    def declines(x, approximate="none"):
        if approximate != "none":
            raise NotImplementedError
        return F.gelu(x)

    for impl in (lambda x: F.gelu(x), declines):
        result = opparity.check_op(F.gelu, impl, cases=200)
        assert result.ok, result
        assert result.counts["unsupported"] > 0


@pytest.mark.slow
def test_only_keeps_a_narrow_kernel_within_its_domain():
    def kernel(x):
        assert x.ndim == 2 and x.is_contiguous() and x.dtype == torch.float16
        return x.tanh()

    result = opparity.check_op("tanh", kernel, dtypes=[torch.float16], only=lambda x: x.ndim == 2 and x.is_contiguous())
    assert result.ok, result
    assert result.counts["pass"] > 500


def test_nothing_judged_is_not_a_pass():
    assert opparity.check_op("tanh", only=lambda *a, **k: False, cases=20).status == "unsupported"
    assert opparity.check(torch.neg, torch.arange(3), checks=["forward", "gradient"]).status == "inconclusive"
    assert opparity.check_op("erf", dtypes=["complex64"]).status == "unsupported"


def test_a_fault_of_our_own_is_an_error(monkeypatch):
    monkeypatch.setattr("opparity._checks.trial.judge", lambda *_, **__: 1 / 0)
    result = opparity.check_op("exp", cases=4)
    assert result.status == "error"
    assert "ZeroDivisionError" in result.notes[0]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"target": "inducter"}, "Did you mean inductor"),
        ({"target": "compile:aot_eagre"}, "Did you mean aot_eager"),
        ({"target": "inductor", "target_options": {"dynamc": True}}, "Did you mean dynamic"),
        ({"target": "inductor", "target_options": {"dynamic": "yes"}}, "must be a bool"),
        ({"checks": ["foward"]}, "Did you mean forward"),
        ({"checks": []}, "checks is an empty list"),
        ({"dtypes": ["flaot32"]}, "Did you mean float32"),
        ({"cases": 0}, "1 or more"),
        ({"rtol": -1}, "0 or more"),
        ({"precision": "fp4"}, "Choose from: tf32"),
        ({"device": "abacus"}, "cannot be used"),
        ({"only": 3}, "must be callable"),
    ],
)
def test_bad_settings_name_the_cause(settings, words):
    with pytest.raises(opparity.UsageError, match=words):
        opparity.check_op("exp", **settings)


def test_other_misuse():
    with pytest.raises(TypeError, match="Did you mean target"):
        opparity.check(torch.sin, torch.ones(1), taget="eager")
    with pytest.raises(opparity.UsageError, match="the reference raises RuntimeError: mat1 and mat2"):
        opparity.check(torch.mm, torch.ones(2, 3), torch.ones(2, 3))
    with pytest.raises(opparity.UsageError, match="not initialised"):
        opparity.check(nn.LazyLinear(2), torch.ones(2, 3))


def test_importing_the_package_and_asking_for_help_do_not_import_torch():
    program = "import sys, opparity._cli.main as m; m.app(['check', '--help'], standalone_mode=False)"
    program += "; assert 'torch' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", program], capture_output=True).returncode == 0
