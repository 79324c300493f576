"""A user's program, written against release 0.1.0 through its public names alone. It must go on passing unchanged.

`release_surface.json` lists what that release offers. Never regenerate it.
"""

import inspect
import json
import os
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
import torch

import opparity
import opparity.catalog
import opparity.targets
from opparity import Check, Finding, Result, Severity, Status, UsageError
from opparity.catalog import OMIT, Domain, Draw, call

SURFACE = json.loads(Path(__file__).with_name("release_surface.json").read_text())
SETTINGS = {"target": "eager", "target_options": {}, "device": "cpu", "seed": 3, "precision": "tf32"}
SETTINGS |= {"rtol": 1e-4, "atol": 1e-6, "fail_on": "edge", "engines": False}
FLAGS = ["--target=eager", "--device=cpu", "--seed=3", "--precision=tf32", "--rtol=1e-4", "--atol=1e-6"]
FLAGS += ["--fail-on=edge", "--no-engines", "--no-fail-on-stale", "--timeout=300", "--json"]
FEW = {"checks": ["forward"], "dtypes": [torch.float32], "cases": 6}
X = torch.linspace(1, 2, 6).view(2, 3)


def parameters_of(function):
    return {
        name: [one.kind.name, repr(one.default) if isinstance(one.default, bool | int | str | None) else "..."]
        for name, one in inspect.signature(function).parameters.items()
    }


def assert_takes(function, released):
    """Every call that the release took still binds, with the same defaults."""
    now = parameters_of(function)
    positional = [name for name, (kind, _) in released.items() if kind == "POSITIONAL_OR_KEYWORD"]
    assert list(now)[: len(positional)] == positional
    named = {name: rest for name, rest in released.items() if not rest[0].startswith("VAR_")}
    assert {name: now.get(name) for name in named} == named
    assert {kind for kind, _ in released.values()} <= {kind for kind, _ in now.values()}
    for name, one in inspect.signature(function).parameters.items():
        assert name in released or one.default is not one.empty or one.kind.name.startswith("VAR_"), name


def assert_has(owner, released):
    for name, parameters in released.items():
        assert hasattr(owner, name), name
        if parameters is not None:
            assert_takes(getattr(owner, name), parameters)


@pytest.mark.parametrize("path", SURFACE["names"])
def test_names_signatures_and_members(path):
    module, _, name = path.rpartition(".")
    released, found = SURFACE["names"][path], getattr(sys.modules[module], name)
    assert name in sys.modules[module].__all__
    if "parameters" in released:
        assert_takes(found, released["parameters"])
    assert_has(found, released.get("members", {}))
    assert {key: found[key].value for key in released.get("values", {})} == released.get("values", {})


def scaled(x, factor=1):
    return x * factor


def test_a_pass():
    result = opparity.assert_parity(
        scaled, X, kwargs={"factor": 2}, reference=lambda x, factor: x + x, checks=["forward", Check.LAYOUT], **SETTINGS
    )
    assert isinstance(result, Result) and result and result.ok and result.status is Status.PASS
    assert (result.findings, result.stale, set(result.counts)) == ((), (), set(Status))
    assert result.cases == result.counts["pass"] >= result.signatures >= 2
    assert "oneDNN and cuDNN are switched off" in result.notes and str(result).splitlines()[-1].startswith("PASS")
    assert 0 < opparity.check(torch.tanh, X, reference=lambda x: x.sinh() / x.cosh()).resolution["float32"] < 1e-4


@pytest.mark.slow
def test_a_failure():
    result = opparity.check(scaled, X, reference=torch.neg, checks=["forward"])
    (found,) = result.findings
    assert isinstance(found, Finding) and not result and result.status is Status.FAIL
    assert (found.op, found.target, found.device, found.dtype) == ("scaled", "eager", "cpu", "float32")
    assert (found.check, found.status, found.severity) == (Check.FORWARD, Status.FAIL, Severity.WRONG)
    assert (found.module, found.source, found.direction, found.also, found.cases) == (None, None, None, (), 1)
    assert found.repro_confirmed and found.repro.suffix == ".py" and re.fullmatch("[0-9a-f]{8}", found.id)
    assert "expected" in found.message and found.call.startswith("scaled(") and found.trigger in str(found)


def test_refusals():
    def declines(x):
        raise NotImplementedError

    with pytest.raises(AssertionError, match="UNSUPPORTED"):
        opparity.assert_parity(declines, X, reference=torch.neg, checks=["forward"])
    with pytest.raises(UsageError, match="Did you mean") as caught:
        opparity.check_op("neg", checks=["forwrd"])
    assert isinstance(caught.value, ValueError)
    with pytest.raises(TypeError, match="Did you mean seed"):
        opparity.check(torch.neg, X, sead=1)


