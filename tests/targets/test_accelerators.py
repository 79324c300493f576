"""Real devices. These run by themselves wherever one is present."""

import pytest
import torch
from torch import nn

import opparity
from opparity._reference import offload

PRESENT = {"cuda": torch.cuda.is_available, "mps": torch.backends.mps.is_available, "xpu": torch.xpu.is_available}


@pytest.fixture(params=PRESENT)
def device(request):
    if not PRESENT[request.param]():
        pytest.skip(f"no {request.param} device")
    return request.param


@pytest.mark.parametrize("op", ["exp", "mm", "nn.functional.softmax"])
def test_basic_operators_pass(device, op):
    result = opparity.check_op(op, device=device, dtypes=["float32"], cases=100, fail_on="wrong")
    assert result.ok, result


def test_the_device_follows_the_inputs(device):
    model = nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3)).to(device)
    assert opparity.check(model, torch.randn(2, 2, 8, 8, device=device)).ok


def test_a_fault_on_the_device_is_caught(device):
    result = opparity.check(lambda x: x.exp() + (not x.is_cpu), torch.randn(8), device=device, checks=["forward"])
    assert [(finding.device, finding.repro_confirmed) for finding in result.findings] == [(device, True)]


def test_invalid_values_do_not_break_the_callers_device(device):
    assert opparity.check_op("index_select", device=device, checks=["errors"], cases=200).counts["pass"]
    assert torch.ones(1, device=device).item() == 1


def test_a_profile_has_device_times(device):
    if device == "mps":
        pytest.skip("torch.profiler does not trace MPS")
    x = torch.randn(512, 512, device=device)
    with opparity.profile() as profile:
        x @ x
    assert [row.device_ns > 0 for row in profile.rows if row.op == "aten::mm"] == [True]


def test_a_large_value_is_judged_with_the_oracle_on_the_device(device, unconfirmed, monkeypatch):
    if device == "mps":
        pytest.skip("MPS has no float64")
    moved, on_device = [], offload._on_device
    monkeypatch.setattr(offload, "_on_device", lambda *call: moved.append(on_device(*call)) or moved[-1])
    a, b = torch.randn(2, 1024, 1024, generator=torch.manual_seed(0)).to(device)

    def product(a, b, error=0.0):
        result = a[:, :512] @ b[:512] + a[:, 512:] @ b[512:]
        result[700, 300] += error
        return result

    settings = {"reference": torch.mm, "checks": ["forward"], "oracle_device": device, "shrink": False}
    assert opparity.check(product, a, b, **settings).ok
    assert moved and None not in moved
    (finding,) = opparity.check(lambda a, b: product(a, b, 0.05), a, b, **settings).findings
    assert "[700, 300]" in finding.message


def test_a_device_that_runs_out_of_memory_is_named_and_is_no_finding(device):
    def greedy(x):
        return x + x.new_empty(2**40)[0]

    result = opparity.check(greedy, torch.randn(3, device=device), reference=torch.clone, checks=["forward"])
    assert result.status == "inconclusive" and "the subject ran out of memory" in str(result)
