"""A replay judges against what was stored: it passes what is honest and catches what has changed."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from golden_tools import FROZEN, SUBJECT, copy_of, files_of, forge, record, replay

import opparity
from opparity._cases import layouts, recipes
from opparity._cases.buffers import InputBuffers
from opparity._cases.generate import Generator, Key, Space
from opparity._catalog import lookup
from opparity._catalog.op import REGISTRY
from opparity._catalog.tracing import Composite
from opparity._goldens import calls, folder

pytestmark = pytest.mark.usefixtures("unconfirmed")
SOFTMAX_FAMILY = [entry.name for entry in lookup.select("@softmax")]


def patched(monkeypatch, name, change):
    """Changes PyTorch's operator itself, in every dtype, so that only stored values can tell."""
    entry = lookup.find(name)
    changed = replace(entry, fn=lambda *args, **kwargs: change(entry.function, *args, **kwargs))
    vars(changed)["forms"] = entry.forms
    monkeypatch.setitem(REGISTRY, name, changed)


def scaled(factor):
    def change(function, *args, **kwargs):
        result = function(*args, **kwargs)
        return (result[0] * factor, *result[1:]) if isinstance(result, tuple) else result * factor

    return change


def examples_of(path, name, kind="operator"):
    stem = folder.stem_of(kind, name)
    return folder.load(stem, folder.listing(path)[stem]).examples


def symptoms(result):
    return [finding._evidence.symptom for finding in result.findings]


def test_the_frozen_sample_replays():
    result, damaged, missing = replay(FROZEN, SUBJECT)
    assert (result.status, damaged) == ("pass", []), result
    assert result.cases == sum(len(json.loads(file.read_bytes())["cases"]) for file in FROZEN.glob("*.json"))
    assert result.counts["pass"] >= 0.9 * result.cases
    assert 1e-7 < result.resolution["float32"] < 1e-3
    assert "matmul" in missing and "softmax" not in missing


@pytest.mark.parametrize("version", [1, 2])
def test_an_entry_is_replayed_in_the_revision_that_was_recorded(version):
    result, damaged, _ = replay(FROZEN.with_name(f"goldens_v{version}"), "mode")
    assert (result.counts["pass"], damaged) == (result.cases, []) and result.cases == 6


def test_the_frozen_sample_of_version_2_replays_and_holds_what_that_added():
    folder = FROZEN.with_name("goldens_v2")
    result, damaged, _ = replay(folder)
    assert (result.counts["pass"], damaged) == (result.cases, [])
    text = "".join(file.read_text() for file in folder.glob("*.json"))
    assert all(name in text for name in ("revision", "window_ties", "only_selects", "dividend_rounding", "transforms"))


def test_the_frozen_sample_of_version_3_replays_and_holds_what_that_added():
    folder = FROZEN.with_name("goldens_v3")
    result, damaged, _ = replay(folder)
    assert (result.counts["pass"], damaged) == (result.cases, [])
    text = "".join(file.read_text() for file in folder.glob("*.json"))
    assert all(name in text for name in ("excuses", "facts", "scatter"))


def test_a_later_revision_is_not_misread(tmp_path):
    forge(copy_of("mode", tmp_path)[0], lambda data: data.update(version=2, revision=9))
    result = replay(tmp_path).result
    assert result.status == "unsupported" and "upgrade opparity" in str(result)


def test_the_frozen_sample_holds_every_part_of_the_format():
    cases = [case for file in FROZEN.glob("*.json") for case in json.loads(file.read_bytes())["cases"]]
    assert {"error", "random", "cotangents"} <= {key for case in cases for key in case}
    assert {"steps", "construction", "state", "form", "backward"} <= {key for case in cases for key in case["call"]}
    assert any(tensor["offset"] for case in cases for tensor in case["call"].get("tensors", ()))


@pytest.mark.slow
@pytest.mark.parametrize("name", SOFTMAX_FAMILY)
def test_each_softmax_has_a_stored_golden_that_bites(name, monkeypatch):
    assert replay(FROZEN, name).result.ok
    patched(monkeypatch, name, scaled(1.001))
    result = replay(FROZEN, name).result
    assert "output value" in symptoms(result), result


def test_stored_inputs_outlive_the_generators(monkeypatch):
    before = [InputBuffers.of(example.case).fresh().tensors for example in examples_of(FROZEN, "add")]
    monkeypatch.setattr(layouts, "geometry", lambda name, shape, old=layouts.geometry: old("contiguous", shape))
    monkeypatch.setattr(recipes, "FLOATING", {})
    monkeypatch.setitem(REGISTRY, "add", replace(lookup.find("add"), generate=None))
    after = [InputBuffers.of(example.case).fresh().tensors for example in examples_of(FROZEN, "add")]
    places = [[(t.stride(), t.storage_offset()) for case in each for t in case.values()] for each in (before, after)]
    assert places[0] == places[1]
    assert any(not tensor.is_contiguous() for case in after for tensor in case.values())
    assert replay(FROZEN, "add").result.ok


