"""Sees every operator, `record_function` range and custom autograd function of the thread that entered it."""

import contextlib
import itertools
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from opparity import _torch_private as private
from opparity._profile.links import Linker
from opparity._profile.live import describing
from opparity._profile.live.callers import Callers
from opparity._profile.live.describing import Operator
from opparity._profile.rows import Node, Row
from opparity._torch_private import compilers

_NO_SEQ = 1 << 63
"""Nodes that accumulate gradients have a number past this one."""


class _Nesting(threading.local):
    layer: tuple[str, ...] = ()
    seq: int | None = None
    """Of the custom function whose forward is running."""

    def __init__(self) -> None:
        self.thread = threading.get_native_id()


class Observer(private.DispatchMode):
    """Subclasses say what happens around an operator, and at both ends of a range."""

    supports_higher_order_operators = True

    def __init__(self, model: torch.nn.Module | None = None) -> None:
        super().__init__()
        self._callers, self._linker, self._nesting = Callers(model), Linker(), _Nesting()
        self._indices = itertools.count()

    def run(self, row: Row, facts: Operator, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        raise NotImplementedError

    def opened(self, name: str, function: Row | None) -> None:
        """`function` is the call of a custom autograd function, and None for a `record_function` range."""

    def closed(self) -> None:
        """The innermost range has ended."""

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        # Otherwise torch.compile would silently run eager code while this mode is on.
        return True

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        try:
            with _custom_functions(), self:
                yield
        finally:
            self._close_to(0)

    @compilers.never_compiled
    def __torch_dispatch__(self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if types and any(hasattr(kind, "__tensor_flatten__") for kind in types) and private.is_operator(op):
            # A wrapper such as DTensor goes first, and comes back with the calls that do the work.
            return NotImplemented
        facts = describing.operator(op)
        if facts.name.startswith(("profiler::", "prim::")) or private.is_faking():
            self._mark(facts.name, args)
            return op(*args, **kwargs)
        if facts.composite and all(describing.is_regular(a) for a in args if isinstance(a, torch.Tensor)):
            # Autograd takes composites apart before they get here, except under inference_mode.
            with self:
                return private.call_composite(op, args, kwargs)
        seq = self._nesting.seq
        if torch.is_grad_enabled() and describing.takes_gradient(args):
            seq = private.next_sequence_number() - 1
        row = self._row(facts.name, describing.arguments(facts, args, kwargs), seq)
        row.index = next(self._indices)
        self._linker.add(row)
        return self.run(row, facts, op, args, kwargs)

    @contextlib.contextmanager
    def custom_function(self, name: str, backward: bool) -> Iterator[None]:
        nesting = self._nesting
        depth, outer_seq = len(nesting.layer), nesting.seq
        nesting.seq = None if backward else private.next_sequence_number()
        row = self._row(name, None, nesting.seq)
        self._linker.link(row)
        self._open(name, row)
        try:
            yield
        finally:
            nesting.seq = outer_seq
            self._close_to(depth)

    def _row(self, name: str, arguments: Any, seq: int | None) -> Row:
        node = None
        if (running := private.running_node()) is not None:
            node = Node(running[0], running[1] if running[1] < _NO_SEQ else None)
        return Row(name, arguments, *self._callers.here(), self._nesting.layer, seq, node, self._nesting.thread)

    def _mark(self, op: str, args: Sequence[Any]) -> None:
        if op.startswith("profiler::_record_function_enter"):
            self._open(args[0], None)
        elif op == "profiler::_record_function_exit":
            self._close_to(max(len(self._nesting.layer) - 1, 0))

    def _open(self, name: str, function: Row | None) -> None:
        self.opened(name, function)
        self._nesting.layer += (name,)

    def _close_to(self, depth: int) -> None:
        while len(self._nesting.layer) > depth:
            self._nesting.layer = self._nesting.layer[:-1]
            self.closed()


_lock = threading.Lock()
_undo = contextlib.ExitStack()
_watchers = 0


@contextlib.contextmanager
def _custom_functions() -> Iterator[None]:
    """The interception is process-wide, so it lasts from the first observer's start to the last one's end."""
    global _watchers
    with _lock:
        if not _watchers:
            _undo.enter_context(private.around_custom_functions(_around))
        _watchers += 1
    try:
        yield
    finally:
        with _lock:
            _watchers -= 1
            if not _watchers:
                _undo.close()


@compilers.never_compiled
def _around(name: str, backward: bool) -> contextlib.ExitStack:
    with contextlib.ExitStack() as ranges:
        for mode in () if private.is_faking() else private.dispatch_modes():
            if isinstance(mode, Observer):
                ranges.enter_context(mode.custom_function(name, backward))
        return ranges.pop_all()
