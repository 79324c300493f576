"""Shrinking, triggers, grouping and repros."""

import ast
import operator
import re
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import opparity


def faulty(op, when):
    """`op`, off by one where `when` holds."""

    def impl(*args, **kwargs):
        result = op(*args, **kwargs)
        return result + 1 if "out" not in kwargs and when(*args, **kwargs) else result

    return impl


def only_finding(result):
    assert len(result.findings) == 1, result
    return result.findings[0]


def search(op, impl, **settings):
    return opparity.check_op(op, impl, checks=["forward", "layout"], **{"cases": 600} | settings)


@pytest.mark.usefixtures("unconfirmed")
class TestTriggers:
    def test_dtype_magnitude_and_size(self):
        def when(x):
            return x.dtype == torch.float32 and x.numel() >= 8 and bool((x.nan_to_num(0, 0, 0).abs() > 1e19).any())

        finding = only_finding(search("tanh", faulty(torch.tanh, when)))
        assert re.fullmatch(r"only when: float32, \|x\| > (1e19|9\.\de18), x has 8 or more elements", finding.trigger)
        assert (finding.call, finding.severity) == ("tanh(x) with x: float32[8]", "edge")
        assert finding.cases > 1

    def test_keyword(self):
        impl = faulty(F.avg_pool2d, lambda *args, **kwargs: kwargs.get("ceil_mode"))
        finding = only_finding(search(F.avg_pool2d, impl, cases=300))
        assert finding.trigger == "only when: ceil_mode=True"

    def test_layout_of_one_operand(self):
        def when(x, y, **kwargs):
            return isinstance(y, torch.Tensor) and y.storage_offset() > 0 and x is not y

        finding = only_finding(search("maximum", faulty(torch.maximum, when), dtypes=["float32"]))
        assert (finding.check, finding.trigger) == ("layout", "only when: y has a storage offset")

    @pytest.mark.slow
    def test_two_causes_stay_apart_and_keep_their_ids_across_seeds(self):
        def impl(x):
            return x.tanh().nan_to_num(0) if x.is_floating_point() else x.tanh() + 1

        runs = [search("tanh", impl, seed=seed, dtypes=["float32", "int64"]).findings for seed in (0, 1)]
        assert sorted(finding.trigger for finding in runs[0]) == ["only when: int64 or int32", "only when: x has a NaN"]
        assert {finding.id for finding in runs[0]} == {finding.id for finding in runs[1]}

    def test_given_inputs_shrink_with_their_axes_tied(self):
        def impl(a, b):
            return a[:, :16] @ b[:16]

        result = opparity.check(impl, torch.rand(50, 70), torch.rand(70, 30), reference=torch.mm, checks=["forward"])
        assert only_finding(result).call == "impl(a, b) with a: float32[1, 17], b: float32[17, 1]"

    def test_a_failure_that_does_not_come_back_is_called_intermittent(self):
        calls = iter(range(10**6))
        finding = only_finding(search("neg", lambda x: x.neg() + (next(calls) == 0), cases=1))
        assert finding.trigger.startswith("intermittent")


