"""Cases to and from JSON values. Decoding builds only the types listed here and never runs code.

The fields of a decoded record are not checked. For a file from elsewhere, pass `records` that check their own.
"""

import base64
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch

from opparity._cases import case, layouts

_RECORDS = {
    kind.__name__: kind
    for kind in vars(case).values()
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and kind.__module__ == case.__name__
}
_TORCH_CONSTANTS = (torch.dtype, torch.memory_format, torch.layout)


def encode(value: Any, record: Callable[[Any], Any] | None = None) -> Any:
    """`record` writes the dataclasses of a case in another way."""
    if value is None or type(value) in (bool, int, str):
        return value
    if type(value) is list:
        return [encode(item, record) for item in value]
    match value:
        case float():
            return {"float": repr(float(value))}
        case complex():
            return {"complex": repr(complex(value))}
        case bytes():
            return {"bytes": base64.b64encode(value).decode()}
        case layouts.Geometry():
            return {"geometry": encode(list(value))}
        case tuple():
            return {"tuple": encode(list(value), record)}
        case dict():
            return {"dict": [encode(list(pair), record) for pair in value.items()]}
        case slice():
            return {"slice": encode([value.start, value.stop, value.step])}
        case torch.device():
            return {"device": str(value)}
    if value is ...:
        return {"ellipsis": None}
    if isinstance(value, _TORCH_CONSTANTS):
        return {"torch": str(value).removeprefix("torch.")}
    if type(value) not in _RECORDS.values():
        raise TypeError(f"A case cannot hold a {type(value).__name__}.")
    if record:
        return record(value)
    return {type(value).__name__: {f.name: encode(getattr(value, f.name)) for f in dataclasses.fields(value)}}


def decode(data: Any, records: Mapping[str, Callable[[Any], Any]] | None = None) -> Any:
    """`records` stand in for the dataclasses: by tag, a function of the body as it is in JSON."""
    if isinstance(data, list):
        return [decode(item, records) for item in data]
    if not isinstance(data, dict):
        return data
    ((tag, body),) = data.items()
    if records is not None and tag in records:
        return records[tag](body)
    if records is None and tag in _RECORDS:
        return _RECORDS[tag](**{name: decode(item) for name, item in body.items()})
    if records is None and tag == "geometry":
        return layouts.Geometry(*decode(body))
    if tag == "torch" and isinstance(vars(torch).get(body), _TORCH_CONSTANTS):
        return vars(torch)[body]
    if tag not in _DECODERS:
        raise ValueError(f"A case cannot hold {tag!r:.40} {body!r:.80}.")
    return _DECODERS[tag](decode(body, records))


def _slice(bounds: list[Any]) -> slice:
    """A repro writes the bounds as they are, so text there would become code."""
    if any(bound is not None and not isinstance(bound, int) for bound in bounds):
        raise ValueError("The bounds of a slice must be whole numbers.")
    return slice(*bounds)


_DECODERS: dict[str, Any] = {
    "float": float,
    "complex": complex,
    "bytes": base64.b64decode,
    "tuple": tuple,
    "dict": dict,
    "slice": _slice,
    "device": torch.device,
    "ellipsis": lambda _: ...,
}
