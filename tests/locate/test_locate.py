"""Locating faults in models, and checking the calls of a workload."""

import collections
import copy
import gc
import inspect
import json
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from paths import DEVICES
from torch import nn

import opparity
from opparity._checks import subject as subjects
from opparity._core.settings import settings_from
from opparity._locate import parts
from opparity._locate.locating import whole_call
from opparity._locate.trace import Operation
from opparity._locate.tracing import trace_of

sys.path.insert(0, str(DEVICES))
import faulty_backend
from faulty_backend import Gate, Tapered

pytestmark = [pytest.mark.xdist_group("locate"), pytest.mark.usefixtures("unconfirmed")]
FAULTY = "compile:faulty"


@pytest.fixture
def plant(monkeypatch):
    """Shrinking is most of the cost of a finding, so it is off unless asked for."""

    def planting(shrink=False, **faults):
        torch.manual_seed(0)
        monkeypatch.setattr(faulty_backend, "PLANTED", faults)
        made = opparity._api.settings_from
        monkeypatch.setattr(opparity._api, "settings_from", lambda keywords: made(keywords, shrink=shrink))

    assert opparity.locate
    return planting


def named(result):
    return [(finding.op, finding.module, finding.direction) for finding in result.findings]


@pytest.mark.slow
def test_every_faulty_layer_is_named_and_identical_ones_share_a_graph(plant):
    plant(gelu=[12])
    result = opparity.locate(Tapered([12, 16, 12]), torch.randn(3, 8), target=FAULTY)
    assert named(result) == [("nn.functional.gelu", f"blocks.{n}.act", "forward") for n in (0, 2)]
    first, second = result.findings
    assert first.id != second.id and first.repro == second.repro
    file, line = first.source.rsplit(":", 1)
    assert "self.act(" in Path(file).read_text().splitlines()[int(line) - 1]
    assert (result.cases, result.signatures) == (28, 18)
    assert "a bug and not rounding" in result.notes[0]


@pytest.mark.slow
def test_a_wrong_backward_needs_backward(plant):
    plant(backward=[12])
    model, x = Tapered([12]), torch.randn(3, 8)
    assert opparity.locate(model, x, target=FAULTY).ok
    result = opparity.locate(model, x, target=FAULTY, backward=True)
    assert named(result) == [("sigmoid", "blocks.0.squash", "backward")]
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.slow
def test_a_fusion_fault_is_found_beside_an_operator_fault(plant):
    plant(epsilon=[16], fusion=[12])
    result = opparity.locate(Tapered([12, 16, 12]), torch.randn(3, 8), target=FAULTY)
    fused = [("tanh + Tensor.mul", f"blocks.{n}.gate", "forward") for n in (0, 2)]
    assert named(result) == [fused[0], ("nn.functional.layer_norm", "blocks.1.norm", "forward"), fused[1]]
    assert "class Parameters" not in result.findings[0].repro.read_text()


