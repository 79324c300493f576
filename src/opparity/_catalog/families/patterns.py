"""Short sequences that compilers and runtimes rewrite, drawn on both sides of what makes each rewrite legal."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from opparity._cases.case import Domain
from opparity._cases.draw import OMIT, Arguments, Draw, between
from opparity._catalog.op import FLOATS, INTEGERS
from opparity._catalog.tracing import F, T, Trace, Value, declare_composite

Pattern = Callable[[Draw, Trace], Value | tuple[Value, ...]]

_MILD = Domain(mild=True)
_WRITTEN = Domain(mild=True, written=True)
_WEIGHT = between(-1, 1, mild=True)
_NUMBERS = (*FLOATS, *INTEGERS[:3])


def _pattern(dtypes: Sequence[torch.dtype] = FLOATS, weights: bool = False) -> Callable[[Pattern], Pattern]:
    def register(build: Pattern) -> Pattern:
        name = f"patterns.{build.__name__}"

        def generate(d: Draw) -> Arguments:
            g = Trace(d, name)
            result = build(d, g)
            return g.returning(*(result if isinstance(result, tuple) else (result,)))

        declare_composite(name, generate, dtypes, weights)
        return build

    return register


def _activation(d: Draw, x: Value) -> Value:
    name = d.pick("relu", "gelu", "silu", "leaky_relu", "hardtanh", "relu6", "hardswish", "elu", "sigmoid", "tanh")
    keywords: dict[str, Any] = {"gelu": {"approximate": "tanh"}, "leaky_relu": {"negative_slope": 1.5}}
    keywords |= {"hardtanh": {"min_val": -2.0, "max_val": -0.5}, "elu": {"alpha": 0.5}}
    return getattr(F, name)(x, **keywords.get(name, {}) if d.chance(0.5) else {})


def _image(d: Draw, g: Trace, channels: int, domain: Domain = _MILD) -> Value:
    return g.input((d.size(1, 4), channels, d.size(1, 40) + 4, d.size(1, 40) + 4), domain)


def _convolution(d: Draw, g: Trace, before: Callable[[Value], Value] = lambda x: x) -> tuple[Value, int]:
    """The result, and how many channels it has."""
    groups, taken, made = d.pick(1, 1, 2), d.size(1, 17), d.size(1, 33)
    transposed, kernel = d.chance(0.2), d.pick((1, 1), (3, 3), (2, 3))
    x = before(_image(d, g, groups * taken))
    weight = g.weight("weight", (groups * taken, made, *kernel) if transposed else (groups * made, taken, *kernel))
    bias = g.weight("bias", (groups * made,)) if d.chance(0.5) else OMIT
    options = {"stride": d.maybe(2, (1, 2)), "padding": d.maybe(1, (0, 1)), "dilation": d.maybe(2)}
    convolve = F.conv_transpose2d if transposed else F.conv2d
    return convolve(x, weight, bias=bias, groups=groups if groups > 1 else OMIT, **options), groups * made


def _linear(g: Trace, name: str, x: Value, taken: int, made: int) -> Value:
    bias = g.weight(f"{name}_bias", (made,), _WEIGHT) if g.d.chance(0.6) else OMIT
    return F.linear(x, g.weight(f"{name}_weight", (made, taken), _WEIGHT), bias=bias)


def _batch_norm(d: Draw, g: Trace, x: Value, channels: int) -> Value:
    mean = g.weight("mean", (channels,), Domain(grad=False))
    variance = g.weight("variance", (channels,), between(0.01, 4, strict=True, grad=False))
    affine = {"weight": g.weight("scale", (channels,)), "bias": g.weight("shift", (channels,))} if d.chance(0.7) else {}
    return F.batch_norm(x, mean, variance, eps=d.maybe(1e-3, 0.5), **affine)


def _padded(d: Draw, x: Value) -> Value:
    mode = d.maybe("constant", "reflect", "replicate")
    value = d.maybe(0.0, 1.5, -math.inf) if mode in (OMIT, "constant") else OMIT
    return F.pad(x, d.pick((1, 1, 1, 1), (0, 1, 0, 1), (2, 0, 1, 0), (1, -1, 0, 0)), mode=mode, value=value)


@_pattern(_NUMBERS)
def permutes(d: Draw, g: Trace) -> Value:
    """Two permutations that cancel, or that only look as if they did."""
    shape = d.shape((2, 3, 4))
    axes = list(range(len(shape)))
    order = [axes.pop(d.integer(0, len(axes) - 1) - 1) for _ in shape]
    x = T.permute(g.input(shape), tuple(order))
    x = d.pick(lambda: x, lambda: T.relu(x), lambda: x + g.input([shape[axis] for axis in order]), x.contiguous)()
    return T.permute(x, tuple(order if d.chance(0.3) else map(order.index, range(len(shape)))))


@_pattern(weights=True)
def conv_batch_norm(d: Draw, g: Trace) -> Value | tuple[Value, ...]:
    """A second reader of the convolution forbids the folding."""
    convolved, channels = _convolution(d, g)
    x = _batch_norm(d, g, convolved, channels)
    x = _activation(d, x) if d.chance(0.4) else x
    return (x, convolved) if d.chance(0.15) else x


@_pattern(weights=True)
def conv_bias_max_pool(d: Draw, g: Trace) -> Value:
    x, channels = _convolution(d, g, lambda image: image.contiguous(memory_format=torch.channels_last))
    x = x + g.weight("offset", (channels, 1, 1))
    indices = not d.chance(0.4)
    return F.max_pool2d(x, 2, stride=d.maybe(1), padding=1, ceil_mode=d.maybe(True), return_indices=indices or OMIT)


@_pattern(weights=True)
def conv_pointwise(d: Draw, g: Trace) -> Value:
    x, channels = _convolution(d, g)
    for number in range(d.integer(1, 2)):
        shape = d.pick((channels, 1, 1), (1, channels, 1, 1), (), (1,))
        operand = g.weight(f"operand{number}", shape, between(0.25, 4, strict=True))
        x = g.step(d.pick("add", "mul", "sub", "div"), x, operand)
    return _activation(d, x) if d.chance(0.6) else x


@_pattern(weights=True)
def pad_conv(d: Draw, g: Trace) -> Value:
    return _convolution(d, g, lambda image: _padded(d, image))[0]


@_pattern()
def pad_pool(d: Draw, g: Trace) -> Value:
    x = _padded(d, _image(d, g, d.size(1, 33)))
    options = {"stride": d.maybe(1, 2), "padding": d.maybe(1), "ceil_mode": d.maybe(True)}
    if d.chance(0.5):
        return F.avg_pool2d(x, d.pick(2, 3), count_include_pad=d.maybe(False), **options)
    return F.max_pool2d(x, d.pick(2, 3), **options)


@_pattern()
def bias_dropout(d: Draw, g: Trace) -> Value:
    shape = d.shape((2, 3, 1), least=1)
    x = F.dropout(
        g.input(shape, _MILD) + g.input(shape[-1:], _MILD), p=d.pick(0.5, 0.1, 0.0, 1.0), training=d.maybe(False)
    )
    return x + g.input(shape, _MILD) if d.chance(0.5) else x


@_pattern()
def input_update(d: Draw, g: Trace) -> tuple[Value, ...]:
    """An optimiser's step: inputs change in place, and are read before and after."""
    shape = d.shape((1, 2, 3))
    weight, momentum, gradient = g.input(shape, _WRITTEN), g.input(shape, _WRITTEN), g.input(shape, _MILD)
    before = (d.pick(T.clone, T.neg, T.sum)(weight),) if d.chance(0.5) else ()
    momentum.mul_(d.pick(0.9, 0, 1)).add_(gradient, alpha=d.maybe(0.1, -1))
    d.pick(weight.add_, weight.copy_, weight.mul_, lambda step: weight.lerp_(step, 0.25))(momentum)
    return *before, d.pick(lambda: weight * momentum, lambda: weight, lambda: weight[..., ::2])()


