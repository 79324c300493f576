"""Calls the operator of a tape's node on other arguments."""

from collections.abc import Callable
from typing import Any

import torch

from opparity import _torch_private as private
from opparity._aten.precision import inexact, wide
from opparity._aten.undefined import Arguments, Results
from opparity._cases.case import leaves, substitute
from opparity._reference.tape import Node, Ref, result_tensors


def invoke(node: Node, arguments: Arguments, function: Callable[..., Any] | None = None) -> Results:
    """Call the operator on contiguous copies. Nothing that was passed in is changed."""
    prepare = (lambda tensor: tensor) if node.semantics.reads_strides else torch.Tensor.contiguous

    def copy(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.clone(memory_format=torch.contiguous_format)

    arguments = {
        key: substitute(v, torch.Tensor, copy if key in node.written else prepare) for key, v in arguments.items()
    }
    arguments = substitute(arguments, torch.device, lambda _: torch.device("cpu"))
    if node.semantics.transposes and not _is_contiguous(node.arguments["A"]):
        arguments["A"] = arguments["A"].mT.contiguous().mT
    names = list(arguments)
    keywords = {name: arguments[name] for name in names[node.positional :]}
    positional = [arguments[name] for name in names[: node.positional]]
    if node.semantics.only_formula and node.semantics.formula and positional[0].dtype == torch.float64:
        return [node.semantics.formula(*positional, **keywords)]
    if function is None and node.semantics.accurate and not node.written:
        function = node.semantics.accurate if leaves(positional, torch.Tensor)[0].dtype == torch.float64 else None
    returned = (function or node.op)(*positional, **keywords)
    results = result_tensors([arguments[name] for name in node.written], returned)
    return results[: len(node.results)]


def _is_contiguous(ref: Ref) -> bool:
    return torch.empty_strided(ref.shape, ref.strides, device="meta").is_contiguous()


def takes_dtype(node: Node) -> bool:
    return any(parameter.name == "dtype" for parameter in private.parameters(node.op))


def widened(node: Node, arguments: Arguments) -> Arguments:
    arguments = substitute(arguments, torch.dtype, wide)
    result = next((ref for ref in node.results if ref), None)
    if result and inexact(result.dtype):
        if takes_dtype(node) and not any(inexact(ref.dtype) for ref in leaves(node.arguments, Ref)):
            arguments["dtype"] = wide(result.dtype)
        arguments |= node.semantics.widen(arguments, result.dtype)
    if arguments.get("half_to_float"):
        arguments["half_to_float"] = False
    return arguments
