"""Tells a call that DTensor declines from one that it fails on. It words both as it likes."""

import re

from opparity._targets.base import Unsupported
from opparity._targets.dtensor.planning import StillPlanning
from opparity._targets.dtensor.pool import RankError

_MIXED = "got mixed torch.Tensor and DTensor"
_REASONS = {
    "does not have a sharding strategy": "DTensor has no sharding rule for {op}",
    _MIXED: "{op} meets a plain tensor that is not an input, which DTensor does not mix with its own",
    "in-place operations that require placement changes": "DTensor does not change a placement in place ({op})",
    "Sharding propagation failed": "DTensor's rule for {op} declines these placements",
    r"(?i)redistribut.* (not supported|only supported|internal use)": "DTensor cannot redistribute as its rule asks",
    r"Invalid scalar type|[Uu]nsupported (data|scalar) type": "the collectives do not take this dtype",
    r"(?i)(not|only) support.* DTensor|DTensor.* (not|only) support": "DTensor declines it: {line}",
}


def as_exception(error: RankError, planned: bool) -> Exception:
    """A plan that mixes plain tensors with DTensors is at fault itself."""
    kind, message, _ = error.raised
    line = next(iter(message.strip().splitlines()), "")
    operators = re.findall(
        r"\b(\w+\.\w+)\.\w+(?=[(: ])", message.rpartition("Sharding propagation failed")[2] + message
    )
    for pattern, reason in _REASONS.items():
        if re.search(pattern, message) and not (planned and pattern == _MIXED):
            return Unsupported(reason.format(op=operators[0] if operators else "an operator", line=line[:100]))
    if kind == StillPlanning.__name__:
        return Unsupported("DTensor was still choosing placements near the time limit; a longer timeout may do")
    if kind == "NotImplementedError":
        return Unsupported(line[:120] or "it is not implemented for DTensor")
    where = f"on rank {' and '.join(map(str, error.ranks))}: " if error.ranks else ""
    # Findings are grouped by the name of the exception, and its class may exist only in the ranks.
    return type(kind, (Exception,), {})(where + message.strip())
