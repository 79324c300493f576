"""ExecuTorch with the XNNPACK delegate."""

from collections.abc import Sequence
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

    def bypassed(self, outputs: Sequence[torch.fx.Node]) -> Unsupported | None:
        """The calls of a batch are independent, so a delegate's result that reaches these outputs is this call's."""
        waiting, seen = list(outputs), set(outputs)
        while waiting:
            node = waiting.pop()
            if node.target is torch.ops.higher_order.executorch_call_delegate:
                return None
            earlier = set(node.all_input_nodes) - seen
            seen |= earlier
            waiting += earlier
        return Unsupported("nothing in the call is delegated to XNNPACK")

    def script(self, case: Case) -> Script:
        source = "from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner"
        return self.script_with(case, "XnnpackPartitioner()", source)
