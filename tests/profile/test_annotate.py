"""The ranges as a real NVTX tool receives them."""

import itertools
import json
import os
import shutil
import subprocess
import sys
from typing import NamedTuple

import pytest
import torch
from functional_calls import NAMES
from paths import HELPERS
from trace_files import write_export

import opparity
from opparity._profile import traces

pytest.importorskip("nvtx")
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("annotate")]


class Range(NamedTuple):
    text: str
    start: int
    end: int
    children: list

    def within(self):
        return [inner for child in self.children for inner in (child, *child.within())]

    def payloads(self):
        return [json.loads(inner.text) for inner in self.within() if inner.text.startswith("{")]


@pytest.fixture(scope="module")
def ranges(tmp_path_factory):
    """The outermost ranges of the workload, by their text."""
    if not shutil.which("gcc"):
        pytest.skip("needs gcc")
    folder = tmp_path_factory.mktemp("nvtx")
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", folder / "tool.so", HELPERS / "nvtx_tool/injection.c"], check=True)
    tool = {"NVTX_INJECTION64_PATH": str(folder / "tool.so"), "NVTX_LOG": str(folder / "log")}
    line = [sys.executable, "-m", "opparity", "profile", "--nvtx", HELPERS / "nvtx_tool/workload.py", "--", HELPERS]
    run = subprocess.run(line, env=os.environ | tool, capture_output=True, text=True)
    assert (run.returncode, run.stdout) == (0, ""), run.stderr
    stack = [Range("", 0, 0, [])]
    for time, entry in zip(itertools.count(step=10), (folder / "log").read_text().splitlines()):
        if entry == "-":
            done = stack.pop()
            stack[-1].children.append(done._replace(end=time))
        else:
            stack.append(Range(entry[1:], time, 0, []))
    assert len(stack) == 1, "a range was left open"
    return {child.text: child for child in stack[0].children}


def test_the_payload_describes_the_call_and_backward_points_at_forward(ranges):
    lines = (HELPERS / "nvtx_tool/workload.py").read_text().splitlines()
    source = (
        f"{HELPERS / 'nvtx_tool/workload.py'}:{next(n for n, text in enumerate(lines, 1) if 'forward line' in text)}"
    )
    calls = {call["op"]: call for call in ranges["model"].payloads()}
    assert calls["aten::addmm"]["args"]["mat1"] == {"shape": [4, 3], "strides": [1, 4], "dtype": "float32"}
    forward, backward = calls["aten::leaky_relu"], calls["aten::leaky_relu_backward"]
    assert forward["args"]["negative_slope"] == 0.25
    assert (forward["direction"], backward["direction"], backward["node"]) == (
        "forward",
        "backward",
        "LeakyReluBackward0",
    )
    assert forward["seq"] == backward["seq"] is not None
    assert {(call["module"], call["source"]) for call in (forward, backward)} == {("Sequential.1", source)}
    assert calls["Doubled"]["kind"] == "function"
    assert calls["Doubled"]["seq"] == calls["DoubledBackward"]["seq"]


def test_ranges_stay_balanced_when_an_operator_raises_or_a_layer_is_left_open(ranges):
    (layer,) = ranges["raises"].children
    assert (layer.text, [call["op"] for call in layer.payloads()]) == ("failing", ["aten::mm"])
    assert "left open" in ranges


def test_every_functional_operator_is_annotated_in_both_directions(ranges):
    ran, annotated = set(), set()
    for text, found in ranges.items():
        if (call := tuple(text.split()[:2]))[0] in NAMES:
            calls = found.payloads()
            forward, backward = ({c["seq"] for c in calls if c["direction"] == way} for way in ("forward", "backward"))
            ran.add(call)
            if (forward & backward) - {None} or (call[0] == "one_hot" and forward):
                annotated.add(call)
    assert annotated == ran
    assert {name for name, _ in ran} == set(NAMES)
    assert sum(dtype == "torch.float16" for _, dtype in ran) > 90


def test_an_export_of_these_ranges_reads_back_with_costs_layers_and_links(ranges, tmp_path):
    inside = ranges["model"].within()
    addmm = next(found for found in inside if '"aten::addmm"' in found.text)
    spans = [(1, found.start, found.end, found.text) for found in inside]
    rows = traces.read(write_export(tmp_path / "run.sqlite", spans, [(1, addmm.start + 2, 1, 500, "gemm")]))
    forward, backward = (next(row for row in rows if row.op == op) for op in ("aten::addmm", "aten::mm"))
    assert (forward.flops, forward.bytes, forward.device_ns) == (2 * 4 * 3 * 5, 4 * (5 + 12 + 15 + 20), 500)
    assert (forward.layer, forward.module) == (("outer", "inner"), "Sequential.0")
    assert (backward.direction, backward.forward, backward.layer) == ("backward", forward.index, forward.layer)
    assert [row.layer[-1] for row in rows if row.op == "aten::mul"] == ["Doubled", "DoubledBackward"]


def test_results_are_the_same_and_nothing_stays_patched():
    layer, x = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), torch.randn(2, 5, 8, requires_grad=True)
    classes = (*torch.autograd.Function.__mro__[:2], torch.autograd.function.BackwardCFunction, torch.nn.Module)

    def step():
        torch.manual_seed(0)
        y = layer.train()(x)
        with torch.inference_mode():
            fast = layer.eval()(x)
        return y, fast, *torch.autograd.grad(y.square().sum(), [x, *layer.parameters()]), torch.get_rng_state()

    expected, before = step(), [dict(vars(kind)) for kind in classes]
    with pytest.raises(ZeroDivisionError), opparity.annotate(), opparity.annotate():
        results = step()
        raise ZeroDivisionError
    assert all(map(torch.equal, results, expected))
    assert [dict(vars(kind)) for kind in classes] == before


def test_no_value_is_read_so_no_device_is_waited_for():
    # Meta tensors raise if anything asks for their values.
    with opparity.annotate():
        x = torch.ones(3, device="meta", requires_grad=True)
        (x * torch.ones((), device="meta")).clamp(max=float("inf")).sum().backward()
    assert x.grad.shape == (3,)


def test_a_missing_package_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "nvtx", None)
    with pytest.raises(opparity.UsageError, match=r'install "\.\[nvtx\]"'), opparity.annotate():
        pass
