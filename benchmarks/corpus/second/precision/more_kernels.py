"""Emulations of GPU kernels for other operators. With default arguments each is honest; `bug=` plants one fault."""

import torch
import torch.nn.functional as F
from kernels import BF, H, S, blocksum, fexp, mm, online, rn, rtz, ru, seqsum, sigm, tree, ulps


def log_softmax(x, bug=None):
    m, l = online(x.float(), bug=bug)
    lse = m + l.log()
    return (x.float() - (lse.to(BF) if bug == "lse" else lse)).to(x.dtype)


def log_softmax_steps(x):
    shifted = x - x.amax(-1, keepdim=True)
    return shifted - shifted.exp().sum(-1, keepdim=True).log()


def logsumexp(x, bug=None):
    m, l = online(x.float(), bug=bug)
    return (m + l.log())[..., 0].to(x.dtype)


def normalize(x, bug=None, half=False):
    squares = x.float() ** 2
    total = seqsum(squares, x.dtype).float() if bug == "acc" else tree(squares[..., :-1] if bug == "last" else squares)
    r = ulps(torch.rsqrt(total))[..., None]
    return x * r.to(x.dtype) if half else (x.float() * r).to(x.dtype)


def cosine(a, b, scale=1.0):
    x, y = a.float(), b.float()
    return (scale * tree(x * y) * torch.rsqrt(tree(x * x) * tree(y * y))).to(a.dtype)


def variance(x, correction=1, one_pass=False):
    y, n = x.float(), x.shape[-1]
    mean = tree(y)[..., None] / n
    total = tree(y * y) - n * mean[..., 0] ** 2 if one_pass else tree((y - mean) ** 2)
    return (total / (n - correction)).to(x.dtype)


def batch_norm_ref(x, mean, var, w, b):
    return F.batch_norm(x, mean.detach(), var.detach(), w, b, eps=1e-3)


def batch_norm(x, mean, var, w, b, eps=1e-3, fold=S):
    a = w.float() * torch.rsqrt(var.float() + eps)
    a, c = (t.to(fold).float()[:, None, None] for t in (a, b.float() - mean.float() * a))
    return (x.float() * a + c).to(x.dtype)


def batch_norm_inputs(dt, var=1.0):
    statistics = rn(2, dt, 16, s=0.3 * var**0.5), ru(3, dt, 16, s=var, m=var / 2)
    return rn(1, dt, 4, 16, 16, 16, s=var**0.5), *statistics, rn(4, dt, 16, s=0.1, m=1), rn(5, dt, 16, s=0.1)


def bmm(a, b, head=None, **options):
    each = [mm(x, y, **(options if head in (None, n) else {})) for n, (x, y) in enumerate(zip(a, b, strict=True))]
    return torch.stack(each)


def bmm_inputs(dt, k=512):
    return rn(1, dt, 6, 32, k), rn(2, dt, 6, k, 48, s=k**-0.5)


def linear(x, w, b, bug=None, twice=False, **options):
    y = mm(x, w.T, out=False, **options)
    if bug == "columns":
        y[:, -16:] = mm(x[:, :-8], w.T[:-8, -16:], out=False)
    return y.to(x.dtype) + b if twice else (y + b).to(x.dtype)


def linear_inputs(dt, k=1024):
    return rn(1, dt, 48, k), rn(2, dt, 80, k, s=k**-0.5), rn(3, dt, 80)


def depthwise_ref(x, w):
    return F.conv1d(x, w, groups=len(w))


def depthwise(x, w, acc=S, operands=lambda t: t):
    terms = operands(x.float()).unfold(-1, w.shape[-1], 1) * operands(w.float())
    return seqsum(terms, acc).to(x.dtype)


def depthwise_inputs(dt, taps):
    return rn(1, dt, 2, 8, 400), rn(2, dt, 8, 1, taps, s=taps**-0.5)


def global_pool(x, acc=S, extra=0):
    rows = x.flatten(2)
    return (blocksum(rows, 16, acc).float() / (rows.shape[-1] + extra)).to(x.dtype)[..., None, None]


def global_pool_ref(x):
    return F.adaptive_avg_pool2d(x, 1)


def sigmoid(x, bug=None):
    y = sigm(x.float())
    return rtz(y, x.dtype) if bug == "rtz" else y.to(x.dtype)


def silu(x, slope=1.0):
    return (x.float() * sigm(slope * x.float())).to(x.dtype)


def silu_steps(x):
    return x / (1 + (-x).exp())


def tanh(x, rational=False):
    y = x.float()
    if rational:
        return (y * (27 + y * y) / (27 + 9 * y * y)).clamp(-1, 1).to(x.dtype)
    return ulps(y.tanh()).to(x.dtype)


