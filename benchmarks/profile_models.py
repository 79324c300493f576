"""The profiler on pretrained models: FLOPs, the share of time with a cost model, and overhead.

Needs `transformers`, and downloads microsoft/resnet-50 and distilbert/distilgpt2.
"""

import argparse
import contextlib
import statistics
import time

import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM, AutoModelForImageClassification

import opparity


def training_step(model, optimizer, **inputs):
    def step():
        optimizer.zero_grad()
        model(**inputs).loss.backward()
        optimizer.step()

    model.train()
    step()
    return step


def report(name, step):
    with opparity.profile() as p:
        step()
    with FlopCounterMode(display=False) as counter:
        step()
    modelled = sum(row.host_ns for row in p.rows if None not in (row.flops, row.bytes))
    products = sum(row.flops for row in p.rows if row.op.endswith("mm") or "convolution" in row.op)
    print(
        f"{name}: {len(p.rows):,} calls, {sum(row.flops or 0 for row in p.rows) / 1e9:.3f} GFLOPs, "
        f"{modelled / sum(row.host_ns for row in p.rows):.2%} of the time modelled. "
        f"Products and convolutions {products:,}; FlopCounterMode {counter.get_total_flops():,}"
    )


def overhead(step, repeats):
    """Each round runs every variant, in an order that rotates, so that drift and noise hit them alike."""
    variants = [("plain", contextlib.nullcontext), ("profile", opparity.profile), ("annotate", opparity.annotate)]
    seconds = {name: [] for name, _ in variants}
    for turn in range(repeats):
        for name, context in variants[turn % 3 :] + variants[: turn % 3]:
            start = time.process_time()
            with context():
                step()
            seconds[name].append(time.process_time() - start)
    plain = seconds["plain"]
    for name, times in seconds.items():
        ratio = statistics.median(ours / theirs for ours, theirs in zip(times, plain, strict=True))
        print(f"{name}: {min(times):.3f} to {max(times):.3f} CPU s a step, median overhead {ratio - 1:+.1%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--repeats", type=int, default=9)
    options = parser.parse_args()
    torch.manual_seed(0)

    resnet = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    images, labels = torch.randn(options.batch, 3, 224, 224), torch.randint(1000, (options.batch,))
    report("ResNet-50 forward, one image", lambda: resnet(images[:1]))
    step = training_step(resnet, torch.optim.SGD(resnet.parameters(), 1e-4, 0.9), pixel_values=images, labels=labels)
    report("ResNet-50 training step", step)
    overhead(step, options.repeats)

    gpt = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    tokens = torch.randint(50_000, (2, 64))
    step = training_step(gpt, torch.optim.AdamW(gpt.parameters(), 1e-5), input_ids=tokens, labels=tokens)
    report("distilgpt2 training step", step)


if __name__ == "__main__":
    main()
