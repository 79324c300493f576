"""torch.export, lowered and run by ExecuTorch's own kernels."""

import functools
import re
from collections.abc import Sequence
from typing import Any

import torch

from opparity._cases.case import Case
from opparity._core.vocabulary import Check
from opparity._targets.base import Refused, Script, Unsupported
from opparity._targets.exporting import Exported, Loaded, declined, quiet
from opparity._targets.joining import JointRuntime, calls_of_nodes, calls_of_paths, outputs_by_call

_SCRIPT = """\
lowered = to_edge_transform_and_lower(program{partitioner}).to_executorch()
loaded = Runtime.get().load_program(lowered.buffer)
# Inputs that the call writes to come back too, ahead of its outputs.
count = len(program.graph_signature.user_outputs)
execute = lambda tensors: loaded.load_method("forward").execute(tensors)[-count:]"""


class ExecuTorch(JointRuntime):
    summary = "torch.export, lowered and run by ExecuTorch's own kernels"
    # Of the layouts, it takes only channels-last.
    checks_by_name = frozenset({Check.LAYOUT})
    signatures = 32

    def partitioners(self) -> list[Any]:
        return []

    def bypassed(self, outputs: Sequence[torch.fx.Node]) -> Unsupported | None:
        """Why the call with these outputs in the lowered graph would not test this target."""
        return None

    def admit(self, examples: Sequence[torch.Tensor], operators: Sequence[Any]) -> None:
        super().admit(examples, operators)
        if not all(t.is_contiguous() or t.is_contiguous(memory_format=torch.channels_last) for t in examples):
            raise Unsupported("ExecuTorch takes only contiguous and channels-last inputs")

    def feed(self, tensor: torch.Tensor) -> torch.Tensor:
        return super().feed(tensor) if tensor.is_contiguous() else tensor.detach().clone()

    def dimension(self, size: int) -> Any:
        """Memory is planned ahead of time, which takes an upper bound."""
        return torch.export.Dim.AUTO(max=2 * size + 2)

    def convert(self, calls: Sequence[Exported]) -> list[Loaded | Unsupported]:
        from executorch.exir import to_edge_transform_and_lower

        count = sum(len(call.flat.trace.leaves) for call in calls)
        try:
            edge = to_edge_transform_and_lower(self.join(calls), partitioner=self.partitioners())
            program = edge.exported_program()
            if updated := program.graph_signature.buffers_to_mutate.values():
                raise Refused(
                    "it updates a buffer, whose first value ExecuTorch does not store", calls_of_paths(updated)
                )
            outputs = outputs_by_call(program.graph.output_node().args[0][-count:], calls)
            bypassed = [self.bypassed(nodes) for nodes in outputs]
            method = None if all(bypassed) else _Method(edge.to_executorch())
        except Exception as error:
            raise _lowering_failure(error) from error

        def run(place: int, own: Sequence[torch.Tensor]) -> list[torch.Tensor]:
            """The other calls get their examples, so a refusal of later values is this call's own."""
            assert method is not None
            inputs = [own if index == place else call.flat.trace.examples for index, call in enumerate(calls)]
            results = method.execute([self.feed(tensor) for tensors in inputs for tensor in tensors])
            return outputs_by_call(results[-count:], calls)[place]

        if method is not None:
            # Kernels check their dtypes and arguments only when they run.
            run(0, calls[0].flat.trace.examples)
        return [reason or functools.partial(run, place) for place, reason in enumerate(bypassed)]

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


class _Method:
    def __init__(self, lowered: Any) -> None:
        from executorch import runtime

        self._lowered = lowered
        self._program = runtime.Runtime.get().load_program(lowered.buffer)

    def execute(self, tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        with quiet() as log:
            try:
                return self._program.load_method("forward").execute(tensors)
            except RuntimeError as error:
                raise self._refusal(error, log.getvalue()) from error

    def _refusal(self, error: Exception, log: str) -> Unsupported:
        """The exception has only a code. The operator is in the log."""
        if found := re.search(r"Missing operator: \[\d+\] (\S+)", log):
            return Refused(f"ExecuTorch has no kernel for {found[1]}", calls_of_nodes(self._users(found[1])))
        if found := re.search(r"KernelCall failed at instruction \d+:(\d+) in operator (\S+): ", log):
            failed = self._emitters(int(found[1]), found[2])
            return Refused(f"ExecuTorch's {found[2]} refuses these dtypes or arguments", calls_of_nodes(failed))
        return declined("ExecuTorch", error)

    def _users(self, operator: str) -> list[torch.fx.Node]:
        nodes = self._lowered.exported_program().graph.nodes
        return [node for node in nodes if str(node.target) == operator.replace("::", ".")]

    def _emitters(self, instruction: int, operator: str) -> list[torch.fx.Node]:
        """An operator's instructions are in the order of its nodes, unless some come from a subgraph."""
        chain = self._lowered.executorch_program.execution_plan[0].chains[0]
        kernels = [getattr(step.instr_args, "op_index", None) for step in chain.instructions]
        places = [place for place, kernel in enumerate(kernels) if kernel == kernels[instruction]]
        users = self._users(operator)
        return [users[places.index(instruction)]] if len(users) == len(places) else []


def _lowering_failure(error: Exception) -> Unsupported:
    if found := re.search(r"Operator torch\._ops\.(\S+) is not in Core ATen", str(error)):
        return Unsupported(f"{found[1]} is not a Core ATen operator, which ExecuTorch requires")
    if "mismatched dtypes" in str(error):
        return Unsupported("ExecuTorch's Edge dialect does not allow these dtypes")
    return declined("lowering to ExecuTorch", error)
