import collections
import dataclasses
import enum
import functools
import linecache
import sys
import threading
from typing import NamedTuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from opparity._repro import literals
from opparity._repro.capture import Capture, load_symbol_source
from opparity._repro.sources import NotCapturable

X = torch.linspace(-2, 2, 12).reshape(3, 4)
Pair = collections.namedtuple("Pair", "low high", defaults=[1])
CUSTOM_OP = """
import torch

@torch.library.custom_op("capture_{0}::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return x * 2

@twice.register_fake
def _(x):
    return torch.empty_like(x)

twice.register_autograd(lambda ctx, grad: grad * 2)
"""


@pytest.fixture
def rebuild(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(value, reserved=()):
        sidecar = literals.Sidecar(tmp_path / "data.bin")
        capture = Capture(sidecar, reserved)
        expression = capture.expression(value)
        sidecar.write()
        clobber = [f"{name} = None" for name in reserved]
        blocks = [*capture.imports, sidecar.prelude, *capture.definitions, *clobber, f"result = {expression}"]
        run.script = "\n".join(filter(None, blocks))
        assert "opparity" not in run.script.replace(str(tmp_path), "")
        namespace = {"torch": torch, "__name__": "__main__", "__file__": str(tmp_path / "repro.py")}
        exec(run.script, namespace)
        return namespace["result"]

    return run


def swish(x: torch.Tensor, beta: float = 1e-1) -> torch.Tensor:
    # As written.
    return x * F.sigmoid(beta * x)


def doubled(fn):
    @functools.wraps(fn)
    def wrapper(*args):
        return 2 * fn(*args)

    return wrapper


@doubled
def countdown(x, n=2):
    return countdown(x, n - 1) if n else x


def scaler(scale):
    def apply(x):
        return sum(x * scale for x in [x]) + (lambda scale: scale)(1)

    return apply


class Mode(enum.Enum):
    FAST = 1
    EXACT = 2


class Bounds(NamedTuple):
    low: float
    high: float = 1.0


@dataclasses.dataclass(frozen=True)
class Config:
    mode: Mode = Mode.FAST
    sizes: list[int] = dataclasses.field(default_factory=list)

    def scale(self, x):
        return x * self.mode.value


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * x


class Net(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(width, width), nn.Linear(width, width, bias=False)])
        self.layers[1].weight = self.layers[0].weight
        self.register_buffer("shift", torch.randn(width), persistent=False)
        self.config, self.step, self.act = Config(Mode.EXACT), self.run, lambda x: x + self.shift

    def run(self, x):
        return self.layers[1](self.layers[0](x))

    def forward(self, x):
        return self.config.scale(self.act(self.step(x)))


def local_class(factor):
    base = nn.Module

    class Local(base):
        gain = factor

        def forward(self, x, extra=factor):
            return x * self.gain * factor + extra

    return Local()


def local_decorated():
    @torch.no_grad()
    def shifted(x):
        return x + len("""a
        b""")

    return shifted


def test_a_plain_function_comes_out_as_written(rebuild):
    rebuild(swish)
    assert rebuild.script == (
        "import torch.nn.functional as F\n"
        "def swish(x: torch.Tensor, beta: float = 1e-1) -> torch.Tensor:\n"
        "    # As written.\n"
        "    return x * F.sigmoid(beta * x)\n"
        "result = swish"
    )


@pytest.mark.parametrize(
    "path",
    [
        "Tensor",
        "add",
        "nn.functional.gelu",
        "Tensor.add_",
        "special.erf",
        "ops.aten.add.Tensor",
        "nn.Linear",
        "optim.Adam",
    ],
)
def test_torch_callables_go_by_their_public_path(path, rebuild):
    rebuild(functools.reduce(getattr, path.split("."), torch))
    assert rebuild.script == f"result = torch.{path}"


