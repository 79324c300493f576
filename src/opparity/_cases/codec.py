"""Cases to and from JSON values. Decoding builds only the types listed here and never runs code."""

import base64
import dataclasses
from typing import Any

import torch

from opparity._cases import case, layouts

_RECORDS = {
    kind.__name__: kind
    for kind in vars(case).values()
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and kind.__module__ == case.__name__
}
_TORCH_CONSTANTS = (torch.dtype, torch.memory_format, torch.layout)


def encode(value: Any) -> Any:
    if value is None or type(value) in (bool, int, str):
        return value
    if type(value) is list:
        return [encode(item) for item in value]
    match value:
        case float():
            return {"float": repr(value)}
        case complex():
            return {"complex": repr(value)}
        case bytes():
            return {"bytes": base64.b64encode(value).decode()}
        case layouts.Geometry():
            return {"geometry": encode(list(value))}
        case tuple():
            return {"tuple": encode(list(value))}
        case dict():
            return {"dict": [encode(list(pair)) for pair in value.items()]}
        case slice():
            return {"slice": encode([value.start, value.stop, value.step])}
        case torch.device():
            return {"device": str(value)}
    if value is ...:
        return {"ellipsis": None}
    if isinstance(value, _TORCH_CONSTANTS):
        return {"torch": str(value).removeprefix("torch.")}
    if type(value) in _RECORDS.values():
        return {type(value).__name__: {f.name: encode(getattr(value, f.name)) for f in dataclasses.fields(value)}}
    raise TypeError(f"A case cannot hold a {type(value).__name__}.")


def decode(data: Any) -> Any:
    if isinstance(data, list):
        return [decode(item) for item in data]
    if not isinstance(data, dict):
        return data
    ((tag, body),) = data.items()
    if tag in _RECORDS:
        return _RECORDS[tag](**{name: decode(item) for name, item in body.items()})
    if tag == "torch" and isinstance(vars(torch).get(body), _TORCH_CONSTANTS):
        return vars(torch)[body]
    if tag not in _DECODERS:
        raise ValueError(f"A case cannot hold {tag} {body!r}.")
    return _DECODERS[tag](decode(body))


_DECODERS: dict[str, Any] = {
    "float": float,
    "complex": complex,
    "bytes": base64.b64decode,
    "geometry": lambda items: layouts.Geometry(*items),
    "tuple": tuple,
    "dict": dict,
    "slice": lambda items: slice(*items),
    "device": torch.device,
    "ellipsis": lambda _: ...,
}
