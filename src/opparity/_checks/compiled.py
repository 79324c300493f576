"""Subjects that call torch.compile themselves: their eager self, and proof that their graphs ran."""

import contextlib
from collections.abc import Callable, Iterator

from opparity._core.errors import summary
from opparity._targets.base import Unsupported
from opparity._torch_private import compilers

_RECOMPILATIONS = 64
"""Every layout and gradient mode takes one, and PyTorch's own limit is 8."""


class Compilation:
    """Whether a subject is compiled shows only when it runs, since the call may be anywhere inside it."""

    seen = False

    @contextlib.contextmanager
    def bypassed(self, is_subject: bool) -> Iterator[None]:
        """Makes the user's compiled callables run their eager code."""
        with compilers.uncompiled(), compilers.compiled_calls() as graphs:
            yield
        self.seen |= is_subject and bool(graphs)

    @contextlib.contextmanager
    def witnessed(self) -> Iterator[None]:
        """Raises `Unsupported` if one of the user's compiled callables falls back to eager."""
        tests: list[Callable[[BaseException], bool]] = []

        def forbid_fallback() -> None:
            """Only once it is needed, since this takes longer than a small call."""
            tests.append(stack.enter_context(compilers.no_fallback(_RECOMPILATIONS)))

        with contextlib.ExitStack() as stack, compilers.compiled_calls(forbid_fallback) as graphs:
            try:
                yield
            except Exception as error:
                if any(fell_back(error) for fell_back in tests):
                    raise Unsupported(f"torch.compile would fall back to eager ({summary(error, 100)})") from error
                if graphs and (cause := compilers.backend_cause(error)) is not error:
                    raise cause from None
                raise
        if not all(graphs):
            raise Unsupported("no graph ran in the compiled subject: it has no operator, or fell back to eager")
