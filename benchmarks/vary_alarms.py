"""What `vary=True` says of subjects that are meant to be right. Every finding is printed, to be read.

    python benchmarks/vary_alarms.py honest|layers|liger [NAME]... [--seed N] [--device D]

`honest` are the corpus's GPU-style kernels, `layers` are torch.nn's against themselves under compile:aot_eager, and
`liger` needs `pip install liger-kernel` and runs in Triton's interpreter where there is no GPU.
"""

import argparse
import os
import sys
import time
from collections import Counter
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import opparity


def whole_tiles(tile):
    return lambda x, w: w.shape[2:] == (3, 3) and x.size(2) % tile == x.size(3) % tile == 0


# What the kernels that do not take every call promise. Each is wrong or raises on the other calls.
PROMISES = {
    "flash_causal_fp16": lambda q, k, v: q.size(-2) == k.size(-2),  # Its mask is aligned at the bottom right.
    "attention_unfused_bf16": lambda q, k, v: q.size(-1) == 64,  # Its scale is a constant.
    "layernorm_welford_mean10_fp32": lambda x, w, b: x.size(-1) % 32 == 0,
    "groupnorm_folded_fp32": lambda x, w, b: x[0].numel() % (4 * 32) == 0,
    "conv_winograd_f2_fp32": whole_tiles(2),
    "conv_winograd_f4_fp32": whole_tiles(4),
    "conv_winograd_f2_fp16": whole_tiles(2),
    "conv_fft_causal_fp32": lambda x, w: w.size(-1) <= x.size(-1),
    "conv_implicit_gemm_bf16": lambda x, w: len(x) == 1 and w.shape[2:] == (3, 3),
    "scan_chunked_ssd_bf16": lambda decay, x: bool(((decay > 0) & (decay <= 1)).all()),
}


def honest():
    sys.path.insert(0, str(Path(__file__).parent / "corpus" / "precision"))
    from honest import CASES

    for name, make in CASES:
        case = make()
        checks = None if case["grad"] else ["forward", "layout", "mutation", "repeat"]
        settings = {"reference": case["reference"], "checks": checks, "only": PROMISES.get(name)}
        yield name, case["subject"], case["inputs"], settings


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
    os.environ.setdefault("TRITON_INTERPRET", "0" if torch.cuda.is_available() else "1")
    import triton.language as tl
    from liger_kernel import ops

    if interpreted := os.environ["TRITON_INTERPRET"] == "1":
        # The interpreter has no libdevice.
        ops.rms_norm.rsqrt = ops.layer_norm.rsqrt = lambda x: tl.rsqrt(x)
        ops.geglu.tanh = lambda x: 2 * tl.sigmoid(2 * x) - 1

    def cross_entropy(logits, labels):
        return ops.LigerCrossEntropyFunction.apply(logits, labels, None)[0]

    def rms_norm(x, weight):
        return ops.LigerRMSNormFunction.apply(x, weight, 1e-5, 0.0, "llama", False)

    def layer_norm(x, weight, bias):
        return ops.LigerLayerNormFunction.apply(x, weight, bias, 1e-5)

    x, y, weight, bias = *torch.randn(2, 4, 64), *torch.randn(2, 64)
    once = {"backward_once": True}
    yield "softmax", ops.LigerSoftmaxFunction.apply, [x], {"reference": lambda x: x.softmax(-1)}
    contract = {"reference": F.cross_entropy, "overwrites": [0], **once}
    yield "cross_entropy", cross_entropy, [x, torch.tensor([3, 60, -100, 9])], contract
    contract = {"reference": lambda a, b: F.silu(a) * b, "overwrites": [0, 1], **once}
    if not interpreted:  # There its scalar argument is a Python float, which has no `to`.
        yield "swiglu", ops.LigerSiLUMulFunction.apply, [x, y], contract
    contract = {"reference": lambda a, b: F.gelu(a, approximate="tanh") * b, "overwrites": [0, 1], **once}
    yield "geglu", ops.LigerGELUMulFunction.apply, [x, y], contract
    yield "rms_norm", rms_norm, [x, weight], {"reference": lambda x, w: F.rms_norm(x, x.shape[-1:], w, 1e-5)}
    contract = {"reference": lambda x, w, b: F.layer_norm(x, x.shape[-1:], w, b, 1e-5)}
    yield "layer_norm", layer_norm, [x, weight, bias], contract


def main():
    suites = {suite.__name__: suite for suite in (honest, layers, liger)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suite", choices=suites)
    parser.add_argument("names", nargs="*", metavar="NAME", help="only the subjects whose names hold one of these")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    options, statuses = parser.parse_args(), Counter()
    torch.manual_seed(options.seed)
    for name, subject, inputs, settings in suites[options.suite]():
        if not options.names or any(part in name for part in options.names):
            began = time.process_time()
            result = opparity.check(subject, *inputs, vary=True, seed=options.seed, device=options.device, **settings)
            statuses[result.status.value] += 1
            print(f"== {name}, {time.process_time() - began:.0f} s: {str(result).splitlines()[-1]}", flush=True)
            print(*result.findings, sep="\n", end="\n" if result.findings else "", flush=True)
    print(dict(statuses))


if __name__ == "__main__":
    torch.set_num_threads(1)
    main()
