"""The kernels in examples/, and the other ways in which people hand over a kernel."""

import json
import runpy

import pytest
import torch
import torch.nn.functional as F
from paths import ROOT

import opparity

EXAMPLES = ROOT / "examples"
OPERATORS = {"rms_norm": F.rms_norm, "cross_entropy": F.cross_entropy, "attention": F.scaled_dot_product_attention}
pytestmark = pytest.mark.usefixtures("unconfirmed")


def example(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))


@pytest.mark.parametrize("name", OPERATORS)
def test_the_script_shows_that_assert_close_passes_both_versions(name, monkeypatch, capsys):
    checked = []
    monkeypatch.setattr(opparity, "check_op", lambda op, kernel: checked.append((op, kernel.__name__)))
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    assert capsys.readouterr().out.count("passes assert_close") == 2
    assert checked == [(OPERATORS[name], name), (OPERATORS[name], f"{name}_wrong")]


@pytest.mark.slow
@pytest.mark.parametrize("name", OPERATORS)
def test_the_right_version_passes(name):
    result = opparity.check_op(OPERATORS[name], example(name)[name], cases=400)
    assert result, result
    assert result.counts["pass"] >= 50


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "check", "cases", "trigger"),
    [
        ("cross_entropy", "forward", 800, "logits < -"),
        ("attention", "forward", 800, "k.shape[2] and v.shape[2] are 129 or more"),
    ],
)
def test_the_wrong_version_fails_for_its_fault(name, check, cases, trigger):
    kernel = example(name)[f"{name}_wrong"]
    result = opparity.check_op(OPERATORS[name], kernel, checks=[check], dtypes=["float32"], cases=cases)
    assert any(trigger in finding.trigger for finding in result.findings), result


@pytest.mark.slow
def test_the_command_finds_the_wrong_backward_and_confirms_its_repro(command):
    impl = f"{EXAMPLES / 'rms_norm.py'}:rms_norm_wrong"
    options = ["--check", "gradient", "--dtype", "float32", "--cases", "60", "--jobs", "1", "--json"]
    findings = json.loads(command("check", "F.rms_norm", "--impl", impl, *options).stdout)["findings"]
    assert findings
    assert all("the incoming gradient" in found["trigger"] and found["repro_confirmed"] for found in findings)


class Softplus(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return F.softplus(x)


class SoftplusWithSetup(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return F.softplus(x)

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass


def check_softplus(kernel):
    return opparity.check_op(F.softplus, kernel, checks=["forward"], dtypes=["float32"], cases=60)


def plain_softplus(x):
    return F.softplus(x)


@pytest.mark.parametrize(
    "kernel", [Softplus.apply, SoftplusWithSetup.apply, lambda *args, **kwargs: plain_softplus(*args, **kwargs)]
)
def test_an_argument_that_the_kernel_lacks_is_unsupported_behind_a_wrapper_too(kernel):
    result = check_softplus(kernel)
    assert result, result
    assert result.counts == check_softplus(plain_softplus).counts
    assert result.counts["unsupported"] > 0


def test_a_keyword_that_the_kernel_itself_misspells_is_a_finding():
    result = check_softplus(lambda x, **kwargs: plain_softplus(x, betta=1))
    assert "unexpected keyword argument 'betta'" in result.findings[0].message


def test_an_autograd_function_without_its_apply_is_refused():
    with pytest.raises(opparity.UsageError, match=r"Give Softplus\.apply"):
        check_softplus(Softplus)
    with pytest.raises(opparity.UsageError, match=r"Give Softplus\.apply"):
        opparity.check(Softplus, torch.ones(2))


def test_a_failed_guard_is_a_finding_that_says_how_to_decline():
    def kernel(x):
        if x.ndim != 2:
            raise ValueError("rows only")
        return F.softplus(x)

    place = f"test_examples.py:{kernel.__code__.co_firstlineno + 2}"
    assert f"if {place} is meant to decline the call" in check_softplus(kernel).findings[0].message
