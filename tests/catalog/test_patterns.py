"""The rewrite patterns: that they are valid, hold what a rewrite needs, and raise no false alarm."""

import functools

import pytest
import torch

import opparity
from opparity._cases.generate import Generator, Key, Space
from opparity._catalog import lookup
from opparity._checks import subject
from opparity._checks.reference import run_reference

NAMES = [entry.name for entry in lookup.select("@patterns")]
SCENARIOS = {
    "permutes": {"permute"},
    "conv_batch_norm": {"conv2d", "batch_norm"},
    "conv_bias_max_pool": {"contiguous", "conv2d", "add", "max_pool2d"},
    "bias_dropout": {"add", "dropout"},
    "input_update": {"mul_", "add_"},
    "parameter_dict": {"parameter_dict", "matmul"},
    "transformer_block": {"layer_norm", "linear", "softmax", "matmul"},
    "mixture_of_experts": {"randn_like", "topk", "softmax"},
}


@functools.cache
def drawn(name, count=12):
    entry = lookup.find(name)
    generator = Generator(name, entry.generate, Space(tuple(entry.dtypes)), seed=0)
    return [generator.case(Key(number, 0)) for number in range(count)]


@pytest.mark.parametrize("name", NAMES)
def test_eager_accepts_every_draw(name):
    for case in drawn(name):
        assert len(case.program.steps) >= 2
        assert run_reference(subject.for_op(lookup.find(name)), case, "cpu").eager.of_kind("output")


@pytest.mark.parametrize(("name", "operators"), SCENARIOS.items())
def test_a_scenario_has_its_operators(name, operators):
    programs = [case.program for case in drawn(f"patterns.{name}")]
    assert any(operators <= {step.op.rpartition(".")[2] for step in program.steps} for program in programs)


@pytest.mark.slow
@pytest.mark.parametrize("name", SCENARIOS)
def test_a_scenario_passes_as_a_graph(name):
    result = opparity.check_op(f"patterns.{name}", target="compile:aot_eager", cases=2, dtypes=["float32"])
    assert result.ok, result


def test_weights_are_parameters_so_that_a_runtime_can_fold_them():
    case = drawn("patterns.conv_batch_norm")[0]
    owner = run_reference(subject.for_op(lookup.find(case.op)), case, "cpu").eager.call.owner
    assert isinstance(owner.table, torch.nn.ParameterDict)
    assert {"weight", "mean", "variance"} <= set(owner.table)
    assert list(case.arguments) == ["x"]


def test_clamp_chains_have_bounds_of_every_sign_and_order():
    steps = [step for case in drawn("patterns.clamp_chain", 150) for step in case.program.steps]
    bounds = [(step.kwargs["min"], step.kwargs["max"]) for step in steps if {"min", "max"} <= step.kwargs.keys()]
    kinds = {(low < 0, high < 0, low > high) for low, high in bounds}
    assert kinds >= {(True, True, False), (True, False, False), (False, False, False), (False, True, True)}
