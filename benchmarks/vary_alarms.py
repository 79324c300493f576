"""What `vary=True` says of subjects that are meant to be right. Every finding is printed, to be read.

    python benchmarks/vary_alarms.py honest|layers|liger [NAME]... [--seed N]

`honest` are the corpus's GPU-style kernels, `layers` are torch.nn's against themselves under compile:aot_eager, and
`liger` needs `pip install liger-kernel` and runs in Triton's interpreter.
"""

import argparse
import os
import sys
import time
from collections import Counter
from pathlib import Path

os.environ.setdefault("TRITON_INTERPRET", "1")
import torch
import torch.nn.functional as F
from torch import nn

import opparity


def honest():
    sys.path.insert(0, str(Path(__file__).parent / "corpus" / "precision"))
    from honest import CASES

    for name, make in CASES:
        case = make()
        checks = None if case["grad"] else ["forward", "layout", "mutation", "repeat"]
        yield name, case["subject"], case["inputs"], {"reference": case["reference"], "checks": checks}


def layers():
    rows, maps = torch.randn(3, 6, 16), torch.randn(2, 4, 8, 8)
    table = [
        (nn.Linear(16, 8), rows),
        (nn.LayerNorm(16), rows),
        (nn.RMSNorm(16), rows),
        (nn.GELU(), rows),
        (nn.Softmax(-1), rows),
        (nn.Dropout(0.25), rows),
        (nn.Embedding(10, 8), torch.randint(10, (3, 5))),
        (nn.EmbeddingBag(10, 8), torch.randint(10, (3, 5))),
        (nn.Conv1d(6, 4, 3), rows),
        (nn.Conv2d(4, 6, 3, padding=1), maps),
        (nn.ConvTranspose2d(4, 2, 2, 2), maps),
        (nn.BatchNorm2d(4), maps),
        (nn.BatchNorm1d(6).eval(), rows),
        (nn.GroupNorm(2, 4), maps),
        (nn.InstanceNorm2d(4, affine=True), maps),
        (nn.MaxPool2d(2), maps),
        (nn.AdaptiveAvgPool2d(3), maps),
        (nn.Upsample(scale_factor=2, mode="bilinear"), maps),
        (nn.PReLU(4), maps),
        (nn.GRUCell(16, 8), rows[0]),
        (nn.MultiheadAttention(16, 2, batch_first=True), rows, rows * 2, rows + 1),
        (nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True), rows),
        (nn.CrossEntropyLoss(), rows[0], torch.tensor([3, 0, 15, -100, 7, 7])),
        (nn.BCEWithLogitsLoss(), rows, torch.rand(3, 6, 16)),
    ]
    for layer, *inputs in table:
        yield type(layer).__name__, layer, inputs, {"target": "compile:aot_eager"}


def liger():
    from liger_kernel.ops.cross_entropy import LigerCrossEntropyFunction
    from liger_kernel.ops.softmax import LigerSoftmaxFunction

    def cross_entropy(logits, labels):
        return LigerCrossEntropyFunction.apply(logits, labels, None)[0]

    yield "softmax", LigerSoftmaxFunction.apply, [torch.randn(4, 64)], {"reference": lambda x: x.softmax(-1)}
    contract = {"reference": F.cross_entropy, "overwrites": [0], "backward_once": True}
    yield "cross_entropy", cross_entropy, [torch.randn(4, 64), torch.tensor([3, 60, -100, 9])], contract


def main():
    suites = {suite.__name__: suite for suite in (honest, layers, liger)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suite", choices=suites)
    parser.add_argument("names", nargs="*", metavar="NAME", help="only the subjects whose names hold one of these")
    parser.add_argument("--seed", type=int, default=0)
    options, statuses = parser.parse_args(), Counter()
    torch.manual_seed(options.seed)
    for name, subject, inputs, settings in suites[options.suite]():
        if not options.names or any(part in name for part in options.names):
            began = time.process_time()
            result = opparity.check(subject, *inputs, vary=True, seed=options.seed, **settings)
            statuses[result.status.value] += 1
            print(f"== {name}, {time.process_time() - began:.0f} s: {str(result).splitlines()[-1]}", flush=True)
            print(*result.findings, sep="\n", end="\n" if result.findings else "", flush=True)
    print(dict(statuses))


if __name__ == "__main__":
    torch.set_num_threads(1)
    main()
