"""A cause is reported once, whichever catalog entries run into it, and different causes stay apart."""

from dataclasses import replace

import pytest
import torch

from opparity._cases.case import Case, Tensor
from opparity._cases.values import with_values
from opparity._checks.errors import died
from opparity._checks.outcome import Failure, Mismatch
from opparity._core.settings import settings_from
from opparity._core.vocabulary import Check, Severity, Status
from opparity._explain import dedup
from opparity._explain.conditions import Condition, Trigger
from opparity._explain.culprits import Culprit
from opparity._pipeline import triage
from opparity._pipeline.pipeline import Pipeline
from opparity._pipeline.sources import Source
from opparity._pipeline.suites import Live
from opparity._targets import registry
from opparity._targets.base import Script, Target

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("unconfirmed")]
aten = torch.ops.aten


class Spoiling(torch.utils._python_dispatch.TorchDispatchMode):
    def __init__(self, spoil):
        super().__init__()
        self.spoil = spoil

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        return self.spoil(op.overloadpacket, result, args) if isinstance(result, torch.Tensor) else result


@pytest.fixture
def sweep(monkeypatch):
    """Sweeps a target whose operators return `spoil(operator, result, args)`."""

    def run(spoil, *names, dtypes=("float32",), events=None, cases=114):
        class Spoiled(Target):
            def prepare(self, batch):
                def forward(*tensors):
                    with Spoiling(spoil):
                        return batch(*tensors)

                return forward

            def script(self, case):
                return Script("run = fn")

        monkeypatch.setattr(registry, "create", lambda name, options, device: Spoiled("", {}, device))
        settings = settings_from({}, checks=["forward"], dtypes=dtypes, cases=cases)
        pipeline = Pipeline(settings, emit=(events if events is not None else []).append)
        return pipeline.run([Live(Source(name)) for name in names])

    return run


def grouped(result):
    return [(finding.op, *finding.also) for finding in result.findings]


def test_an_alias_shares_the_finding_of_its_kernel(sweep):
    events = []
    result = sweep(lambda op, out, _: out + 0.5 if op is aten.acos else out, "acos", "arccos", events=events)
    assert grouped(result) == [("acos", "arccos")]
    assert result.findings[0].cases == result.counts["fail"]
    assert "also    arccos" in str(result)
    assert [finding.op for event in events for finding in getattr(event, "shared", ())] == ["acos"]


@pytest.mark.parametrize("name", ["matrix_power", "linalg.matrix_power"])
def test_a_fault_of_every_dtype_is_shown_in_float32_although_the_dtype_changes_the_calls_options(sweep, name):
    def spoil(op, out, _):
        return out + 1 if op is aten.eye else out

    (finding,) = sweep(spoil, name, dtypes=["float32", "bfloat16", "float16"], cases=200).findings
    assert "float32" in finding.call


def test_a_trigger_names_a_modules_keyword_beside_the_values_that_show_it(sweep):
    def forgets_delta(op, out, args):
        return op(*args[:3]) if op is aten.huber_loss else out

    findings = sweep(forgets_delta, "nn.HuberLoss", cases=400).findings
    assert findings
    assert all("delta=" in finding.trigger for finding in findings)


def test_two_kernels_with_the_same_fault_stay_apart(sweep):
    result = sweep(lambda op, out, _: out + 0.5 if op in (aten.sin, aten.cos) else out, "sin", "cos")
    assert grouped(result) == [("sin",), ("cos",)]


def test_two_modes_of_one_kernel_stay_apart(sweep):
    def spoil(op, out, args):
        ceil_mode, _, divisor = (*args[4:], *(False, True, None)[len(args[4:]) :])[:3]
        return out + 1 if ceil_mode or divisor else out

    result = sweep(
        lambda op, out, args: spoil(op, out, args) if op is aten.avg_pool2d else out,
        "nn.functional.avg_pool2d",
        cases=600,
    )
    assert sorted("ceil_mode" in finding.trigger for finding in result.findings) == [False, True]


