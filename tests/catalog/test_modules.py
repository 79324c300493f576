import pytest
import torch
from torch import nn

import opparity


class MyLinear(nn.Module):
    def __init__(self, in_features, out_features, bias=True):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(out_features, in_features))
        self.bias = nn.Parameter(torch.randn(out_features)) if bias else None

    def forward(self, x):
        y = x @ self.weight.T
        return y if self.bias is None else y + self.bias


class BiasNeverLearns(MyLinear):
    def forward(self, x):
        y = x @ self.weight.T
        return y if self.bias is None else y + self.bias.detach() + 0 * self.bias


class OtherNames(nn.Module):
    def __init__(self, in_features, out_features, bias=True):
        super().__init__()
        self.inner = nn.Linear(in_features, out_features, bias)

    def forward(self, x):
        return self.inner(x)


class UpdatesInEvaluation(nn.BatchNorm1d):
    def forward(self, x):
        y = super().forward(x)
        if self.track_running_stats and not self.training:
            self.num_batches_tracked += 1
        return y


class MyAdamW(torch.optim.Optimizer):
    corrects_bias = True

    def __init__(self, params, lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.01):
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        first, second = group["betas"]
        for p in (p for p in group["params"] if p.grad is not None):
            state = self.state[p]
            step = state["step"] = state.get("step", 0) + 1
            state["m"] = first * state.get("m", 0) + (1 - first) * p.grad
            state["v"] = second * state.get("v", 0) + (1 - second) * p.grad**2
            exponent = step if self.corrects_bias else 1
            update = state["m"] / (1 - first**exponent) / ((state["v"] / (1 - second**exponent)).sqrt() + group["eps"])
            p.mul_(1 - group["lr"] * group["weight_decay"]).sub_(group["lr"] * update)


class StepNeverAdvances(MyAdamW):
    corrects_bias = False


def run(op, impl, cases=24):
    return opparity.check_op(op, impl, dtypes=["float32"], cases=cases, checks=["forward", "gradient", "mutation"])


def test_a_right_module_passes():
    result = run(nn.Linear, MyLinear)
    assert result.ok, result


def test_a_right_optimiser_passes():
    result = opparity.check_op(torch.optim.AdamW, MyAdamW, dtypes=["float32"], cases=24, checks=["forward"])
    assert result.ok, result


@pytest.mark.slow
@pytest.mark.parametrize(
    ("op", "impl", "check", "words"),
    [
        (nn.Linear, BiasNeverLearns, "gradient", "self.bias"),
        (nn.BatchNorm1d, UpdatesInEvaluation, "mutation", "num_batches_tracked"),
        (torch.optim.AdamW, StepNeverAdvances, "forward", "result[0]"),
    ],
)
def test_a_fault_is_caught_and_its_repro_fails(op, impl, check, words):
    result = run(op, impl)
    assert result.findings
    for finding in result.findings:
        assert (finding.check, words in finding.message, finding.repro_confirmed) == (check, True, True), result


def test_a_module_with_other_parameters_is_unsupported():
    result = run(nn.Linear, OtherNames, cases=4)
    assert result.status == "unsupported"
    assert "inner.weight" in str(result)


@pytest.mark.parametrize("name", ["nn.LSTM", "nn.WeightNormLinear", "nn.MultiheadAttention", "nn.CrossEntropyLoss"])
def test_pytorch_passes_and_the_random_state_is_left_alone(name):
    before = torch.get_rng_state()
    result = opparity.check_op(name, dtypes=["float32"], cases=4)
    assert result.ok, result
    assert torch.equal(torch.get_rng_state(), before)
