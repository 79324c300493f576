"""Linking each backward call to its forward call.

Sequence numbers are not unique: each thread counts its own, and calls that make no node repeat a neighbour's.
So among the calls with a node's number, the one that the node is named after wins.
"""

import functools
import re
from collections import OrderedDict

from opparity._profile.rows import Node, Row

_REMEMBERED = 100_000
"""Sequence numbers. It bounds the memory of a long annotated run, and is far more than one graph has."""
_SHARING = 16
"""Calls kept for one number."""


class Linker:
    def __init__(self) -> None:
        self._calls: OrderedDict[tuple[int | None, int], list[Row]] = OrderedDict()

    def add(self, row: Row) -> None:
        """Rows come in the order that they started."""
        if row.node is not None:
            self.link(row)
        if row.own_seq is not None:
            sharing = self._calls.setdefault((row.process, row.own_seq), [])
            sharing.append(row)
            del sharing[:-_SHARING]
            if len(self._calls) > _REMEMBERED:
                self._calls.popitem(last=False)

    def link(self, row: Row) -> None:
        forward = row.node and self._forward(row.process, row.node)
        # A call that has a module of its own during the backward pass is a checkpoint's recomputation.
        if forward and (row.module is None or (row.module, row.source) == (forward.module, forward.source)):
            row.forward, row.module = forward.index, forward.module
            row.source, row.layer = forward.source or row.source, row.layer or forward.layer
            if row.node and _stem(row.node.name) == _stem(forward.op):
                row.node = row.node._replace(seq=forward.own_seq)

    def _forward(self, process: int | None, node: Node) -> Row | None:
        if (seq := node.seq) is None:
            return None

        def latest(*offsets: int) -> list[Row]:
            calls = (row for offset in offsets for row in reversed(self._calls.get((process, seq + offset), ())))
            return [row for row in calls if node.thread in (None, row.thread)]

        # An in-place operator that saves a clone of its input is seen after the clone has taken the next number.
        named = (row for row in latest(0, 1) if _stem(row.op) == _stem(node.name))
        # Writing into a view makes this node after the operator's own.
        others = latest(-1, -2) if node.name.endswith("CopySlices") else latest(0)
        return next(named, others[0] if others else None)


@functools.lru_cache(maxsize=4096)
def _stem(name: str) -> str:
    """The same for `aten::nll_loss_forward` and `NllLossBackward0`."""
    return re.sub(r".*::|_forward$|Backward[s\d]*$|_", "", name).lower()
