"""How often `locate` names the right module.

python benchmarks/locate_accuracy.py planted     faults planted through a compile backend
python benchmarks/locate_accuracy.py real NAME   a real fault of PyTorch 2.13, buried in a 30-layer network
"""

import random
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import opparity

WIDTHS = (12, 16, 20, 24, 28, 32)


def planted():
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "helpers" / "devices"))
    import faulty_backend

    # Only this process knows what is planted, so a repro could not fail by itself.
    from opparity._pipeline import findings

    findings.confirm = lambda *_: "it was not run"
    kinds, chance = ("gelu", "epsilon", "backward", "fusion"), random.Random(0)
    placements = [{kind: block} for kind in kinds for block in chance.sample(range(len(WIDTHS)), 4)]
    pairs = (("gelu", "epsilon"), ("gelu", "backward"), ("epsilon", "fusion"), ("backward", "fusion"))
    placements += [{kind: chance.randrange(len(WIDTHS)) for kind in pair} for pair in pairs]
    right = 0
    for seed, placement in enumerate(placements):
        torch.manual_seed(seed)
        faulty_backend.PLANTED.clear()
        faulty_backend.PLANTED.update({kind: [WIDTHS[block]] for kind, block in placement.items()})
        model, x = faulty_backend.Tapered(WIDTHS), torch.randn(4, 8)
        result = opparity.locate(model, x, target="compile:faulty", backward="backward" in placement)
        expected = [
            (f"blocks.{block}.{faulty_backend.HOMES[kind]}", "backward" if kind == "backward" else "forward")
            for kind, block in placement.items()
        ]
        named = [(finding.module, finding.direction) for finding in result.findings]
        right += sorted(named) == sorted(expected)
        print("right" if sorted(named) == sorted(expected) else "WRONG", placement, named, flush=True)
    print(f"{right} of {len(placements)} placements named exactly")


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(4, 4, 3, padding=1)

    def forward(self, x):
        return x + torch.tanh(self.conv(x))


class DivisorOverride(nn.Module):
    def forward(self, x):
        return F.avg_pool2d(x, 2, divisor_override=3)


class ClampThenRelu(nn.Module):
    def forward(self, x):
        return x + torch.relu(torch.clamp(x, -3.0, -1.0))


class CeilPool(nn.Module):
    def forward(self, x):
        return F.avg_pool2d(x, 3, stride=2, ceil_mode=True)


REAL = {
    "divisor_override": (DivisorOverride, {"target": "onnxruntime"}),
    "clamp_then_relu": (ClampThenRelu, {"target": "onnxruntime"}),
    "ceil_grad": (CeilPool, {"target": "inductor", "backward": True}),
}


def real(name):
    culprit, settings = REAL[name]
    torch.manual_seed(0)
    model = nn.Sequential(*(culprit() if number == 17 else Layer() for number in range(30))).eval()
    result = opparity.locate(model, torch.randn(1, 4, 6, 8), **settings)
    print(result)
    print("right" if [finding.module for finding in result.findings] == ["17"] else "WRONG")


if __name__ == "__main__":
    {"planted": planted, "real": real}[sys.argv[1]](*sys.argv[2:])
