"""Many calls as one graph, for converters whose cost is mostly fixed, and the way back from a node to its call."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import torch

from opparity._targets.base import Unsupported
from opparity._targets.exporting import Exported, Exporter, Loaded

Item = TypeVar("Item")


class Refused(Unsupported):
    """A joint graph is declined because of these calls, by their place in it."""

    def __init__(self, reason: str, culprits: set[int]) -> None:
        super().__init__(reason)
        self.culprits = culprits


class _Joined(torch.nn.Module):
    def __init__(self, calls: Sequence[Exported]) -> None:
        super().__init__()
        self.joined = torch.nn.ModuleList(call.flat for call in calls)
        self.counts = [len(call.flat.trace.examples) for call in calls]

    def forward(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        left = iter(tensors)
        pairs = zip(self.joined, self.counts, strict=True)
        return [output for part, count in pairs for output in part(*[next(left) for _ in range(count)])]


def join(target: Exporter, calls: Sequence[Exported]) -> torch.export.ExportedProgram:
    examples = tuple(tensor for call in calls for tensor in call.flat.trace.examples)
    return calls[0].program if len(calls) == 1 else target.export(_Joined(calls), examples)


def outputs_by_call(outputs: Sequence[Item], calls: Sequence[Exported]) -> list[list[Item]]:
    counts = [len(call.flat.trace.leaves) for call in calls]
    if len(outputs) != sum(counts):
        raise Unsupported("the converted model has another number of outputs than the call")
    left = iter(outputs)
    return [[next(left) for _ in range(count)] for count in counts]


def calls_of_nodes(nodes: Iterable[torch.fx.Node]) -> set[int]:
    return calls_of_paths(path for node in nodes for path, _ in node.meta.get("nn_module_stack", {}).values())


def calls_of_paths(paths: Iterable[str]) -> set[int]:
    return {int(found[1]) for path in paths if (found := re.match(r"joined\.(\d+)", path))}


def load_jointly(
    calls: Sequence[Exported], load: Callable[[Sequence[Exported]], Sequence[Loaded | Unsupported]]
) -> Sequence[Loaded | Unsupported]:
    """Tries again without the calls that a refusal names, or in quarters if it names none."""
    try:
        return load(calls) if calls else []
    except Unsupported as refusal:
        reason = Unsupported(str(refusal))
        culprits = refusal.culprits if isinstance(refusal, Refused) else set()
    if len(calls) == 1:
        return [reason]
    if not culprits:
        size = max(1, len(calls) // 4)
        return [one for start in range(0, len(calls), size) for one in load_jointly(calls[start : start + size], load)]
    rest = iter(load_jointly([call for index, call in enumerate(calls) if index not in culprits], load))
    return [reason if index in culprits else next(rest) for index in range(len(calls))]