@pytest.mark.slow
def test_a_half_precision_model_too_deep_to_judge_whole(plant):
    class Noisy(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.act = nn.LayerNorm(12), nn.GELU()

        def forward(self, x):
            return (self.act(self.norm(x * 0.05)) * 300).sin()

    plant(epsilon=[12])
    result = opparity.locate(Noisy().bfloat16(), torch.randn(3, 12).bfloat16(), target=FAULTY)
    assert named(result) == [("nn.functional.layer_norm", "norm", "forward")]
    assert "no verdict" in result.notes[0]


def test_a_whole_that_fails_when_no_part_does(plant, monkeypatch):
    def in_a_gate(node):
        return node.target is torch.tanh and "Gate" in str(node.meta.get("nn_module_stack"))

    monkeypatch.setitem(faulty_backend.FAULTS, "elusive", (in_a_gate, torch.sigmoid))
    plant(elusive=[8])
    (finding,) = opparity.locate(nn.Sequential(Gate()), torch.randn(8), target=FAULTY).findings
    assert (finding.op, finding.module) == ("Sequential", "")
    assert "no operator or subgraph" in finding.trigger


Output = collections.namedtuple("Output", "hidden extras")


class Awkward(nn.Module):
    """Data-dependent control flow, keyword inputs, tied weights, writes in place and several results."""

    def __init__(self):
        super().__init__()
        self.embed, self.head, self.act = nn.Embedding(7, 12), nn.Linear(12, 7, bias=False), nn.GELU()
        self.head.weight = self.embed.weight

    def forward(self, *, ids, scale):
        hidden = self.embed(ids) * scale
        hidden[0, :2] = 0.5
        hidden[1].add_(1)
        if hidden.abs().sum() > 0:
            hidden = self.act(F.relu(hidden, inplace=True))
        best = self.head(hidden).T.max(0)
        return Output(hidden, {"best": best.values + torch.arange(3, device=ids.device), "where": best.indices})


@pytest.mark.slow
@pytest.mark.parametrize(("lengths", "expected"), [([], []), ([12], [("nn.functional.gelu", "act", "forward")])])
def test_a_model_that_cannot_be_traced(plant, lengths, expected):
    plant(gelu=lengths)
    model = Awkward()
    before, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    result = opparity.locate(model, kwargs={"ids": torch.tensor([1, 4, 2]), "scale": 2.0}, target=FAULTY)
    assert (named(result), result.ok) == (expected, not expected), result
    assert "no verdict" in result.notes[0]
    assert torch.equal(before["embed.weight"], model.embed.weight) and torch.equal(state, torch.get_rng_state())


def test_a_replay_gives_each_operator_what_the_model_gave_it():
    model, seen = Awkward(), []
    ids = torch.tensor([1, 4, 2])
    subject = subjects.for_inputs(model, (), {"ids": ids, "scale": 2.0}, None, 0)
    trace = trace_of(subject, subject.function, subject.case).trace
    model.head.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    model(ids=ids, scale=2.0)
    (head,) = [operation for operation in trace.operations if operation.place.module == "head"]
    ((_, operands),) = trace.replay([head])
    assert [torch.equal(a, b) for a, b in zip(operands.values(), (seen[0], model.embed.weight), strict=True)] == [
        True
    ] * 2


def test_only_live_activations_are_kept(monkeypatch):
    def alive():
        return sum(type(item) is torch.Tensor and item.shape == (37, 3) for item in gc.get_objects())

    subject = subjects.for_inputs(nn.Sequential(*(nn.Tanh() for _ in range(40))), (torch.randn(37, 3),), {}, None, 0)
    trace = trace_of(subject, subject.function, subject.case).trace
    assert [alive() for _ in trace.replay(trace.operations[-1:])] <= [3]
    monkeypatch.setattr(parts, "_BYTES_AT_ONCE", 37 * 3 * 4 * 8)
    assert [len(chunk) for chunk in parts._chunks(trace, [trace.operations])] == [8] * 5


def test_tracing_lets_go_of_its_copy_of_the_weights_without_a_collection():
    def alive():
        return sum(type(item) is nn.Parameter and item.shape == (41, 3) for item in gc.get_objects())

    subject = subjects.for_inputs(nn.Sequential(nn.Linear(3, 41), nn.Tanh()), (torch.randn(2, 3),), {}, None, 0)
    case = whole_call(subject, backward=False)
    gc.disable()
    try:
        before = alive()
        assert len(trace_of(subject, subject.function, case).trace.operations) == 2
        assert alive() == before
    finally:
        gc.enable()


def test_a_replay_keeps_the_products_that_nothing_writes_to(monkeypatch):
    model = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3), nn.ReLU(inplace=True), nn.Tanh())
    subject = subjects.for_inputs(model, (torch.randn(37, 3),), {}, None, 0)
    trace, ran = trace_of(subject, subject.function, subject.case).trace, []

    def operands():
        return [[each.clone() for each in given.values()] for _, given in trace.replay(trace.operations)]

    first, run = operands(), Operation.run
    monkeypatch.setattr(Operation, "run", lambda self, live: ran.append(self.short_name) or run(self, live))
    torch.testing.assert_close(operands(), first, rtol=0, atol=0)
    assert ran == ["tanh", "linear", "relu", "tanh"]


def test_where_non_finite_values_first_appear(plant):
    def subject(x):
        masked = x.masked_fill(x > 9, float("-inf")).exp()
        return (masked - masked).sqrt(), x.log()

    result = opparity.locate(subject, torch.tensor([-1.0, 10.0]), backward=True)
    line = inspect.getsourcelines(subject)[1] + 2
    assert f"forward pass, a NaN first appears at Tensor.log in the model itself ({__file__}:{line})" in str(result)
    assert "backward pass, an infinity first appears at Tensor.sqrt" in str(result)
    assert "masked_fill" not in str(result)
    plant(nan=[12])
    result = opparity.locate(Tapered([12]), torch.randn(3, 8), target=FAULTY)
    assert "on the target, non-finite values first appear at nn.functional.gelu in blocks.0.act" in str(result)


