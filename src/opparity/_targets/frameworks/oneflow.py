"""OneFlow, which has PyTorch's names and signatures."""

import re
from collections.abc import Mapping
from typing import ClassVar

from opparity._cases.case import Case
from opparity._core.vocabulary import Check
from opparity._targets.base import Unsupported
from opparity._targets.frameworks.adapter import Framework

_GRAPH = """\
class Graph(xp.nn.Graph):
    def build(self, *arrays):
        return eager(*arrays)


eager, fn = fn, lambda *arrays: Graph()(*arrays)"""


class OneFlow(Framework):
    summary = "OneFlow in eager mode"
    package = "oneflow"
    conventions = frozenset({"index_dtype", "integer_promotion", "gradients_at_ties"})

    def operator(self, case: Case) -> str:
        if not re.fullmatch(r"(?!aten\.)[\w.]+", case.op):
            raise Unsupported("OneFlow has no operator of this name")
        return f"xp.{case.op}"


class OneFlowGraph(OneFlow):
    summary = "OneFlow in an nn.Graph"
    wrappers: ClassVar[Mapping[str, str]] = {"graph": _GRAPH}
    checks = frozenset({Check.FORWARD})
    """A graph has a backward pass only with an optimiser."""
    signatures, draws = 24, 2
