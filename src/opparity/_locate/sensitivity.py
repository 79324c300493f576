"""Which modules of a model cannot take a narrow dtype, found by rounding the calls of one module at a time."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from opparity._aten.precision import is_float8
from opparity._cases.case import Var, dtype_name, substitute
from opparity._cases.tree import is_private
from opparity._checks.budget import relative_error
from opparity._checks.subject import Subject
from opparity._core.errors import UsageError, summary, unknown
from opparity._core.settings import READERS
from opparity._core.text import columns, percent
from opparity._locate import locating
from opparity._locate.pairs.side import Side
from opparity._locate.tracing import trace_of
from opparity._models.graph import Node

_DTYPES = (torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2)
_SHORT = {"bf16": "bfloat16", "fp16": "float16", "half": "float16", "float8": "float8_e4m3fn", "fp8": "float8_e4m3fn"}
_PRODUCTS = ("linear", "mm", "matmul", "einsum", "conv", "attention", "lstm", "gru", "rnn")
_MASKED = -1e9
"""A model in a narrow dtype masks with that dtype's lowest number in place of anything this low."""
_ROWS_SHOWN = 20


@dataclass(frozen=True)
class Row:
    module: str
    """As in `named_modules()`. It stands for the module's own calls, without its children's."""
    error: float
    """The relative L2 error of the model's results, when only this module is narrow."""
    headroom: float
    """The dtype's largest number over the largest that the module meets. Below 1 it overflows."""


