"""torch.export, with the graph run by PyTorch's own kernels."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from opparity._cases.case import Case
from opparity._core.vocabulary import Check
from opparity._targets.base import Script, Unsupported
from opparity._targets.exporting import Exported, Exporter, Loaded, attempt


class Export(Exporter):
    summary = "torch.export, optionally decomposed to Core ATen"
    defaults: ClassVar[Mapping[str, Any]] = {**Exporter.defaults, "decompose": False}
    checks = frozenset({Check.FORWARD, Check.LAYOUT, Check.MUTATION, Check.RNG, Check.REPEAT})
    # The graph holds only the forward pass, so the backward of a custom autograd.Function is lost by design.
    checks_by_name = frozenset({Check.GRADIENT, Check.REGISTRATION})
    fuses = False
    shares_random_draws = True

    def load(self, calls: Sequence[Exported]) -> Sequence[Loaded | Unsupported]:
        return [attempt(self._load, call, stage="decomposition") for call in calls]

    def _load(self, call: Exported) -> Loaded:
        module = (call.program.run_decompositions() if self.options["decompose"] else call.program).module()
        return lambda tensors: module(*tensors)

    def script(self, case: Case) -> Script:
        decompose = ".run_decompositions()" * self.options["decompose"]
        return self.source(case, f"graph = program{decompose}.module()\nexecute = lambda tensors: graph(*tensors)")
