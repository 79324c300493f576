"""From the nested ranges of a trace to rows.

The row is the outermost operator that is more than a call of other operators, which is the one that a running
program shows. It owns the time and the kernels of everything inside it, so no work is counted twice.
"""

import functools
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from importlib import resources
from typing import NamedTuple

from opparity._profile.arguments import Arguments
from opparity._profile.costs import Cost, cost, has_model
from opparity._profile.links import Linker
from opparity._profile.rows import NO_OPERATOR, Kernel, Node, Row

OPEN = 1 << 63
"""The end of a range that was still open when the capture stopped."""
_EVALUATE = "autograd::engine::evaluate_function: "

Thread = tuple[int | None, int | None]
"""Process and thread."""


class Kind(Enum):
    OPERATOR = auto()
    NODE = auto()
    FUNCTION = auto()
    """Anything else that PyTorch records: a custom autograd function, a generated kernel."""
    LAYER = auto()
    MODULE = auto()
    SOURCE = auto()
    LAUNCH = auto()


@dataclass(slots=True, eq=False)
class Span:
    kind: Kind
    name: str
    start: int
    end: int
    seq: int | None = None
    arguments: Arguments | None = None
    stated: Row | None = None
    """What one of our own NVTX ranges says about the call."""
    forward_thread: int | None = None
    kernels: tuple[Kernel, ...] = ()
    children: list["Span"] = field(default_factory=list)


@dataclass
class Timeline:
    threads: dict[Thread, list[Span]] = field(default_factory=dict)
    strays: list[Kernel] = field(default_factory=list)
    """Kernels whose launch is not in the trace."""
    skipped: Counter[str] = field(default_factory=Counter)
    """By kind, the activities of a device that are not read."""

    def add(self, thread: Thread, span: Span) -> None:
        self.threads.setdefault(thread, []).append(span)


class _Context(NamedTuple):
    module: str | None = None
    source: str | None = None
    layer: tuple[str, ...] = ()
    node: Node | None = None
    function: str | None = None
    seq: int | None = None


@functools.lru_cache(maxsize=4096)
def recorded(name: str, numbered: bool) -> tuple[Kind, str]:
    """The kind and name of a range that PyTorch made. `numbered` is whether it has a sequence number."""
    if name.startswith(_EVALUATE) or (numbered and re.fullmatch(r"\w+Backward\d*", name)):
        return Kind.NODE, name.removeprefix(_EVALUATE)
    return Kind.OPERATOR if re.fullmatch(r"\w+::\w+", name) else Kind.FUNCTION, name


def rows(timeline: Timeline) -> list[Row]:
    started = [(kernel.start, Row(NO_OPERATOR, kernels=(kernel,))) for kernel in timeline.strays]
    for (process, thread), spans in timeline.threads.items():
        for start, row in _walk(_nest(spans)):
            row.process, row.thread = process, thread
            started.append((start, row))
    started.sort(key=lambda pair: pair[0])
    on_device, linker = any(row.kernels for _, row in started), Linker()
    for index, (_, row) in enumerate(started):
        row.index, row.kernels = index, row.kernels if on_device else None
        row.flops, row.bytes = cost(row.op, row.arguments)
        linker.add(row)
        row.module_class = row.module and re.sub(r"_\d+$", "", row.module.rpartition(".")[2])
    return [row for _, row in started]


def _nest(spans: list[Span]) -> Span:
    root = Span(Kind.SOURCE, "", -OPEN, OPEN + 1)
    stack = [root]
    for span in sorted(spans, key=lambda span: (span.start, span.kind is Kind.LAUNCH, -span.end)):
        # A range may outlive the Python function that opened it. Anything else that it outlives cuts it short.
        while (top := stack[-1]).end < span.end and (top.end <= span.start or top.kind is Kind.SOURCE):
            stack.pop()
        span.end = min(span.end, top.end)
        top.children.append(span)
        if span.kind is not Kind.LAUNCH:
            stack.append(span)
    return root


def _walk(root: Span) -> Iterator[tuple[int, Row]]:
    pending = [(span, _Context()) for span in reversed(root.children)]
    while pending:
        span, context = pending.pop()
        if span.kind is Kind.LAUNCH or (span.kind is Kind.OPERATOR and not _only_calls_others(span)):
            yield span.start, _row(span, context)
        elif span.children:
            inner = _inside(span, context)
            pending += ((child, inner) for child in reversed(span.children))


def _only_calls_others(span: Span) -> bool:
    if span.stated or span.kernels or any(child.kind is Kind.LAUNCH for child in span.children):
        return False
    # Autocast, and an overload that fills in arguments, call the operator of the same name.
    if any(child.name == span.name for child in span.children):
        return True
    if span.name not in composites():
        return False
    # A few composites compute in place of calling, after an allocation.
    return not has_model(span.name) or any(cost(child.name, None) != Cost(0, 0) for child in span.children)


@functools.cache
def composites() -> frozenset[str]:
    """The ATen operators that PyTorch defines in terms of others. A test compares the list with PyTorch's."""
    names = resources.files(__package__).joinpath("composites.txt").read_text(encoding="ascii").split()
    return frozenset(f"aten::{name}" for name in names)


def _inside(span: Span, context: _Context) -> _Context:
    if span.stated:
        layer = (*context.layer, span.name)
        return _Context(span.stated.module, span.stated.source, layer, span.stated.node, span.name, span.stated.own_seq)
    match span.kind:
        case Kind.NODE if span.seq is not None or context.function != span.name:
            # What surrounds a node is the call of `backward`, which says nothing about the node.
            node = Node(span.name, span.seq, span.forward_thread)
            return _Context(None, context.source, context.layer, node, span.name)
        case Kind.FUNCTION if span.seq is not None:
            return context._replace(function=span.name, seq=span.seq, layer=(*context.layer, span.name))
        case Kind.FUNCTION:
            return context._replace(function=span.name)
        case Kind.LAYER:
            return context._replace(layer=(*context.layer, span.name))
        case Kind.MODULE:
            return context._replace(module=f"{context.module}.{span.name}" if context.module else span.name)
        case Kind.SOURCE:
            return context._replace(source=span.name)
    return context


def _row(span: Span, context: _Context) -> Row:
    if span.stated:
        row = span.stated
        row.layer = context.layer
    else:
        op = (context.function or NO_OPERATOR) if span.kind is Kind.LAUNCH else span.name
        seq = span.seq if context.seq is None else context.seq
        row = Row(op, span.arguments, context.module, context.source, context.layer, seq, context.node)
    row.host_ns = None if span.end == OPEN else span.end - span.start
    row.kernels = tuple(sorted(_kernels(span), key=lambda kernel: kernel.start))
    return row


def _kernels(span: Span) -> Iterator[Kernel]:
    pending = [span]
    while pending:
        span = pending.pop()
        yield from span.kernels
        pending += span.children
