"""Tiled attention with an online softmax, and a backward pass that recomputes the probabilities tile by tile.

`attention` is right. `attention_wrong` counts its tiles with `//` where Triton code needs `cdiv`, so it never visits a
last, partial tile of keys. It is right for up to one tile, and for any multiple of the tile.
"""

import torch
import torch.nn.functional as F

TILE = 64


def scores_of(queries, k, tile, is_causal):
    scores = queries @ k[..., tile, :].float().mT
    if is_causal:
        rows, columns = torch.arange(queries.size(-2), device=k.device), torch.arange(k.size(-2), device=k.device)
        scores = scores.masked_fill(columns[tile] > rows[:, None], -torch.inf)
    return scores


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v, scale, is_causal, count):
        ctx.scale, ctx.is_causal = scale, is_causal
        ctx.tiles = [slice(n * TILE, (n + 1) * TILE) for n in range(count)]
        queries = q.float() * scale
        maximum = queries.new_full((*q.shape[:-1], 1), -torch.inf)
        total = torch.zeros_like(maximum)
        out = queries.new_zeros(*q.shape[:-1], v.size(-1))
        for tile in ctx.tiles:
            scores = scores_of(queries, k, tile, is_causal)
            previous, maximum = maximum, torch.maximum(maximum, scores.amax(-1, keepdim=True))
            # While all the scores so far are -inf, -inf - -inf would be NaN.
            shift = maximum.masked_fill(maximum == -torch.inf, 0)
            decay, weights = (previous - shift).exp(), (scores - shift).exp()
            total = total * decay + weights.sum(-1, keepdim=True)
            out = out * decay + weights @ v[..., tile, :].float()
        total = total.masked_fill(total == 0, 1)  # PyTorch gives zeros for a row that attends to nothing.
        out = out / total
        # Kept apart, because `shift + log(total)` would lose the digits of the total when the scores are large.
        ctx.save_for_backward(q, k, v, out, shift, total)
        return out.to(q.dtype)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, grad):
        q, k, v, out, shift, total = ctx.saved_tensors
        queries, grad = q.float() * ctx.scale, grad.float()
        delta = (grad * out).sum(-1, keepdim=True)
        dq, dk, dv = torch.zeros_like(queries), k.new_zeros(k.shape), v.new_zeros(v.shape)
        for tile in ctx.tiles:
            probabilities = (scores_of(queries, k, tile, ctx.is_causal) - shift).exp() / total
            dscores = probabilities * (grad @ v[..., tile, :].float().mT - delta)
            dq += dscores @ k[..., tile, :].float()
            dk[..., tile, :] = dscores.mT @ queries
            dv[..., tile, :] = probabilities.mT @ grad
        return (dq * ctx.scale).to(q.dtype), dk, dv, None, None, None


def launch(q, k, v, is_causal, scale, count):
    if q.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        raise NotImplementedError(f"no kernel for {q.dtype}")
    if not q.shape[:-2] == k.shape[:-2] == v.shape[:-2] or 0 in (q.numel(), k.numel(), v.numel()):
        raise NotImplementedError("no broadcasting and no empty tensors")
    if q.ndim < 2 or not q.dtype == k.dtype == v.dtype or q.size(-1) != k.size(-1) or k.size(-2) != v.size(-2):
        raise ValueError("the dtypes or sizes of q, k and v do not match")
    return Attention.apply(q, k, v, q.size(-1) ** -0.5 if scale is None else scale, is_causal, count)


def attention(q, k, v, is_causal=False, scale=None):
    return launch(q, k, v, is_causal, scale, count=(k.size(-2) + TILE - 1) // TILE)


def attention_wrong(q, k, v, is_causal=False, scale=None):
    return launch(q, k, v, is_causal, scale, count=max(k.size(-2) // TILE, 1))  # The fault.


def usual_test(kernel):
    """What most kernels ship with. Both versions pass it."""
    torch.manual_seed(0)
    for is_causal in (False, True):
        qkv = [torch.randn(2, 4, 256, 64, requires_grad=True) for _ in range(3)]
        got, expected = kernel(*qkv, is_causal=is_causal), F.scaled_dot_product_attention(*qkv, is_causal=is_causal)
        grad = torch.randn_like(got)
        torch.testing.assert_close(got, expected)
        torch.testing.assert_close(*(torch.autograd.grad(out, qkv, grad) for out in (got, expected)))


if __name__ == "__main__":
    import opparity

    for kernel in (attention, attention_wrong):
        usual_test(kernel)
        print(f"{kernel.__name__} passes assert_close on randn inputs. opparity says:")
        print(opparity.check_op(F.scaled_dot_product_attention, kernel), end="\n\n")
