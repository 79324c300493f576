"""torch.export, lowered and run by ExecuTorch's own kernels."""

import re
from collections.abc import Sequence
from typing import Any

import torch

from opparity._cases.case import Case
from opparity._core.vocabulary import Check
from opparity._targets.base import Script, Unsupported
from opparity._targets.exporting import Exported, Loaded, Runtime, attempt, quiet

_SCRIPT = """\
lowered = to_edge_transform_and_lower(program{partitioner}).to_executorch()
loaded = Runtime.get().load_program(lowered.buffer)
execute = loaded.load_method("forward").execute"""


class ExecuTorch(Runtime):
    summary = "torch.export, lowered and run by ExecuTorch's own kernels"
    # Of the layouts, it takes only channels-last.
    checks_by_name = frozenset({Check.LAYOUT})
    signatures = 32

    def partitioners(self) -> list[Any]:
        return []

    def verify(self, program: torch.export.ExportedProgram) -> None:
        """Raise `Unsupported` if the lowered program would not test this target."""
        if program.graph_signature.buffers_to_mutate:
            raise Unsupported("it updates a buffer, and ExecuTorch does not store such a buffer's first value")

    def admit(self, examples: Sequence[torch.Tensor], program: torch.export.ExportedProgram) -> None:
        super().admit(examples, program)
        if not all(t.is_contiguous() or t.is_contiguous(memory_format=torch.channels_last) for t in examples):
            raise Unsupported("ExecuTorch takes only contiguous and channels-last inputs")

    def feed(self, tensor: torch.Tensor) -> torch.Tensor:
        return super().feed(tensor) if tensor.is_contiguous() else tensor.detach().clone()

    def dimension(self, size: int) -> Any:
        """Memory is planned ahead of time, which takes an upper bound."""
        return torch.export.Dim.AUTO(max=2 * size + 2)

    def load(self, calls: Sequence[Exported]) -> Sequence[Loaded | Unsupported]:
        return [attempt(self._load, call, stage="lowering to ExecuTorch") for call in calls]

    def _load(self, call: Exported) -> Loaded:
        from executorch.exir import to_edge_transform_and_lower
        from executorch.runtime import Runtime

        edge = to_edge_transform_and_lower(call.program, partitioner=self.partitioners())
        self.verify(edge.exported_program())
        program = Runtime.get().load_program(edge.to_executorch().buffer)
        _or_declined(program.load_method, "forward")
        # The method does not keep its program's bytes alive.
        return lambda tensors: _or_declined(program.load_method("forward").execute, tensors)

    def script(self, case: Case) -> Script:
        return self.script_with(case, "")

    def script_with(self, case: Case, partitioner: str, *imports: str) -> Script:
        return self.source(
            case,
            _SCRIPT.format(partitioner=partitioner and f", partitioner=[{partitioner}]"),
            (
                "from executorch.exir import to_edge_transform_and_lower",
                "from executorch.runtime import Runtime",
                *imports,
            ),
            feed=f"{self.FEED} if t.is_contiguous() else t.detach().clone()",
            dimension="torch.export.Dim.AUTO(max=2 * size + 2)",
        )


def _or_declined(work: Any, argument: Any) -> Any:
    """Kernels check their dtypes and arguments only when they run, and say why they refuse only in the log."""
    with quiet() as log:
        try:
            return work(argument)
        except RuntimeError as error:
            text = log.getvalue()
            if found := re.search(r"Missing operator: \[\d+\] (\S+)", text):
                raise Unsupported(f"ExecuTorch has no kernel for {found[1]}") from error
            if found := re.search(r"KernelCall failed .* in operator (\S+): ", text):
                raise Unsupported(f"ExecuTorch's {found[1]} refuses these dtypes or arguments") from error
            code = re.search(r"0x\w+", str(error))
            raise Unsupported(f"ExecuTorch refuses the program{f' with error {code[0]}' if code else ''}") from error