@pytest.mark.parametrize(("large", "sidecar"), [(0.0, False), (50.0, True)])
def test_real_tensors_are_kept_only_when_random_ones_hide_the_fault(plant, monkeypatch, large, sidecar):
    wrong = (lambda node: node.target is torch.sin, lambda x: x.sin() + (x.abs() > large))
    monkeypatch.setitem(faulty_backend.FAULTS, "large", wrong)
    plant(large=[400])
    (finding,) = opparity.locate(lambda x: torch.sin(x), torch.randn(400) * 100, target=FAULTY).findings
    assert finding.repro.with_suffix(".bin").exists() == sidecar


@pytest.mark.slow
def test_a_function_that_calls_a_model_under_autocast(plant):
    plant(nan=[12])
    model = Tapered([12])

    def subject(x):
        with torch.autocast("cpu", torch.float16):
            return model(x)

    result = opparity.locate(subject, torch.randn(30, 8), target=FAULTY)
    assert named(result) == [("nn.functional.gelu", "blocks.0.act", "forward")]
    assert result.cases == 10


def test_wrong_use():
    with pytest.raises(opparity.UsageError, match="does not run in eager"):
        opparity.locate(nn.Linear(3, 3), torch.randn(4))
    with pytest.raises(opparity.UsageError, match="no backward pass"):
        opparity.locate(torch.neg, torch.tensor([1]), backward=True)
    with opparity.harvest() as calls, pytest.raises(opparity.UsageError, match="after the `with` block"):
        calls.check()


@pytest.mark.slow
def test_a_training_loop_is_harvested(plant):
    plant(backward=[12])
    model = Tapered([12, 12])
    optimizer, counts = torch.optim.Adam(model.parameters()), []
    with opparity.harvest() as calls:
        for _ in range(8):
            optimizer.zero_grad()
            model(torch.randn(8, 3).T).square().mean().backward()
            optimizer.step()
            counts.append(len(calls))
    assert counts[3] == counts[-1]
    result = calls.check(target=FAULTY)
    assert named(result) == [("sigmoid", None, None)]
    assert result.counts["pass"] > 2 * len(calls)


def test_harvested_calls_get_a_check_that_runs_only_when_named(monkeypatch):
    # Only the command line names checks for a workload.
    named_checks = settings_from({"target": "export"}, checks=["gradient"], cases=1)
    monkeypatch.setattr("opparity._api.settings_from", lambda _: named_checks)
    x = torch.randn(3, requires_grad=True)
    with opparity.harvest() as calls:
        x.sin()
    result = calls.check()
    assert result.ok, result
    assert result.counts["pass"] == 1


MODEL = f"""
import sys
sys.path.insert(0, {str(DEVICES)!r})
import torch, toy_device

toy_device.KERNELS["softplus"] = lambda op, x, *rest, **out: op(x + 0.1, *rest, **out)
fn = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Softplus(), torch.nn.Linear(4, 2))

def make_inputs():
    return (torch.randn(2, 4),)
"""


@pytest.mark.slow
def test_the_command_line_on_a_device(command, tmp_path):
    (tmp_path / "model.py").write_text(MODEL)
    done = command("locate", "model.py", "--device", "toy", "--import", "model.py", "--backward", "--json")
    (finding,) = json.loads(done.stdout)["findings"]
    assert (finding["op"], finding["module"], finding["direction"]) == ("nn.functional.softplus", "1", "forward")
    assert (done.returncode, finding["repro_confirmed"]) == (1, True)


SCRIPT = """
import sys, torch
if __name__ == "__main__":
    print("training", sys.argv)
    for _ in range(3):
        torch.ones(5, 3).T.cumsum(1)
    sys.exit(0)
"""


@pytest.mark.slow
def test_the_calls_of_a_script_on_the_command_line(command, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    done = command("check", "--from", "train.py", "--json")
    report = json.loads(done.stdout)
    assert (done.returncode, report["signatures"]) == (0, 3)
    assert "takes no operator" in command("check", "add", "--from", "train.py").stderr