def test_an_operator():
    result = opparity.check_op(
        torch.neg, lambda x: 0 - x, reference=lambda x: -x, only=lambda x: x.ndim < 9, huge=False, **FEW, **SETTINGS
    )
    assert (result.status, result.cases) == ("pass", 6)


def test_declarations(scratch_catalog):
    details = {"reference": lambda x, *rest, **keywords: -x, "dtypes": [torch.float32]}

    def negated(x, *rest, **keywords):
        return 0 - x

    opparity.catalog.unary(negated, Domain(0, 4, strict=True), {"unused": [1, 2]}, name="mine_1", **details)
    opparity.catalog.binary(negated, Domain(low=0), Domain(nonzero=True), None, name="mine_2", **details)
    opparity.catalog.reduction(negated, Domain(finite=True), name="mine_3", **details)
    opparity.catalog.like(negated, "neg", name="mine_4", **details)

    @opparity.catalog.declare(negated, name="mine_5", **details)
    def generate(draw: Draw):
        return call(draw.tensor(draw.shape()), unused=OMIT)

    assert [opparity.check_op(f"mine_{number}", **FEW).status for number in range(1, 6)] == ["pass"] * 5


def test_models_workloads_and_profiles():
    model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.Tanh())
    assert opparity.locate(model, X, kwargs={}, backward=True, **SETTINGS).status == "pass"
    with opparity.harvest() as calls:
        X.cumsum(1)
    assert (len(calls), calls.check(**SETTINGS).status) == (1, "pass")
    with opparity.profile(model) as recorded:
        model(X)
    assert_has(recorded, SURFACE["profile"])
    (product,) = (row for row in recorded.rows if row.op == "aten::addmm")
    assert_has(product, SURFACE["profile row"])
    assert (product.module, product.direction) == ("0", "forward") and "aten::addmm" in recorded.table(by="op")


def test_annotations():
    pytest.importorskip("nvtx")
    with opparity.annotate():
        assert torch.equal(X.neg(), -X)


@pytest.fixture
def run(tmp_path, monkeypatch, capfd):
    """Runs the command in this process. Gives its output, once its exit status has been checked."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("signal.signal", lambda *_: None)

    def run(*arguments, status=0):
        monkeypatch.setattr("sys.argv", ["opparity", *arguments])
        with pytest.raises(SystemExit) as stop:
            metadata.entry_points(group="console_scripts")["opparity"].load()()
        out, err = capfd.readouterr()
        assert stop.value.code == status, out + err
        return out

    return run


@pytest.mark.parametrize("name", SURFACE["flags"])
def test_flags(run, name):
    assert set(SURFACE["flags"][name]) <= set(re.findall(r"-[\w-]+", run(name, "--help")))


def fields(kind, data):
    """The object, once it is seen to have the release's fields."""
    data = json.loads(data) if isinstance(data, str) else data
    assert set(SURFACE["json"][kind]) <= data.keys() and data.get("version", 1) == 1
    return data


def test_lists(run):
    (entry,) = fields("ops", run("ops", "neg", "--json"))["ops"]
    assert fields("op", entry)["name"] == "neg"
    targets = fields("targets", run("targets", "--json"))["targets"]
    assert {"eager", "inductor"} <= {fields("target", target)["name"] for target in targets}


@pytest.mark.slow
def test_a_sweep_and_what_reads_it(run, tmp_path):
    (tmp_path / "kernel.py").write_text("def wrong(x):\n    return 1 - x\n")
    few = ["neg", "--check=forward", "--dtype=float32", "--cases=6", "--jobs=1", "--no-shrink", *FLAGS]
    good = fields("result", run("check", *few, "--out=good", "--shard=1/1", "--no-config", "--bench"))
    assert (good["status"], good["counts"]["pass"], fields("bench", good["bench"][0])["op"]) == ("pass", 6, "neg")
    assert fields("result", run("check", "--resume", "--out=good", "--json"))["cases"] == 6
    bad = fields("result", run("check", *few, "--impl=kernel.py:wrong", "--out=bad", status=1))
    found = fields("finding", bad["findings"][0])
    assert json.loads(run("report", "bad", "--json", "--html=a", "--junit=b", "--markdown=c", status=1)) == bad
    assert all(found["id"] in (tmp_path / name).read_text() for name in "abc")
    assert found["message"] in run("report", "bad", "--finding", found["id"], status=1)
    compared = fields("diff", run("diff", "good", "bad", "--json", "--markdown=d", status=1))
    assert fields("change", compared["new"][0])["id"] == found["id"] and fields("side", compared["a"])["cases"] == 6
    run("known", "bad", "--write", "--reason=accepted", "--config=mine.toml")
    known = json.loads(run("check", *few, "--impl=kernel.py:wrong", "--config=mine.toml"))
    assert known["counts"]["known"] == bad["counts"]["fail"] > 0
    run("check", "neg", "--dtype=flaot32", status=2)


