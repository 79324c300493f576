"""Each kernel with its reference and inputs, the honest ways to run it, and its faults."""

from functools import partial as P

from kernels import BF, H, S, plain, rn, ru, tf32
from more_kernels import *

HONEST, SUBTLE = [], []


def add(name, reference, kernel, inputs, honest=None, faults=None, grad=False):
    """A variant is the kernel's keywords, or another function. An honest one is added for the kernel itself."""

    def build(variant):
        subject = P(kernel, **variant) if isinstance(variant, dict) else variant
        functions = {"reference": reference, "subject": subject, "twin": kernel}
        return {key: plain(each) for key, each in functions.items()} | {"inputs": tuple(inputs()), "grad": grad}

    HONEST.extend((f"{name}{key and '_'}{key}", P(build, each)) for key, each in ({"": {}} | (honest or {})).items())
    SUBTLE.extend((f"{name}_{key}", P(build, each)) for key, each in (faults or {}).items())


def bug(name):
    return {"bug": name}


def rows(dt, *shape, **options):
    return lambda: [rn(1, dt, *shape, **options)]


def last_axis(function):
    return lambda x: function(x, dim=-1)


add("log_softmax_bf16", last_axis(F.log_softmax), log_softmax, rows(BF, 32, 1000, s=2), {"steps": log_softmax_steps})
add(
    "log_softmax_fp16",
    last_axis(F.log_softmax),
    log_softmax,
    rows(H, 32, 1000),
    faults={"padded": bug("pad0"), "lse_in_bf16": bug("lse")},
)
add("logsumexp_fp16", last_axis(torch.logsumexp), logsumexp, rows(H, 64, 1040), faults={"tail": bug("tail")})
add(
    "normalize_bf16",
    last_axis(F.normalize),
    normalize,
    rows(BF, 64, 768),
    {"half_reciprocal": {"half": True}},
    {"accumulator": bug("acc")},
)
add("normalize_fp16", last_axis(F.normalize), normalize, rows(H, 64, 257), faults={"last": bug("last")})
add(
    "cosine_bf16",
    F.cosine_similarity,
    cosine,
    lambda: (rn(1, BF, 256, 128, m=1), rn(2, BF, 256, 128, m=1)),
    faults={"scale": {"scale": 1.015}},
)
add(
    "variance_bf16",
    last_axis(torch.var),
    variance,
    rows(BF, 256, 96),
    {"one_pass": {"one_pass": True}},
    {"biased": {"correction": 0}},
)
add("variance_fp32", last_axis(torch.var), variance, rows(S, 64, 512, m=50), faults={"one_pass": {"one_pass": True}})
add("batch_norm_bf16", batch_norm_ref, batch_norm, P(batch_norm_inputs, BF), {"folded": {"fold": BF}})
add("batch_norm_fp16", batch_norm_ref, batch_norm, P(batch_norm_inputs, H, 0.2), faults={"eps": {"eps": 1e-5}})
add("batch_norm_fp32", batch_norm_ref, batch_norm, P(batch_norm_inputs, S), faults={"folded_fp16": {"fold": H}})
add(
    "bmm_bf16",
    torch.bmm,
    bmm,
    P(bmm_inputs, BF),
    {"half_partials": {"split": 2, "part": BF}},
    {"one_matrix": {"head": 3, "scale": 1.01}, "accumulator": {"acc": BF, "bk": 16}, "truncates": bug("rtz")},
)
add("bmm_fp32", torch.bmm, bmm, P(bmm_inputs, S), {"in_order": {"bk": 1}}, {"tf32": bug("tf32")})
add(
    "linear_bf16",
    F.linear,
    linear,
    P(linear_inputs, BF),
    {"bias_apart": {"twice": True}},
    {"last_columns": bug("columns"), "accumulator": {"acc": BF}},
)
add("depthwise_fp16", depthwise_ref, depthwise, P(depthwise_inputs, H, 63), faults={"accumulator": {"acc": H}})
add("depthwise_fp32", depthwise_ref, depthwise, P(depthwise_inputs, S, 7), faults={"tf32": {"operands": tf32}})
add(
    "global_pool_bf16",
    global_pool_ref,
    global_pool,
    lambda: [ru(1, BF, 8, 32, 10, 10)],
    faults={"divisor": {"extra": 1}},
)
add(
    "global_pool_fp16",
    global_pool_ref,
    global_pool,
    lambda: [ru(1, H, 4, 32, 56, 56)],
    faults={"accumulator": {"acc": H}},
)
add("sigmoid_bf16", torch.sigmoid, sigmoid, rows(BF, 16384, s=2), faults={"truncates": bug("rtz")})
add("silu_bf16", F.silu, silu, rows(BF, 16384, s=2), {"steps": silu_steps}, {"slope": {"slope": 1.02}})
add("tanh_bf16", torch.tanh, tanh, rows(BF, 16384), faults={"rational": {"rational": True}})
add("bag_bf16", bag_ref, bag, P(bag_inputs, BF), faults={"first_row": {"skip": 1}})
add("bag_fp16", bag_ref, bag, P(bag_inputs, H, 1.0), faults={"first_row": {"skip": 1}})
add("lstm_cell_bf16", cell_ref, cell, P(cell_inputs, BF), faults={"forget_bias": {"forget": 0.03}})
add("resize_fp16", resize_ref, resize, rows(H, 1, 4, 27, 27), faults={"coordinates": {"coordinate": H}})
add(
    "kl_fp16",
    kl_ref,
    kl,
    lambda: (rn(1, H, 64, 500), rn(2, H, 64, 500)),
    faults={"temperature": {"temperature": 1.01}},
)
add("momentum_bf16", momentum_ref, momentum, P(three, BF), faults={"truncates": bug("rtz"), "beta": {"beta": 0.89}})
add(
    "experts_bf16",
    experts_ref,
    experts,
    lambda: (rn(1, BF, 64, 8, 128), rn(2, BF, 64, 8)),
    faults={"weights_in_fp8": bug("fp8")},
)
add("softcap_bf16", softcap_ref, softcap, rows(BF, 16384, s=10), faults={"cap": {"cap": 32}})
add(
    "softmax_backward_bf16",
    last_axis(F.softmax),
    softmax_grad(),
    rows(BF, 32, 288),
    faults={"tail": softmax_grad("tail")},
    grad=True,
)
add(
    "linear_backward_bf16",
    F.linear,
    linear_grad(),
    P(tall_linear_inputs, BF),
    faults={"bias_accumulator": linear_grad("bias"), "scale": linear_grad("scale")},
    grad=True,
)
add("int8_fp16", int8_ref, int8, int8_inputs, faults={"zero_point": {"zero": 0.5}})
