"""What a target does differently on purpose, and what other systems and devices need."""

import json
import subprocess
import sys

import pytest
import torch
from paths import DEVICES

import opparity
from opparity._aten.precision import grants
from opparity._cli.sweep import default_jobs
from opparity._workers import process

X = torch.tensor([[0.0, 1.5, -2.25, 1e-40], [3.5, 0.0, 0.75, -1.125]])


def own_slope_at_zero(x, beside=1):
    return x.relu().detach() + (x - x.detach()) * torch.where(x == 0, 0.5, (x > 0) * beside)


@pytest.mark.usefixtures("unconfirmed", "unshrunk")
@pytest.mark.parametrize(
    ("convention", "op", "dtype", "differs", "wrong"),
    [
        ("index_dtype", "argmax", "float32", lambda x: x.argmax().int(), lambda x: x.argmin().int()),
        ("integer_promotion", "sum", "int8", lambda x: x.sum().to(x.dtype), lambda x: (x.sum() + 1).to(x.dtype)),
        ("gradients_at_ties", "F.relu", "float32", own_slope_at_zero, lambda x: own_slope_at_zero(x, 2)),
        (
            "flushed_subnormals",
            "log",
            "float32",
            lambda x: (x * (x.abs() > 1.17e-38)).log(),
            lambda x: (x * (x > 1e-6)).log(),
        ),
        ("inference_only", "neg", "float32", lambda x: -(x * 0 + x.detach()), torch.clone),
    ],
)
@pytest.mark.slow
def test_a_convention_is_no_finding_and_a_fault_beside_it_still_is(convention, op, dtype, differs, wrong):
    checks = (
        ["forward"] if convention == "flushed_subnormals" else ["forward", "gradient"] if "ties" in convention else None
    )
    options = {"dtypes": [dtype], "cases": 160, "checks": checks, "only": lambda x: x.numel() and x.isfinite().all()}
    assert opparity.check_op(op, differs, **options).status == "fail"
    assert (result := opparity.check_op(op, differs, conventions=[convention], **options)).ok, result
    assert opparity.check_op(op, wrong, conventions=[convention], **options).status == "fail"


def test_half_running_sums_leave_other_dtypes_judged():
    options = {"conventions": ["half_running_sums"], "cases": 24, "shrink": False}
    assert not opparity.check_op("cumsum", dtypes=["bfloat16"], **options).counts["pass"]
    assert opparity.check_op("cumsum", dtypes=["float32"], **options).ok


def test_users_add_refusals(unconfirmed):
    def kernel(x):
        raise RuntimeError("ACME-17: no can do")

    assert opparity.check(kernel, X, reference=torch.abs, refusals=[r"ACME-\d+"]).status == "unsupported"
    assert opparity.check(kernel, X, reference=torch.abs, refusals=["other"], shrink=False).status == "fail"
    for bad in ("(", ".*"):
        with pytest.raises(opparity.UsageError, match="regular expressions"):
            opparity.check(kernel, X, refusals=[bad])


TARGET = """
from opparity.targets import Script, Target

class Narrow(Target):
    batch_size = 1

    def prepare(self, batch):
        return lambda *tensors: [result.int() for result in batch(*tensors)]

    def script(self, case):
        return Script("run = lambda *tensors: fn(*tensors).int()")
"""


@pytest.mark.slow
def test_a_target_in_a_file_with_conventions_from_the_settings_under_spawn(command, tmp_path):
    (tmp_path / "mine.py").write_text(TARGET)
    line = ("check", "argmax", "--cases", "20", "--jobs", "1", "--json", "--coverage")
    failed = json.loads(command(*line, "--target", "mine.py:Narrow", "--no-shrink").stdout)
    assert "dtype" in failed["findings"][0]["message"]
    (tmp_path / "opparity.toml").write_text('target = "mine.py:Narrow"\nconventions = ["index_dtype"]\n')
    passed = json.loads(command(*line, OPPARITY_START_METHOD="spawn").stdout)
    assert passed["status"] == "pass" and "aten.argmax.default" in passed["coverage"]["judged"]
    assert "aten.argmin.default" in passed["coverage"]["core_never_met"]


