"""Real devices. These run by themselves wherever one is present."""

import pytest
import torch
from torch import nn

import opparity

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
