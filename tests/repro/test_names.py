"""Findings speak in the user's own argument names, and different functions get different ids."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import opparity
from opparity._cases.case import Case, Tensor
from opparity._catalog import lookup
from opparity._checks import subject as subjects
from opparity._repro import names


def shown(subject, case=None):
    case = case or subject.case
    return [names.names_for(case, names.parameters_of(subject, case))[key] for key in case.arguments]


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden, scale):
        return hidden * scale


class Layer(nn.Module):
    def forward(self, hidden, state):
        return hidden


ONE = torch.ones(1)


@pytest.mark.parametrize(
    ("function", "reference", "args", "expected"),
    [
        (lambda y, x: y, None, (ONE, ONE + 1), ["y", "x"]),
        (Scaled.apply, None, (ONE, ONE + 1), ["hidden", "scale"]),
        (Layer(), None, (ONE, [ONE + 1, {"keys": ONE + 2}]), ["hidden", "state_0", "state_1_keys"]),
        (lambda *args: args[0], lambda query, key: query, (ONE, ONE + 1), ["query", "key"]),
        (lambda y, *rest: y, None, (ONE, ONE + 1), ["y", "y_"]),
        (functools.partial(lambda factor, hidden: hidden, 2), None, (ONE,), ["hidden"]),
    ],
)
def test_given_tensors_are_named_by_the_signature(function, reference, args, expected):
    assert shown(subjects.for_inputs(function, args, {}, reference, 0)) == expected


@pytest.mark.parametrize(
    ("op", "expected"),
    [("add", ["x", "y"]), ("nn.functional.linear", ["x", "weight"]), ("nn.functional.mse_loss", ["x", "target"])],
)
def test_an_operators_own_names_are_used_where_they_say_something(op, expected):
    case = Case(op, (Tensor((1,), torch.float32),) * 2)
    assert shown(subjects.for_op(lookup.find(op)), case) == expected


def test_quoted_text_and_attributes_are_not_renamed():
    text = "x after the call, result['a x'], result.x, |y| > 2 and x2"
    assert names.renamed(text, {"x": "y", "y": "x"}) == "y after the call, result['a x'], result.x, |x| > 2 and x2"


@pytest.mark.slow
def test_message_call_trigger_and_repro_agree_on_names_that_the_script_uses_too():
    def subject(result, x, max):
        return result * x + (x - x.detach()) * (max.size(0) > 4) * torch.einsum("x y -> y x", max).sum()

    inputs = torch.rand(2), torch.rand(2).requires_grad_(), torch.rand(9, 2)
    run = opparity.check(subject, *inputs, reference=lambda a, b, c: a * b, checks=["gradient"])
    (finding,) = run.findings
    assert finding.message.startswith("the gradient of x at [0]")
    assert finding.call.startswith("subject(result, x, max) with result: float32[1], x: float32[1], max: float32[5, 1]")
    assert "max.shape[0] is 5 or more" in finding.trigger
    assert finding.repro_confirmed and "def fn(result_, x, max_):" in finding.repro.read_text()


@pytest.mark.usefixtures("unconfirmed")
def test_an_exceptions_words_are_left_alone():
    def subject(hidden):
        raise KeyError(f"x is {'y'} here")

    (finding,) = opparity.check(subject, ONE, reference=torch.neg, checks=["forward"]).findings
    assert "x is y here" in finding.message


def scaling(factor):
    def kernel(x):
        return x * factor

    return kernel


@pytest.mark.usefixtures("unconfirmed")
@pytest.mark.slow
def test_functions_of_one_name_get_their_own_ids_wherever_their_lines_are():
    def id_of(function):
        (finding,) = opparity.check(function, torch.rand(3), reference=F.relu, checks=["forward"]).findings
        return finding.id

    different = [lambda x: x * 2, lambda x: x * 3, lambda x: x + 2, scaling(2), scaling(3)]
    different += [functools.partial(torch.mul, other=factor) for factor in (2, 3)]
    ids = [id_of(function) for function in different]
    assert len(set(ids)) == len(ids)
    assert [id_of(lambda x: x * 2), id_of(scaling(3))] == [ids[0], ids[4]]


def test_a_fingerprint_leaves_out_what_changes_from_run_to_run():
    assert names.fingerprint(scaling(torch.rand(3))) == names.fingerprint(scaling(torch.rand(3)))
    assert names.fingerprint(scaling(object())) == names.fingerprint(scaling(object()))
    assert names.fingerprint(nn.Linear(2, 2)) == "Linear"
