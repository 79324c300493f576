"""`locate` on pretrained models. Needs `pip install transformers`, which downloads them.

python benchmarks/locate_pretrained.py clean MODEL TARGET DTYPE   an unharmed model must pass
python benchmarks/locate_pretrained.py cost TARGET                one fault in MiniLM, against the baselines
python benchmarks/locate_pretrained.py large MODEL TARGET [RUNS]  an unharmed model, against one export and run
"""

import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile

import torch
import torch.nn.functional as F
import transformers

import opparity

MODELS = {
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", transformers.AutoModel),
    "resnet": ("microsoft/resnet-50", transformers.AutoModelForImageClassification),
    "gpt2": ("distilbert/distilgpt2", transformers.AutoModelForCausalLM),
    "whisper": ("openai/whisper-tiny", transformers.AutoModelForSpeechSeq2Seq),
    "smollm": ("HuggingFaceTB/SmolLM2-135M-Instruct", transformers.AutoModelForCausalLM),
}
TEXT = "The compiled model gives other answers than the original, and nobody knows which of its layers is to blame."


def load(name, dtype):
    path, kind = MODELS[name]
    model = kind.from_pretrained(path).to(dtype).eval()
    if name == "resnet":
        return model, {"pixel_values": torch.randn(1, 3, 224, 224, generator=torch.manual_seed(0)).to(dtype)}
    if name == "whisper":
        features = torch.randn(1, 80, 3000, generator=torch.manual_seed(0)).to(dtype) / 2
        tokens = torch.tensor([[50258, 50259, 50359, 50363]])
        return model, {"input_features": features, "decoder_input_ids": tokens, "use_cache": False}
    inputs = dict(transformers.AutoTokenizer.from_pretrained(path)(TEXT, return_tensors="pt"))
    return model, inputs | ({"use_cache": False} if name in ("gpt2", "smollm") else {})


def cpu_seconds():
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def peak_megabytes():
    return round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)


def clean(name, target, dtype):
    model, inputs = load(name, getattr(torch, dtype))
    start = cpu_seconds()
    print(opparity.locate(model, kwargs=inputs, target=target))
    print(f"{name} {target} {dtype}: {cpu_seconds() - start:.0f} CPU seconds, {peak_megabytes()} MB")


def large_arm(work, name, target):
    model, inputs = load(name, torch.float32)
    start, status = cpu_seconds(), None
    if work == "locate":
        status = opparity.locate(model, kwargs=inputs, target=target).status
    elif target == "onnxruntime":
        torch.onnx.export(model, kwargs=inputs, verbose=False)(**inputs)
    else:
        torch.export.export(model, (), inputs).module()(**inputs)
    print(json.dumps([cpu_seconds() - start, peak_megabytes(), status]))


def large(name, target, runs=1):
    """Each arm in a process of its own. They take turns, and the medians count. The memory is the process's peak."""
    commands = [[sys.executable, __file__, "large_arm", work, name, target] for work in ("plain", "locate")]
    turns = [[json.loads(subprocess.check_output(c).splitlines()[-1]) for c in commands] for _ in range(int(runs))]
    seconds, memory = (
        statistics.median(ours[at] for _, ours in turns) / statistics.median(plain[at] for plain, _ in turns)
        for at in (0, 1)
    )
    print(f"{name} on {target}: {seconds:.1f}x the time, {memory:.1f}x the memory, from {turns}")


class Culprit(torch.nn.Module):
    """An activation, and one more operator that the target really gets wrong in PyTorch 2.13."""

    def __init__(self, target):
        super().__init__()
        self.target = target

    def forward(self, x):
        if self.target == "onnxruntime":
            return F.avg_pool2d(F.gelu(x), (1, 3), 1, (0, 1), divisor_override=2)
        return F.gelu(x) + torch.acosh(x.abs() * 1e20 + 1).clamp(max=100) / 100


def measure(work, target):
    model, inputs = load("minilm", torch.float64 if work == "float64" else torch.float32)
    model.encoder.layer[3].intermediate.intermediate_act_fn = Culprit(target)
    start, found = cpu_seconds(), []
    if work == "locate":
        result = opparity.locate(model, kwargs=inputs, target=target)
        found = [(finding.op, finding.module, finding.repro_confirmed) for finding in result.findings]
    elif work == "plain" and target == "onnxruntime":
        torch.onnx.export(model, kwargs=inputs, verbose=False)
    else:
        with torch.no_grad():
            (torch.compile(model) if work == "plain" else model)(**inputs)
    print(json.dumps({"seconds": round(cpu_seconds() - start, 1), "megabytes": peak_megabytes(), "found": found}))


def cost(target):
    """Each in a process of its own, with an empty compiler cache."""
    rows = {}
    for work in ("float64", "plain", "locate"):
        with tempfile.TemporaryDirectory() as cache:
            environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": cache, "TORCHINDUCTOR_COMPILE_THREADS": "1"}
            command = [sys.executable, __file__, "measure", work, target]
            printed = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
        rows[work] = json.loads(printed.splitlines()[-1])
        print(work, rows[work], flush=True)
    print(f"time: {rows['locate']['seconds'] / rows['plain']['seconds']:.1f} times a plain compile or export")
    print(f"memory: {rows['locate']['megabytes'] / rows['float64']['megabytes']:.1f} times a float64 forward pass")


if __name__ == "__main__":
    os.environ["ORT_DISABLE_TELEMETRY"] = os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    torch.set_num_threads(1)
    {"large": large, "large_arm": large_arm, "clean": clean, "cost": cost, "measure": measure}[sys.argv[1]](
        *sys.argv[2:]
    )
