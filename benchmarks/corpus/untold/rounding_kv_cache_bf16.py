"""Not a bug: bfloat16 attention decoded a token at a time from a cache rounds differently from the one-pass form."""

import torch
import torch.nn.functional as F

import opparity

WANT = "pass"
URL = "https://github.com/huggingface/transformers/issues/25420"
ORIGIN = "re-created"


def one_pass(x, qkv, out):
    q, k, v = (x @ qkv).chunk(3, -1)
    return F.scaled_dot_product_attention(q[None], k[None], v[None], is_causal=True)[0] @ out


def decoded(x, qkv, out):
    keys, values, rows = [], [], []
    for token in x.split(1, 1):
        q, k, v = (token @ qkv).chunk(3, -1)
        keys.append(k)
        values.append(v)
        weights = (q @ torch.cat(keys, 1).mT * q.shape[-1] ** -0.5).softmax(-1)
        rows.append(weights @ torch.cat(values, 1) @ out)
    return torch.cat(rows, 1)


def inputs():
    return torch.randn(2, 8, 32).bfloat16(), (torch.randn(32, 96) / 4).bfloat16(), (torch.randn(32, 32) / 2).bfloat16()


def demonstrate():
    args = inputs()
    got, want = decoded(*args), one_pass(*args)
    assert not torch.allclose(got, want, rtol=1.6e-2, atol=1e-5)
    wide = [t.double() for t in args]
    torch.testing.assert_close(decoded(*wide), one_pass(*wide))
    return f"differ by {(got - want).abs().max():.3f} in bfloat16, agree in float64"


def run():
    return opparity.check(decoded, *inputs(), reference=one_pass)