def test_goldens(run):
    few = ["--check=forward", "--dtype=float32", "--jobs=1"]
    recorded = fields("record", run("record", "neg", "--out=goldens", "--cases=6", "--seed=3", "--json", *few))
    assert fields("golden", recorded["goldens"][0])["name"] == "neg"
    replayed = fields("replay", run("replay", "goldens", "neg", "--out=replayed", *few, *FLAGS))
    assert (replayed["status"], replayed["cases"]) == ("pass", recorded["cases"])


def test_commands_on_a_users_file(run, tmp_path):
    (tmp_path / "model.py").write_text("import torch\nfn = torch.nn.Tanh()\nmake_inputs = lambda: (torch.ones(3),)\n")
    (tmp_path / "train.py").write_text("import torch\ntorch.ones(5, 3).cumsum(1)\n")
    assert fields("result", run("locate", "model.py", "--backward", "--out=located", *FLAGS))["status"] == "pass"
    assert fields("result", run("check", "--from=train.py", *FLAGS))["status"] == "pass"
    rows = fields("profile", run("profile", "train.py", "--by=call", "--json"))["rows"]
    assert "aten::cumsum" in [fields("profile row", row)["op"] for row in rows]


TARGET = """
from opparity import Check
from opparity.targets import Batch, Case, Died, Runner, Script, Target, Unsupported


class Mine(Target):
    summary = "eager, by another road"
    defaults = {"trouble": ""}
    checks = frozenset({Check.FORWARD})
    checks_by_name = frozenset({Check.LAYOUT})
    backward_modes = ("plain",)
    batch_size, signatures, draws, fuses, compile_seconds, shares_random_draws = 2, 4, 2, False, 5, False

    def __init__(self, variant, options, device):
        super().__init__(variant, options, device)
        assert (self.variant, self.device, self.timeout) == ("", "cpu", None)

    def prepare(self, batch: Batch) -> Runner:
        assert len(batch.calls) == len(batch.cases) == len(batch.counts) and sum(batch.counts) == len(batch.inputs)
        if self.options["trouble"] == "declines":
            raise Unsupported("not today")
        if self.options["trouble"] == "dies":
            raise Died("its process hung", timed_out=True)
        return lambda *tensors: batch(*tensors)

    def script(self, case: Case) -> Script:
        return Script("run = fn", imports=("import math",), objects={}, names=(), helpers="")

    def group(self, case):
        return case.op, case.dtype, case.form, len(case.args), len(case.kwargs), len(case.tensors)

    def place(self, chooser, case):
        return case

    def variants(self, case):
        return [case]

    def close(self):
        pass
"""
TESTS = """
import pytest, torch
from test_release_program import SURFACE, assert_has

@pytest.mark.opparity("neg", dtypes=["float32"], checks=["forward"], cases=6)
def test_operator(opparity_op):
    assert_has(opparity_op, SURFACE["opparity_op"])
    assert (opparity_op.name, opparity_op.dtype, opparity_op.function) == ("neg", torch.float32, torch.neg)
    assert opparity_op.check(lambda x: 0 - x).cases == opparity_op.assert_parity(lambda x: 0 - x).cases == 6

def test_function(parity):
    assert_has(parity, SURFACE["parity"])
    assert (parity.target, parity.device, parity.seed) == ("mine", "cpu", 3)
    assert parity.assert_parity(torch.neg, torch.ones(3)).ok
    assert parity.check_op("neg", lambda x: 0 - x, cases=6).ok
    (found,) = parity.check(torch.neg, torch.ones(3), target_options={"trouble": "dies"}).findings
    assert (found.status, found.target) == ("timeout", "mine")

def test_declined(parity):
    parity.assert_parity(torch.neg, torch.ones(3), target_options={"trouble": "declines"})
"""


@pytest.mark.slow
def test_the_pytest_plugin_on_a_target_of_ones_own(tmp_path):
    (tmp_path / "my_target.py").write_text(TARGET)
    (tmp_path / "test_mine.py").write_text(TESTS)
    (package := tmp_path / "mine-1.dist-info").mkdir()
    (package / "METADATA").write_text("Name: mine\nVersion: 1\n")
    (package / "entry_points.txt").write_text("[opparity.targets]\nmine = my_target:Mine\n")
    flags = ["target=mine", "device=cpu", "seed=3", "import=my_target", "out=repros", "no-config", "fail-on-stale"]
    path = os.pathsep.join([str(tmp_path), str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])])
    line = [sys.executable, "-m", "pytest", "-q", *(f"--opparity-{flag}" for flag in flags)]
    done = subprocess.run(line, cwd=tmp_path, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True)
    assert "2 passed, 1 skipped" in done.stdout, done.stdout + done.stderr