def test_a_target_that_narrows_a_dtype_is_blamed_once_and_hides_no_other_fault(sweep):
    def spoil(op, out, _):
        out = out.int().long() if out.dtype == torch.int64 else out
        return out + 1 if op is aten.sign else out

    result = sweep(spoil, "abs", "clone", "sign", dtypes=["int64"])
    assert grouped(result) == [("abs", "clone", "sign"), ("sign",)]
    assert "any operator would do" in result.findings[0].trigger
    assert "any operator" not in result.findings[1].trigger


def test_a_fault_in_one_carrier_is_not_put_down_to_the_target(sweep):
    result = sweep(lambda op, out, _: out + 1 if op in (aten.neg, aten.sin) else out, "sin")
    assert not any("any operator" in finding.trigger for finding in result.findings)
    assert result.findings


def test_float64_in_single_precision_is_one_cause_and_says_so(sweep):
    def spoil(op, out, _):
        return out.float().double() if op in (aten.sin, aten.atan) else out

    result = sweep(spoil, "sin", "atan", dtypes=["float64"])
    (finding,) = (finding for finding in result.findings if "only as precise as float32" in finding.message)
    assert (finding.op, finding.also) == ("sin", ("atan",))


def test_complex_and_real_results_that_come_back_in_single_precision_share_a_cause(sweep):
    def spoil(op, out, _):
        return out.to({aten._fft_r2c: torch.complex64, aten._fft_c2r: torch.float32}.get(op, out.dtype))

    assert grouped(sweep(spoil, "fft.rfft", "fft.irfft", dtypes=["float64"], cases=24)) == [("fft.rfft", "fft.irfft")]


def test_a_formula_that_cancels_in_every_dtype_is_not_put_down_to_single_precision(sweep):
    def spoil(op, out, args):
        return (args[0].exp() - 1) if op is aten.expm1 else out

    (finding,) = sweep(spoil, "expm1", dtypes=["float32", "float64"], cases=228).findings
    assert "float32" not in finding.message


def test_a_long_error_is_one_cause_wherever_it_is_cut_short(sweep):
    def spoil(op, out, _):
        if op in (aten.sin, aten.cos):
            raise RuntimeError(f"node '{'n' * (out.ndim + len(str(op)))}' failed: " + "it cannot be laid out, " * 20)
        return out

    (finding,) = sweep(spoil, "sin", "cos").findings
    assert finding.also == ("cos",)
    assert "intermittent" not in finding.trigger


def test_an_error_that_speaks_for_itself_is_not_shrunk_into_another(sweep):
    def spoil(op, out, _):
        if op is aten.sin:
            raise RuntimeError("the compiler lost its way" if out.numel() > 4 else "no room for 4")
        return out

    messages = [finding.message for finding in sweep(spoil, "sin").findings]
    assert sum("lost its way" in message for message in messages) == 1


def test_a_tiny_element_that_is_wholly_wrong_is_not_put_down_to_single_precision(sweep):
    def spoil(op, out, _):
        return (
            out.masked_fill(out.abs() < 1e-6, 0) if op is aten.sin else out.float().double() if op is aten.atan else out
        )

    result = sweep(spoil, "sin", "atan", dtypes=["float64"])
    assert not any(finding.also for finding in result.findings)
    assert len({finding.id for finding in result.findings}) == len(result.findings) >= 2


def test_composites_share_the_finding_of_the_call_inside_them(sweep):
    names = "rsqrt", "nn.functional.rms_norm", "nn.functional.softsign"
    result = sweep(lambda op, out, _: out * 1.5 if op is aten.rsqrt else out, *names, cases=38)
    assert set(grouped(result)) == {names[:2]}


