"""Four pretrained models written again, with other names and fused or split weights. A module's `fault` spoils it."""

import math

import torch
import torch.nn.functional as F
from torch import nn


class Part(nn.Module):
    fault = None

    def spoiled(self, y):
        """The faults that any module can have."""
        if self.fault == "scale":
            return y * 1.05
        if self.fault == "lost gradient":
            return y.detach()
        return Doubled.apply(y) if self.fault == "wrong gradient" else y


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


def parameter(*tensors):
    return None if tensors[0] is None else nn.Parameter(torch.cat([t.detach() for t in tensors]))


class Dense(Part):
    def __init__(self, weights, biases=(None,)):
        super().__init__()
        self.w, self.b = parameter(*weights), parameter(*biases)

    def forward(self, x):
        return self.spoiled(F.linear(x, self.w.t() if self.fault == "transposed" else self.w, self.b))


def dense(*layers):
    return Dense([layer.weight for layer in layers], [layer.bias for layer in layers])


class Norm(Part):
    def __init__(self, layer):
        super().__init__()
        self.g, self.b = parameter(layer.weight), parameter(getattr(layer, "bias", None))
        self.eps = getattr(layer, "eps", None) or layer.variance_epsilon

    def forward(self, x):
        eps = (1e-5 if self.eps < 1e-8 else 1e-3) if self.fault == "epsilon" else self.eps
        if self.b is None:
            return self.spoiled(F.rms_norm(x, self.g.shape, self.g, eps))
        return self.spoiled(F.layer_norm(x, self.g.shape, self.g, self.b, eps))


class Activation(Part):
    def __init__(self, right, wrong):
        super().__init__()
        self.right, self.wrong = right, wrong

    def forward(self, x):
        return self.spoiled((self.wrong if self.fault == "activation" else self.right)(x))


def tanh_gelu(x):
    return F.gelu(x, approximate="tanh")


class Mix(Part):
    def __init__(self, heads, scaled=True):
        super().__init__()
        self.heads, self.scaled = heads, scaled

    def forward(self, q, k, v, bias):
        q, k, v = (t.unflatten(-1, (self.heads, -1)).transpose(1, 2) for t in (q, k, v))
        scale = (q.shape[-1] ** -0.5 if self.scaled else 1) * (0.5 if self.fault == "attention scale" else 1)
        scores = (q * scale) @ k.mT
        return (
            self.spoiled((scores if self.fault == "mask" else scores + bias).softmax(-1) @ v).transpose(1, 2).flatten(2)
        )


class Table(Part):
    def __init__(self, layer):
        super().__init__()
        self.rows, self.padding = parameter(layer.weight), layer.padding_idx

    def forward(self, ids):
        ids = (ids + 1) % len(self.rows) if self.fault == "position" else ids
        return self.spoiled(F.embedding(ids, self.rows, self.padding))


def blocked(mask):
    return torch.zeros(mask.shape).masked_fill(mask == 0, -math.inf)


class BertBlock(nn.Module):
    def __init__(self, layer):
        super().__init__()
        attention = layer.attention
        self.qkv, self.mix = dense(attention.self.query, attention.self.key, attention.self.value), Mix(12)
        self.out, self.norm1 = dense(attention.output.dense), Norm(attention.output.LayerNorm)
        self.up, self.act = dense(layer.intermediate.dense), Activation(F.gelu, tanh_gelu)
        self.down, self.norm2 = dense(layer.output.dense), Norm(layer.output.LayerNorm)

    def forward(self, x, bias):
        x = self.norm1(x + self.out(self.mix(*self.qkv(x).chunk(3, -1), bias)))
        return self.norm2(x + self.down(self.act(self.up(x))))


class Bert(nn.Module):
    def __init__(self, model):
        super().__init__()
        tables = model.embeddings
        self.tokens, self.places = Table(tables.word_embeddings), Table(tables.position_embeddings)
        self.kinds, self.norm = Table(tables.token_type_embeddings), Norm(tables.LayerNorm)
        self.blocks, self.pool = nn.ModuleList(map(BertBlock, model.encoder.layer)), dense(model.pooler.dense)

    def forward(self, input_ids, attention_mask):
        places = self.places(torch.arange(input_ids.shape[1]))
        x = self.norm(self.tokens(input_ids) + places + self.kinds(torch.zeros_like(input_ids)))
        for block in self.blocks:
            x = block(x, blocked(attention_mask[:, None, None]))
        return {"last_hidden_state": x, "pooler_output": self.pool(x[:, 0]).tanh()}


class GptBlock(nn.Module):
    def __init__(self, layer):
        super().__init__()
        fused = zip(layer.attn.c_attn.weight.t().chunk(3), layer.attn.c_attn.bias.chunk(3), strict=True)
        self.q, self.k, self.v = (Dense([weight], [bias]) for weight, bias in fused)
        others = layer.attn.c_proj, layer.mlp.c_fc, layer.mlp.c_proj
        self.out, self.up, self.down = (Dense([each.weight.t()], [each.bias]) for each in others)
        self.norm1, self.norm2, self.mix = Norm(layer.ln_1), Norm(layer.ln_2), Mix(12)
        self.act = Activation(tanh_gelu, F.gelu)

    def forward(self, x, bias):
        y = self.norm1(x)
        x = x + self.out(self.mix(self.q(y), self.k(y), self.v(y), bias))
        return x + self.down(self.act(self.up(self.norm2(x))))


