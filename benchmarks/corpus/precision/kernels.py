"""CPU emulations of GPU kernels. With default arguments each is honest; `bug=` plants one fault."""

import math
import os

import torch
import torch.nn.functional as F

BF, H, S = torch.bfloat16, torch.float16, torch.float32
LOG2E = 1.4426950408889634
SEED = int(os.environ.get("SEED", 0))


def gen(k):
    return torch.Generator().manual_seed(1000 * SEED + k)


def rn(k, dt, *shape, s=1.0, m=0.0):
    return (torch.randn(*shape, generator=gen(k)) * s + m).to(dt)


def ru(k, dt, *shape, s=1.0, m=0.0):
    return (torch.rand(*shape, generator=gen(k)) * s + m).to(dt)


def up(x):
    return x if x.dtype == torch.float64 else x.float()


def bits(x):
    return x.contiguous().view(torch.int32)


def tf32(x):
    return ((bits(x) + 0x1000) & ~0x1FFF).view(S)


def rtz(x, dt):
    y = x.to(dt)
    over = y.to(x.dtype).abs() > x.abs()
    return torch.where(over, torch.nextafter(y, torch.zeros_like(y)), y)


def stochastic(x):
    return ((bits(x) + torch.randint(65536, x.shape, generator=gen(77), dtype=torch.int32)) & ~0xFFFF).view(S).to(BF)


def ulps(y, n=2):  # an SFU result: up to n ulps off, as a fixed function of the value
    b = bits(y)
    return torch.where(y.abs() > 1e-30, (b + ((b.long() * 2654435761 >> 13) % (2 * n + 1) - n).int()).view(S), y)


def ex2(x):
    return ulps(torch.exp2(x))


def fexp(x):
    return ex2(x * LOG2E)


def sigm(x):
    return ulps(1 / (1 + fexp(-x)), 1)


def mm(a, b, bk=32, split=1, acc=S, part=S, bug=None, scale=1.0, out=True):
    dt, a, b = a.dtype, a.float(), b.float()
    if bug == "tf32":
        a, b = tf32(a), tf32(b)
    if bug == "last":
        a, b = a[:, :-1], b[:-1]
    total = 0
    for aa, bb in zip(a.chunk(split, 1), b.chunk(split, 0), strict=False):
        c = torch.zeros(a.shape[0], b.shape[1])
        for x, y in zip(aa.split(bk, 1), bb.split(bk, 0), strict=False):
            c = rtz(c.double() + x.double() @ y.double(), S) if acc == "rz" else (c + x @ y).to(acc).float()
        total = total + c.to(part).float()
    total = total * scale
    return total if not out else rtz(total, dt) if bug == "rtz" else total.to(dt)


def mm3tf32(a, b):
    ah, bh = tf32(a), tf32(b)
    al, bl = tf32(a - ah), tf32(b - bh)
    return (al @ bh + ah @ bl) + ah @ bh


def ab(dt, m, k, n):
    return rn(1, dt, m, k), rn(2, dt, k, n, s=k**-0.5)


def seqsum(x, acc=S):
    t = torch.zeros(x.shape[:-1], dtype=acc)
    for c in x.unbind(-1):
        t = (t.float() + c.float()).to(acc)
    return t


