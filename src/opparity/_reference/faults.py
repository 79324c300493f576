"""Common faults of kernels, as hooks on an exact replay. An error that follows one of them is named after it."""

import functools
from collections.abc import Iterator, Sequence

import torch

from opparity._aten.precision import inexact, to_digits, unit
from opparity._aten.undefined import Arguments, Results
from opparity._cases.case import dtype_name, leaves, substitute
from opparity._reference.algorithms import terms_of
from opparity._reference.replay import Evaluate, Hook
from opparity._reference.tape import Node, Ref

_FORMATS = (
    ("TF32", 2.0**-11, False),
    ("TF32", 2.0**-11, True),
    ("bfloat16", 2.0**-8, False),
    ("float8_e4m3fn", 2.0**-4, False),
    ("float8_e5m2", 2.0**-3, False),
)
"""Each with its unit, and whether values are truncated to it. Float16 has the digits of TF32."""
_BLOCKS = (1, 8, 16, 32, 64, 128, 256)
_MOST_STEPS, _MOST_WORK = 4096, 2**27
_FACTORS = {"mm": ("self", "mat2"), "bmm": ("self", "mat2"), "addmm": ("mat1", "mat2"), "baddbmm": ("batch1", "batch2")}
_FACTORS |= {"mv": ("self", "vec"), "addmv": ("mat", "vec"), "dot": ("self", "tensor")}


def that_fit(nodes: Sequence[Node]) -> Iterator[tuple[str, Hook]]:
    """The faults that these operators could have, each with its description."""
    products = (leaves(node.arguments, Ref) for node in nodes if node.semantics.kind)
    units = [max((unit(ref.dtype) for ref in operands if inexact(ref.dtype)), default=1) for operands in products]
    for name, rounding, truncate in _FORMATS:
        if units and rounding > min(units):
            yield f"as if the operands were {name}", functools.partial(_narrow_operands, rounding, truncate)
    for approximate in {node.arguments.get("approximate", "none") for node in nodes if _is_gelu(node)}:
        other, text = ("tanh", "its tanh approximation") if approximate == "none" else ("none", "the exact one")
        yield f"as if GELU were {text}", functools.partial(_other_gelu, other)
    if not (sums := [node for node in nodes if _adds(node)]):
        return
    yield "as if the last term of each sum were left out", _without_last_term
    depth = max(node.semantics.depth for node in sums)
    work = max(node.semantics.depth * torch.Size(node.results[0].shape).numel() for node in sums if node.results[0])
    for block in (b for b in _BLOCKS if 1 < depth / b <= _MOST_STEPS and work / b <= _MOST_WORK):
        for dtype in (torch.bfloat16, torch.float16):
            yield f"as if accumulated in {dtype_name(dtype)}", functools.partial(_accumulating, dtype, block)


def _is_gelu(node: Node) -> bool:
    return node.semantics.name in ("gelu", "gelu_backward")


def _other_gelu(approximate: str, node: Node, arguments: Arguments, evaluate: Evaluate) -> Results:
    return evaluate(node, arguments | {"approximate": approximate} if _is_gelu(node) else arguments)


def _adds(node: Node) -> bool:
    real = all(ref.dtype.is_floating_point and 0 not in ref.shape for ref in leaves(node.arguments, Ref))
    known = node.semantics.reduces or _FACTORS.get(node.semantics.name, ("",))[0] in node.arguments
    return known and real and node.semantics.depth > 1 and not node.written


def _narrow_operands(rounding: float, truncate: bool, node: Node, arguments: Arguments, evaluate: Evaluate) -> Results:
    def narrow(values: torch.Tensor) -> torch.Tensor:
        return to_digits(values, rounding, truncate) if values.is_floating_point() else values

    if not node.semantics.kind:
        return evaluate(node, arguments)
    factors = _FACTORS.get(node.semantics.name) or arguments.keys() - {"bias"}
    narrowed = substitute({name: value for name, value in arguments.items() if name in factors}, torch.Tensor, narrow)
    return evaluate(node, arguments | narrowed)


def _partial_sums(node: Node, arguments: Arguments, block: int, start: int = 0) -> Iterator[torch.Tensor]:
    """Of each block of terms from `start` on, which may count from the end."""
    if node.semantics.reduces:
        terms = terms_of(arguments)
        assert terms is not None
        return (part.sum(-1) for part in terms[..., start:].split(block, -1))
    left, right = (arguments[name] for name in _FACTORS[node.semantics.name])
    right = right if right.ndim > 1 else right[:, None]
    return map(torch.matmul, left[..., start:].split(block, -1), right[..., start:, :].split(block, -2))


def _changed(node: Node, arguments: Arguments, evaluate: Evaluate, change: torch.Tensor) -> Results:
    """The results, had the sum of the terms been larger by `change`."""
    (result,) = evaluate(node, arguments)
    factor = 1 / node.semantics.depth if node.semantics.averages else arguments.get("alpha", 1)
    return [result + change.view_as(result) * factor]


def _without_last_term(node: Node, arguments: Arguments, evaluate: Evaluate) -> Results:
    if not _adds(node):
        return evaluate(node, arguments)
    return _changed(node, arguments, evaluate, -next(_partial_sums(node, arguments, 1, -1)))


def _accumulating(dtype: torch.dtype, block: int, node: Node, arguments: Arguments, evaluate: Evaluate) -> Results:
    if not _adds(node):
        return evaluate(node, arguments)
    exact = rounded = torch.zeros((), dtype=torch.float64)
    for part in _partial_sums(node, arguments, block):
        exact, rounded = exact + part, (rounded + part).to(dtype).double()
    return _changed(node, arguments, evaluate, rounded - exact)