def test_failures_are_grouped_and_ids_are_stable(monkeypatch):
    patched(monkeypatch, "nn.functional.softmax", scaled(1.5))
    (finding,) = replay(FROZEN, "nn.functional.softmax").result.findings
    (narrower,) = replay(FROZEN, "nn.functional.softmax", dtypes=["float32"]).result.findings
    assert finding.cases > narrower.cases > 0
    assert finding.id == narrower.id
    assert all(word in finding.message for word in ("got", "expected", "allowed"))
    assert "opparity" not in finding.repro.read_text()


class Steeper(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 1.5


def lenient(function, x, *args, **kwargs):
    try:
        return function(x, *args, **kwargs)
    except (RuntimeError, IndexError):
        return x


def overwriting(function, x, *args, **kwargs):
    result = function(x, *args, **kwargs)
    if x.is_contiguous() and not x.requires_grad:
        x.zero_()
    return result


def refusing(function, *args, **kwargs):
    function(*args, **kwargs)
    raise ValueError("no longer")


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    path = tmp_path_factory.mktemp("recorded") / "goldens"
    record(path, "nn.functional.log_softmax", cases=24, dtypes=["float32"], seed=1)
    return path


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "symptom"),
    [
        (lambda function, *args, **kwargs: Steeper.apply(function(*args, **kwargs)), "gradient value"),
        (lambda function, *args, **kwargs: function(*args, **kwargs)[None], "shape"),
        (lambda function, *args, **kwargs: function(*args, **kwargs).double(), "dtype"),
        (overwriting, "changed"),
        (refusing, "raises ValueError"),
    ],
)
def test_each_kind_of_change_is_caught(recorded, monkeypatch, change, symptom):
    patched(monkeypatch, "nn.functional.log_softmax", change)
    assert symptom in symptoms(replay(recorded).result)


def test_an_expected_error_that_no_longer_comes_is_caught(tmp_path, monkeypatch):
    record(tmp_path / "g", "mm", cases=6, checks=["errors"])
    assert replay(tmp_path / "g").result.ok
    patched(monkeypatch, "mm", lenient)
    (finding,) = replay(tmp_path / "g").result.findings
    assert finding.check == "errors" and "the reference raises RuntimeError" in finding.message


def test_a_copy_that_became_a_view_is_caught_and_the_reverse_is_noted(tmp_path, monkeypatch):
    record(tmp_path / "g", "clone", "transpose", cases=6, checks=["mutation"])
    patched(monkeypatch, "clone", lambda function, x, **kwargs: x)
    patched(monkeypatch, "transpose", lambda function, *args, **kwargs: function(*args, **kwargs).clone())
    result = replay(tmp_path / "g").result
    assert [(finding.op, finding._evidence.symptom) for finding in result.findings] == [("clone", "aliasing")]
    assert "some outputs are copies where the reference returns a view" in result.notes


def test_other_rounding_passes_unless_tolerances_forbid_it(recorded, monkeypatch):
    def rounded_otherwise(function, *args, **kwargs):
        result = function(*args, **kwargs)
        return result * (1 + torch.finfo(result.dtype).eps)

    patched(monkeypatch, "nn.functional.log_softmax", rounded_otherwise)
    assert replay(recorded, checks=["forward"]).result.ok
    assert replay(recorded, rtol=0, atol=0).result.status == "fail"


def test_a_precision_that_is_granted_at_replay_widens_the_envelope(tmp_path, monkeypatch):
    record(tmp_path / "g", "mm", cases=8, dtypes=["float32"], checks=["forward"])
    (tmp_path / "low.py").write_text(
        "import torch\n"
        "def mm(a, b): return torch.mm(a.bfloat16().float(), b.bfloat16().float())\n"
        "def wrong(a, b): return mm(a, b) * 2\n"
    )

    def status(name, **settings):
        return replay(tmp_path / "g", "mm", impl=f"{tmp_path / 'low.py'}:{name}", **settings).result.status

    assert [status("mm"), status("mm", precision="bfloat16")] == ["fail", "pass"]
    assert status("wrong", precision="bfloat16") == "fail"


def test_the_stored_eager_value_is_never_blamed(tmp_path):
    record(tmp_path / "g", "exp", cases=4, dtypes=["float32"], checks=["forward"])

    def put_the_input_for_the_oracle(data):
        for case in data["cases"]:
            given = case["call"]["tensors"][0]
            case["values"][0]["bounds"]["oracle"] = {key: given[key] for key in ("data", "dtype", "shape")}

    forge(files_of(tmp_path / "g", "exp")[0], put_the_input_for_the_oracle)
    result = replay(tmp_path / "g").result
    assert result.counts["pass"] == result.cases == 4


