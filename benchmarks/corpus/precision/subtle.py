"""Subtle faults. Right answer: fail. `twin` is the same kernel without the fault."""

from functools import partial as P

from kernels import *

CASES = []


def add(name, reference, twin, fault, inputs, grad=False):
    subject = P(twin, **fault) if isinstance(fault, dict) else fault
    CASES.append(
        (
            name,
            lambda: {
                "reference": plain(reference),
                "subject": plain(subject),
                "twin": plain(twin),
                "inputs": tuple(inputs()),
                "grad": grad,
            },
        )
    )


def bug(name):
    return {"bug": name}


def total(x, **kw):
    return blocksum(x, **kw).to(x.dtype)


add("scale_0.5pct_mm_bf16", matmul, mm, {"scale": 1.005}, lambda: ab(BF, 64, 512, 64))
add("scale_1pct_rmsnorm_bf16", rms_ref, rms, {"scale": 1.01}, lambda: xwb(BF, 32, 1024)[:2])
add("scale_2pct_mm_bf16", matmul, mm, {"scale": 1.02}, lambda: ab(BF, 64, 512, 64))
add(
    "scale_3pct_swiglu_bf16",
    swiglu_ref,
    swiglu,
    {"scale": 1.03},
    lambda: (rn(1, BF, 64, 512, s=2), rn(2, BF, 64, 512)),
)
add("scale_5pct_layernorm_bf16", ln_ref, ln, {"scale": 1.05}, lambda: xwb(BF, 32, 1024))
add("attention_scale_d72_for_d64_bf16", sdpa, flash, {"scale": 72**-0.5}, lambda: qkv(BF, 128, 256, 64))
add("softmax_log2e_1.44_fp16", softmax_ref, softmax, {"log2e": 1.44}, lambda: [rn(1, H, 64, 256, s=2)])
add(
    "truncate_add_bf16",
    torch.add,
    lambda a, b: (a.float() + b).to(BF),
    lambda a, b: rtz(a.float() + b, BF),
    lambda: (rn(1, BF, 32768), rn(2, BF, 32768)),
)
add("truncate_mm_bf16", matmul, mm, bug("rtz"), lambda: ab(BF, 64, 512, 64))
add("truncate_layernorm_fp16", ln_ref, ln, bug("rtz"), lambda: xwb(H, 32, 1024))
add("accumulator_mm_bf16", matmul, mm, {"acc": BF}, lambda: ab(BF, 64, 2048, 64))
add("accumulator_mm_fp16", matmul, mm, {"acc": H, "bk": 16}, lambda: ab(H, 64, 4096, 64))
add("accumulator_sum_bf16", rowsum, total, {"acc": BF, "block": 32}, lambda: [ru(1, BF, 64, 4096)])
add("accumulator_flash_bf16", sdpa, flash, {"bug": "acc", "bn": 32}, lambda: qkv(BF, 64, 2048, 32, 1))
add(
    "accumulator_dweight_rmsnorm_bf16",
    rms_ref,
    norm_grad(False),
    norm_grad(False, "dw"),
    lambda: xwb(BF, 256, 128)[:2],
    True,
)
add("carry_cumsum_bf16", cumsum_ref, cumsum, {"carry": BF}, lambda: [rn(1, BF, 16, 4096)])
add(
    "drop_last_mean_positive_fp32",
    rowmean,
    lambda x: total(x) / x.shape[-1],
    lambda x: total(x[..., :-1]) / x.shape[-1],
    lambda: [ru(1, S, 8, 32769)],
)
add("drop_last_sum_bf16", rowsum, total, lambda x: total(x[..., :-1]), lambda: [rn(1, BF, 64, 4097)])
add("drop_last_k_mm_bf16", matmul, mm, bug("last"), lambda: ab(BF, 64, 4097, 64))
add("drop_last_tile_softmax_bf16", softmax_ref, softmax, bug("tail"), lambda: [rn(1, BF, 16, 4096 + 48)])
add("drop_last_key_flash_bf16", sdpa, flash, bug("lastkey"), lambda: qkv(BF, 32, 2049, 32, 1))
add("pad_zero_softmax_bf16", softmax_ref, softmax, bug("pad0"), lambda: [rn(1, BF, 32, 1000)])
add("eps_outside_sqrt_fp32", ln_ref, ln, bug("epsout"), lambda: xwb(S, 32, 1024))
add("eps_1e-6_for_1e-5_fp32", rms_ref, rms, {"eps": 1e-6}, lambda: xwb(S, 32, 1024)[:2])
add("eps_1e-6_for_1e-5_std0.02_bf16", rms_ref, rms, {"eps": 1e-6}, lambda: xwb(BF, 32, 1024, s=0.02)[:2])
add("n-1_layernorm_d4096_fp32", ln_ref, ln, bug("n-1"), lambda: xwb(S, 8, 4096))
add("n-1_layernorm_d256_fp16", ln_ref, ln, bug("n-1"), lambda: xwb(H, 128, 256))
add("n-1_layernorm_d64_bf16", ln_ref, ln, bug("n-1"), lambda: xwb(BF, 256, 64))
add("onepass_variance_mean100_fp32", ln_ref, ln, {"how": "one"}, lambda: xwb(S, 32, 1024, m=100))
add("gelu_tanh_for_erf_fp32", F.gelu, gelu, gelu_tanh, lambda: [rn(1, S, 32768)])
add(
    "gelu_sigmoid_for_erf_bf16",
    F.gelu,
    gelu,
    lambda x: (x.float() * sigm(1.702 * x.float())).to(BF),
    lambda: [rn(1, BF, 32768)],
)
add(
    "causal_off_by_one_last_tile_bf16",
    sdpa_causal,
    P(flash, causal=True),
    bug("leak"),
    lambda: qkv(BF, 384, 384, 32, 1),
)
add(
    "window_off_by_one_bf16",
    sdpa_window(512),
    P(flash, causal=True, window=512),
    {"window": 513},
    lambda: qkv(BF, 64, 768, 32, 1),
)
add(
    "one_row_neighbours_rstd_bf16",
    rms_ref,
    rms,
    bug("row"),
    lambda: (
        torch.cat([rn(1, BF, 2046, 64), rn(7, BF, 1, 64), rn(7, BF, 1, 64, s=1.03).flip(-1)]),
        rn(2, BF, 64, s=0.1, m=1),
    ),
)
add("one_row_neighbours_rstd_fp32", rms_ref, rms, bug("row"), lambda: xwb(S, 2048, 64)[:2])
add("tf32_mm_fp32", matmul, mm, bug("tf32"), lambda: ab(S, 64, 1024, 64))
add("tf32_mm_positive_k8192_fp32", matmul, mm, bug("tf32"), lambda: (ru(1, S, 32, 8192), ru(2, S, 8192, 32)))
add("p_in_fp16_flash_fp32", sdpa, flash, bug("phalf"), lambda: qkv(S, 128, 256, 64))
add("p_in_fp8_flash_bf16", sdpa, flash, bug("pfp8"), lambda: qkv(BF, 128, 256, 64))
add("rope_angles_fp16_in_bf16", rope_ref, rope, {"angle": H}, lambda: [rn(1, BF, 1024, 32)])
add("rope_inv_freq_bf16", rope_ref, rope, {"freq": BF}, lambda: [rn(1, BF, 256, 64)])
add("stale_max_last_block_softmax_bf16", softmax_ref, softmax, bug("stale"), lambda: [rn(1, BF, 64, 1024)])
add("grad_layernorm_mean_term_bf16", ln_ref, norm_grad(True), norm_grad(True, "c2"), lambda: xwb(BF, 8, 4096), True)
add(
    "grad_rmsnorm_projection_term_bf16",
    rms_ref,
    norm_grad(False),
    norm_grad(False, "c1"),
    lambda: xwb(BF, 8, 4096)[:2],
    True,
)
add("grad_flash_lse_saved_in_bf16", sdpa, flash_grad(), flash_grad("lse"), lambda: qkv(BF, 128, 128, 32), True)
add("grad_zloss_omitted_fp32", ce_ref(1e-4), ce(1e-4), ce(1e-4, bug="z"), lambda: logits(S, 16, 2000), True)
add("label_smoothing_v-1_fp32", ce_ref(0, 0.1), ce(0, 0.1), ce(0, 0.1, "v-1"), lambda: logits(S, 64, 2000))
add("adamw_step_off_by_one_fp32", adam_ref, adam, bug("step"), lambda: pgmv(S))
add("fp8_scale_5pct", fp8_ref, fp8_mm, {"scale": 1.05}, fp8_inputs)
add("int4_scale_2pct_bf16", int4_ref, int4_mm, {"scale": 1.02}, int4_inputs)
add("fp8_dynamic_scale_20pct_bf16", dynamic_ref, dynamic_mm, {"scale": 1.2}, lambda: dynamic_inputs(BF))
add("fp8_dynamic_truncates_fp32", dynamic_ref, dynamic_mm, bug("rtz"), lambda: dynamic_inputs(S))
