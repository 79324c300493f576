"""Subjects that the user has compiled already."""

import pytest
import torch
from torch import nn

import opparity
from opparity._checks import compiled

pytestmark = pytest.mark.usefixtures("unconfirmed")
BOTH = {"checks": ["forward", "gradient"]}


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def honest(graph, inputs):
    return graph.forward


def off_by_a_tenth(graph, inputs):
    return lambda *args: [y * 1.1 for y in graph(*args)]


def too_steep(graph, inputs):
    return lambda *args: [y + (y - y.detach()) for y in graph(*args)]


def broken(graph, inputs):
    raise KeyError("no kernel")


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        return self.linear(x).tanh()


def in_place(module, backend):
    module.compile(backend=backend)
    return module


def forward_replaced(module, backend):
    module.forward = torch.compile(module.forward, backend=backend)
    return module


def in_a_lambda(module, backend):
    function = torch.compile(module, backend=backend)
    return lambda x: function(x)


WAYS = {
    "wrapped": lambda module, backend: torch.compile(module, backend=backend),
    "method": lambda module, backend: torch.compile(module.forward, backend=backend),
    "one graph": lambda module, backend: torch.compile(module, backend=backend, fullgraph=True),
    "part": lambda module, backend: nn.Sequential(torch.compile(module.linear, backend=backend)),
    "in place": in_place,
    "forward replaced": forward_replaced,
    "in a lambda": in_a_lambda,
}


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
def test_a_compiled_subject_is_held_to_its_eager_self(way):
    def check(backend):
        return opparity.check(WAYS[way](Gate(), backend), torch.randn(3, 4), **BOTH)

    result = check(honest)
    assert result.counts["pass"] == result.cases > 1, result
    assert not [note for note in result.notes if "itself," in note]
    assert check(off_by_a_tenth).findings[0].check == "forward"


@pytest.mark.slow
def test_the_gradients_of_a_compiled_modules_weights_are_compared():
    module, x = Gate(), torch.ones(3, 4, dtype=torch.float32)
    result = opparity.check(torch.compile(module, backend="aot_eager"), x, reference=module)
    assert result.status == "pass", result
    assert not [note for note in result.notes if "pairs with" in note]
    embedding = nn.Embedding(3, 2)
    (finding,) = opparity.check(torch.compile(embedding, backend=too_steep), torch.arange(3), **BOTH).findings
    assert "the gradient of self._orig_mod.weight" in finding.message
    with pytest.raises(AssertionError):
        exec(finding.repro.read_text(), {"__file__": str(finding.repro), "__name__": "repro"})


@pytest.mark.parametrize(
    "fallback",
    [
        lambda: torch._dynamo.config.patch(suppress_errors=True),
        lambda: torch._dynamo.config.patch(disable=True),
        lambda: torch.compiler.set_stance("force_eager"),
    ],
    ids=["suppressed errors", "disabled", "forced"],
)
def test_falling_back_to_eager_is_no_pass(fallback):
    subject = torch.compile(lambda x: x.sin(), backend=broken)
    with fallback():
        assert opparity.check(subject, torch.ones(3), reference=torch.sin).status == "unsupported"


def test_a_backend_that_raises_is_a_finding():
    result = opparity.check(torch.compile(lambda x: x.sin(), backend=broken), torch.ones(3), checks=["forward"])
    assert "KeyError" in result.findings[0].message


def test_cases_past_the_recompile_limit_are_unsupported(monkeypatch):
    monkeypatch.setattr(compiled, "_RECOMPILATIONS", 1)
    subject = torch.compile(lambda x: x.sin(), backend=honest, dynamic=False)
    with torch._dynamo.config.patch(recompile_limit=1):
        result = opparity.check(subject, torch.ones(3, 4), checks=["forward", "layout"])
    assert result.counts["unsupported"] >= 2 and result.counts["pass"] + result.counts["unsupported"] == result.cases


def test_the_compiled_function_keeps_its_recompilations():
    examples = []
    subject = torch.compile(lambda x: x.sin(), backend=lambda graph, inputs: examples.append(inputs) or graph.forward)
    assert opparity.check(subject, torch.ones(2, 3, 4, 5)).status == "pass"
    assert len(examples) > 4
    examples.clear()
    with torch._dynamo.config.patch(recompile_limit=1):
        subject(torch.ones(7))
    assert [list(map(type, inputs)) for inputs in examples] == [[torch.Tensor]]