def bag_ref(table, indices):
    return F.embedding_bag(indices, table, mode="mean")


def bag(table, indices, acc=S, skip=0):
    rows = table[indices[:, skip:]].mT
    return (seqsum(rows, acc).float() / indices.shape[1]).to(table.dtype)


def bag_inputs(dt, m=0.0):
    return rn(1, dt, 500, 32, m=m), (ru(2, S, 24, 200) * 500).long()


def cell_ref(gates, c):
    i, f, g, o = gates.chunk(4, -1)
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    return o.sigmoid() * c.tanh(), c


def cell(gates, c, forget=0.0):
    i, f, g, o = gates.float().chunk(4, -1)
    new = sigm(f + forget) * c.float() + sigm(i) * g.tanh()
    return (sigm(o) * new.tanh()).to(c.dtype), new.to(c.dtype)


def cell_inputs(dt):
    return rn(1, dt, 32, 512), rn(2, dt, 32, 128)


def resize_ref(x):
    return F.interpolate(x, size=(40, 40), mode="bilinear")


def resize(x, coordinate=S):
    y = x.float()
    for axis in (-1, -2):
        n = y.shape[axis]
        at = ((torch.arange(40) + 0.5) * (n / 40) - 0.5).clamp(min=0).to(coordinate).float()
        low = at.floor().long()
        t = (at - low) if axis == -1 else (at - low)[:, None]
        y = y.index_select(axis, low) * (1 - t) + y.index_select(axis, (low + 1).clamp(max=n - 1)) * t
    return y.to(x.dtype)


def kl_ref(p, q):
    return F.kl_div(p.log_softmax(-1), q.log_softmax(-1), reduction="none", log_target=True).sum(-1)


def kl(p, q, temperature=1.0):
    a, b = log_softmax(p.float() / temperature), log_softmax(q.float())
    return tree(fexp(b) * (b - a)).to(p.dtype)


def momentum_ref(p, g, m):
    m = m * 0.9 + g
    return p.add(m, alpha=-0.1), m


def momentum(p, g, m, beta=0.9, bug=None):
    new = m.float() * beta + g.float()
    store = (lambda t: rtz(t, p.dtype)) if bug == "rtz" else (lambda t: t.to(p.dtype))
    return store(p.float() - 0.1 * new), store(new)


def three(dt):
    return rn(1, dt, 8192), rn(2, dt, 8192, s=0.1), rn(3, dt, 8192, s=0.3)


def experts_ref(y, logits):
    return (y * logits.softmax(-1)[..., None]).sum(1)


def experts(y, logits, bug=None):
    w = logits.float().softmax(-1)
    w = w.to(torch.float8_e4m3fn).float() if bug == "fp8" else w
    return (y.float() * w[..., None]).sum(1).to(y.dtype)


def softcap_ref(x):
    return 30 * torch.tanh(x / 30)


def softcap(x, cap=30):
    return (cap * ulps(torch.tanh(x.float() * (1 / cap)))).to(x.dtype)


def softmax_grad(bug=None):
    class Softmax(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            y = x.float().softmax(-1).to(x.dtype)
            ctx.save_for_backward(y)
            return y

        @staticmethod
        @torch.autograd.function.once_differentiable
        def backward(ctx, g):
            y = ctx.saved_tensors[0].float()
            dot = tree((y * g.float())[:, : -32 if bug == "tail" else None])[:, None]
            return (y * (g.float() - dot)).to(g.dtype)

    return Softmax.apply


def linear_grad(bug=None):
    class Linear(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w, b):
            ctx.save_for_backward(x, w)
            return linear(x, w, b)

        @staticmethod
        @torch.autograd.function.once_differentiable
        def backward(ctx, g):
            x, w = ctx.saved_tensors
            bias = seqsum(g.T, g.dtype if bug == "bias" else S).to(g.dtype)
            return mm(g, w, scale=1.01 if bug == "scale" else 1.0), mm(g.T, x, split=2), bias

    return Linear.apply


def tall_linear_inputs(dt):
    return rn(1, dt, 256, 64), rn(2, dt, 96, 64, s=0.125), rn(3, dt, 96)


def int8_ref(x, q, s):
    return F.linear(x, q.to(x.dtype)) * s


def int8(x, q, s, zero=0):
    return (mm(x.float(), q.float().T - zero, out=False) * s).to(x.dtype)


def int8_inputs():
    return rn(1, H, 32, 256), (rn(2, S, 64, 256, s=40)).clamp(-127, 127).char(), ru(3, H, 64, s=1e-3, m=1e-3)
