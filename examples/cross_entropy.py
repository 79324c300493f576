"""A cross entropy that walks the vocabulary in chunks, with an online log-sum-exp and a hand-written backward pass.

`cross_entropy` is right. `cross_entropy_wrong` starts its running maximum at 0 and not at -inf, so every `exp`
underflows in a row whose logits are all far below zero.
"""

import torch
import torch.nn.functional as F

CHUNK = 1024
"""Classes that are held in float32 at a time."""


class CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits, labels, counted, first_maximum):
        maximum = logits.new_full((len(logits), 1), first_maximum, dtype=torch.float32)
        total = torch.zeros_like(maximum)
        for chunk in logits.split(CHUNK, 1):
            values = chunk.float()
            previous, maximum = maximum, torch.maximum(maximum, values.amax(1, keepdim=True))
            # While all the logits so far are masked, -inf - -inf would be NaN.
            shift = maximum.masked_fill(maximum == -torch.inf, 0)
            total = total * (previous - shift).exp() + (values - shift).exp().sum(1, keepdim=True)
        ctx.save_for_backward(logits, labels, counted, maximum, total)
        losses = maximum + total.log() - logits.gather(1, labels).float()
        return losses.where(counted, 0).squeeze(1)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, grad):
        logits, labels, counted, maximum, total = ctx.saved_tensors
        result = logits.new_empty(logits.shape)
        classes = torch.arange(logits.size(1), device=logits.device)
        for start in range(0, logits.size(1), CHUNK):
            chunk = slice(start, start + CHUNK)
            probabilities = (logits[:, chunk].float() - maximum).exp() / total
            result[:, chunk] = ((probabilities - (classes[chunk] == labels).float()) * grad[:, None]).where(counted, 0)
        return result, None, None, None


def launch(logits, labels, ignore_index, reduction, first_maximum):
    if logits.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        raise NotImplementedError(f"no kernel for {logits.dtype}")
    if logits.ndim != 2 or labels.dtype != torch.int64 or logits.numel() == 0:
        raise NotImplementedError("only [tokens, classes] logits with int64 labels")
    if labels.shape != logits.shape[:1] or reduction not in ("none", "sum", "mean"):
        raise ValueError("there must be one label a row, and the reduction must be none, sum or mean")
    counted = (labels != ignore_index)[:, None]
    losses = CrossEntropy.apply(logits, labels[:, None].where(counted, 0), counted, first_maximum)
    if reduction != "none":
        losses = losses.sum() / (counted.sum() if reduction == "mean" else 1)
    return losses.to(logits.dtype)


def cross_entropy(logits, labels, ignore_index=-100, reduction="mean"):
    return launch(logits, labels, ignore_index, reduction, first_maximum=-torch.inf)


def cross_entropy_wrong(logits, labels, ignore_index=-100, reduction="mean"):
    return launch(logits, labels, ignore_index, reduction, first_maximum=0.0)  # The fault.


def usual_test(kernel):
    """What most kernels ship with. Both versions pass it."""
    torch.manual_seed(0)
    logits, labels = torch.randn(64, 5000, requires_grad=True), torch.randint(5000, (64,))
    labels[::7] = -100
    got, expected = kernel(logits, labels), F.cross_entropy(logits, labels)
    torch.testing.assert_close(got, expected)
    torch.testing.assert_close(*(torch.autograd.grad(loss, logits) for loss in (got, expected)))


if __name__ == "__main__":
    import opparity

    for kernel in (cross_entropy, cross_entropy_wrong):
        usual_test(kernel)
        print(f"{kernel.__name__} passes assert_close on randn inputs. opparity says:")
        print(opparity.check_op(F.cross_entropy, kernel), end="\n\n")