def test_a_composite_names_the_call_that_its_fault_comes_from(sweep):
    result = sweep(lambda op, out, _: out * 1.5 if op is aten.tanh else out, "nn.functional.tanhshrink", cases=38)
    assert result.findings and all("it comes from aten::tanh" in finding.message for finding in result.findings)


def test_a_scan_is_not_taken_apart_into_a_square_of_its_length(sweep):
    called = set()

    def spoil(op, out, args):
        called.add(op)
        return out * 1.5 if op is aten.cumsum and out.numel() > 4 else out

    assert sweep(spoil, "cumsum", cases=38).findings
    assert aten.cumsum in called and aten.le not in called, "the decomposition builds its mask with le"


def test_a_decomposition_is_not_blamed_for_a_fault_of_the_fused_kernel(sweep):
    def spoil(op, out, _):
        return out * 1.5 if op is aten.sigmoid else out + 3 if op is aten.silu else out

    result = sweep(spoil, "sigmoid", "nn.functional.silu", cases=38)
    assert {finding.op for finding in result.findings} == {"sigmoid", "nn.functional.silu"}
    assert not any(finding.also for finding in result.findings)


def test_a_fault_met_in_float64_is_not_put_down_to_a_target_that_narrows_it(sweep):
    def spoil(op, out, _):
        out = out.float().double() if out.dtype == torch.float64 else out
        return out + 1 if op is aten.sin else out

    result = sweep(spoil, "sin", dtypes=["float64"], cases=38)
    assert any("any operator" not in finding.trigger and finding.severity == "wrong" for finding in result.findings)


def test_a_spoiled_dtype_is_not_shrunk_into_an_operators_own_fault_in_another(sweep):
    def spoil(op, out, args):
        if out.dtype == torch.int64:
            return out.int().long()
        return out + (args[0].abs() > 2**31) * out if op is aten.abs else out

    findings = sweep(spoil, "abs", dtypes=["float32", "int64"], cases=456).findings
    assert {(f.dtype, "any operator would do" in f.trigger) for f in findings} == {("int64", True), ("float32", False)}


def test_kernels_that_compare_share_one_finding_for_dropping_nan(sweep):
    def spoil(op, out, _):
        return out.nan_to_num(0, torch.inf, -torch.inf) if op in (aten.relu, aten.amax) else out

    assert grouped(sweep(spoil, "nn.functional.relu", "amax")) == [("nn.functional.relu", "amax")]


def test_a_target_that_decomposes_an_operator_shares_the_finding_of_its_part(sweep):
    def spoil(op, out, _):
        return out * 1.5 if op in (aten.sigmoid, aten.silu) else out

    result = sweep(spoil, "sigmoid", "nn.functional.silu", cases=19)
    assert ("sigmoid", "nn.functional.silu") in grouped(result)


def test_a_part_that_is_wrong_only_in_half_precision_is_found_although_the_decomposition_widens_it(sweep):
    def spoil(op, out, _):
        return out * 1.5 if op in (aten.sigmoid, aten.silu) and out.dtype == torch.float16 else out

    result = sweep(spoil, "sigmoid", "nn.functional.silu", dtypes=["float16"], cases=19)
    assert ("sigmoid", "nn.functional.silu") in grouped(result)


def test_a_formula_that_gives_nan_for_large_and_infinite_operands_is_one_cause(sweep):
    def spoil(op, out, args):
        return out.masked_fill(args[0].abs() > 1e4, torch.nan) if op is aten.atan else out

    assert grouped(sweep(spoil, "atan", "arctan", cases=228)) == [("atan", "arctan")]


def test_a_failed_assertion_is_one_cause_within_a_family():
    def key(family, said):
        case = Case("any")
        failure = Failure(died(case, Status.CRASH, "it died", said), Severity.WRONG, case, case)
        assert dedup.general_key(failure) is None
        return dedup.abort_key(failure, family)

    said = "Check failed: index < axes ({0} vs. {0}) Shape: {1}".format
    assert key("pooling", said(2, "(1,1)")) == key("pooling", said(3, "(1,4,4)")) != key("scan", said(2, "(1,1)"))
    assert key("pooling", "Check failed: stride > 0") not in (None, key("pooling", said(2, "(1,1)")))
    assert key("pooling", "") is None