class Gpt(nn.Module):
    def __init__(self, model):
        super().__init__()
        body = model.transformer
        self.tokens, self.places, self.norm = Table(body.wte), Table(body.wpe), Norm(body.ln_f)
        self.blocks = nn.ModuleList(map(GptBlock, body.h))

    def forward(self, input_ids, use_cache=False):
        length = input_ids.shape[1]
        x = self.tokens(input_ids) + self.places(torch.arange(length))
        for block in self.blocks:
            x = block(x, blocked(torch.ones(length, length).tril()))
        return {"logits": self.norm(x) @ self.tokens.rows.t()}


class T5Block(nn.Module):
    def __init__(self, block):
        super().__init__()
        own, *cross, last = block.layer
        first = own.SelfAttention
        self.norm1, self.qkv, self.out = Norm(own.layer_norm), dense(first.q, first.k, first.v), dense(first.o)
        self.mix, self.across = Mix(8, False), Mix(8, False) if cross else None
        if cross:
            second = cross[0].EncDecAttention
            self.norm2, self.q = Norm(cross[0].layer_norm), dense(second.q)
            self.kv, self.back = dense(second.k, second.v), dense(second.o)
        self.norm3, self.act = Norm(last.layer_norm), Activation(F.relu, F.gelu)
        self.up, self.down = dense(last.DenseReluDense.wi), dense(last.DenseReluDense.wo)

    def forward(self, x, bias, memory=None, padding=None):
        x = x + self.out(self.mix(*self.qkv(self.norm1(x)).chunk(3, -1), bias))
        if self.across:
            x = x + self.back(self.across(self.q(self.norm2(x)), *self.kv(memory).chunk(2, -1), padding))
        return x + self.down(self.act(self.up(self.norm3(x))))


class T5Stack(nn.Module):
    def __init__(self, stack):
        super().__init__()
        first = stack.block[0].layer[0].SelfAttention
        self.offsets, self.bucket = Table(first.relative_attention_bias), first._relative_position_bucket
        self.blocks, self.norm = nn.ModuleList(map(T5Block, stack.block)), Norm(stack.final_layer_norm)

    def forward(self, x, mask, *memory):
        places = torch.arange(x.shape[1])
        bias = self.offsets(self.bucket(places - places[:, None], not memory)).permute(2, 0, 1) + mask
        for block in self.blocks:
            x = block(x, bias, *memory)
        return self.norm(x)


class T5(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.tokens, self.reader, self.writer = Table(model.shared), T5Stack(model.encoder), T5Stack(model.decoder)

    def forward(self, input_ids, attention_mask, decoder_input_ids, use_cache=False):
        padding, length = blocked(attention_mask[:, None, None]), decoder_input_ids.shape[1]
        memory = self.reader(self.tokens(input_ids), padding)
        x = self.writer(self.tokens(decoder_input_ids), blocked(torch.ones(length, length).tril()), memory, padding)
        return {"logits": F.linear(x * x.shape[-1] ** -0.5, self.tokens.rows), "encoder_last_hidden_state": memory}


class Folded(Part):
    """A convolution with its batch norm folded in."""

    def __init__(self, layer):
        super().__init__()
        self.layer = [layer.convolution, layer.normalization]
        self.fold(layer.normalization.eps)

    def fold(self, eps):
        convolution, norm = self.layer
        gain = norm.weight * (norm.running_var + eps).rsqrt()
        self.w = parameter(convolution.weight * gain[:, None, None, None])
        self.b = parameter(norm.bias - norm.running_mean * gain)
        self.stride, self.padding = convolution.stride, convolution.padding

    def forward(self, x):
        return self.spoiled(
            F.conv2d(x, self.w.mT if self.fault == "transposed" else self.w, self.b, self.stride, self.padding)
        )


class Bottleneck(nn.Module):
    def __init__(self, block):
        super().__init__()
        self.a, self.b, self.c = map(Folded, block.layer)
        self.skip = nn.Identity() if isinstance(block.shortcut, nn.Identity) else Folded(block.shortcut)
        self.act = Activation(F.relu, F.silu)

    def forward(self, x):
        return self.act(self.c(self.b(self.a(x).relu()).relu()) + self.skip(x))


class ResNet(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.stem, self.head = Folded(model.resnet.embedder.embedder), dense(model.classifier[1])
        self.body = nn.Sequential(*(Bottleneck(b) for stage in model.resnet.encoder.stages for b in stage.layers))

    def forward(self, pixel_values):
        return {"logits": self.head(self.body(F.max_pool2d(self.stem(pixel_values).relu(), 3, 2, 1)).mean((2, 3)))}
