"""A small transformer, and a port of it with other names and a fused projection."""

import torch
import torch.nn.functional as F
from torch import nn

IDS = torch.randint(20, (2, 6), generator=torch.Generator().manual_seed(0))


def heads(x):
    return x.unflatten(-1, (2, 8)).transpose(1, 2)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.value, self.up, self.down = (nn.Linear(16, 16) for _ in range(5))
        self.norm, self.gelu = nn.LayerNorm(16), nn.GELU()

    def forward(self, x, past=None):
        y = self.norm(x)
        q, k, v = (heads(project(y)) for project in (self.query, self.key, self.value))
        if past is not None:
            past.append((k, v))
            k, v = (torch.cat(side, 2) for side in zip(*past, strict=True))
        x = x + F.scaled_dot_product_attention(q, k, v, is_causal=past is None).transpose(1, 2).flatten(2)
        return x + self.down(self.gelu(self.up(x)))


class Original(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.tokens, self.layers = nn.Embedding(30, 16), nn.ModuleList([Layer(), Layer()])

    def forward(self, ids, pasts=(None, None)):
        x = self.tokens(ids)
        for layer, past in zip(self.layers, pasts, strict=True):
            x = layer(x, past)
        return x


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


class Step(nn.Module):
    """A function of its input and its weights, which a `fault` spoils."""

    fault = None

    def __init__(self, kind, *weights):
        super().__init__()
        self.kind, self.weights = kind, nn.ParameterList(weight.detach().clone() for weight in weights)

    def forward(self, x):
        weights, fault = list(self.weights), self.fault
        if self.kind == "dense":
            y = x @ (weights[0].t() if fault == "transposed" else weights[0]) + weights[1]
        elif self.kind == "norm":
            y = F.layer_norm(x, (16,), *weights, 1e-3 if fault == "epsilon" else 1e-5)
        elif self.kind == "table":
            y = weights[0][x]
        elif self.kind == "gelu":
            y = x if fault == "missing" else F.gelu(x, approximate="tanh" if fault == "activation" else "none")
        else:
            q, k, v = map(heads, x.chunk(3, -1))
            scores = q @ k.mT * 8**-0.5
            scores = scores if fault == "mask" else scores.masked_fill(torch.ones(scores.shape[-2:]).triu(1) > 0, -1e9)
            y = (scores.softmax(-1) @ v).transpose(1, 2).flatten(2)
        changes = {"scale": lambda: y * 1.5, "lost": y.detach, "doubled": lambda: Doubled.apply(y)}
        changes["numpy"] = lambda: torch.from_numpy(y.detach().numpy() + 0.25)
        return changes.get(fault, lambda: y)()


def dense(*layers):
    return Step("dense", torch.cat([each.weight for each in layers]).t(), torch.cat([each.bias for each in layers]))


class Block(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.ln, self.mix = Step("norm", layer.norm.weight, layer.norm.bias), Step("attention")
        self.qkv, self.act = dense(layer.query, layer.key, layer.value), Step("gelu")
        self.first, self.second = dense(layer.up), dense(layer.down)

    def forward(self, x):
        x = x + self.mix(self.qkv(self.ln(x)))
        return x + self.second(self.act(self.first(x)))


class Port(nn.Module):
    def __init__(self, original):
        super().__init__()
        self.table = Step("table", original.tokens.weight)
        self.a_long_name_for_the_blocks = nn.Sequential(*map(Block, original.layers))

    def forward(self, ids):
        return self.a_long_name_for_the_blocks(self.table(ids))


def spoiled(port, faults):
    for path, fault in faults.items():
        port.get_submodule(path).fault = fault
    return port