def test_what_the_live_judge_leaves_undecided_is_no_alarm(tmp_path):
    file = tmp_path / "overflow.py"
    inputs = "import torch\ndef make_inputs(): return torch.tensor([3e38, 3e38, -3e38, -3e38, 1.0])\n"
    file.write_text(inputs + "def fn(x): return x.sum()")
    record(tmp_path / "g", file, checks=["forward"])
    file.write_text(inputs + "def fn(x): return x.sum() * 0 - float('inf')")
    result = replay(tmp_path / "g", file).result
    assert result.status == "inconclusive"
    assert any("order of its terms" in note for note in result.notes)


def test_random_calls_are_judged_on_the_stored_draws_or_not_at_all(monkeypatch):
    name = "nn.functional.dropout"
    with monkeypatch.context() as context:
        patched(context, name, lambda function, *args, **kwargs: (torch.rand(1), function(*args, **kwargs))[1])
        result = replay(FROZEN, name).result
    assert not result.findings and result.counts["inconclusive"]
    patched(monkeypatch, name, scaled(1.1))
    assert "output value" in symptoms(replay(FROZEN, name).result)


def test_an_honest_compiler_passes_and_shares_graphs(monkeypatch):
    from opparity._targets.compile import Compile

    sizes, prepare = [], Compile.prepare
    monkeypatch.setattr(Compile, "prepare", lambda self, b: sizes.append(len(b.calls)) or prepare(self, b))
    result = replay(FROZEN, "nn.functional.softmax", target="compile:aot_eager").result
    assert result.ok, result
    assert max(sizes) > 1


def test_a_changed_subject_file_is_caught_and_new_inputs_do_not_matter(tmp_path):
    file = tmp_path / SUBJECT.name
    file.write_text(SUBJECT.read_text().replace("torch.randn(4, 9)", "torch.ones(4, 30)"))
    copy_of(file.name, tmp_path / "g", "file")
    assert replay(tmp_path / "g", file, seed=5).result.ok
    file.write_text(SUBJECT.read_text().replace("BatchNorm1d(3)", "BatchNorm1d(3, momentum=0.11)"))
    (finding,) = replay(tmp_path / "g", file).result.findings
    assert (finding.op, finding.check) == (file.name, "mutation")
    assert "running_mean" in finding.message


def test_a_file_with_a_reference_is_held_to_that_reference(tmp_path):
    file = tmp_path / "kernel.py"
    text = (
        "import numpy as np, torch\n"
        "shift = torch.randn(())\n"
        "def make_inputs(): return torch.linspace(-2, 2, 9)\n"
        "def reference(x): return np.tanh(np.asarray(x)) + shift.item()\n"
        "def fn(x): return x.tanh() + shift\n"
    )
    file.write_text(text)
    record(tmp_path / "g", file, seed=3, checks=["forward", "layout"])
    assert replay(tmp_path / "g", file).result.ok
    file.write_text(text.replace("x.tanh()", "x.sin()").replace("np.tanh", "np.sin"))
    (finding,) = replay(tmp_path / "g", file).result.findings
    assert "torch.manual_seed(3)" in finding.repro.read_text()


def test_a_subject_file_runs_only_when_it_is_passed(tmp_path):
    copy_of(SUBJECT.name, tmp_path / "g", "file")
    shutil.copy(SUBJECT, tmp_path / "g")
    result = replay(tmp_path / "g").result
    assert (result.status, result.counts["pass"]) == ("unsupported", 0)
    assert f"{SUBJECT.name} is replayed only if you pass that file" in result.notes
    (tmp_path / "golden_subjects.py").touch()
    with pytest.raises(opparity.UsageError, match=f"Did you mean {SUBJECT.name}"):
        replay(tmp_path / "g", tmp_path / "golden_subjects.py")


def test_operators_without_goldens_are_named():
    result, _, missing = replay(FROZEN, "add", "sub", "mul")
    assert missing == ["mul", "sub"]
    assert "no golden for 2 operators: mul, sub" in result.notes
    assert replay(FROZEN, "sub").result.status == "unsupported"


def test_every_step_of_the_catalogs_programs_may_be_stored():
    for entry in lookup.native().values():
        if isinstance(entry, Composite):
            generator = Generator(entry.name, entry.generate, Space(tuple(entry.dtypes)), 0)
            cases = [generator.case(Key(1000 + n, 0)) for n in range(40 if entry.family == "programs" else 3)]
            steps = {step.op for case in cases if case.program for step in case.program.steps}
            assert [name for name in steps if not calls._may_be_a_step(name)] == []
