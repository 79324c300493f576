"""torch.compile as a target: batching, proof that it ran, and real Inductor faults."""

import json
import re

import pytest
import torch
from torch._dynamo import register_backend

import opparity

pytestmark = pytest.mark.slow

GRAPHS = []


def calls(graph, function):
    return [node for node in graph.graph.nodes if node.target in (function, function.__name__)]


@register_backend
def counting(graph, inputs):
    GRAPHS.append(graph)
    return graph.forward


@register_backend
def chokes_on_half(graph, inputs):
    if any(tensor.dtype == torch.float16 for tensor in inputs):
        raise KeyError("half")
    return graph.forward


@register_backend
def confuses_neighbours(graph, inputs):
    for node in calls(graph, torch.sin)[1:]:
        node.target = torch.cos if node.op == "call_function" else "cos"
    graph.recompile()
    return graph.forward


def test_many_signatures_share_a_graph_and_many_values_a_signature():
    GRAPHS.clear()
    result = opparity.check_op("sin", target="compile:counting", checks=["forward"], cases=19 * 32)
    assert result.ok, result
    assert result.signatures > 25
    assert len(GRAPHS) == 2


def test_a_batch_that_does_not_build_is_split(unconfirmed):
    result = opparity.check_op("sin", target="compile:chokes_on_half", checks=["forward"], cases=19 * 8)
    (finding,) = result.findings
    assert (finding.trigger, "KeyError" in finding.message) == ("only when: float16", True)
    assert result.counts["pass"] > result.counts["fail"]


def test_a_failure_that_needs_company_is_reported_as_a_program(unconfirmed):
    result = opparity.check_op(
        "sin", target="compile:confuses_neighbours", checks=["forward"], dtypes=["float32"], cases=16
    )
    (finding,) = result.findings
    assert finding.call.count("sin(") == 2
    assert "one graph with other calls" in finding.trigger


def branches(x):
    return x.sin() if x.sum() > 0 else x.cos()


@pytest.mark.parametrize("subject", [branches, torch.compiler.disable(torch.sin), lambda x: x])
def test_falling_back_to_eager_is_not_a_pass(subject):
    assert opparity.check(subject, torch.ones(3), target="compile:counting", checks=["forward"]).status == "unsupported"


def test_a_disabled_compiler_is_not_a_pass():
    with torch.compiler.set_stance("force_eager"):
        assert opparity.check(torch.sin, torch.ones(3), target="compile:counting").status == "unsupported"


def test_graph_breaks_can_be_allowed():
    assert opparity.check(branches, torch.ones(3), target="compile:counting", target_options={"fullgraph": False}).ok


def test_a_module_with_buffers_and_dropout():
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Dropout())
    result = opparity.check(
        model, torch.randn(8, 4), target="compile:aot_eager", checks=["forward", "mutation", "gradient"]
    )
    assert result.ok, result


def test_an_honest_backend_gives_no_false_alarm():
    result = opparity.check_op("F.layer_norm", target="compile:aot_eager_decomp_partition", cases=19 * 12)
    assert result.ok, result
    assert result.counts["pass"] >= 0.9 * result.cases


@pytest.mark.upstream
def test_a_real_inductor_fault_is_found_from_generated_inputs(command):
    done = command(
        "check",
        "acosh",
        "--target",
        "inductor",
        "--dtype",
        "float32",
        "--check",
        "forward",
        "--cases",
        "76",
        "--json",
        "--jobs",
        "1",
    )
    (finding,) = json.loads(done.stdout)["findings"]
    assert (done.returncode, finding["repro_confirmed"]) == (1, True)
    assert re.search(r"\|x\| > 1.\de19", finding["trigger"])
    assert int(re.search(r"float32\[(\d+)\]", finding["call"])[1]) <= 64
