"""`opparity.profile` on a running program."""

import inspect
import json

import pytest
import torch
from torch import nn
from torch.profiler import ProfilerActivity, record_function
from torch.utils.checkpoint import checkpoint
from trace_files import launch

import opparity
from opparity._profile.live import devices


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Linear(4, 8), nn.ReLU(inplace=True))
        self.head = nn.Linear(8, 2)

    def forward(self, x):
        hidden = self.stem(x)
        return nn.Tanh()(self.head(hidden)) * 3


def only(p, op, direction="forward"):
    return [row for row in p.rows if (row.op, row.direction) == (f"aten::{op}", direction)]


def test_backward_calls_have_the_module_and_line_of_their_forward_calls():
    model, x = Net(), torch.randn(5, 4)
    with opparity.profile(model) as p:
        model(x).sum().backward()
    first = inspect.getsourcelines(Net.forward)[1]
    places = [("stem.0", f"{__file__}:{first + 1}"), ("head", f"{__file__}:{first + 2}")]
    assert [(row.module, row.source) for row in only(p, "addmm")] == places
    assert [(row.module, row.source) for row in only(p, "mm", "backward")] == [places[1], places[1], places[0]]
    assert {p.rows[row.forward].op for row in only(p, "mm", "backward")} == {"aten::addmm"}
    assert [row.module for row in (*only(p, "tanh"), *only(p, "mul", "backward"))] == ["Net.Tanh", "Net"]
    assert all(row.calls == 1 and row.host_ns > 0 and row.device_ns is None for row in p.rows)


def test_without_a_model_each_root_is_named_by_its_class():
    a, b, x = Net(), Net(), torch.randn(5, 4)
    with opparity.profile() as p:
        a(x), b(x), a(x)
    assert [row.module for row in only(p, "addmm")][1::2] == ["Net.head", "Net#2.head", "Net.head"]


def test_links_survive_writes_in_place_and_calls_that_make_no_node():
    x, w = torch.randn(4, requires_grad=True), torch.randn(4, requires_grad=True)
    with opparity.profile() as p:
        y = x.exp() + 1
        y.argmax()
        y.mul_(w)
        y[:2].sin_()
        y.sum().backward()
    linked = {row.node.name.split("::")[-1]: p.rows[row.forward].op for row in p.rows if row.forward is not None}
    assert (linked["MulBackward0"], linked["CopySlices"]) == ("aten::mul_", "aten::sin_")


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_counts_in_the_backward_pass_under_its_module(reentrant):
    model, x = Net(), torch.randn(5, 4, requires_grad=True)
    with opparity.profile(model) as p:
        checkpoint(model, x, use_reentrant=reentrant).sum().backward()
    assert [row.module for row in only(p, "addmm", "backward")] == ["stem.0", "head"]
    assert [row.module for row in only(p, "mm", "backward")] == ["head", "head", "stem.0", "stem.0"]


def test_inference_mode_shows_the_same_work():
    model, x = nn.Sequential(nn.Conv1d(3, 5, 2), nn.LayerNorm(4), Net()), torch.randn(2, 3, 5)
    work = []
    for mode in (torch.no_grad, torch.inference_mode):
        with mode(), opparity.profile() as p:
            model(x)
        work.append([(row.op, row.flops, row.bytes) for row in p.rows if row.bytes != 0])
    assert work[0] == work[1]


def test_subclasses_see_no_extra_calls_and_lazy_modules_initialise():
    calls = []

    class Counted(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            calls.append(function.__name__)
            return super().__torch_function__(function, types, args, kwargs)

    x = torch.ones(4, 3).as_subclass(Counted)
    with opparity.profile() as p:
        x.sin()
        nn.LazyLinear(2)(torch.ones(4, 3))
    assert calls == ["sin"]
    assert [row.flops for row in (*only(p, "sin"), *only(p, "addmm"))] == [12, 48]


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0].square() * 3


def test_layers_and_custom_functions_nest():
    cube, x = Cube.apply, torch.randn(3, requires_grad=True)
    with opparity.profile() as p:
        with record_function("block"):
            # From 2.14, one that was bound earlier is a C++ method, which nothing can intercept.
            y = cube(x) if torch.__version__ < (2, 14) else Cube.apply(x)
        y.sum().backward()
    (forward,), (backward,) = only(p, "pow"), only(p, "pow", "backward")
    assert (forward.layer, backward.layer, backward.forward) == (("block", "Cube"), ("CubeBackward",), forward.index)
    assert all(row.op.startswith("aten::") for row in p.rows)


def test_compiled_code_still_runs_compiled():
    graphs, x = [], torch.randn(3, requires_grad=True)

    def backend(graph, _):
        graphs.append(graph)
        return lambda *inputs: [2 * result for result in graph(*inputs)]

    compiled = torch.compile(lambda x: x.sin().cos(), backend=backend)
    with opparity.profile() as p:
        y = compiled(x)
    assert len(graphs) == 1
    assert [row.op for row in p.rows if row.flops] == ["aten::sin", "aten::cos", "aten::mul"]
    assert torch.equal(y, 2 * x.sin().cos())


def test_the_table_says_what_is_unknown():
    x = torch.randn(20, 20)
    with opparity.profile() as p:
        torch.linalg.svd(x @ x)
    lines = {line.split()[0]: line.split() for line in p.table().splitlines() if line}
    assert lines["aten::_linalg_svd"][-5:] == ["-"] * 5
    assert "of the host time has a cost model" in p.table()
    assert ">16 k" in p.table(by="module")
    with pytest.raises(opparity.UsageError, match="no device was traced"):
        p.table(by="kernel")
    with pytest.raises(opparity.UsageError, match="Did you mean module"):
        p.table(by="modules")


def test_rows_are_kept_when_the_block_raises():
    x = torch.ones(2, 3)
    with pytest.raises(RuntimeError, match="shapes"), opparity.profile() as p:
        (x + 1) @ x
    assert [(row.op, row.flops) for row in p.rows] == [("aten::add", 6), ("aten::mm", None)]
    x.neg()
    assert len(p.rows) == 2


def test_a_devices_kernels_reach_their_calls(monkeypatch):
    """PyTorch's profiler really runs, and the test adds to its trace the kernel that a GPU would."""
    export = torch.profiler.profile.export_chrome_trace

    def with_kernel(self, path):
        export(self, path)
        with open(path) as file:  # noqa: PTH123
            trace = json.load(file)
        mm = max((event for event in trace["traceEvents"] if event["name"] == "aten::mm"), key=lambda e: e["ts"])
        call, kernel = launch("gemm", mm["ts"], 7, 1)
        trace["traceEvents"] += [call | {"pid": mm["pid"], "tid": mm["tid"], "dur": 0}, kernel]
        with open(path, "w") as file:  # noqa: PTH123
            json.dump(trace, file)

    monkeypatch.setattr(devices, "accelerators", lambda: {ProfilerActivity.CPU})
    monkeypatch.setattr(torch.profiler.profile, "export_chrome_trace", with_kernel)
    x = torch.ones(3, 3)
    with opparity.profile() as p:
        (x + 1) @ x
    assert [(row.op, row.device_ns) for row in p.rows] == [("aten::add", 0), ("aten::mm", 7000)]
