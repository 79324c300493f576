"""Honest kernels. Right answer: pass."""

from functools import partial as P

from kernels import *

CASES = []


def add(name, reference, subject, inputs, grad=False):
    CASES.append(
        (
            name,
            lambda: {"reference": plain(reference), "subject": plain(subject), "inputs": tuple(inputs()), "grad": grad},
        )
    )


add("mm_splitk_bf16", matmul, P(mm, split=8), lambda: ab(BF, 64, 2048, 64))
add("mm_tiled_fp16", matmul, mm, lambda: ab(H, 64, 1024, 64))
add("mm_sequential_k_fp32", matmul, P(mm, bk=1), lambda: ab(S, 64, 2048, 64))
add("mm_sequential_k_positive_fp32", matmul, P(mm, bk=1), lambda: (ru(1, S, 48, 2048), ru(2, S, 2048, 48)))
add("mm_tensorcore_rz_acc_fp16", matmul, P(mm, bk=16, acc="rz"), lambda: ab(H, 64, 2048, 64))
add("mm_3xtf32_fp32", matmul, mm3tf32, lambda: ab(S, 64, 512, 64))
add("mm_splitk_bf16_partials_cublas_default", matmul, P(mm, split=4, part=BF), lambda: ab(BF, 64, 2048, 64))
add(
    "linear_gelu_epilogue_bf16",
    lambda a, b, c: F.gelu(a @ b + c),
    lambda a, b, c: gelu(mm(a, b, out=False) + c).to(BF),
    lambda: (*ab(BF, 64, 512, 128), rn(3, BF, 128)),
)
add("softmax_online_fp32", softmax_ref, softmax, lambda: [rn(1, S, 16, 2000, s=4)])
add("softmax_exp2_bf16", softmax_ref, softmax, lambda: [rn(1, BF, 32, 1000, s=3)])
add("flash_bf16", sdpa, flash, lambda: qkv(BF, 128, 512, 64))
add("flash_causal_fp16", sdpa_causal, P(flash, causal=True), lambda: qkv(H, 256, 256, 64, 1))
add("flash_fp32", sdpa, flash, lambda: qkv(S, 128, 512, 64))
add("flash_prescaled_q_bf16", sdpa, P(flash, prescale=True), lambda: qkv(BF, 128, 256, 96))
add("flash_decoding_splitkv_bf16", sdpa, decode, lambda: qkv(BF, 1, 2048, 32, 4))
add("flash_backward_bf16", sdpa, flash_grad(), lambda: qkv(BF, 128, 128, 32), True)
add(
    "attention_unfused_bf16",
    sdpa,
    lambda q, k, v: ((q.float() @ k.float().mT).to(BF) * 0.125).softmax(-1) @ v,
    lambda: qkv(BF, 128, 256, 64),
)
add("layernorm_welford_mean10_fp32", ln_ref, P(ln, how="welford"), lambda: xwb(S, 32, 1024, m=10))
add("layernorm_twopass_bf16", ln_ref, ln, lambda: xwb(BF, 32, 1024))
add("layernorm_onepass_fp16", ln_ref, P(ln, how="one"), lambda: xwb(H, 32, 1024, m=2))
add("layernorm_backward_bf16", ln_ref, norm_grad(True), lambda: xwb(BF, 64, 256), True)
add("rmsnorm_rsqrt_2ulp_fp32", rms_ref, rms, lambda: xwb(S, 32, 1024)[:2])
add("rmsnorm_llama_cast_bf16", rms_ref, P(rms, llama=True), lambda: xwb(BF, 32, 1024)[:2])
add(
    "residual_rmsnorm_fused_bf16",
    lambda x, r, w: rms_ref(x + r, w),
    lambda x, r, w: rms(x.float() + r, w).to(BF),
    lambda: (rn(5, BF, 32, 1024), *xwb(BF, 32, 1024)[:2]),
)
add(
    "groupnorm_folded_fp32",
    lambda x, w, b: F.group_norm(x, 4, w, b),
    gn,
    lambda: (rn(1, S, 4, 16, 256, m=3), rn(2, S, 16), rn(3, S, 16)),
)
add("sum_tree_fp32", rowsum, tree, lambda: [rn(1, S, 16, 10000)])
add("sum_sequential_positive_fp32", rowsum, seqsum, lambda: [ru(1, S, 32, 4096)])
add("sum_sequential_constant_fp32", rowsum, seqsum, lambda: [ru(1, S, 32, 1).expand(32, 4096).contiguous()])
add("sum_shuffled_atomics_fp32", rowsum, P(blocksum, block=32), lambda: [ru(1, S, 4, 65536)])
add("mean_blocks_fp16", rowmean, lambda x: (blocksum(x) / x.shape[-1]).to(H), lambda: [rn(1, H, 128, 1024, m=0.1)])
add(
    "index_add_atomics_bf16",
    scatter_ref,
    P(scatter, acc=BF),
    lambda: (rn(1, BF, 1024, 32), torch.randint(32, (1024,), generator=gen(2))),
)
add("exp_by_exp2_fp32", torch.exp, fexp, lambda: [rn(1, S, 32768, s=15)])
add("gelu_erf_polynomial_fp32", F.gelu, lambda x: 0.5 * x * (1 + erf_as(x * 0.5**0.5)), lambda: [rn(1, S, 32768, s=2)])
add(
    "gelu_tanh_by_sigmoid_fp32",
    gelu_tanh_ref,
    P(gelu_tanh, tanh=lambda y: 2 * sigm(2 * y) - 1),
    lambda: [rn(1, S, 32768, s=2)],
)
add(
    "gelu_tanh_approx_instr_bf16",
    gelu_tanh_ref,
    P(gelu_tanh, tanh=lambda y: y.tanh().to(H).float()),
    lambda: [rn(1, BF, 32768, s=2)],
)
add("swiglu_fused_bf16", swiglu_ref, swiglu, lambda: (rn(1, BF, 64, 512, s=2), rn(2, BF, 64, 512)))
add(
    "axpy_stochastic_rounding_bf16",
    lambda a, b: a.add(b, alpha=0.25),
    lambda a, b: stochastic(a.float() + 0.25 * b.float()),
    lambda: (rn(1, BF, 32768), rn(2, BF, 32768)),
)
add("conv_winograd_f2_fp32", conv_ref, P(winograd, m=2), lambda: xw(S))
add("conv_winograd_f4_fp32", conv_ref, P(winograd, m=4), lambda: xw(S))
add("conv_winograd_f2_fp16", conv_ref, P(winograd, m=2), lambda: xw(H, relu=True))
add("conv_fft_causal_fp32", causal_conv, fftconv, lambda: (rn(1, S, 2, 8, 512), rn(2, S, 8, 1, 128, s=0.1)))
add("conv_implicit_gemm_bf16", conv_ref, igemm, lambda: xw(BF))
add("cumsum_chunked_fp32", cumsum_ref, cumsum, lambda: [rn(1, S, 8, 4096)])
add("scan_associative_fp32", recur_ref, recur_assoc, lambda: (ru(1, S, 64, 64, s=0.2, m=0.8), rn(2, S, 64, 64)))
add("scan_chunked_ssd_bf16", recur_ref, recur_ssd, lambda: (ru(1, BF, 64, 64, s=0.2, m=0.8), rn(2, BF, 64, 64)))
add("cross_entropy_fused_bf16", ce_ref(), ce(), lambda: logits(BF, 16, 2000), True)
add("cross_entropy_fused_zloss_fp32", ce_ref(1e-4, 0.1), ce(1e-4, 0.1), lambda: logits(S, 16, 2000), True)
add("rope_fused_bf16", rope_ref, rope, lambda: [rn(1, BF, 1024, 32)])
add("rope_fused_fp32", rope_ref, rope, lambda: [rn(1, S, 1024, 32)])
add("adamw_fused_fp32", adam_ref, adam, lambda: pgmv(S))
add("adamw_fused_float_betas_fp32", adam_ref, P(adam, betas32=True), lambda: pgmv(S))
add("adamw_fused_bf16", adam_ref, adam, lambda: pgmv(BF))


# One rounding that many elements share looks like a bias, and is honest.
def half(c, x):
    return torch.tensor(c, dtype=x.dtype)


def softmax_rcp(x):
    e = fexp(x.float() - x.float().amax(-1, keepdim=True))
    return e.to(x.dtype) * (1 / e.sum(-1, keepdim=True)).to(x.dtype)


add("softmax_half_reciprocal_fp16", softmax_ref, softmax_rcp, lambda: [rn(1, H, 32, 512)])
add(
    "avgpool_ninth_in_fp16",
    lambda x: F.avg_pool2d(x, 3),
    lambda x: F.avg_pool2d(x.float(), 3, divisor_override=1).to(H) * half(1 / 9, x),
    lambda: [rn(1, H, 1, 8, 96, 96)],
)

add("fp8_scaled_mm", fp8_ref, fp8_mm, fp8_inputs)
add("int4_grouped_mm_bf16", int4_ref, int4_mm, int4_inputs)
add("fp8_dynamic_mm_fp32", dynamic_ref, dynamic_mm, lambda: dynamic_inputs(S))
add("fp8_dynamic_mm_bf16", dynamic_ref, dynamic_mm, lambda: dynamic_inputs(BF))