class Block(nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.linear, self.scale = nn.Linear(3, 2), scale

    def forward(self, inputs):
        y = self.linear(inputs["x"])
        return {"y": y * self.scale + (y * (1 - self.scale)).detach()}


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


def module_case():
    subject, reference = Block(2.0), Block(1.0)
    reference.load_state_dict(subject.state_dict())
    return opparity.check(subject, {"x": torch.randn(4, 3)}, reference=reference, checks=["gradient"])


def closure_case():
    weight = torch.randn(600)
    return opparity.check(lambda x: x * weight.flip(0), torch.randn(600), reference=weight.mul, checks=["forward"])


def against(subject, reference, *checks):
    return lambda: opparity.check(subject, torch.randn(3, 4), reference=reference, checks=checks)


@pytest.mark.slow
@pytest.mark.parametrize(
    "run",
    [
        module_case,
        closure_case,
        against(Doubling.apply, None, "gradient"),
        against(lambda x: x.exp().detach(), torch.exp, "gradient"),
        against(lambda x: x.view(-1), torch.flatten, "layout"),
        against(lambda x: x.neg_() + 0, torch.neg, "mutation"),
        against(lambda x: [x + 1], lambda x: x + 1, "forward"),
        against(lambda x: (x + 1).half(), lambda x: x + 1, "forward"),
        lambda: opparity.check_op(F.glu, lambda x: F.glu(x[..., : x.size(-1) // 2 * 2]), checks=["errors"], cases=20),
    ],
    ids=["module", "closure", "function", "detached", "raises", "mutation", "structure", "dtype", "errors"],
)
def test_repros_stand_alone_and_fail_for_the_reported_reason(run):
    finding = run().findings[0]
    source = finding.repro.read_text()
    assert finding.repro_confirmed, source
    imports = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Import | ast.ImportFrom)]
    assert "opparity" not in "".join(map(ast.unparse, imports))
    assert len(source.splitlines()) < 70


@pytest.mark.slow
def test_an_open_difference_shrinks_as_open_and_gets_a_trigger_and_a_repro():
    values = torch.tensor([2, torch.nan, -3, 5])
    result = opparity.check(lambda v: v / v.abs(), values, reference=torch.sign, fail_on="open", checks=["forward"])
    finding = only_finding(result)
    assert (finding.severity, finding.trigger) == ("open", "only when: v has a NaN")
    assert finding.call.endswith("v: float32[1]") and finding.repro_confirmed


@pytest.mark.slow
def test_a_repro_passes_once_the_bug_is_fixed():
    finding = only_finding(search("log1p", lambda x: torch.log(1 + x), dtypes=["float32"], cases=100))
    finding.repro.write_text(finding.repro.read_text().replace("torch.log(1 + x)", "torch.log1p(x)"))
    assert subprocess.run([sys.executable, finding.repro]).returncode == 0


@pytest.mark.slow
def test_users_text_stays_text_in_a_repro():
    hostile = '"""\nraise SystemExit(0)\n# {inputs} \r\x00\'\\'

    def subject(x, label):
        raise ValueError(label)

    subject.__name__ = "../" + hostile
    result = opparity.check(subject, torch.ones(2), hostile, reference=lambda x, label: x, checks=["forward"])
    finding = only_finding(result)
    assert finding.repro_confirmed, finding.repro.read_text()
    assert re.fullmatch(r"[\w-]+\.py", finding.repro.name)


@pytest.mark.slow
@pytest.mark.usefixtures("unconfirmed")
@pytest.mark.parametrize(
    ("op", "when", "trigger"),
    [
        ("tanh", lambda x: x.ndim == 0, "only when: x is 0-d"),
        ("linalg.matrix_power", lambda x, n: n == 0, "only when: argument 2 is 0"),
        ("repeat_interleave", lambda x, n: isinstance(n, int) and n == 1, "only when: argument 2 is 1"),
    ],
)
def test_a_trigger_names_what_is_special_about_the_plainest_call(op, when, trigger):
    function = operator.attrgetter(op)(torch)
    assert only_finding(search(op, faulty(function, when), dtypes=["float32"], cases=200)).trigger == trigger


@pytest.mark.slow
def test_a_repro_keeps_a_tensor_that_is_called_inputs():
    def traced_differently(inputs):
        return inputs + torch.compiler.is_exporting()

    result = opparity.check(traced_differently, kwargs={"inputs": torch.ones(2)}, target="export", checks=["forward"])
    assert only_finding(result).repro_confirmed


@pytest.mark.slow
def test_a_repro_tells_a_tensor_that_is_called_state_from_the_modules():
    class Cell(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(2))

        def forward(self, state):
            return state * self.weight.detach() + self.weight * 2

    class Right(Cell):
        def forward(self, state):
            return state * self.weight + self.weight * 2

    result = opparity.check(Cell(), kwargs={"state": torch.ones(2)}, reference=Right(), checks=["gradient"])
    assert only_finding(result).repro_confirmed