@_pattern(weights=True)
def parameter_dict(d: Draw, g: Trace) -> Value:
    """Entries of a `ParameterDict`, one of them used twice."""
    width = d.size(1, 65)
    tied = g.weight("tied", (width, width), _WEIGHT)
    x = T.tanh(g.input((d.size(), width), _MILD) @ tied + g.weight("offset", (width,)))
    return x @ (T.t(tied) if d.chance(0.5) else tied)


def _attend(d: Draw, g: Trace, query: Value, key: Value, value: Value, sizes: tuple[int, int, int]) -> Value:
    queries, keys, width = sizes
    scores, scale = query @ T.transpose(key, -2, -1), d.pick(math.sqrt(width), 2.0, 8)
    scores = scores / scale if d.chance(0.5) else scores * (1 / scale)
    mask = d.pick(None, "added", "causal")
    if mask == "added":
        scores = scores + g.input((queries, keys), _MILD)
    elif mask == "causal":
        hidden = T.triu(g.input((queries, keys), dtype=torch.bool), diagonal=1)
        scores = T.masked_fill(scores, hidden, d.pick(-math.inf, -1e4))
    return T.softmax(scores, dim=-2 if mask is None and d.chance(0.2) else -1) @ value


@_pattern()
def attention(d: Draw, g: Trace) -> Value:
    lead, queries, keys, width = d.shape((2, 1), 1, 4), d.size(1, 65), d.size(1, 129), d.size(1, 33)
    query, key, value = (g.input((*lead, length, width), between(-2, 2, mild=True)) for length in (queries, keys, keys))
    return _attend(d, g, query, key, value, (queries, keys, width))