def tree(x):
    x = x.float()
    x = F.pad(x, (0, (1 << (x.shape[-1] - 1).bit_length()) - x.shape[-1]))
    while x.shape[-1] > 1:
        x = x[..., : x.shape[-1] // 2] + x[..., x.shape[-1] // 2 :]
    return x[..., 0]


def blocksum(x, block=128, acc=S, shuffle=True):
    p = tree(F.pad(x, (0, -x.shape[-1] % block)).unflatten(-1, (-1, block)))
    return seqsum(p[..., torch.randperm(p.shape[-1], generator=gen(5))] if shuffle else p, acc)


def online(x, block=128, bug=None, log2e=LOG2E):
    m, l = torch.full_like(x[..., :1], -math.inf), 0
    blocks = x.split(block, -1)
    for i, c in enumerate(blocks):
        if c.shape[-1] < block and bug == "tail":
            break
        if c.shape[-1] < block and bug == "pad0":
            c = F.pad(c, (0, block - c.shape[-1]))
        n = torch.maximum(m, c.amax(-1, keepdim=True))
        alpha = 1 if bug == "stale" and i == len(blocks) - 1 else ex2((m - n) * log2e)
        l, m = l * alpha + ex2((c - n) * log2e).sum(-1, keepdim=True), n
    return m, l


def softmax(x, block=128, bug=None, log2e=LOG2E):
    m, l = online(x.float(), block, bug, log2e)
    return (ex2((x.float() - m) * log2e) * (1 / l)).to(x.dtype)


def band(n, k, causal, window, shift=0):
    d = torch.arange(n)[:, None] + (k - n) - torch.arange(k)
    leak = shift * (torch.arange(n)[:, None] >= n - 64)  # only in the last query tile
    return ((d >= -leak) if causal else torch.ones_like(d, dtype=torch.bool)) & (d < (window or 10**9))


def flash(q, k, v, causal=False, window=None, bn=64, scale=None, bug=None, prescale=False, raw=False):
    dt = q.dtype
    c = (scale or q.shape[-1] ** -0.5) * LOG2E
    if prescale:
        q, c = q * torch.tensor(c, dtype=dt), 1.0
    q, k, v = q.float(), k.float(), v.float()
    if bug == "lastkey":
        k, v = k[..., :-1, :], v[..., :-1, :]
    ok = band(q.shape[-2], k.shape[-2], causal, window, int(bug == "leak"))
    m, l, o = torch.full_like(q[..., :1], -1e30), 0, 0
    for j in range(0, k.shape[-2], bn):
        s = (q @ k[..., j : j + bn, :].mT * c).masked_fill(~ok[:, j : j + bn], -math.inf)
        n = torch.maximum(m, s.amax(-1, keepdim=True))
        p, a = ex2(s - n), ex2(m - n)
        l, m = l * a + p.sum(-1, keepdim=True), n
        p = rtz(p, dt) if bug == "prtz" else p.to({"phalf": H, "pfp8": torch.float8_e4m3fn}.get(bug, dt))
        o = o * a + p.float() @ v[..., j : j + bn, :]
        if bug == "acc":
            o = o.to(dt).float()
    return (o / l, (m + l.log2()) / LOG2E) if raw else (o / l).to(dt)


def decode(q, k, v, splits=8):
    o, lse = map(
        torch.stack,
        zip(
            *(flash(q, a, b, raw=True) for a, b in zip(k.chunk(splits, -2), v.chunk(splits, -2), strict=False)),
            strict=False,
        ),
    )
    return (o * lse.softmax(0)).sum(0).to(q.dtype)


def flash_grad(bug=None):
    class Flash(torch.autograd.Function):
        @staticmethod
        def forward(ctx, q, k, v):
            o, lse = flash(q, k, v, raw=True)
            o = o.to(q.dtype)
            ctx.save_for_backward(q, k, v, o, lse)
            return o

        @staticmethod
        @torch.autograd.function.once_differentiable
        def backward(ctx, g):
            dt = g.dtype
            q, k, v, o, lse = (t.float() for t in ctx.saved_tensors)
            g = g.float()
            c = q.shape[-1] ** -0.5
            if bug == "lse":
                lse = lse.to(dt).float()
            p = fexp(q @ k.mT * c - lse)
            delta = 0 if bug == "delta" else (g * o).sum(-1, keepdim=True)
            ds = (p * (g @ v.mT - delta)).to(dt).float()
            return (ds @ k * c).to(dt), (ds.mT @ q * c).to(dt), (p.to(dt).float().mT @ g).to(dt)

    return lambda q, k, v: Flash.apply(q, k, v)


def qkv(dt, n, k, d, h=2):
    return rn(1, dt, 1, h, n, d), rn(2, dt, 1, h, k, d), rn(3, dt, 1, h, k, d)


def sdpa(q, k, v):
    return F.scaled_dot_product_attention(q, k, v)


def sdpa_causal(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def sdpa_window(w):
    return lambda q, k, v: F.scaled_dot_product_attention(q, k, v, attn_mask=band(q.shape[-2], k.shape[-2], True, w))


def welford(x, lanes=32):
    mean = m2 = 0
    for n, c in enumerate(x.split(lanes, -1), 1):
        d = c - mean
        mean = mean + d / n
        m2 = m2 + d * (c - mean)
    while mean.shape[-1] > 1:
        (a, b), (p, q) = mean.chunk(2, -1), m2.chunk(2, -1)
        mean, m2, n = a + (b - a) / 2, p + q + (b - a) ** 2 * (n / 2), 2 * n
    return mean, m2 / n


def ln(x, w, b, how="two", eps=1e-5, bug=None, scale=1.0):
    dt, x, n = x.dtype, x.float(), x.shape[-1]
    mean = tree(x)[..., None] / n
    if how == "welford":
        mean, var = welford(x)
    elif how == "one":
        var = tree(x * x)[..., None] / n - mean * mean
    else:
        var = tree((x - mean) ** 2)[..., None] / (n - (bug == "n-1"))
    r = 1 / (var.sqrt() + eps) if bug == "epsout" else ulps(torch.rsqrt(var + eps))
    y = (x - mean) * r * scale * w.float() + b.float()
    return rtz(y, dt) if bug == "rtz" else y.to(dt)


def ln_ref(x, w, b):
    return F.layer_norm(x, x.shape[-1:], w, b, 1e-5)


def xwb(dt, r, d, s=1.0, m=0.0):
    return rn(1, dt, r, d, s=s, m=m), rn(2, dt, d, s=0.1, m=1), rn(3, dt, d, s=0.1)


def rms(x, w, eps=1e-5, llama=False, bug=None, scale=1.0):
    dt, x = x.dtype, x.float()
    r = ulps(torch.rsqrt(tree(x * x)[..., None] / x.shape[-1] + eps))
    if bug == "row":
        r = torch.cat([r[:-1], r[-2:-1]])
    return (x * r).to(dt) * w if llama else (x * r * scale * w.float()).to(dt)


def rms_ref(x, w):
    return F.rms_norm(x, x.shape[-1:], w, 1e-5)


def norm_grad(centre, bug=None):
    class Norm(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w, *b):
            ctx.save_for_backward(x, w)
            return ln(x, w, *b) if centre else rms(x, w)

        @staticmethod
        @torch.autograd.function.once_differentiable
        def backward(ctx, g):
            dt = g.dtype
            x, w = (t.float() for t in ctx.saved_tensors)
            g = g.float()
            x = x - x.mean(-1, keepdim=True) * centre
            r = torch.rsqrt((x * x).mean(-1, keepdim=True) + 1e-5)
            h, wg = x * r, w * g
            c1, c2 = (
                (h * wg).mean(-1, keepdim=True) * (bug != "c1"),
                wg.mean(-1, keepdim=True) * (centre and bug != "c2"),
            )
            dw = seqsum((g * h).T, dt) if bug == "dw" else blocksum((g * h).T, 16)
            return (((wg - h * c1 - c2) * r).to(dt), dw.to(dt), blocksum(g.T, 16).to(dt))[: 2 + centre]

    return lambda *a: Norm.apply(*a)


def gn(x, w, b, groups=4):
    g = x.float().reshape(x.shape[0], groups, -1)
    mean, var = welford(g)
    mean, r = (t.repeat_interleave(x.shape[1] // groups, 1) for t in (mean, ulps(torch.rsqrt(var + 1e-5))))
    a = r * w.float()[:, None]
    return (x.float() * a + (b.float()[:, None] - mean * a)).to(x.dtype)


def erf_as(x):  # Abramowitz and Stegun 7.1.26, as in oneDNN, ATen's vector erf and many GPU epilogues
    t = 1 / (1 + 0.3275911 * x.abs())
    p = ((((1.061405429 * t - 1.453152027) * t + 1.421413741) * t - 0.284496736) * t + 0.254829592) * t
    return x.sign() * (1 - p * torch.exp(-x * x))


def gelu(x):
    x32 = x.float()
    return (0.5 * x32 * (1 + torch.erf(x32 * 0.5**0.5))).to(x.dtype)


def gelu_tanh(x, tanh=torch.tanh, c=0.044715):
    y = x.float()
    return (0.5 * y * (1 + tanh(0.7978845608028654 * (y + c * y**3)))).to(x.dtype)


def gelu_tanh_ref(x):
    return F.gelu(x, approximate="tanh")


def swiglu(a, b, scale=1.0):
    return (a.float() * sigm(a.float()) * b.float() * scale).to(a.dtype)


def swiglu_ref(a, b):
    return F.silu(a) * b


WINO = {
    2: (
        [[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1]],
        [[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]],
        [[1, 1, 1, 0], [0, 1, -1, -1]],
    ),
    4: (
        [
            [4, 0, -5, 0, 1, 0],
            [0, -4, -4, 1, 1, 0],
            [0, 4, -4, -1, 1, 0],
            [0, -2, -1, 2, 1, 0],
            [0, 2, -1, -2, 1, 0],
            [0, 4, 0, -5, 0, 1],
        ],
        [
            [1 / 4, 0, 0],
            [-1 / 6, -1 / 6, -1 / 6],
            [-1 / 6, 1 / 6, -1 / 6],
            [1 / 24, 1 / 12, 1 / 6],
            [1 / 24, -1 / 12, 1 / 6],
            [0, 0, 1],
        ],
        [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]],
    ),
}


def winograd(x, w, m):
    dt = x.dtype
    B, G, A = (torch.tensor(t, dtype=S) for t in WINO[m])
    d = F.pad(x.float(), (1, 1, 1, 1)).unfold(2, m + 2, m).unfold(3, m + 2, m)
    U, V = (G @ w.float() @ G.T).to(dt).float(), (B @ d @ B.T).to(dt).float()
    y = A @ torch.einsum("kcij,nchwij->nkhwij", U, V) @ A.T
    return y.permute(0, 1, 2, 4, 3, 5).reshape(x.shape[0], -1, *x.shape[2:]).to(dt)


def igemm(x, w, **kw):
    return mm(w.flatten(1), F.unfold(x.float(), 3, padding=1)[0].to(x.dtype), **kw).view(1, -1, *x.shape[2:])


def conv_ref(x, w):
    return F.conv2d(x, w, padding=1)


def xw(dt, c=32, relu=False):
    x = rn(1, dt, 1, c, 16, 16)
    return x.relu() if relu else x, rn(2, dt, 32, c, 3, 3, s=(9 * c) ** -0.5)


def fftconv(x, w):
    n = 2 * x.shape[-1]
    return torch.fft.irfft(torch.fft.rfft(x.float(), n) * torch.fft.rfft(w.float()[:, 0].flip(-1), n), n)[
        ..., : n // 2
    ].to(x.dtype)


def causal_conv(x, w):
    return F.conv1d(F.pad(x, (w.shape[-1] - 1, 0)), w, groups=w.shape[0])


def hillis(x):
    k = 1
    while k < x.shape[-1]:
        x, k = x + F.pad(x, (k, 0))[..., :-k], 2 * k
    return x


def cumsum(x, block=64, carry=S):
    out, c = [], 0
    for p in x.float().split(block, -1):
        out.append(hillis(p) + c)
        c = out[-1][..., -1:].to(carry).float()
    return torch.cat(out, -1).to(x.dtype)


def recur_ref(a, x):
    h, out = 0, []
    for p, q in zip(up(a).unbind(-1), up(x).unbind(-1), strict=False):
        h = p * h + q
        out.append(h)
    return torch.stack(out, -1).to(x.dtype)


def recur_assoc(a, x):
    dt, a, x, k = x.dtype, a.float(), x.float(), 1
    while k < x.shape[-1]:
        x, a, k = x + a * F.pad(x, (k, 0))[..., :-k], a * F.pad(a, (k, 0), value=1.0)[..., :-k], 2 * k
    return x.to(dt)


def recur_ssd(a, x, chunk=32):  # Mamba-2 style: decays from differences of a cumulative log, cast for the tensor cores
    out, h = [], 0
    for p, q in zip(a.float().split(chunk, -1), x.float().split(chunk, -1), strict=False):
        c = hillis(p.log())
        L = fexp((c[..., :, None] - c[..., None, :]).clamp(max=0)).tril().to(x.dtype).float()
        out.append((L @ q[..., None])[..., 0] + fexp(c) * h)
        h = out[-1][..., -1:]
    return torch.cat(out, -1).to(x.dtype)


def ce(z=0.0, smooth=0.0, bug=None):
    class CE(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, t):
            y = x.float()
            m, l = online(y)
            lse = m + l.log()
            ctx.save_for_backward(x, t, lse)
            picked = y.gather(-1, t[:, None])
            rest = (y.sum(-1, keepdim=True) - picked) / (y.shape[-1] - 1) if bug == "v-1" else y.mean(-1, keepdim=True)
            return (lse - (1 - smooth) * picked - smooth * rest + z * lse * lse)[:, 0].to(x.dtype)

        @staticmethod
        @torch.autograd.function.once_differentiable
        def backward(ctx, g):
            x, t, lse = ctx.saved_tensors
            n = x.shape[-1]
            p = fexp(x.float() - lse) * (1 + 2 * z * lse * (bug != "z"))
            return ((p - (1 - smooth) * F.one_hot(t, n) - smooth / n) * g.float()[:, None]).to(x.dtype), None

    return lambda x, t: CE.apply(x, t)


def ce_ref(z=0.0, smooth=0.0):
    def ref(x, t):
        y = up(x)
        loss = F.cross_entropy(y, t, reduction="none", label_smoothing=smooth)
        return (loss + z * y.logsumexp(-1) ** 2 if z else loss).to(x.dtype)

    return ref


def logits(dt, r, v, s=2.0):
    return rn(1, dt, r, v, s=s), torch.randint(v, (r,), generator=gen(2))


def rotate(x, cos, sin):
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def rope_ref(x):  # as Hugging Face: float32 angles, tables cast to the dtype
    n, d = x.shape[-2:]
    wide = up(x).dtype
    t = torch.arange(n, dtype=wide)[:, None] * (1 / 10000 ** (torch.arange(0, d, 2, dtype=wide) / d))
    return rotate(x, t.cos().to(x.dtype), t.sin().to(x.dtype))


def rope(x, angle=S, freq=S, table=S):
    n, d = x.shape[-2:]
    inv = torch.exp2(torch.arange(0, d, 2.0) * (-math.log2(10000) / d)).to(freq).float()
    t = (torch.arange(n)[:, None] * inv).to(angle).float()
    return rotate(x.float(), t.cos().to(table).float(), t.sin().to(table).float()).to(x.dtype)


def adam_ref(p, g, m, v, t=100, lr=1e-3):  # torch.optim.AdamW's single-tensor path
    m, v = m.lerp(g, 1 - 0.9), (v * 0.999).addcmul(g, g, value=1 - 0.999)
    return (p * (1 - lr * 0.01)).addcdiv(m, v.sqrt() / math.sqrt(1 - 0.999**t) + 1e-8, value=-lr / (1 - 0.9**t)), m, v


def adam(p, g, m, v, t=100, lr=1e-3, bug=None, betas32=False):
    dt = p.dtype
    p, g, m, v = (a.float() for a in (p, g, m, v))
    t -= bug == "step"
    b1, b2 = (torch.tensor(0.9), torch.tensor(0.999)) if betas32 else (0.9, 0.999)
    m, v = b1 * m + (1 - b1) * g, b2 * v + (1 - b2) * g * g
    den = (v.sqrt() + 1e-8) / (1 - b2**t) ** 0.5 if bug == "eps" else (v / (1 - b2**t)).sqrt() + 1e-8
    return (p - lr * (m / (1 - b1**t) / den + 0.01 * p * (bug != "wd"))).to(dt), m.to(dt), v.to(dt)


def pgmv(dt, n=16384):
    return rn(1, dt, n, s=0.02), rn(2, dt, n, s=1e-3), rn(3, dt, n, s=3e-4), ru(4, dt, n, s=1e-7, m=5e-8)


def scatter(x, i, acc=S):
    order = torch.randperm(len(i), generator=gen(9))
    out = torch.zeros(32, x.shape[1], dtype=acc)
    for j, row in zip(i[order].tolist(), x[order], strict=False):
        out[j] += row
    return out.to(x.dtype)


def scatter_ref(x, i):
    return x.new_zeros(32, x.shape[1]).index_add(0, i, x)


def rowsum(x):
    return x.sum(-1)


def rowmean(x):
    return x.mean(-1)


def softmax_ref(x):
    return x.softmax(-1)


def cumsum_ref(x):
    return x.cumsum(-1)


def matmul(a, b):
    return a @ b


def plain(fn):
    """A plain function that shows only the tensors, whatever keywords the kernel has."""
    return lambda *a: fn(*a)


F8 = torch.float8_e4m3fn


def to_fp8(t):
    scale = t.float().abs().amax(-1, keepdim=True) / 448
    return (t.float() / scale).to(F8), scale


def fp8_inputs():
    (a, sa), (b, sb) = to_fp8(rn(1, S, 32, 256)), to_fp8(rn(2, S, 64, 256))
    return a, b, sa, sb


def fp8_ref(a, b, sa, sb):
    return ((a.float() * sa) @ (b.float() * sb).T).to(BF)


def fp8_mm(a, b, sa, sb, scale=1.0):
    return ((a.float() @ b.float().T) * sa * sb.T * scale).to(BF)


def int4_inputs():
    return (
        rn(1, BF, 32, 256),
        torch.randint(-8, 8, (64, 256), generator=gen(2), dtype=torch.int8),
        ru(3, BF, 64, 8, s=0.2, m=0.2),
    )


def int4_ref(x, q, s):
    return x @ (q.to(x.dtype) * s.repeat_interleave(32, 1)).T


def int4_mm(x, q, s, scale=1.0):
    return (scale * x.float() @ (q.float() * s.float().repeat_interleave(32, 1)).T).to(x.dtype)


def dynamic_ref(x, w):
    q, s = to_fp8(x)
    return ((q.float() @ w.float().T) * s).to(x.dtype)


def dynamic_mm(x, w, scale=1.0, bug=None):
    """Quantises its activations to float8 itself, by a reciprocal."""
    s = x.float().abs().amax(-1, keepdim=True) / 448
    y = (x.float() * (1 / s)).clamp(-448, 448)
    q = (bits(y) & ~0xFFFFF).view(S).to(F8) if bug == "rtz" else y.to(F8)
    return (mm(q, w.T, out=False) * s * scale).to(x.dtype)


def dynamic_inputs(dt):
    return rn(1, dt, 32, 256), rn(2, dt, 64, 256, s=1 / 16)
