"""PyTorch's operators in the NumPy-like names that JAX and MLX share. `xp` is the framework's module of arrays.

Each entry is the source of a function with PyTorch's own parameters, so a keyword that it lacks is unsupported. It
calls the framework's own operator, and adds only what PyTorch's signature asks for. `{name}` is a function that each
framework keeps in a place of its own.
"""

import functools
import inspect
import string
from collections.abc import Mapping
from typing import ClassVar

from opparity._cases.case import Case, Tensor
from opparity._targets.base import Unsupported
from opparity._targets.frameworks.adapter import Framework

TABLE: dict[str, str] = {}


def _declare(names: str, parameters: str, body: str) -> None:
    """A name may be `ours=theirs`, and `NAME` in the body stands for theirs."""
    for entry in names.split():
        ours, _, theirs = entry.partition("=")
        source = body.replace("NAME", theirs or ours.rpartition(".")[2])
        TABLE[ours.replace("F.", "nn.functional.")] = f"lambda {parameters}: {source}"


_declare(
    "abs absolute=abs neg=negative negative sign square reciprocal sqrt exp expm1 log log2 log10 log1p sin cos tan "
    "sinh cosh tanh F.tanh asin=arcsin arcsin acos=arccos arccos atan=arctan arctan asinh=arcsinh arcsinh "
    "acosh=arccosh arccosh atanh=arctanh arctanh deg2rad=radians rad2deg=degrees floor ceil real imag conj isnan isinf "
    "isposinf isneginf isfinite logical_not special.expm1 special.log1p zeros_like ones_like",
    "x",
    "xp.NAME(x)",
)
_declare(
    "rsqrt erf special.erf erfinv special.erfinv sigmoid F.sigmoid special.expit=sigmoid bitwise_not F.relu F.relu6 "
    "F.selu F.silu F.mish F.hardswish F.softsign F.logsigmoid F.softplus F.hardtanh F.hardsigmoid erfc special.erfc "
    "exp2 special.exp2 sinc trunc signbit lgamma special.gammaln=lgamma digamma special.digamma i0 special.i0 "
    "special.i0e special.i1 special.i1e special.ndtr special.ndtri special.log_ndtr special.entr logit linalg.det",
    "x",
    "{NAME}(x)",
)
_declare(
    "add sub=subtract subtract mul=multiply multiply div=divide divide true_divide=divide floor_divide remainder "
    "pow=power atan2=arctan2 arctan2 logaddexp maximum minimum eq=equal ne=not_equal not_equal lt=less less "
    "le=less_equal less_equal gt=greater greater ge=greater_equal greater_equal logical_and logical_or bitwise_and "
    "bitwise_or bitwise_xor bitwise_left_shift=left_shift bitwise_right_shift=right_shift matmul linalg.matmul "
    "mm=matmul bmm=matmul mv=matmul dot=matmul inner outer kron clamp_min=maximum clamp_max=minimum",
    "x, y",
    "xp.NAME(x, y)",
)
_declare("hypot copysign nextafter fmod fmax fmin xlogy logical_xor gcd lcm", "x, y", "{NAME}(x, y)")
_declare(
    "sum mean prod amax=max amin=min all any", "x, dim=None, keepdim=False", "xp.NAME(x, axis=dim, keepdims=keepdim)"
)
_declare("argmax argmin", "x, dim=None, keepdim=False", "xp.NAME(x, axis=dim, keepdims=keepdim)")
_declare("logsumexp special.logsumexp", "x, dim, keepdim=False", "{logsumexp}(x, axis=dim, keepdims=keepdim)")
_declare(
    "var std", "x, dim=None, *, correction=1, keepdim=False", "xp.NAME(x, axis=dim, ddof=correction, keepdims=keepdim)"
)
_declare("cumsum cumprod", "x, dim", "xp.NAME(x, axis=dim)")
_declare("logcumsumexp", "x, dim", "{logcumsumexp}(x, axis=dim % max(x.ndim, 1))")
_declare(
    "softmax special.softmax F.softmax log_softmax special.log_softmax F.log_softmax", "x, dim", "{NAME}(x, axis=dim)"
)
_declare("F.glu", "x, dim=-1", "{glu}(x, axis=dim)")
_declare("F.gelu", "x, approximate='none'", "({gelu_tanh} if approximate == 'tanh' else {gelu})(x)")
_declare("F.elu F.celu", "x, alpha=1.0", "{NAME}(x, alpha)")
_declare("F.leaky_relu", "x, negative_slope=0.01", "{leaky_relu}(x, negative_slope)")
_declare("F.linear", "x, weight, bias=None", "x @ weight.T if bias is None else x @ weight.T + bias")
_declare("round", "x, decimals=0", "xp.round(x, decimals)")
_declare("clamp clip", "x, min=None, max=None", "xp.clip(x, min, max)")
_declare("where", "condition, x, y", "xp.where(condition, x, y)")
_declare("isclose", "x, y, rtol=1e-05, atol=1e-08, equal_nan=False", "xp.isclose(x, y, rtol, atol, equal_nan)")
_declare(
    "nan_to_num", "x, nan=0.0, posinf=None, neginf=None", "xp.nan_to_num(x, nan=nan, posinf=posinf, neginf=neginf)"
)
_declare("einsum", "equation, *operands", "xp.einsum(equation, *operands)")
_declare("tensordot", "x, y, dims=2", "xp.tensordot(x, y, dims)")
_declare("trace", "x", "xp.trace(x)")
_declare("linalg.inv inverse=inv", "x", "xp.linalg.NAME(x)")
_declare(
    "linalg.solve",
    "x, y",
    "xp.linalg.solve(x, y[..., None])[..., 0] if y.ndim > 1 and y.shape == x.shape[:-1] else xp.linalg.solve(x, y)",
)
_declare("linalg.cross", "x, y, dim=-1", "xp.linalg.cross(x, y, axis=dim)")
_declare("msort", "x", "xp.sort(x, axis=0)")
_declare("reshape Tensor.view=reshape broadcast_to permute=transpose tile", "x, shape", "xp.NAME(x, tuple(shape))")
_declare("transpose=swapaxes movedim=moveaxis", "x, first, second", "xp.NAME(x, first, second)")
_declare("unsqueeze", "x, dim", "xp.expand_dims(x, dim)")
_declare("diagonal", "x, offset=0, dim1=0, dim2=1", "xp.diagonal(x, offset, dim1, dim2)")
_declare("triu tril diag", "x, diagonal=0", "xp.NAME(x, diagonal)")
_declare("roll", "x, shifts, dims=None", "xp.roll(x, shifts, dims)")
_declare("cat=concatenate stack", "tensors, dim=0", "xp.NAME(list(tensors), axis=dim)")
_declare("index_select", "x, dim, index", "xp.take(x, index.reshape(-1), axis=dim)")
_declare("take", "x, index", "xp.take(x, index)")
_declare("take_along_dim", "x, index, dim=None", "xp.take_along_axis(x, index, axis=dim)")
_declare("F.embedding", "index, weight", "weight[index]")
_declare("fft.fft fft.ifft fft.rfft fft.irfft", "x, n=None, dim=-1", "xp.fft.NAME(x, n=n, axis=dim)")
_declare("fft.fft2 fft.ifft2 fft.rfft2", "x, dim=(-2, -1)", "xp.fft.NAME(x, axes=dim)")
_declare("fft.fftn fft.ifftn fft.rfftn fft.fftshift fft.ifftshift", "x, dim=None", "xp.fft.NAME(x, axes=dim)")
_CASTS = "float=float32 half=float16 bfloat16 double=float64 long=int64 int=int32 short=int16 char=int8 byte=uint8"
_declare(" ".join(f"Tensor.{entry}" for entry in _CASTS.split()), "x", "x.astype(xp.NAME)")


