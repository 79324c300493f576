import dataclasses
import importlib.util
import os
import re
import subprocess
import sys
import tomllib

import pytest
import torch
from paths import ROOT

import opparity
from opparity import Check, Status
from opparity._cases import given
from opparity._cases.observation import outputs_of
from opparity._checks.subject import for_inputs
from opparity._targets import registry
from opparity._targets.base import Batch, Unsupported

pytestmark = pytest.mark.slow

EXAMPLES = {"compile:BACKEND": "compile:aot_eager", "dtensor:N": "dtensor:2", "dtensor:RxC": None}
RUNTIMES = ["onnxruntime", "openvino", "executorch"]


def installed(*names):
    def missing(name):
        entry = registry.entries().get(name)
        return entry is not None and not all(map(importlib.util.find_spec, entry.packages))

    return [pytest.param(name, marks=pytest.mark.skipif(missing(name), reason="not installed")) for name in names]


def needs(package):
    return pytest.mark.skipif(importlib.util.find_spec(package) is None, reason=f"{package} is not installed")


def values(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *tensors):
        return self.function(*tensors)


def run_in_halves(target, calls):
    """As the engine does it: a batch that is declined is asked for again in halves."""
    cases = [given.describe(name, inputs, {}, {}, 0)[0] for name, (_, *inputs) in calls.items()]
    batch = Batch([Calling(call[0]) for call in calls.values()], [call[1:] for call in calls.values()], cases)
    try:
        return dict(zip(calls, target.prepare(batch)(*[t.clone() for t in batch.inputs]), strict=True))
    except Unsupported as error:
        if len(calls) == 1:
            return dict.fromkeys(calls, error)
    items = list(calls.items())
    return run_in_halves(target, dict(items[: len(items) // 2])) | run_in_halves(target, dict(items[len(items) // 2 :]))


def assert_as_in_eager(results, calls):
    for name, (function, *inputs) in calls.items():
        expected = outputs_of(function(*[tensor.clone() for tensor in inputs]))
        torch.testing.assert_close(outputs_of(results[name]), expected, msg=f"{name}: {results[name]!r}")


def smooth(x, y):
    z = torch.sigmoid(x) + y
    return {"sum": z, "pair": (z * x, None)}


OF_TENSORS = [name for name in registry.entries() if not name.startswith(("jax", "mlx", "oneflow"))]


@pytest.mark.parametrize("name", installed(*filter(None, (EXAMPLES.get(name, name) for name in OF_TENSORS))))
def test_conformance(name, capfd):
    x, y = values(4, 3), values(3)
    result = opparity.check(smooth, x, y, target=name, checks=["forward"])
    assert result.ok, result
    assert capfd.readouterr() == ("", "")
    with pytest.raises(opparity.UsageError, match="target option"):
        registry.create(name, {"no_such_option": 1}, "cpu")
    target = registry.create(name, {}, "cpu")
    try:
        assert target.summary and Check.FORWARD in target.checks
        script = target.script(target.variants(for_inputs(smooth, (x, y), {}, None, 0).case)[0])
        source = "\n".join([*script.imports, script.body])
        compile(source, name, "exec")
        assert not re.search(r"(import|from) opparity", source)
    finally:
        target.close()


@dataclasses.dataclass(frozen=True)
class Pair:
    first: object
    second: object


@pytest.mark.parametrize("name", installed("export", *RUNTIMES))
def test_awkward_calls_cross_the_boundary_unharmed(name):
    x = values(3)
    calls = {
        "bfloat16": (lambda x: torch.cat([x, x]), x.bfloat16()),
        "bool": (torch.logical_not, x > 0),
        "0-d": (lambda x: x + x, values()),
        "empty": (lambda x: x + x, values(0, 3)),
        "unused input": (lambda x, y: y + y, values(2), x),
        "same input twice": (torch.mul, x, x),
        "input as output": (lambda x: (x, x + x, x), x),
        "written input": (lambda x, y: x.add_(y), x, -2 * x),
        "nested": (lambda x: {"pair": Pair(x + x, None), "size": 3, "index": x.argmax().item()}, x),
        "module": (torch.nn.Linear(3, 2), values(2, 3)),
        "no input": (lambda: torch.arange(3),),
    }
    untraceable = {"branch": (lambda x: x if x.sum() > 0 else -x, x), "constant": (lambda x: x.dim(), x)}
    results = run_in_halves(registry.create(name, {}, "cpu"), untraceable | calls)
    assert_as_in_eager(results, calls)
    assert "torch.export failed" in str(results["branch"])
    assert "nothing that the graph computes" in str(results["constant"])


@needs("onnxruntime")
def test_calls_that_an_error_names_cost_one_more_export(monkeypatch):
    exports, export = [], torch.onnx.export
    monkeypatch.setattr(torch.onnx, "export", lambda *a, **k: exports.append(a) or export(*a, **k))
    good = {f"add {size}": (torch.add, values(size), values(1)) for size in range(1, 14)}
    bad = {f"zeta {size}": (torch.special.zeta, values(size), values(1)) for size in (2, 3)}
    unloadable = {"relu": (torch.relu, torch.ones(3, dtype=torch.int16))}
    results = run_in_halves(registry.create("onnxruntime", {}, "cpu"), good | bad | unloadable)
    assert_as_in_eager(results, good)
    assert "no translation" in str(results["zeta 2"]) and "no Relu kernel" in str(results["relu"])
    assert len(exports) == 2


@needs("executorch")
def test_an_executorch_kernel_that_refuses_costs_one_more_lowering(monkeypatch):
    target, lowerings = registry.create("executorch", {}, "cpu"), []
    monkeypatch.setattr(target, "partitioners", lambda: lowerings.append(1) or [])
    good = {f"add {size}": (torch.add, values(size), values(1)) for size in range(1, 6)}
    bad = {"clamp": (lambda x: x.clamp(-1e300, 1e300), torch.ones(3, dtype=torch.int8))}
    results = run_in_halves(target, good | bad)
    assert_as_in_eager(results, good)
    assert "aten::clamp.out refuses" in str(results["clamp"])
    assert len(lowerings) == 2


@needs("executorch")
def test_xnnpack_declines_each_call_that_it_does_not_run():
    delegated = {"add": (torch.add, values(3), values(1))}
    results = run_in_halves(
        registry.create("executorch:xnnpack", {}, "cpu"), delegated | {"erf": (torch.erf, values(3))}
    )
    assert_as_in_eager(results, delegated)
    assert "nothing in the call is delegated" in str(results["erf"])


@needs("openvino")
def test_a_runtime_is_not_given_copies_of_inputs_that_share_written_memory():
    x = values(4)
    result = opparity.check(lambda a, b: a.add_(1) + b, x, x[:], target="openvino")
    assert result.status is Status.UNSUPPORTED, result


@pytest.mark.parametrize("name", installed("export", *RUNTIMES))
def test_dynamic_shapes(name):
    result = opparity.check(
        smooth, values(4, 3), values(3), target=name, target_options={"dynamic": True}, checks=["forward"]
    )
    assert result.ok, result


def test_freezing_folds_the_weights(monkeypatch):
    from torch._inductor import config, freezing

    frozen, freeze = [], freezing.freeze
    monkeypatch.setattr(freezing, "freeze", lambda *a: frozen.append(freeze(*a)) or frozen[-1])
    with config.patch(force_disable_caches=True):
        result = opparity.check(torch.nn.Linear(3, 2), values(4, 3), target="inductor:freeze", checks=["forward"])
    assert result.ok, result
    assert [len(inputs_left) for _, inputs_left in frozen] == [1]


@pytest.mark.upstream
@pytest.mark.parametrize(
    ("name", "function", "x"),
    [
        pytest.param("onnxruntime", lambda x: x.clamp(-3.0, -1.0).relu(), [0.5], marks=needs("onnxruntime")),
        pytest.param("openvino", lambda x: x + x, [2**40], marks=needs("openvino")),
        pytest.param("executorch", lambda x: torch.remainder(x, 3), [-1], marks=needs("executorch")),
    ],
    ids=["clamp then relu", "int64 is narrowed", "sign of a remainder"],
)
def test_a_real_fault_has_a_repro_that_fails(name, function, x, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (finding,) = opparity.check(function, torch.tensor(x), target=name).findings
    assert finding.repro_confirmed, finding.repro.read_text()
    assert not list(tmp_path.glob("intel")), "OpenVINO's telemetry keeps its files there"


@needs("openvino")
def test_openvino_telemetry_is_never_loaded(tmp_path):
    code = "import sys; from opparity._targets import registry; registry.create('openvino', {}, 'cpu'); "
    code += "assert not [name for name in sys.modules if name.startswith('openvino_telemetry')]"
    subprocess.run([sys.executable, "-c", code], env=os.environ | {"HOME": str(tmp_path)}, check=True)
    assert not list(tmp_path.iterdir())


def test_the_documented_target_works_through_an_entry_point(tmp_path, monkeypatch):
    page = (ROOT / "docs" / "targets.md").read_text()
    source, metadata = (re.search(rf"```{kind}\n(.*?)```", page, re.DOTALL)[1] for kind in ("python", "toml"))
    assert len(source.splitlines()) < 50
    ((group, points),) = tomllib.loads(metadata)["project"]["entry-points"].items()
    (tmp_path / "fx_target.py").write_text(source)
    (info := tmp_path / "fx_target-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: fx-target\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[{group}]\nfx = {points['fx']}\nplain = fx_target:Check\n")
    monkeypatch.syspath_prepend(tmp_path)
    result = opparity.check_op("add", target="fx", cases=8)
    assert result.ok, result
    (finding,) = opparity.check(torch.sin, values(1), reference=torch.cos, target="fx", checks=["forward"]).findings
    assert finding.repro_confirmed
    with pytest.raises(opparity.UsageError, match="not a subclass"):
        registry.target_class("plain")


@needs("onnxruntime")
@pytest.mark.parametrize("level", ["all", "none"])
def test_onnx_options_reach_the_export_and_the_session(level, unconfirmed):
    options = {"opset": 18, "optimization": level}
    result = opparity.check(torch.sin, values(1), reference=torch.cos, target="onnxruntime", target_options=options)
    script = result.findings[0].repro.read_text()
    assert "opset_version=18" in script and ("ORT_DISABLE_ALL" in script) == (level == "none")
    assert "def walk" not in script
