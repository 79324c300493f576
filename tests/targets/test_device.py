"""A device against the CPU, on a device registered from Python with one fault planted at a time."""

import ast
import json
import subprocess
import sys

import pytest
from paths import DEVICES

SCRIPT = DEVICES / "planted_faults.py"
FAULTS = [node.name for node in ast.parse(SCRIPT.read_text()).body if getattr(node, "decorator_list", None)]
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("device")]


@pytest.fixture(scope="module")
def outcomes():
    done = subprocess.run([sys.executable, SCRIPT], capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    return {row["name"]: row for row in map(json.loads, done.stdout.splitlines())}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_fault_is_caught_and_the_healthy_device_passes(outcomes, fault):
    faulty, healthy = outcomes[fault]["faulty"], outcomes[fault]["healthy"]
    assert faulty["status"] == "fail", faulty["text"]
    assert healthy["status"] == "pass", healthy["text"]


BACKEND = f"""
import sys
sys.path.insert(0, {str(DEVICES)!r})
import torch, toy_device

def exp(op, x, **out):
    if x.dtype == torch.float64:
        raise NotImplementedError("no float64 here")
    return op(x.as_strided(x.shape, x.stride(), 0), **out)

toy_device.KERNELS["exp"] = exp
"""


def test_the_command_line_loads_a_device_and_its_repro_does_too(command, tmp_path):
    (tmp_path / "my_backend.py").write_text(BACKEND)
    options = ["--dtype", "float32,float64", "--check", "layout", "--cases", "150", "--jobs", "1", "--json"]
    report = json.loads(command("check", "exp", "--device", "toy", "--import", "my_backend", *options).stdout)
    (finding,) = report["findings"]
    assert (finding["device"], finding["repro_confirmed"]) == ("toy", True)
    assert finding["trigger"] == "only when: x has a storage offset"
    assert report["counts"]["unsupported"] > 0


ORACLE = f"""
import json, sys
sys.path.insert(0, {str(DEVICES)!r})
import torch, toy_device, opparity

doubles = []

def outcome(change):
    def mm(op, a, b):
        doubles.append(a.dtype == torch.float64)
        return change(op(a.double().flip(1), b.double().flip(0))).to(a.dtype)

    toy_device.KERNELS["mm"], doubles[:] = mm, []
    a, b = torch.randn(2, 48, 48, generator=torch.manual_seed(0))
    result = opparity.check(torch.mm, a, b, device="toy", oracle_device="toy", checks=["forward"], shrink=False)
    return result.status, sum(doubles)

print(json.dumps([outcome(lambda product: product), outcome(lambda product: product * 1.01)]))
"""


def test_the_oracle_uses_a_device_only_while_its_float64_agrees_with_the_cpu():
    printed = subprocess.check_output([sys.executable, "-c", ORACLE], timeout=300)
    (healthy, runs), (faulty, vetted) = json.loads(printed)
    assert (healthy, faulty) == ("pass", "fail")
    assert runs > 6 > vetted > 0