def test_a_trigger_names_the_rank_of_a_sample_without_a_batch(sweep):
    def spoil(op, out, args):
        return out + 1 if op is aten.avg_pool2d and args[0].ndim == 3 else out

    (finding,) = sweep(spoil, "nn.functional.avg_pool2d", cases=380).findings
    assert finding.trigger == "only when: x has 3 dimensions"


def test_a_fault_is_not_shrunk_into_a_dtype_that_the_target_spoils_anyway(sweep):
    def spoil(op, out, args):
        if op is aten.bitwise_not and out.dtype == torch.int8:
            return out.masked_fill(args[0] == 127, 0)
        return out.int().long() if out.dtype == torch.int64 else out

    result = sweep(spoil, "bitwise_not", dtypes=["int8"])
    assert [finding.dtype for finding in result.findings] == ["int8"]


def test_a_kernel_that_loses_nan_is_one_cause_for_nan_and_for_infinity(sweep):
    result = sweep(lambda op, out, _: out.nan_to_num(0) if op is aten.sin else out, "sin")
    assert grouped(result) == [("sin",)]


@pytest.mark.parametrize(
    ("foreach", "got", "dropped"), [(True, "3", True), (True, "2.5", False), (False, "3", False)], ids=str
)
def test_an_optimiser_that_changes_nothing_is_put_down_to_lost_foreach_writes(foreach, got, dropped):
    history = [with_values(Tensor((1,), torch.float32), torch.tensor([value])) for value in (3.0, 1.0)]
    case = Case("optim.Adagrad", ([history],), {"foreach": foreach})
    mismatch = Mismatch(Check.FORWARD, "output value", "", index=(0,), shape=(1,), values=(got, "2.99"))
    calls = dedup.calls_of(Source(case.op).load(0), case, "cpu")
    assert calls and dedup.drops_list_update(Failure(mismatch, Severity.WRONG, case, case), lambda: calls) is dropped


def test_a_trigger_names_a_required_mode_and_the_sign_of_a_zero(sweep):
    def spoil(op, out, args):
        if op is aten.signbit:
            return args[0] < 0
        # The mean of ones is right, so some calls in that mode pass.
        return out + (out - 1).abs() if op is aten.scatter_reduce and args[4] == "mean" else out

    triggers = {finding.op: finding.trigger for finding in sweep(spoil, "scatter_reduce", "signbit").findings}
    assert triggers == {
        "scatter_reduce": "only when: reduce is 'mean'",
        "signbit": "only when: x has a negative zero",
    }


def test_an_error_that_shows_only_over_many_draws_is_put_down_to_its_one_call(sweep, monkeypatch):
    search, culprits = triage.culprit_of, []

    def without_values(subject, failure, target):
        culprits.append(search(subject, replace(failure, mismatch=replace(failure.mismatch, values=None)), target))
        return culprits[-1]

    monkeypatch.setattr(triage, "culprit_of", without_values)
    sweep(lambda op, out, _: out * 1.01 if op is aten.erf else out, "erf", cases=24)
    assert {culprit.kernel for culprit in culprits} == {"erf"}


def test_a_kernel_that_overflows_inside_is_one_cause_in_every_precision():
    case = Case("exp")
    failure = Failure(Mismatch(Check.FORWARD, "output value", ""), Severity.WRONG, case, case)

    def keys(condition):
        trigger = Trigger([Condition("", condition, lambda _: True)])
        culprits = (Culprit("exp", dtype, "", None) for dtype in (torch.float16, torch.float32))
        return {dedup.culprit_key(culprit, failure, trigger) for culprit in culprits}

    assert (len(keys("large")), len(keys("small"))) == (1, 2)