@pytest.mark.parametrize(
    "subject",
    [
        *(lambda x: x + 1, lambda x: x + 2, (lambda y: lambda x: x + y)(3), lambda x: 4),
        *[lambda x, k=k: x * k for k in (2, X.T.contiguous().T)],
        lambda x, a=scaler(2), b=scaler(X[:1].expand(3, 4)): a(x) + b(x),  # noqa: B008
        lambda x: x.clamp(*Pair(0)).clamp(*Bounds(0.5)) + np.float32(2),
        lambda x, aten=torch.ops.aten: aten.add.Tensor(torch.ops.aten.relu(x), x),
        countdown,
        functools.partial(swish, beta=np.float64(2)),
        Config(Mode.EXACT).scale,
        Square.apply,
        local_class(3),
        local_decorated(),
        Net(4),
        nn.Sequential(nn.Linear(4, 80), nn.BatchNorm1d(80), nn.GELU("tanh"), nn.Dropout()).eval(),
        nn.LSTM(4, 2, num_layers=2),
        nn.TransformerEncoderLayer(4, 2, 8).eval(),
    ],
)
def test_rebuilt_callables_behave_alike(subject, rebuild):
    torch.testing.assert_close(rebuild(subject, reserved=["F", "swish", "x"])(X), subject(X), rtol=0, atol=0)


def test_values_keep_their_types(rebuild):
    values = [Pair(0), Bounds(2.0), Mode.FAST, Config(sizes=[1]), collections.OrderedDict(a=np.arange(3)), np.exp]
    assert repr(rebuild(values)) == repr(values)


def test_closures_keep_state_and_layout(rebuild):
    calls, weight = 0, torch.randn(4, 3).T.requires_grad_()

    def count(config: Config | None = None):
        nonlocal calls
        calls += 1
        assert calls > 0
        return calls, weight

    copy = rebuild(count)
    assert [copy()[0], copy()[0]] == [1, 2]
    assert (copy()[1].stride(), copy()[1].requires_grad) == ((1, 3), True)
    assert "class Config" not in rebuild.script


def test_modules_keep_ties_modes_and_hooks(rebuild):
    net = Net(4).eval()
    net.layers[0].train().register_forward_hook(lambda module, args, out: out + 1)
    state = torch.get_rng_state()
    Capture(literals.Sidecar(None)).expression(net)
    assert torch.equal(state, torch.get_rng_state())
    copy = rebuild(net)
    assert "torch.nn.Linear(4, 4, bias=False)" in rebuild.script
    assert copy.layers[0].weight is copy.layers[1].weight
    assert [m.training for m in copy.modules()] == [m.training for m in net.modules()]
    assert list(copy.state_dict()) == list(net.state_dict())
    assert torch.equal(copy(X), net(X))


def test_own_functions_are_inlined(rebuild):
    assert rebuild(lambda value: literals.literal(value))([1.5, ()]) == "[1.5, ()]"


def test_a_notebook_custom_op_is_inlined_with_its_registrations(rebuild, monkeypatch):
    cell, namespace = CUSTOM_OP.format("cell"), {"__name__": "__main__"}
    monkeypatch.setitem(linecache.cache, "<cell 1>", (len(cell), None, cell.splitlines(True), "<cell 1>"))
    exec(compile(cell, "<cell 1>", "exec"), namespace)
    assert torch.equal(rebuild(namespace["twice"])(X), X * 2)
    assert "register_fake" in rebuild.script
    assert "register_autograd" in rebuild.script


def test_a_custom_op_is_loaded_from_its_file(rebuild, tmp_path):
    path, namespace = tmp_path / "it's ü.py", {}
    (tmp_path / "capture_sibling.py").write_text("")
    path.write_text(f"import capture_sibling\nassert __name__ != '__main__'\n{CUSTOM_OP.format('file')}")
    exec(load_symbol_source(path, "twice"), namespace)
    assert torch.equal(rebuild(torch.ops.capture_file.twice)(X), X * 2)
    assert path.name in rebuild.script


def test_a_failure_names_the_object_and_leaves_nothing(tmp_path):
    capture, lock = Capture(literals.Sidecar(tmp_path / "data.bin")), threading.Lock()
    with pytest.raises(NotCapturable, match="lock"):
        capture.expression(lambda x: (swish(x), lock))
    assert capture.imports == capture.definitions == []