class Tabled(Framework):
    places: ClassVar[Mapping[str, str]]
    """The source of each `{name}` that the framework has."""

    def operator(self, case: Case) -> str:
        source = TABLE.get(case.op)
        needed = [name for _, name, _, _ in string.Formatter().parse(source or "") if name]
        if source is None or not self.places.keys() >= set(needed):
            raise Unsupported(f"{self.package} has no counterpart of it in opparity's table")
        try:
            given = _signature(case.op).bind(*case.args, **case.kwargs).arguments
        except TypeError:
            raise Unsupported(f"its counterpart in {self.package} lacks one of its arguments") from None
        if given.get("dim") in ((), []) or not isinstance(given.get("x", Tensor((), case.dtype)), Tensor):  # type: ignore[arg-type]
            raise Unsupported("PyTorch alone takes an empty `dim` for all axes, and a number for the first tensor")
        return source.format_map(self.places)


@functools.cache
def _signature(name: str) -> inspect.Signature:
    return inspect.signature(eval(f"{TABLE[name].partition(': ')[0]}: None"))


def places(module: str, names: str) -> dict[str, str]:
    """A name may be `ours=theirs`."""
    pairs = (entry.partition("=") for entry in names.split())
    return {ours: f"{module}.{theirs or ours}" for ours, _, theirs in pairs}
