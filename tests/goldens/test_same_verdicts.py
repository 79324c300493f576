"""A replay gives the verdicts that `check` gives, where the judge needs its excuses or its statistics."""

import runpy

import pytest
from golden_tools import record, replay

import opparity

pytestmark = pytest.mark.usefixtures("unconfirmed", "unshrunk")
START = """
import torch, torch.nn.functional as F
def randn(*shape): return torch.randn(shape, generator=torch.Generator().manual_seed(0))
"""
OPTIMISER = """
def make_inputs(): return randn(8), randn(9)[1:], torch.tensor(6.0)
def update(weight, gradient, step):
    length = 1999 - 2 * step * 0.999**step / (1 - 0.999**step)
    return weight - gradient * (length - 4) ** 0.5
def reference(weight, gradient, step): return update(weight, gradient, step.item())
def fn(weight, gradient, step): return update(weight, gradient * {factor}, step)
"""
ATTENTION = """
def make_inputs():
    q, k, v = randn(3, 2, 1, 4, 4)
    v[0, 0, 3, 0] = float("nan")
    return q, k, v, torch.ones(4, 4, dtype=torch.bool).tril(-1)
reference = F.scaled_dot_product_attention
def fn(q, k, v, mask):
    weights = (q @ k.mT / 2 * {factor}).masked_fill(~mask, -1e30).softmax(-1) * mask.any(-1, keepdim=True)
    return weights[..., :3] @ v[..., :3, :]
"""
POOL = """
def make_inputs(): return ((randn(2, 2, 8, 8) * 3).round(),)
def reference(x): return F.max_pool2d(x, 2)
def fn(x):
    x = x.detach() + (x - x.detach()) * {factor}
    return reference(x.flip(-1, -2)).flip(-1, -2)
"""
PRODUCT = """
def make_inputs(): return randn(48, 64).bfloat16(), randn(64, 48).bfloat16()
reference = torch.mm
def fn(a, b): return (a.float() @ b.float() * (0.994 + 0.006 * {factor})).bfloat16()
"""
SUBJECTS = {
    "small bias": (PRODUCT, ["forward"], "pass"),
    "optimiser": (OPTIMISER, ["forward"], "inconclusive"),
    "masked attention": (ATTENTION, ["forward"], "pass"),
    "tied pool": (POOL, ["forward", "gradient"], "pass"),
}


def verdict(result):
    shown = [(each.check, each.severity) for each in (*result.findings, *result.differences)]
    return result.status, dict(result.counts), shown


@pytest.mark.parametrize("factor", [1, 2], ids=["right", "planted fault"])
@pytest.mark.parametrize("name", SUBJECTS)
def test_replay_and_check_agree(name, factor, tmp_path):
    text, checks, when_right = SUBJECTS[name]
    file = tmp_path / "subject.py"
    file.write_text(START + text.format(factor=1))
    record(tmp_path / "goldens", file, checks=checks)
    file.write_text(START + text.format(factor=factor))
    defined = runpy.run_path(file)
    checked = opparity.check(defined["fn"], *defined["make_inputs"](), reference=defined["reference"], checks=checks)
    assert checked.status == (when_right if factor == 1 else "fail")
    assert factor == 2 or text is PRODUCT or checked.differences or checked.counts["inconclusive"]
    assert verdict(replay(tmp_path / "goldens", file, checks=checks).result) == verdict(checked)
