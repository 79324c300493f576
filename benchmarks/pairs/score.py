"""`locate` with a reference, on pretrained models. Needs `pip install transformers`, which downloads them.

python benchmarks/pairs/score.py clean | planted | second [MODEL...]   ports of four models, unharmed or with faults
python benchmarks/pairs/score.py variants                             eager against SDPA, cached against full decoding
python benchmarks/pairs/score.py files                                MiniLM's published ONNX files
python benchmarks/pairs/score.py cost                                 two MiniLMs, against running both
"""

import functools
import os
import sys
import time
import warnings

import ports
import torch
import transformers
from huggingface_hub import hf_hub_download

import opparity
from opparity._repro import confirm

MODELS = {
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", transformers.AutoModel, ports.Bert),
    "gpt2": ("distilbert/distilgpt2", transformers.AutoModelForCausalLM, ports.Gpt),
    "t5": ("google-t5/t5-small", transformers.AutoModelForSeq2SeqLM, ports.T5),
    "resnet": ("microsoft/resnet-50", transformers.AutoModelForImageClassification, ports.ResNet),
}
TEXTS = ["The port gives other answers than the original, and nobody knows which layer is to blame.", "It is short."]
B, G, E, D, R = "encoder.layer.", "transformer.h.", "encoder.block.", "decoder.block.", "resnet.encoder.stages."
# Each trial has a model, and for each fault its module in the port, its kind, and the reference's module.
PLANTED = [
    ("minilm", ("blocks.2.norm1", "epsilon", f"{B}2.attention.output.LayerNorm")),
    ("minilm", ("blocks.1.act", "activation", f"{B}1.intermediate.intermediate_act_fn"), ("blocks.4.mix", "attention scale", f"{B}4.attention.self")),
    ("minilm", ("places", "position", "embeddings.position_embeddings"), ("blocks.3.out", "transposed", f"{B}3.attention.output.dense")),
    ("minilm", ("blocks.0.mix", "mask", f"{B}0.attention.self")),
    ("minilm", ("blocks.1.down", "lost gradient", f"{B}1.output.dense"), ("blocks.4.act", "wrong gradient", f"{B}4.intermediate.intermediate_act_fn")),
    ("gpt2", ("blocks.0.act", "activation", f"{G}0.mlp.act"), ("blocks.3.mix", "mask", f"{G}3.attn")),
    ("gpt2", ("places", "position", "transformer.wpe"), ("blocks.5.k", "transposed", f"{G}5.attn.c_attn")),
    ("gpt2", ("blocks.2.norm2", "wrong gradient", f"{G}2.ln_2")),
    ("t5", ("reader.blocks.1.act", "activation", f"{E}1.layer.1.DenseReluDense.act"), ("writer.blocks.2.across", "mask", f"{D}2.layer.1.EncDecAttention")),
    ("t5", ("reader.offsets", "position", f"{E}0.layer.0.SelfAttention.relative_attention_bias")),
    ("t5", ("writer.blocks.4.down", "scale", f"{D}4.layer.2.DenseReluDense.wo")),
    ("resnet", ("body.4.b", "transposed", f"{R}1.layers.1.layer.1.convolution"), ("body.9.act", "activation", f"{R}2.layers.2.activation")),
    ("resnet", ("body.1.c", "epsilon", f"{R}0.layers.1.layer.2.normalization")),
]  # fmt: skip
SECOND = [
    ("minilm", ("norm", "epsilon", "embeddings.LayerNorm"), ("pool", "transposed", "pooler.dense")),
    ("minilm", ("blocks.5.norm2", "scale", f"{B}5.output.LayerNorm")),
    ("gpt2", ("blocks.1.norm1", "epsilon", f"{G}1.ln_1"), ("blocks.1.mix", "attention scale", f"{G}1.attn")),
    ("t5", ("writer.blocks.0.back", "transposed", f"{D}0.layer.1.EncDecAttention.o")),
    ("t5", ("reader.blocks.3.up", "lost gradient", f"{E}3.layer.1.DenseReluDense.wi")),
    ("resnet", ("body.14.a", "scale", f"{R}3.layers.1.layer.0")),
]  # fmt: skip


