"""What a repro needs around its call: transforms, guard zones and Triton's interpreter, in opparity's own source."""

import os
import sys
from collections.abc import Iterator, Sequence

from opparity import _torch_private as private
from opparity._cases.buffers import poisoned
from opparity._cases.case import Case, Transform
from opparity._checks import repro_helpers, wrappers
from opparity._checks.guards import Guards
from opparity._checks.reruns import function_source
from opparity._repro.literals import literal

_FOR_GUARDS = (poisoned, private.call_kernel, Guards, repro_helpers.scaled_copy)
NAMES = (
    *(f.__name__ for wrapper, helpers in wrappers.HELPERS.items() for f in (wrapper, *helpers)),
    *(function.__name__ for function in _FOR_GUARDS),
)
"""What these lines may define."""


def environment() -> list[str]:
    """Triton reads this variable when a kernel is defined."""
    interprets = "triton" in sys.modules and os.environ.get("TRITON_INTERPRET") == "1"
    return ["import os", 'os.environ["TRITON_INTERPRET"] = "1"'] if interprets else []


_DISPATCH_MODE = """class DispatchMode(torch.utils._python_dispatch.TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return self.dispatch(op, args, kwargs or {})"""


def definitions(case: Case, guarded: bool) -> Iterator[str]:
    steps = wrappers.steps_of(case.transform) if case.transform else []
    needed = [function for wrapper, _ in steps for function in (*wrappers.HELPERS[wrapper], wrapper)]
    if case.after_a_write or any(earlier.backward for earlier in case.history):
        needed.append(wrappers.tensors_of)
    if guarded:
        yield _DISPATCH_MODE
    for function in dict.fromkeys([*needed, *(_FOR_GUARDS if guarded else ())]):
        yield "\n".join(function_source(function))


def wrapping(name: str, transform: Transform | None, outside: bool) -> Iterator[str]:
    """Puts the function of this name under the transform, if it stands on that side of the target."""
    for wrapper, arguments in wrappers.steps_of(transform) if transform and transform.outside == outside else ():
        yield f"{name} = {wrapper.__name__}({', '.join([name, *map(literal, arguments)])})"


def guarding(tensors: Sequence[str]) -> Iterator[str]:
    yield "guards = Guards().__enter__()"
    yield from (f"{name} = scaled_copy({name})" for name in tensors)
