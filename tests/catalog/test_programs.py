"""Random programs: that they are valid and defined, and how their findings are shrunk, named and grouped."""

import functools
from dataclasses import replace

import pytest
import torch

import opparity
from opparity._cases.case import Step, Var
from opparity._cases.generate import Generator, Key, Space
from opparity._catalog import aliasing, lookup
from opparity._catalog.op import REGISTRY
from opparity._catalog.tracing import T, Trace, declare_composite
from opparity._checks import subject
from opparity._checks.reference import run_reference
from opparity._core.errors import UsageError
from opparity._core.settings import Settings
from opparity._explain import programs
from opparity._pipeline import findings
from opparity._pipeline.pipeline import Pipeline
from opparity._pipeline.sources import Source
from opparity._pipeline.suites import Live
from opparity._targets import registry
from opparity._targets.base import Script, Target

ENTRIES = [entry.name for entry in lookup.select("@programs")]


@functools.cache
def drawn(name, count=60):
    entry = lookup.find(name)
    generator = Generator(name, entry.generate, Space(tuple(entry.dtypes)), seed=0)
    return [generator.case(Key(number, 0)) for number in range(count)]


@pytest.mark.parametrize("name", ENTRIES)
def test_programs_are_valid_and_defined_in_every_layout(name):
    lengths = set()
    for case in drawn(name):
        ran = run_reference(subject.for_op(lookup.find(name)), case, "cpu").case
        assert programs._values(ran, "cpu") is not None
        lengths.add(len(case.program.steps))
    assert lengths <= set(range(2, 13))
    assert len(lengths) >= 9


@pytest.mark.parametrize("name", ENTRIES)
def test_a_program_follows_from_its_seed(name):
    assert drawn(name, 5) == drawn(name)[:5]


def test_an_input_that_changes_was_marked_as_written():
    changed = 0
    for case in drawn("programs.mutating"):
        reference = run_reference(subject.for_op(lookup.find(case.op)), case, "cpu")
        for name, tensor in reference.eager.inputs.tensors.items():
            if not torch.equal(tensor, reference.values[name]):
                changed += 1
                assert case.tensors[name].domain.written
    assert changed > 30


def test_an_overlap_that_pytorch_misses_is_refused():
    x, copy = torch.arange(12.0).view(3, 4), Step("Tensor.copy_")
    with pytest.raises(aliasing.Undefined):
        aliasing.run_step(copy, (x[:, 1:], x[:, :-1]), {})
    aliasing.run_step(copy, (x[:, ::2], x[:, 1::2]), {})
    assert x[0].tolist() == [1, 1, 3, 3]


class Faulty(torch.overrides.TorchFunctionMode):
    """`sin` is off by one, as is `cos` of a parameter; `neg` ignores the result of `abs`; a view is not cloned."""

    def __init__(self):
        super().__init__()
        self.absolute = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.neg and any(args[0] is seen for seen in self.absolute):
            return args[0].clone()
        if func is torch.clone and args[0]._is_view():
            return args[0]
        if func is torch.Tensor.copy_:
            for number in range(len(args[0])):
                args[0][number] = args[1][number].tolist()[0]
            return args[0]
        result = func(*args, **(kwargs or {}))
        self.absolute += [result] * (func is torch.abs)
        of_parameter = func is torch.cos and isinstance(args[0], torch.nn.Parameter)
        return result + 1 if func is torch.sin or of_parameter else result


class FaultyTarget(Target):
    batch_size = 2
    fuses = False
    draws = 1

    def prepare(self, batch):
        def run(*tensors):
            with Faulty():
                return batch(*tensors)

        return run

    def script(self, case):
        return Script("run = fn")


@pytest.fixture
def run(monkeypatch, tmp_path):
    """Declares each function as an entry, and checks them all in one run on the faulty target."""
    monkeypatch.setattr(registry, "create", lambda name, options, device: FaultyTarget("", options, device))
    monkeypatch.setattr(findings, "confirm", lambda *_: None)
    names = []

    def declare(function, weights):
        name = f"trial.{len(names)}"

        def generate(d):
            g = Trace(d, name)
            return g.returning(function(g.input((6, 1)), g.input((6, 1))))

        declare_composite(name, generate, (torch.float32,), weights)
        names.append(name)

    def check(*functions, weights=False):
        for function in functions:
            declare(function, weights)
        pipeline = Pipeline(Settings(cases=4), repros=findings.ReproFolder(tmp_path))
        return pipeline.run([Live(Source(name)) for name in names])

    yield check
    for name in names:
        del REGISTRY[name]


def test_only_the_operators_at_fault_are_left(run):
    (finding,) = run(lambda x, y: T.sum(T.neg(T.abs(T.cat([x * y, T.tanh(y)]))) + 2, dim=1)).findings
    assert finding.call == "t1 = abs(x); t2 = neg(t1); return t2 with x: float32[1]"
    assert "abs and neg are in one graph" in finding.trigger
    assert "subject" not in finding.repro.read_text()


def test_one_fault_in_two_entries_is_one_finding_and_two_faults_are_two(run):
    result = run(lambda x, y: T.neg(T.abs(x + y)), lambda x, y: T.neg(T.abs(x)) * y, lambda x, y: T.sin(x - y) + 1)
    assert [(finding.op, finding.cases) for finding in result.findings] == [("trial.0", 8), ("sin", 4)]


def test_a_single_operator_gets_the_finding_that_it_has_by_itself(run):
    (finding,) = run(lambda x, y: T.flip(T.sin(x * y), (0,)) + y, lambda x, y: T.sin(x) * 2).findings
    assert (finding.op, finding.cases, finding.call) == ("sin", 8, "sin(x) with x: float32[1]")
    assert finding.id in [own.id for own in opparity.check_op("sin", dtypes=["float32"], cases=4).findings]


def test_shrinking_keeps_the_clone_that_makes_a_write_defined(run):
    def shift(x, y):
        total = x + y
        total[1:].copy_(T.clone(total[:-1]))
        return total * 2

    (finding,) = run(shift).findings
    assert "getitem, getitem, clone and copy_ are in one graph" in finding.trigger


def test_a_weight_stays_a_parameter_if_the_fault_needs_that(run):
    def weighted(x, y):
        return T.cos(x.trace.weight("angle", (3,))) * x + x.trace.weight("offset", (3,))

    (finding,) = run(weighted, weights=True).findings
    script, names = finding.repro.read_text(), {}
    exec(script, names)
    assert list(names["module_state"]) == ["table.angle"]
    assert names["result"].shape == (3,)
    assert "opparity" not in script


def test_dropping_a_step_drops_what_only_it_needed():
    case = drawn("programs.mixed")[0]
    steps = (Step("neg", (Var(1),)), Step("add", (Var(0), Var(2))), Step("abs", (Var(3),)))
    case = replace(case, args=case.args[:1] * 2, program=replace(case.program, steps=steps, returns=(Var(4),)))
    shorter = programs.without_step(1)(case)
    assert len(shorter.args) == 1
    assert (shorter.program.steps, shorter.program.returns) == ((Step("abs", (Var(0),)),), (Var(1),))


@pytest.mark.parametrize("given", [{"impl": torch.relu}, {"reference": torch.relu}])
def test_no_function_stands_in_for_a_program(given):
    with pytest.raises(UsageError, match="generates programs"):
        opparity.check_op("programs.mixed", **given)