class Sensitivity:
    """Prints as a table."""

    def __init__(self, subject: Subject, dtype: Any) -> None:
        self.dtype = _dtype_named(dtype)
        try:
            trace = trace_of(subject, subject.function, locating.whole_call(subject, False), replayable=True).trace
        except Exception as error:
            raise UsageError(f"{subject.name} does not run on the CPU: {summary(error.__cause__ or error)}") from error
        with torch.no_grad():
            self._side = side = Side(trace.graph())
            # A side keeps no value that is later written to through a view.
            rerun = side.graph.run(side.graph.nodes, side.graph.sources) if side.graph.unsteady else {}
        self._real = {
            value: tensor
            for value, tensor in (rerun | side.values).items()
            if isinstance(tensor, torch.Tensor) and (tensor.is_floating_point() or tensor.is_complex())
        }
        self._outputs = [v for path, v in side.graph.outputs.items() if side.is_real(v) and not is_private(path)]
        if not self._outputs or side.rounding > torch.finfo(torch.float32).eps:
            raise UsageError(f"{subject.name} must compute in float32 or float64, and return a floating-point tensor.")
        self._nodes: dict[str, list[Node]] = {}
        for node in filter(self._narrows, side.graph.nodes):
            self._nodes.setdefault(node.place.module, []).append(node)
        rows = [Row(module, self._error([module]), self._headroom(nodes)) for module, nodes in self._nodes.items()]
        self.rows: tuple[Row, ...] = tuple(sorted(rows, key=lambda row: (-row.error, row.headroom)))
        """The worst first."""
        self.error = self._error(self._nodes)
        """With every module narrow."""

    def keep(self, budget: float) -> list[str]:
        """The modules to leave in float32, so that the error with all the others narrow is within `budget`.

        It is measured for this very set, from which no module can go.
        """
        budget, modules = READERS["budget"]("budget", budget), [row.module for row in self.rows]

        def fits(kept: Collection[str]) -> bool:
            return self._error([module for module in modules if module not in kept]) <= budget

        low, high = 0, len(modules)
        while low < high:
            middle = (low + high) // 2
            low, high = (low, middle) if fits(modules[:middle]) else (middle + 1, high)
        kept, before = modules[:high], None
        while kept != before:
            before = kept
            for module in reversed(before):
                fewer = [other for other in kept if other != module]
                kept = fewer if fits(fewer) else kept
        return kept

    def table(self, rows: int | None = _ROWS_SHOWN) -> str:
        shown = self.rows[:rows]
        body = [[row.module or "(the model itself)", percent(row.error), f"{row.headroom:.3g}"] for row in shown]
        lines = [columns(["Module", "Error", "Headroom"], body, [False, True, True], None)]
        lines += [f"and {len(self.rows) - len(shown)} more"] if len(shown) < len(self.rows) else []
        return "\n".join(
            [*lines, f"With every module in {dtype_name(self.dtype)}, the error is {percent(self.error)}."]
        )

    def __str__(self) -> str:
        return self.table()

    __repr__ = __str__

    def _narrows(self, node: Node) -> bool:
        """Only products take float8."""
        computes = self._side.computes(node) and any(value in self._real for value in node.makes)
        return computes and (not is_float8(self.dtype) or any(word in node.short_name for word in _PRODUCTS))

    def _headroom(self, nodes: Sequence[Node]) -> float:
        largest = 0.0
        for node in nodes:
            for value in [
                *(node.reads if node.short_name != "embedding" else ()),
                *([] if is_float8(self.dtype) else node.makes),
            ]:
                if (tensor := self._real.get(value)) is not None and tensor.numel():
                    sizes = tensor.abs() if tensor.is_complex() else tensor.masked_fill(tensor <= _MASKED, 0).abs()
                    largest = max(largest, sizes.nan_to_num(0, 0, 0).max().item())
        return torch.finfo(self.dtype).max / largest if largest else math.inf

    def _rounded(self, tensor: Any) -> Any:
        """Float8 gets a scale for each tensor, as it does in use."""
        if not (isinstance(tensor, torch.Tensor) and tensor.is_floating_point() and tensor.numel()):
            return tensor
        info, masked = torch.finfo(self.dtype), tensor <= _MASKED
        if not is_float8(self.dtype):
            return tensor.to(self.dtype).to(tensor.dtype).masked_fill(masked & tensor.isfinite(), info.min)
        scale = tensor.masked_fill(masked, 0).abs().max().clamp(min=1e-30) / info.max
        return tensor.where(masked, (tensor / scale).clamp(info.min, info.max).to(self.dtype).to(tensor.dtype) * scale)

    def _narrow(self, node: Node) -> Node:
        """The call with its operands and its results rounded. Inside, it keeps its precision, as most kernels do."""
        function: Callable[..., Any] = node.call[0]
        written = [isinstance(arg, Var) and arg.index in node.rewritten.values() for arg in node.call[1]]

        def call(*args: Any, **kwargs: Any) -> Any:
            given = [
                arg.copy_(self._rounded(arg)) if w else substitute(arg, torch.Tensor, self._rounded)
                for arg, w in zip(args, written, strict=True)
            ]
            result = function(*given, **substitute(kwargs, torch.Tensor, self._rounded))
            if is_float8(self.dtype) or (any(written) and result is args[0]):
                return result if is_float8(self.dtype) else result.copy_(self._rounded(result))
            return substitute(tuple(result) if isinstance(result, tuple) else result, torch.Tensor, self._rounded)

        return replace(node, call=(call, *node.call[1:]))

    def _error(self, modules: Collection[str]) -> float:
        graph, exact = self._side.graph, self._side.values
        narrow = {node for module in modules for node in self._nodes[module]}
        changed: set[int] = set()
        for node in graph.nodes:
            changed.update(node.makes if node in narrow or not changed.isdisjoint(graph.needs(node)) else ())
        outputs = [value for value in self._outputs if value in changed]
        given = {value: tensor for value, tensor in exact.items() if value not in changed}
        with torch.no_grad(), torch.random.fork_rng([]):
            made = graph.run([self._narrow(n) if n in narrow else n for n in graph.behind(outputs, given)[0]], given)
        errors = (relative_error(made[v], exact[v]) if made[v].shape == exact[v].shape else math.inf for v in outputs)
        return max(errors, default=0.0)


def _dtype_named(dtype: Any) -> torch.dtype:
    known, name = {dtype_name(each): each for each in _DTYPES}, str(dtype).strip().lower().removeprefix("torch.")
    if _SHORT.get(name, name) not in known:
        raise unknown("narrow dtype", name, known)
    return known[_SHORT.get(name, name)]