@_pattern(weights=True)
def transformer_block(d: Draw, g: Trace) -> Value:
    heads, length, depth = d.pick(1, 2), d.size(1, 33), d.size(3, 8)
    width = heads * depth
    x = g.input((d.size(1, 3), length, width), _MILD)
    normed = F.layer_norm(x, (width,))
    query, key, value = (
        T.transpose(T.unflatten(_linear(g, name, normed, width, width), -1, (heads, depth)), 1, 2) for name in "qkv"
    )
    mixed = T.flatten(T.transpose(_attend(d, g, query, key, value, (length, length, depth)), 1, 2), start_dim=2)
    x = x + _linear(g, "out", mixed, width, width)
    hidden = _activation(d, _linear(g, "up", F.layer_norm(x, (width,)), width, 2 * width))
    return x + _linear(g, "down", hidden, 2 * width, width)


@_pattern(weights=True)
def mixture_of_experts(d: Draw, g: Trace) -> Value:
    """Noisy top-k gating. Experts that tie with the k-th are all kept, since the order of ties is not defined."""
    tokens, width, experts = d.size(1, 129), d.size(1, 17), d.integer(2, 5)
    x = g.input((tokens, width), _MILD)
    clean = _linear(g, "gate", x, width, experts)
    noise = T.randn_like(clean) if d.chance(0.3) else g.input((tokens, experts), _MILD)
    logits = clean + noise * F.softplus(_linear(g, "noise", x, width, experts))
    lowest = T.topk(logits, d.integer(1, experts), dim=-1)[0][:, -1:]
    gates = T.softmax(T.masked_fill(logits, logits < lowest, -math.inf), dim=-1)
    outputs = T.relu(x @ g.weight("experts", (experts, width, width), _WEIGHT))
    return T.sum(outputs * T.unsqueeze(T.t(gates), -1), dim=0)


@_pattern(weights=True)
def residual_norm(d: Draw, g: Trace) -> Value | tuple[Value, ...]:
    """The norm as one operator, and spelled out as the runtimes' matchers expect it."""
    shape = (*d.shape((2, 1), 1, 65), d.size(3, 4103))
    total = g.input(shape, _MILD) + g.input(d.broadcast(shape), _MILD)
    scale, eps, centred = g.weight("scale", shape[-1:]), d.pick(1e-5, 1e-2), not d.chance(0.4)
    if d.chance(0.5):
        axis = d.pick(-1, -1, 0)
        x = total - T.mean(total, dim=axis, keepdim=True) if centred else total
        spread = T.mean(T.pow(x, 2), dim=axis, keepdim=True) + eps
        x = (x * T.rsqrt(spread) if d.chance(0.5) else x / T.sqrt(spread)) * scale
    else:
        x = (F.layer_norm if centred else F.rms_norm)(total, shape[-1:], weight=scale, eps=eps)
    x = x + g.weight("shift", shape[-1:]) if d.chance(0.5) else x
    return (x, total) if d.chance(0.3) else x


def _bounded(d: Draw, x: Value) -> Value:
    signed = d.dtype.is_signed
    bounds = (0, 1, 6, 2.5, -1, -0.5, -4) if d.floating else (0, 1, 6, 3, *(-1, -2, -4) * signed)
    first, second = (float(bound) if d.floating else bound for bound in (d.pick(*bounds), d.pick(*bounds)))
    low, high = sorted((first, second))
    moves: list[Callable[[], Value]] = [
        lambda: T.relu(x),
        lambda: T.clamp(x, min=low, max=high),
        lambda: T.relu(x),
        lambda: T.clamp(x, min=first, max=second),
        lambda: T.clamp(x, **{d.pick("min", "max"): first}),
        lambda: F.hardtanh(x, min_val=low, max_val=high),
        lambda: F.relu6(x),
    ]
    return d.pick(*moves)()


@_pattern(_NUMBERS)
def clamp_chain(d: Draw, g: Trace) -> Value:
    """Bounds of either sign and in either order, whose ranges nest, cross or miss each other."""
    x = g.input(d.shape())
    for _ in range(d.pick(2, 2, 3)):
        x = _bounded(d, x)
    return x


@_pattern(_NUMBERS)
def scalar_chain(d: Draw, g: Trace) -> Value:
    """Constants that fold into one, among them those that look like an identity."""
    x = g.input(d.shape(), Domain(mild=not d.floating))
    for _ in range(d.integer(2, 4)):
        name = d.pick("mul", "add", "sub", "rsub", "div")
        x = g.step(name, x, d.pick(1, 2, 3, 1.0, -0.5) if name == "div" else d.scalar())
    return x


