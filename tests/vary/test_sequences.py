"""Calls on one artefact: a failure that needs earlier calls is shrunk to the fewest, and its repro makes them."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import opparity

X = torch.randn(4, 8, generator=torch.Generator().manual_seed(0))


def check(subject, *inputs, vary, **settings):
    return opparity.check(subject, *inputs, vary=vary, checks=["forward"], **settings)


class ThirdValueIsStale(nn.Module):
    def __init__(self):
        super().__init__()
        self.scales = []

    def forward(self, x, scale):
        self.scales += [scale] if scale not in self.scales and len(self.scales) < 2 else []
        return x * (scale if scale in self.scales else self.scales[-1])


@pytest.mark.slow
def test_a_sequence_is_shrunk_to_the_calls_that_it_needs_and_reproduced():
    (finding,) = check(ThirdValueIsStale(), X, 0.5, reference=torch.mul, vary=["scalars", "calls"]).findings
    assert "after 2 earlier calls with scale = 0.5 then 0.75" in finding.trigger
    assert finding.repro_confirmed and finding.repro.read_text().count("# an earlier call") == 2


@pytest.mark.slow
def test_a_repro_makes_the_given_call_first_if_a_function_remembers_it(command, tmp_path):
    (tmp_path / "cached.py").write_text(
        "import torch\nwidths = {}\nfn = lambda x: x.sum(1) / widths.setdefault(0, x.size(1))\n"
        "reference = lambda x: x.mean(1)\nmake_inputs = lambda: (torch.randn(4, 8),)\n"
    )
    done = command("check", "cached.py", "--vary-only", "sizes,calls", "--check", "forward", "--jobs", "1")
    assert done.returncode == 1 and "the given call comes first" in done.stdout and "not confirmed" not in done.stdout


class SharedZeros(nn.Module):
    def __init__(self, copies):
        super().__init__()
        self.zeros, self.copies = {}, copies

    def forward(self, x):
        zeros = self.zeros.setdefault(x.shape, torch.zeros_like(x))
        return x + 1, zeros.clone() if self.copies else zeros


@pytest.mark.slow
def test_a_result_that_the_caller_has_written_to_must_not_come_back():
    assert check(SharedZeros(True), X, reference=SharedZeros(True), vary="calls").ok
    (finding,) = check(SharedZeros(False), X, reference=SharedZeros(True), vary="calls").findings
    assert "the caller has written to the earlier result" in finding.trigger and finding.repro_confirmed


class Counting(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x * self.calls


def test_a_reference_that_remembers_its_calls_raises_no_alarm():
    result = check(Counting(), X, reference=Counting(), vary=["sizes", "calls"])
    assert result.ok and any("the reference too depends on earlier calls" in note for note in result.notes)


def test_overlapping_inputs_are_tried(unconfirmed):
    def by_identity(a, b):
        return torch.zeros_like(a) if a.untyped_storage() is b.untyped_storage() else a - b

    assert "shares memory" in check(by_identity, X, X * 2, reference=torch.sub, vary="calls").findings[0].trigger


def register_stale_backend():
    """Its graphs for symbolic sizes add one."""

    def backend(graph, inputs):
        symbolic = any(isinstance(value, torch.SymInt) for value in inputs)
        return (lambda *args: [y + 1 for y in graph(*args)]) if symbolic else graph

    if "wrong_when_symbolic" not in torch.compiler.list_backends(()):
        torch._dynamo.register_backend(backend, "wrong_when_symbolic")


@pytest.mark.slow
def test_a_compiled_function_turns_symbolic_at_its_second_shape(unconfirmed):
    register_stale_backend()
    assert check(torch.sin, X, target="compile:wrong_when_symbolic", vary="values").ok
    (finding,) = check(torch.sin, X, target="compile:wrong_when_symbolic", vary="sizes").findings
    assert "after 1 earlier call with" in finding.trigger and "dynamic=None" in finding.repro.read_text()


class GlobalPool(nn.Module):
    def forward(self, x):
        return F.avg_pool2d(x, [int(size) for size in x.shape[-2:]])


DYNAMIC = {"target_options": {"dynamic": True}}


@pytest.mark.slow
def test_an_export_that_refuses_a_size_has_its_guard_reported():
    result = check(GlobalPool(), torch.randn(2, 3, 6, 8), target="export", vary=False, **DYNAMIC)
    assert result.ok and result.counts["pass"] > 5
    assert any("the artefact's guard refuses other sizes" in note and "== 6" in note for note in result.notes)


@pytest.mark.slow
@pytest.mark.upstream
def test_dynamic_reruns_other_sizes_in_locate_too():
    result = opparity.locate(GlobalPool(), torch.randn(2, 3, 6, 8), target="onnxruntime", shrink=False, **DYNAMIC)
    assert result.status == "fail" and result.findings[0].module == "" and result.findings[0].repro_confirmed


@pytest.mark.slow
def test_dynamic_reruns_an_operators_graph_at_other_sizes(unconfirmed):
    def backend(graph, inputs):
        first = []

        def run(*args):
            first.append(graph(*args))
            return [y if y.shape == old.shape else y + 1 for y, old in zip(first[-1], first[0], strict=True)]

        return run

    torch._dynamo.register_backend(backend, "right_at_first_sizes")
    settings = {"target": "compile:right_at_first_sizes", "checks": ["forward"], "dtypes": ["float32"], "cases": 24}
    assert opparity.check_op("sin", **settings).ok
    result = opparity.check_op("sin", shrink=False, **settings, **DYNAMIC)
    assert result.status == "fail" and "# an earlier call" in result.findings[0].repro.read_text()