def test_a_tie_beside_the_smallest_normal_number(unconfirmed):
    def flushing(x):
        return own_slope_at_zero(x * (x.abs() >= tiny) + (x - x.detach()) * (x == 0))

    tiny = torch.finfo().tiny
    settings = {"checks": ["gradient"], "conventions": ["gradients_at_ties"], "shrink": False}
    assert not opparity.check(flushing, torch.tensor([0, tiny, -tiny]), reference=torch.relu, **settings).findings


def test_macos_spawns_its_workers(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.delenv("OPPARITY_START_METHOD", raising=False)
    assert process.start_method() == "spawn"
    monkeypatch.setenv("OPPARITY_START_METHOD", "fork")
    assert process.start_method() == "forkserver"


def test_workers_fit_the_accelerators_memory(monkeypatch):
    monkeypatch.setattr("opparity._cli.sweep.usable_cores", lambda: 64)
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 10 * 2**30)
    assert (default_jobs("mps"), default_jobs("cpu")) == (3, 64)


def test_the_flags_of_xpu_and_cuda_are_granted(monkeypatch):
    monkeypatch.setattr(torch._C, "_get_onednn_allow_tf32", lambda: True)
    monkeypatch.setattr(type(torch.backends.mkldnn), "allow_tf32", True)
    assert grants(None, "xpu")[0].convolution == 2**-10
    assert grants(None, "cuda")[0].accumulation == 0
    monkeypatch.setattr(torch._C, "_get_cublas_allow_fp16_accumulation", lambda: True)
    assert grants(None, "cuda")[0].accumulation == 2**-11


LIKE_MPS = f"""
import sys, warnings
sys.path.insert(0, {str(DEVICES)!r})
import torch, toy_device, opparity

def raising(message):
    def kernel(op, *args, **kwargs):
        raise RuntimeError(message)
    return kernel

def falls_back(op, *args, **kwargs):
    warnings.warn("The operator 'aten::exp' is unsupported on MPS and will fall back to run on the CPU.")
    return op(*args, **kwargs)

def status(function, *inputs):
    return opparity.check(function, *inputs, device="toy", checks=["forward"], shrink=False).status

for kernel in (
    raising("exp is not implemented on MPS device yet"), raising("MPS does not support exp for these inputs"),
    raising("MPS only supports float32"), raising("Undefined type ComplexDouble"), falls_back,
):
    toy_device.KERNELS["exp"] = kernel
    assert status(torch.exp, torch.ones(3)) == "unsupported"

pending = []

def synchronize():
    if pending:
        raise pending.pop()

def late(op, x, *args, **kwargs):
    try:
        return op(x, *args, **kwargs)
    except (IndexError, RuntimeError) as error:
        pending.append(error)
        return x.clone()

torch.toy.synchronize, toy_device.KERNELS["index_select"] = synchronize, late
result = opparity.check_op("index_select", device="toy", checks=["errors", "forward"], dtypes=["float32"], cases=200)
assert result.ok and not pending, result
"""
WRAPPERS = f"""
import sys
sys.path.insert(0, {str(DEVICES)!r})
import torch, wrapper_device, opparity

x = torch.randn(4, 8)
assert x.to("wrapped").is_meta and torch.equal(x.to("wrapped").cpu(), x)
assert opparity.check(torch.exp, x, device="wrapped", checks=["forward"]).ok
assert opparity.check_op("add", device="wrapped", checks=["forward", "layout", "mutation"], cases=60).ok
wrapper_device.FAULTS[torch.ops.aten.exp.default] = lambda x: x.exp() * 1.001
assert opparity.check(torch.exp, x, device="wrapped", checks=["forward"], shrink=False).status == "fail"
"""
WITHOUT_POSIX = """
import os, signal, sys, torch, pytest, psutil, scipy.stats, rich.progress
for name in ("fcntl", "resource"):
    sys.modules[name] = None
del os.killpg, os.fork, os.pread, os.pwrite, os.setpgid, signal.SIGALRM, signal.setitimer
import opparity, opparity._pytest_plugin.fixtures, opparity._pytest_plugin.session

(finding,) = opparity.check(torch.sin, torch.ones(3), reference=torch.cos, checks=["forward"]).findings
assert finding.repro_confirmed and opparity.locate(torch.sin, torch.ones(3)).ok
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "script",
    [LIKE_MPS, WRAPPERS, WITHOUT_POSIX],
    ids=["a device like MPS", "a device of wrappers", "a system like Windows"],
)
def test_simulated(script):
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
