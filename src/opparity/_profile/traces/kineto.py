"""The JSON that `torch.profiler` exports, plain or gzipped, from NVIDIA and AMD devices."""

import codecs
import gzip
import io
import re
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ijson

from opparity._core.errors import UsageError
from opparity._profile.arguments import IRREGULAR, UNRECORDED, Arguments, Tensor, dtype_from_cpp
from opparity._profile.rows import Kernel
from opparity._profile.traces.timeline import Kind, Span, Thread, Timeline, recorded

Event = dict[str, Any]

_EXPECTED = "opparity reads torch.profiler's JSON, plain or gzipped, Nsight Systems SQLite exports, and .py scripts."
_LAUNCHES = {"cuda_runtime", "cuda_driver", "runtime", "xpu_runtime", "privateuse1_runtime"}
_TRANSFERS = {"gpu_memcpy", "gpu_memset", "memcpy", "memset"}
_NO_WORK = {"cuda_sync", "gpu_user_annotation", *_LAUNCHES}
_MODULE = "nn.Module: "
_FRAME = re.compile(r"(?!(?:.*/)?torch/|(?:.*/)?(?:contextlib|threading)\.py)([^<].*)\((\d+)\): ")
_NOT_FINITE = re.compile(r'": ?-?(?:inf|nan|Infinity|NaN)\b')
_WORDS = {"True": True, "False": False, "None": None}


