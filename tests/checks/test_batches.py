"""Draws of values share one graph, and each gets a verdict of its own."""

import pytest
import torch

from opparity._cases.case import Case, Tensor
from opparity._cases.generate import Generator, Space
from opparity._cases.values import with_values
from opparity._checks.runner import Runner
from opparity._core.settings import settings_from
from opparity._core.vocabulary import Check
from opparity._pipeline.sources import Source
from opparity._targets.base import Target


class Choosy(Target):
    """Raises on a negative number."""

    batch_size, runs = 4, 0

    def prepare(self, batch):
        def forward(*tensors):
            self.runs += 1
            if any((tensor < 0).any() for tensor in tensors):
                raise RuntimeError("index out of bounds")
            return batch(*tensors)

        return forward


def statuses(target, *values):
    """A list's length is its signature."""
    cases = [Case("neg", (with_values(Tensor((len(v),), torch.float32), torch.tensor(v)),), {}) for v in values]
    outcomes = Runner(target, settings_from({})).evaluate(Source("neg").load(0), cases, frozenset({Check.FORWARD}))
    return [outcome.status for outcome in outcomes]


@pytest.mark.parametrize("others", [[], [[1.0, 1.0]]], ids=["alone", "in company"])
@pytest.mark.parametrize("values", [(-1.0, 2.0, -3.0, 4.0), (1.0, -2.0, 3.0, 4.0)])
def test_an_error_on_one_draw_is_not_blamed_on_the_next(values, others):
    found = statuses(Choosy("", {}, "cpu"), *([value] for value in values), *others)
    assert found == ["fail" if value < 0 else "pass" for value in values] + ["pass"] * len(others)


def test_a_graph_that_keeps_raising_is_not_tried_on_every_draw():
    target = Choosy("", {}, "cpu")
    assert (statuses(target, *([-1.0 - n] for n in range(9))), target.runs) == (["fail"] * 9, 3)


def test_a_draw_whose_values_give_it_other_shapes_is_still_tried():
    values = [*([-1.0 - n, 1] for n in range(4)), [1.0, 1]]
    cases = [Case("unique", (with_values(Tensor((2,), torch.float32), torch.tensor(v)),), {}) for v in values]
    runner = Runner(Choosy("", {}, "cpu"), settings_from({}))
    outcomes = runner.evaluate(Source("unique").load(0), cases, frozenset({Check.FORWARD}))
    assert [outcome.status for outcome in outcomes] == ["fail"] * 4 + ["pass"]


class Breaking(torch.utils._python_dispatch.TorchDispatchMode):
    def __init__(self, broken):
        super().__init__()
        self.broken = broken

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.overloadpacket.__name__ == self.broken:
            raise RuntimeError("the kernel is broken")
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("name", "broken", "expected"),
    [("mode", "gather", "pass"), ("mode", "mode", "fail"), ("optim.SGD", "add_", "fail")],
)
def test_an_error_in_the_calls_that_read_a_result_is_not_blamed_on_the_operator(name, broken, expected):
    class Broken(Target):
        def prepare(self, batch):
            def forward(*tensors):
                with Breaking(broken):
                    return batch(*tensors)

            return forward

    subject = Source(name).load(0)
    case = Generator(name, subject.op.generate, Space((torch.float32,)), seed=0).replay({"size1.-1": 3})
    (outcome,) = Runner(Broken("", {}, "cpu"), settings_from({})).evaluate(subject, [case], frozenset({Check.FORWARD}))
    assert outcome.status == expected
