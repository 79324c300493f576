"""Random programs. Each is a sequence of moves, and a move adds a few steps that suit the values at hand."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from opparity._cases.case import Domain
from opparity._cases.draw import Arguments, Draw
from opparity._catalog.op import FLOATS, INTEGERS
from opparity._catalog.sampling import MOST_STEPS, Sampled, Unfit
from opparity._catalog.tracing import F, T, Value, declare_composite

Move = Callable[[Sampled], object]

_SMOOTH = ("tanh", "sigmoid", "sin", "cos", "erf", "square", "nn.functional.gelu", "nn.functional.silu")
_MOST_ATTEMPTS = 40


def _floating(g: Sampled, x: Value) -> bool:
    return g.dtype(x).is_floating_point


def _with_axes(g: Sampled, least: int = 1) -> Value:
    return g.choose(lambda value: len(g.shape(value)) >= least)


def _axis(g: Sampled, x: Value) -> int:
    return g.d.integer(0, len(g.shape(x)) - 1)


def _along(axis: int, index: Any) -> Any:
    return (*[slice(None)] * axis, index) if axis else index


def _scalar(g: Sampled, x: Value) -> Any:
    return g.d.pick(2, 0.5, -1, 1, 0, -1.5) if _floating(g, x) else g.d.pick(2, 1, 3, 0, 7, 100)


def _partner(g: Sampled, x: Value) -> Value:
    """A second operand that broadcasts to `x`: a value of the program, or a new input."""
    if g.d.chance(0.6):
        return g.choose(lambda other: g.shape(other) == g.shape(x) and (other is not x or g.d.chance(0.3)))
    return g.fresh(g.d.broadcast(g.shape(x)), g.dtype(x))


def _unary(g: Sampled) -> None:
    x = g.choose()
    name = g.d.pick("neg", "abs", "relu", "clone", *(_SMOOTH if _floating(g, x) else ("bitwise_not", "sign", "square")))
    result = g.step(name, x)
    if name in _SMOOTH:
        g.rounded(result)


def _binary(g: Sampled) -> None:
    x = g.choose()
    bitwise = () if _floating(g, x) else ("bitwise_and", "bitwise_or", "bitwise_xor")
    name = g.d.pick("add", "mul", "sub", "maximum", "minimum", *bitwise)
    g.rounded(g.step(name, x, _partner(g, x)))


def _with_scalar(g: Sampled) -> None:
    x = g.choose()
    name = g.d.pick("add", "mul", "sub", "rsub", "clamp_min", "clamp_max")
    g.rounded(g.step(name, x, _scalar(g, x)))


def _stepwise(g: Sampled) -> None:
    """Functions with jumps, on values that no rounding has touched."""
    x = g.choose(g.exact)
    if g.d.chance(0.5):
        mask = g.step(g.d.pick("gt", "le", "eq", "ne"), x, _scalar(g, x))
        T.where(mask, x, _partner(g, x)) if g.d.chance(0.5) else T.masked_fill(x, mask, _scalar(g, x))
    elif _floating(g, x):
        g.step(g.d.pick("floor", "ceil", "round", "sign"), x)
    else:
        name = g.d.pick("remainder", "floor_divide", "fmod", "bitwise_right_shift")
        g.step(name, x, g.d.pick(2, 3, 7))


def _cast(g: Sampled) -> None:
    x = g.choose()
    g.rounded(x.to(g.d.pick(*(dtype for dtype in (FLOATS if _floating(g, x) else INTEGERS) if dtype != g.dtype(x)))))


def _view_of(g: Sampled, x: Value) -> Value:
    d, axis = g.d, _axis(g, x)
    length = g.shape(x)[axis]
    parts = (slice(1, None), slice(None, -1), slice(None, None, 2), slice(1, None, 2))
    views: list[Callable[[], Value]] = [
        lambda: x[_along(axis, d.pick(*parts) if length > 1 else slice(None))],
        lambda: T.transpose(x, axis, _axis(g, x)),
        lambda: T.select(x, axis, d.pick(0, -1)),
        lambda: T.unsqueeze(x, axis),
        lambda: T.movedim(x, axis, -1),
        lambda: T.diagonal(x, offset=d.maybe(1, -1)),
        lambda: T.unflatten(x, axis, (next((n for n in (2, 3) if length % n == 0), 1), -1)),
        lambda: T.chunk(x, 2, dim=axis)[d.pick(0, -1)],
    ]
    view = d.pick(*views)()
    if 0 in g.shape(view):
        raise Unfit
    return view


def _view(g: Sampled) -> None:
    _view_of(g, _with_axes(g))


def _rearrange(g: Sampled) -> None:
    d, x = g.d, _with_axes(g)
    axis = _axis(g, x)
    moves: list[Callable[[], Value]] = [
        lambda: T.flip(x, (axis,)),
        lambda: T.roll(x, d.pick(1, -1, 2), dims=axis),
        lambda: T.cat([x, g.choose(lambda other: g.shape(other) == g.shape(x))], dim=axis),
        lambda: T.stack([x, g.choose(lambda other: g.shape(other) == g.shape(x))], dim=axis),
        lambda: T.flatten(x),
        lambda: T.reshape(x, (g.shape(x)[-1], -1)),
        lambda: x.contiguous(),
        lambda: x.expand(2, *[-1] * len(g.shape(x))),
        lambda: F.pad(x, d.pick((1, 0), (0, 2), (1, 1))),
        lambda: T.tril(x),
        lambda: T.index_select(x, axis, g.given(d.indices((d.integer(1, 5),), g.shape(x)[axis]))),
    ]
    d.pick(*moves)()


def _reduce(g: Sampled) -> None:
    d, x = g.d, _with_axes(g)
    names = ["sum", "amax", "amin", "cumsum", *["mean", "logsumexp", "softmax", "log_softmax"] * _floating(g, x)]
    name = d.pick(*names)
    keepdim = {} if name in ("cumsum", "softmax", "log_softmax") else {"keepdim": d.maybe(True)}
    g.rounded(T.sum(x) if name == "sum" and d.chance(0.4) else g.step(name, x, dim=_axis(g, x), **keepdim))


def _layer(g: Sampled) -> None:
    x = g.choose(lambda value: g.shape(value) and _floating(g, value))
    width, other = g.shape(x)[-1], g.d.integer(1, 9)
    moves: list[Callable[[], Value]] = [
        lambda: x @ g.fresh((width, other), g.dtype(x)),
        lambda: F.linear(x, g.fresh((other, width), g.dtype(x)), bias=g.fresh((other,), g.dtype(x))),
        lambda: F.layer_norm(x, (width,), eps=0.1),
    ]
    g.rounded(g.d.pick(*moves)())


def _write(g: Sampled, target: Value, source: Value, index: Any = None) -> None:
    """Update `target`, or `target[index]`, from `source`."""
    names = ("copy_", "__setitem__", "add_", "mul_", "_foreach_add_", "_foreach_mul_", "_foreach_copy_", "sub_")
    name = g.d.pick(*names)
    if name == "__setitem__":
        target[... if index is None else index] = source
        return
    part = target if index is None else target[index]
    if name.startswith("_foreach"):
        if g.shape(part) != g.shape(source) or g.dtype(part) != g.dtype(source):
            raise Unfit
        g.step(name, [part], [source])
    else:
        g.step(f"Tensor.{name}", part, source)
    if "copy" not in name:
        g.rounded(part)


def _destination(g: Sampled) -> Value:
    """Inputs are favoured, because a compiler has to write those in place and may rename anything else."""
    inputs_only = g.d.chance(0.6)
    return g.choose(lambda v: g.shape(v) and g.writable(v) and (v in g.inputs or not inputs_only))


def _update(g: Sampled) -> None:
    x = _destination(g)
    x = _view_of(g, x) if g.d.chance(0.5) else x
    if g.d.chance(0.6):
        _write(g, x, _partner(g, x))
    elif g.d.chance(0.6):
        g.rounded(g.step(f"Tensor.{g.d.pick('add_', 'mul_', 'fill_', 'clamp_min_')}", x, _scalar(g, x)))
    else:
        g.step(f"Tensor.{g.d.pick('neg_', 'relu_', 'zero_', 'abs_')}", x)


def _scatter(g: Sampled) -> None:
    x = _destination(g)
    axis, shape, count = _axis(g, x), g.shape(x), g.d.integer(1, 4)
    index = g.given(g.d.indices((count,), shape[axis]))
    if g.d.chance(0.6):
        g.rounded(x.index_add_(axis, index, g.fresh((*shape[:axis], count, *shape[axis + 1 :]), g.dtype(x))))
    else:
        x.index_fill_(axis, index, _scalar(g, x))


def _update_from_itself(g: Sampled) -> None:
    """The source is the destination in another order. Eager needs a copy in between, which compilers like to drop."""
    d, x = g.d, _destination(g)
    axis, other = _axis(g, x), _axis(g, x)
    length = g.shape(x)[axis]
    if length < 2:
        raise Unfit
    shift, half = d.integer(1, min(length - 1, 3)), length // 2
    late, early = _along(axis, slice(shift, None)), _along(axis, slice(None, -shift))
    copies: list[Callable[[Value], Value]] = [T.clone, T.clone, T.neg, lambda v: g.rounded(v * _scalar(g, v))]
    copy = d.pick(*copies)
    moves: list[Callable[[], tuple[Value, Any]]] = [
        lambda: (T.flip(x, (axis,)), None),
        lambda: (copy(x[early]), late),
        lambda: (copy(x[late]), early),
        lambda: (copy(x)[early], late),
        lambda: (T.roll(x, shift, dims=axis), None),
        lambda: (copy(T.transpose(x, axis, other)), None),
        lambda: (copy(x[_along(axis, slice(None, 1))]), None),
        lambda: (x[_along(axis, slice(None, half))], _along(axis, slice(-half, None))),
    ]
    _write(g, x, *d.pick(*moves)())


def _inputs(g: Sampled) -> None:
    d = g.d
    shape = d.shape((2, 1, 3), least=1)
    if len(shape) > 1 and shape[-1] <= 64 and shape[-2] <= 64 and d.chance(0.25):
        shape = (*shape[:-1], shape[-2])
    if d.chance(0.1):
        for tensor in d.twice(d.tensor(shape, Domain(mild=True))):
            g.given(tensor)
    else:
        g.fresh(shape)


def _programs(name: str, dtypes: Sequence[torch.dtype], moves: Sequence[Move]) -> None:
    """A move that is listed twice is made twice as often."""

    def generate(d: Draw) -> Arguments:
        g = Sampled(d, name)
        _inputs(g)
        length = d.integer(2, MOST_STEPS)
        for _ in range(_MOST_ATTEMPTS):
            if len(g.steps) >= length:
                break
            with g.attempt():
                d.pick(*moves)(g)
        return g.finished()

    declare_composite(name, generate, dtypes)


_PURE = (_unary, _binary, _with_scalar, _view, _rearrange, _reduce)
_programs("programs.mixed", FLOATS, (*_PURE, _binary, _view, _stepwise, _cast, _layer, _update, _update_from_itself))
_programs(
    "programs.mutating",
    (*FLOATS, torch.int64, torch.int32),
    (*_PURE, _scatter, *[_update] * 3, *[_update_from_itself] * 5),
)
_programs("programs.integer", INTEGERS, (*_PURE, _unary, _unary, _stepwise, _stepwise, _cast, _update))
