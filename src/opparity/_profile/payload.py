"""The JSON text of our NVTX ranges, written and read. docs/profile.md describes it."""

import json
from collections.abc import Sequence

from opparity._profile.arguments import from_json, to_json
from opparity._profile.rows import Node, Row

PREFIX = '{"opparity":1,'
_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


def write(row: Row, names: Sequence[str] = (), function: bool = False) -> str:
    """`names` are the arguments'. `function` marks a custom autograd function."""
    fields = {
        "opparity": 1,
        "kind": "function" if function else "operator",
        "op": row.op,
        "direction": row.direction,
        "args": None if row.arguments is None else dict(zip(names, map(to_json, row.arguments), strict=True)),
        "module": row.module,
        "source": row.source,
        "seq": row.seq,
        "node": row.node and row.node.name,
    }
    return _encode(fields)


def read(text: str) -> tuple[Row, bool] | None:
    """The call, and whether it is a custom function. None for any other text."""
    if not text.startswith(PREFIX):
        return None
    try:
        fields = json.loads(text)
        arguments = None if fields["args"] is None else tuple(map(from_json, fields["args"].values()))
        node = fields["node"] and Node(fields["node"], fields["seq"])
        row = Row(
            fields["op"], arguments, fields["module"], fields["source"], (), None if node else fields["seq"], node
        )
        return row, fields["kind"] == "function"
    except (ValueError, KeyError, TypeError, AttributeError):
        return None
