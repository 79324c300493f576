"""ExecuTorch with the XNNPACK delegate."""

from typing import Any

import torch

from opparity._cases.case import Case
from opparity._targets.base import Script, Unsupported
from opparity._targets.executorch import ExecuTorch


class Xnnpack(ExecuTorch):
    summary = "ExecuTorch with the XNNPACK delegate"

    def partitioners(self) -> list[Any]:
        from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner

        return [XnnpackPartitioner()]

    def verify(self, program: torch.export.ExportedProgram) -> None:
        super().verify(program)
        if not any(str(node.target) == "executorch_call_delegate" for node in program.graph.nodes):
            raise Unsupported("nothing in the call is delegated to XNNPACK")

    def script(self, case: Case) -> Script:
        source = "from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner"
        return self.script_with(case, "XnnpackPartitioner()", source)
