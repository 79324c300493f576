"""Inductor for inference, with a module's weights folded into the graph as constants."""

from typing import Any

import torch

from opparity._cases.case import Case
from opparity._core.vocabulary import Check
from opparity._targets.base import Batch, Runner, Script
from opparity._targets.inductor import Inductor
from opparity._torch_private import compilers


class Freeze(Inductor):
    summary = "Inductor without gradients, with a module's weights folded into the graph"
    checks = Inductor.checks - {Check.GRADIENT}
    checks_by_name = Inductor.checks_by_name - {Check.JVP}

    def prepare(self, batch: Batch) -> Runner:
        compiled = super().prepare(batch)

        def run(*tensors: torch.Tensor) -> Any:
            # Dynamo reads the flag too, before the backend's options apply. With gradients on, it is ignored.
            with torch.no_grad(), compilers.inductor_freezing():
                return compiled(*tensors)

        return run

    def script(self, case: Case) -> Script:
        lines = ("torch._inductor.config.freezing = True", super().script(case).body, "run = torch.no_grad()(run)")
        return Script("\n".join(lines), ("import torch._inductor.config",))
