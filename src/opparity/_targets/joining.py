"""Many calls as one graph, for converters whose cost is mostly fixed, and the way back from a node to its call."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TypeVar

import torch

from opparity import _torch_private as private
from opparity._targets.base import Refused, Unsupported
from opparity._targets.exporting import Exported, Flat, Loaded, Runtime, attempt, split

Item = TypeVar("Item")


class _Joined(torch.nn.Module):
    def __init__(self, flats: Sequence[Flat]) -> None:
        super().__init__()
        self.joined = torch.nn.ModuleList(flats)
        self.counts = [len(flat.trace.examples) for flat in flats]

    def forward(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        pairs = zip(self.joined, split(tensors, self.counts), strict=True)
        return [output for part, own in pairs for output in part(*own)]


class JointRuntime(Runtime):
    """Converts a batch as one graph."""

    def convert(self, calls: Sequence[Exported]) -> Sequence[Loaded | Unsupported]:
        """Raises `Unsupported` to decline them together, or `Refused` if it can tell which are to blame."""
        raise NotImplementedError

    def trace(self, flats: Sequence[Flat]) -> Sequence[Exported | Unsupported]:
        """Together, and one by one only if that fails."""
        program = attempt(self._export_joined, flats, stage="") if len(flats) > 1 else None
        if not isinstance(program, torch.export.ExportedProgram):
            return super().trace(flats)
        operators = defaultdict(list)
        for node in (node for node in program.graph.nodes if private.is_operator(node.target)):
            for place in calls_of_nodes([node]):
                operators[place].append(node.target)
        return [Exported(flat, program, operators[place], len(flats)) for place, flat in enumerate(flats)]

    def join(self, calls: Sequence[Exported]) -> torch.export.ExportedProgram:
        if calls[0].among == len(calls):
            return calls[0].program
        return self._export_joined([call.flat for call in calls])

    def load(self, calls: Sequence[Exported]) -> Sequence[Loaded | Unsupported]:
        """Tries again without the calls that a refusal names, or in quarters if it names none."""
        try:
            return self.convert(calls) if calls else []
        except Unsupported as refusal:
            reason = Unsupported(str(refusal))
            culprits = refusal.culprits if isinstance(refusal, Refused) else set()
        if len(calls) == 1:
            return [reason]
        if not culprits:
            size = max(1, len(calls) // 4)
            return [one for start in range(0, len(calls), size) for one in self.load(calls[start : start + size])]
        rest = iter(self.load([call for index, call in enumerate(calls) if index not in culprits]))
        return [reason if index in culprits else next(rest) for index in range(len(calls))]

    def _export_joined(self, flats: Sequence[Flat]) -> torch.export.ExportedProgram:
        return self.export(_Joined(flats), tuple(tensor for flat in flats for tensor in flat.trace.examples))


def outputs_by_call(outputs: Sequence[Item], calls: Sequence[Exported]) -> list[list[Item]]:
    counts = [len(call.flat.trace.leaves) for call in calls]
    if len(outputs) != sum(counts):
        raise Unsupported("the converted model has another number of outputs than the call")
    return split(outputs, counts)


def calls_of_nodes(nodes: Iterable[torch.fx.Node]) -> set[int]:
    return calls_of_paths(path for node in nodes for path, _ in node.meta.get("nn_module_stack", {}).values())


def calls_of_paths(paths: Iterable[str]) -> set[int]:
    return {int(found[1]) for path in paths if (found := re.match(r"joined\.(\d+)", path))}