@_pattern(_NUMBERS)
def cast_pair(d: Draw, g: Trace) -> Value:
    """There and back, which loses something whenever the type in the middle is narrower."""
    middle = d.pick(*(dtype for dtype in (*_NUMBERS, torch.bool) if dtype != d.dtype))
    # A float outside an integer type's range has no defined conversion.
    crosses = middle != torch.bool and middle.is_floating_point != d.floating
    low = -100 if middle.is_signed and d.dtype.is_signed else 0
    x = g.input(d.shape(), between(low, 100, strict=True) if crosses else Domain()).to(middle)
    x = T.abs(x) if middle != torch.bool and d.chance(0.25) else x
    x = x.to(d.dtype)
    return x + 1 if d.chance(0.3) else x


@_pattern(weights=True)
def linear_activation(d: Draw, g: Trace) -> Value:
    lead, taken, made = d.shape((1, 2, 0), 0, 65), d.size(1, 1025), d.size(1, 65)
    x = g.input((*lead, taken), _MILD)
    if d.chance(0.4):
        x = x @ g.weight("matrix", (taken, made), _WEIGHT) + g.weight("offset", d.broadcast((*lead, made)))
    else:
        x = _linear(g, "layer", x, taken, made)
    x = _batch_norm(d, g, x, made) if len(lead) == 1 and d.chance(0.2) else x
    x = _activation(d, x)
    return x + g.input((*lead, made), _MILD) if d.chance(0.3) else x


@_pattern()
def transposed_matmul(d: Draw, g: Trace) -> Value:
    """Only a swap of the last two axes, and only a scalar factor, may be absorbed."""
    lead, rows, inner, columns = d.shape((0, 1, 2), 1, 4), d.size(1, 65), d.size(1, 257), d.size(1, 65)

    def operand(*shape: int) -> Value:
        axis = d.pick(-2, None, 0)
        if axis is None:
            return g.input(shape, _MILD)
        stored = list(shape)
        stored[axis], stored[-1] = stored[-1], stored[axis]
        return T.transpose(g.input(stored, _MILD), axis, -1)

    left = operand(*lead, rows, inner)
    left = left * d.scalar() if d.chance(0.3) else left
    x = left @ (g.input((inner,), _MILD) if d.chance(0.15) else operand(*d.pick(lead, ()), inner, columns))
    return d.pick(lambda: x / 2, lambda: T.transpose(x, 0, -1), lambda: x * d.scalar())()


@_pattern(_NUMBERS)
def split_cat(d: Draw, g: Trace) -> Value:
    """Joined again in order, which is the identity, or nearly so."""
    shape = list(d.shape((1, 2, 3), least=1))
    axis, count = d.integer(0, len(shape) - 1), d.integer(2, 3)
    sizes = [shape[axis]] * count if d.chance(0.5) else [shape[axis], *(d.integer(1, 3) for _ in range(count - 1))]
    shape[axis] = sum(sizes)
    split = T.split(g.input(shape), sizes, dim=axis)
    order = d.pick(range(count), range(count)[::-1], range(1, count), (0, *range(count)))
    parts = [T.relu(split[number]) if d.chance(0.2) else split[number] for number in order]
    if len(set(sizes)) == 1 and d.chance(0.5):
        return d.pick(T.cat, T.stack)(parts, dim=d.axis(len(shape)))
    return T.cat(parts, dim=axis)


@_pattern()
def log_of_probability(d: Draw, g: Trace) -> Value:
    """The logarithm shows an error in the tail that the probability hides."""
    shape = d.shape((1, 2, 3))
    x = g.input(shape)
    return T.log(T.softmax(x, dim=d.axis(len(shape))) if d.chance(0.5) else T.sigmoid(x))


@_pattern()
def spelled_activation(d: Draw, g: Trace) -> Value:
    """Activations from their parts, with the usual constants and with others that must not match."""
    x = g.input(d.shape(), _MILD)
    moves: list[Callable[[], Value]] = [
        lambda: x * T.sigmoid(x * d.pick(1.702, 1, -1) if d.chance(0.5) else x),
        lambda: x * d.pick(0.5, 0.45) * (T.erf(x / d.pick(math.sqrt(2), 1.4, 2)) + 1),
        lambda: x * 0.5 * (T.tanh((x + T.pow(x, 3) * d.pick(0.044715, 0.04)) * math.sqrt(2 / math.pi)) + 1),
        lambda: x * F.relu6(x + d.pick(3, 2)) / d.pick(6, 5),
        lambda: x * T.tanh(F.softplus(x, beta=d.maybe(2))),
        lambda: T.maximum(x, x * d.pick(0.1, 2, -0.5)),
    ]
    return d.pick(*moves)()