@functools.cache
def load(name, dtype=torch.float32, **options):
    path, kind, _ = MODELS[name]
    model = kind.from_pretrained(path, **options).to(dtype).eval()
    if name == "resnet":
        return model, {"pixel_values": torch.randn(1, 3, 96, 96, generator=torch.manual_seed(0)).to(dtype)}
    tokenizer = transformers.AutoTokenizer.from_pretrained(path)
    if name == "gpt2":
        return model, {"input_ids": tokenizer(TEXTS[0], return_tensors="pt").input_ids, "use_cache": False}
    tokens = tokenizer(TEXTS, padding=True, return_tensors="pt")
    inputs = {"input_ids": tokens.input_ids, "attention_mask": tokens.attention_mask}
    return model, inputs | ({"decoder_input_ids": tokens.input_ids[:, :7], "use_cache": False} if name == "t5" else {})


def shown(title, run, right):
    start = time.process_time()
    result = run()
    print("right" if (ok := right(result)) else "WRONG", title, f"({time.process_time() - start:.0f} s)", flush=True)
    for finding in result.findings if ok else ():
        print(f"      {finding.module}, {finding.direction}: {finding.diagnosis}")
    print("" if ok else f"{result}\n", end="")
    return ok


def planted(trials, names):
    right = total = 0
    for name, *faults in (trial for trial in trials if trial[0] in (names or MODELS)):
        model, inputs = load(name)
        port = MODELS[name][2](model)
        for path, kind, _ in faults:
            port.get_submodule(path).fault = kind
            if isinstance(port.get_submodule(path), ports.Folded) and kind == "epsilon":
                port.get_submodule(path).fold(1e-3)
        backward = not faults or any("gradient" in kind for _, kind, _ in faults)
        run = functools.partial(opparity.locate, port, kwargs=inputs, reference=model, backward=backward)
        wanted = sorted(module for _, _, module in faults)

        def is_right(result, wanted=wanted):
            return sorted(finding.module for finding in result.findings) == wanted and result.ok != bool(wanted)

        right += shown(f"{name} {[kind for _, kind, _ in faults]}", run, is_right) * max(len(faults), 1)
        total += max(len(faults), 1)
    print(f"{right} of {total}")


def variants():
    for dtype in (torch.float32, torch.bfloat16):
        for name in ("minilm", "gpt2"):
            (model, inputs), (eager, _) = load(name, dtype), load(name, dtype, attn_implementation="eager")
            shown(
                f"{name} {dtype}: eager attention",
                functools.partial(opparity.locate, eager, kwargs=inputs, reference=model),
                bool,
            )

        def cached(ids, model=model):
            steps, cache = [], None
            for token in ids.split(1, 1):
                steps.append(model(token, past_key_values=cache, use_cache=True))
                cache = steps[-1].past_key_values
            return torch.cat([step.logits for step in steps], 1)

        ids, full = inputs["input_ids"][:, :8], lambda ids, model=model: model(ids, use_cache=False).logits
        shown(f"gpt2 {dtype}: cached decoding", functools.partial(opparity.locate, cached, ids, reference=full), bool)


def files():
    model, inputs = load("minilm")
    inputs = {name: tensor[:1] for name, tensor in inputs.items()}
    inputs = inputs | {"token_type_ids": torch.zeros_like(inputs["input_ids"])}
    for file, budget in (("model.onnx", None), ("model_quantized.onnx", 0.25)):
        path, start = hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}"), time.process_time()
        print(opparity.locate(path, kwargs=inputs, reference=model, budget=budget))
        print(f"{file}: {time.process_time() - start:.0f} s\n")


def cost():
    model, _ = load("minilm")
    port = ports.Bert(model)
    for shape in ((8, 128), (1, 32)):
        inputs = {"input_ids": torch.randint(1000, 20000, shape), "attention_mask": torch.ones(shape, dtype=torch.long)}
        for _ in range(2):
            start = time.process_time()
            with torch.no_grad():
                model(**inputs), port(**inputs)
            plain = time.process_time() - start
        start, result = time.process_time(), opparity.locate(port, kwargs=inputs, reference=model)
        seconds = time.process_time() - start
        print(
            f"two MiniLMs on {shape} tokens: {seconds / plain:.1f}x ({seconds:.2f} s against {plain:.2f} s), {result.status}"
        )


if __name__ == "__main__":
    os.environ["ORT_DISABLE_TELEMETRY"] = os.environ["HF_HUB_DISABLE_TELEMETRY"] = os.environ[confirm._NESTED] = "1"
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", FutureWarning)
    transformers.logging.disable_progress_bar()
    trials = {"clean": [(name,) for name in MODELS], "planted": PLANTED, "second": SECOND}.get(sys.argv[1])
    planted(trials, sys.argv[2:]) if trials else {"variants": variants, "files": files, "cost": cost}[sys.argv[1]]()