def read(file: io.BufferedReader, path: Path) -> Timeline:
    reader = _Reader()
    for number, event in enumerate(_events(file, path), 1):
        try:
            reader.take(event)
        except (KeyError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else "a field has the wrong type"
            raise UsageError(f"Event {number} of {path} is not as torch.profiler writes it: {cause}.") from None
    if not (reader.timeline.threads or reader.kernels):
        raise UsageError(f"{path} is JSON, but has no operators or kernels under traceEvents. {_EXPECTED}")
    return reader.finish()


def _events(file: Any, path: Path) -> Iterator[Event]:
    try:
        if file.peek(2).startswith(b"\x1f\x8b"):
            file = gzip.GzipFile(fileobj=file)
        head = file.peek(4096)
        encoding = "utf-16" if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
        opening = head.decode(encoding, "replace").lstrip()[:1]
        if opening not in ("{", "["):
            raise UsageError(f"{path} is not a trace. {_EXPECTED}" if opening else f"{path} is empty.")
        text = _Utf8(io.TextIOWrapper(file, encoding, "replace"))
        # Numbers come as Decimals: a float cannot hold microseconds since 1970 to the nanosecond.
        yield from ijson.items(text, "traceEvents.item" if opening == "{" else "item")
    except EOFError:
        raise UsageError(f"{path} is truncated: its gzip stream ends early.") from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise UsageError(f"{path} is damaged: {error}.") from None
    except ijson.JSONError as error:
        if text.exhausted:
            raise UsageError(f"{path} is truncated: its JSON ends early. Did the export finish?") from None
        raise UsageError(f"{path} is not valid JSON: {str(error).splitlines()[0].rstrip('.')}.") from None


class _Utf8:
    """Text as the valid UTF-8 JSON that the parser needs, despite stray bytes in names and infinite rates."""

    def __init__(self, text: io.TextIOWrapper) -> None:
        self._text, self.exhausted = text, False

    def read(self, size: int) -> bytes:
        chunk = self._text.read(size // 8) + self._text.readline(size // 16)
        self.exhausted = size > 0 and not chunk
        return _NOT_FINITE.sub('":null', chunk).encode()


class _Reader:
    def __init__(self) -> None:
        self.timeline = Timeline()
        self.kernels: list[tuple[Kernel, Any, Any]] = []
        self._launches: dict[Any, tuple[Thread, int, int]] = {}
        self._external: dict[Any, Span] = {}
        self._nodes: dict[tuple[Thread, int], Span] = {}
        self._flows: dict[str, dict[Any, tuple[Thread, int]]] = {"s": {}, "f": {}}
        self._arguments: dict[str, Arguments] = {}

    def take(self, event: Event) -> None:
        category, phase = str(event.get("cat")).lower(), event.get("ph")
        if category == "fwdbwd" and phase in self._flows:
            self._flows[phase][event["id"]] = _thread(event), _ns(event["ts"])
        if phase != "X":
            return
        details = event.get("args") or {}
        if category in ("cpu_op", "operator"):
            self._operator(event, details)
        elif category == "python_function":
            self._frame(event)
        elif category == "user_annotation":
            self._add(event, Kind.LAYER, event["name"])
        elif category in _LAUNCHES and "correlation" in details:
            self._launches[details["correlation"]] = _thread(event), *_interval(event)
        elif category == "kernel" or category in _TRANSFERS:
            self.kernels.append((_kernel(event, details, category), details.get("correlation"), _external(details)))
        elif {"device", "stream"} <= details.keys() and category not in _NO_WORK:
            self.timeline.skipped[category] += 1

    def finish(self) -> Timeline:
        for flow, (thread, _) in self._flows["s"].items():
            if (arrival := self._flows["f"].get(flow)) in self._nodes:
                self._nodes[arrival].forward_thread = thread[1]
        launched: dict[Any, list[Kernel]] = {}
        for kernel, correlation, external in self.kernels:
            if correlation in self._launches:
                launched.setdefault(correlation, []).append(kernel)
            elif external in self._external:
                self._external[external].kernels += (kernel,)
            else:
                self.timeline.strays.append(kernel)
        for correlation, kernels in launched.items():
            thread, start, end = self._launches[correlation]
            self.timeline.add(thread, Span(Kind.LAUNCH, "", start, end, kernels=tuple(kernels)))
        return self.timeline

    def _add(self, event: Event, kind: Kind, name: str) -> Span:
        span = Span(kind, sys.intern(name), *_interval(event))
        self.timeline.add(_thread(event), span)
        return span

    def _operator(self, event: Event, details: Event) -> None:
        seq = int(details.get("Sequence number", -1))
        span = self._add(event, *recorded(event["name"], seq >= 0))
        span.seq = seq if seq >= 0 else None
        if span.kind is Kind.NODE:
            self._nodes[_thread(event), span.start] = span
        if span.kind is Kind.OPERATOR:
            span.arguments = self._shared_arguments(details)
            if (external := _external(details)) is not None:
                self._external[external] = span

    def _shared_arguments(self, details: Event) -> Arguments | None:
        """Steps repeat their calls, so each distinct one is parsed and stored once."""
        shapes = details.get("Input Dims", details.get("Input dims"))
        if shapes is None or "Input type" not in details:
            return None
        columns = [details["Input type"], shapes, details.get("Input Strides"), details.get("Concrete Inputs")]
        if (key := repr(columns)) not in self._arguments:
            filled = (column or [None] * len(shapes) for column in columns)
            self._arguments[key] = tuple(map(_argument, *filled))
        return self._arguments[key]

    def _frame(self, event: Event) -> None:
        name = event["name"]
        if name.startswith(_MODULE):
            self._add(event, Kind.MODULE, name.removeprefix(_MODULE))
        elif frame := _FRAME.match(name):
            self._add(event, Kind.SOURCE, f"{frame[1]}:{frame[2]}")


def _argument(kind: str, shape: list[Any], strides: list[Any] | None, text: str | None) -> Any:
    if kind == "TensorList":
        # A long list is written as an empty one.
        each = zip(shape, strides or [None] * len(shape), strict=False)
        return tuple(_tensor(*pair, None) for pair in each) or UNRECORDED
    if kind in ("Scalar", "ScalarList"):
        return _literal(text) if text else UNRECORDED
    if kind in ("", "GenericList"):
        # Traces without scalar values write None and lists alike.
        return UNRECORDED if text is None or kind else None
    return _tensor(shape, strides, dtype_from_cpp(kind))


def _tensor(shape: list[int], strides: list[int] | None, dtype: str | None) -> Tensor | str:
    if strides is not None and len(strides) != len(shape):
        return IRREGULAR
    return Tensor(tuple(map(int, shape)), None if strides is None else tuple(map(int, strides)), dtype)


def _literal(text: str) -> Any:
    if text.startswith("["):
        return tuple(_literal(item.strip()) for item in text[1:-1].split(",") if item.strip())
    for number in (int, float):
        try:
            return number(text)
        except ValueError:
            continue
    return _WORDS.get(text, UNRECORDED)


def _kernel(event: Event, details: Event, category: str) -> Kernel:
    start, end = _interval(event)
    device, stream = (int(details[key]) if key in details else None for key in ("device", "stream"))
    grid, block = (tuple(map(int, details[key])) if key in details else None for key in ("grid", "block"))
    return Kernel(sys.intern(event["name"]), start, end - start, device, stream, grid, block, category in _TRANSFERS)


def _external(details: Event) -> Any:
    return details.get("External id", details.get("external id")) or None


def _thread(event: Event) -> Thread:
    return _number(event["pid"]), _number(event["tid"])


def _number(identifier: Any) -> int:
    """Some exporters write identifiers as text."""
    if isinstance(identifier, str) and not identifier.isdecimal():
        return zlib.crc32(identifier.encode())
    return int(identifier)


def _interval(event: Event) -> tuple[int, int]:
    start = _ns(event["ts"])
    return start, start + max(_ns(event["dur"]), 0)


def _ns(microseconds: Any) -> int:
    if isinstance(microseconds, str):
        raise TypeError(f"the time {microseconds!r} is text")
    return round(microseconds * 1000)
