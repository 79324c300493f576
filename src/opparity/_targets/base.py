"""The interface between the engine and a target."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch

from opparity._cases.case import BackwardMode, Case
from opparity._cases.choosers import Chooser
from opparity._core.errors import UsageError, unknown
from opparity._core.vocabulary import Check


class Unsupported(Exception):
    """The target declines the call, or would fall back to eager. The message is the reason."""


class Refused(Unsupported):
    """A batch is declined because of these calls, by their place in it."""

    def __init__(self, reason: str, culprits: set[int]) -> None:
        super().__init__(reason)
        self.culprits = culprits


class Died(Exception):
    """A process of the target's own crashed or hung. The target has already cleaned up after it."""

    def __init__(self, message: str, timed_out: bool = False, said: str = "") -> None:
        """`said` is the error that it printed as it died."""
        super().__init__(f"{message}: {said}" if said else message)
        self.timed_out, self.said = timed_out, said


class Batch(torch.nn.Module):
    """Independent calls as one module: all their tensors in, a list with each call's result out."""

    def __init__(
        self, calls: Sequence[torch.nn.Module], inputs: Sequence[Sequence[torch.Tensor]], cases: Sequence[Case]
    ) -> None:
        super().__init__()
        self.calls = torch.nn.ModuleList(calls)
        self.counts = tuple(len(tensors) for tensors in inputs)
        self.inputs = tuple(tensor for tensors in inputs for tensor in tensors)
        """Example tensors. Later runs have the same shapes, strides and dtypes, with other values."""
        self.cases = tuple(cases)
        self.in_sequence = False
        """Later runs may have other sizes, and for a target that `takes_scalars`, other Python numbers."""
        self.functions: tuple[Callable[..., Any] | None, ...] = (None,) * len(self.cases)
        """For each call, the user's own function, or None if it is of a catalog operator."""
        self.reads_result = False
        """Whether the calls go on to work out the well-defined part of an operator's result."""

    def forward(self, *tensors: torch.Tensor) -> list[Any]:
        results, start = [], 0
        for call, count in zip(self.calls, self.counts):  # noqa: B905 (tracers do not all know `strict`)
            results.append(call(*tensors[start : start + count]))
            start += count
        return results


Runner = Callable[..., Sequence[Any]]
"""Stands in for `Batch.forward`."""


@dataclass(frozen=True)
class Script:
    """Source that defines `run` from `fn`, for a repro. It may use `inputs`, a tuple of example tensors."""

    body: str
    imports: tuple[str, ...] = ()
    objects: Mapping[str, Any] = field(default_factory=dict)
    """Live objects that the body refers to, such as a function from the options, by name."""
    names: tuple[str, ...] = ()
    """What it defines besides `run`, so that none of the user's code is given the same name.

    With `subject` among them, `fn` calls the subject by that name, and the body may wrap it.
    """
    for_tensor: "Script | None" = None
    for_tuple: "Script | None" = None
    """Shorter versions, for a call that returns one real tensor, or a flat tuple of them."""
    helpers: str = ""
    """Functions that the body calls. They go above the user's code, which then stays in one piece with the body."""


class Target:
    """Something that claims to compute what eager PyTorch computes."""

    summary: ClassVar[str] = ""
    defaults: ClassVar[Mapping[str, Any]] = {}
    """The options, with their default values."""
    checks: ClassVar[frozenset[Check]] = frozenset({Check.FORWARD, Check.LAYOUT})
    """The checks that make sense here and run by default."""
    checks_by_name: ClassVar[frozenset[Check]] = frozenset()
    """Further checks that run only when asked for."""
    backward_modes: ClassVar[tuple[BackwardMode, ...]] = ("plain",)
    batch_size: ClassVar[int] = 16
    """How many signatures share a graph."""
    signatures: ClassVar[int] = 64
    """The default budget for one operator."""
    draws: ClassVar[int] = 19
    """How many sets of values each signature is run on."""
    fuses: ClassVar[bool] = True
    """Whether an operator's neighbours can change how it is computed."""
    compile_seconds: ClassVar[float] = 30
    """Time allowed for preparing a batch, on top of the limit for each case."""
    shares_random_draws: ClassVar[bool] = False
    """Whether the same seed gives the same random numbers as in eager."""
    takes_scalars: ClassVar[bool] = False
    """Whether a prepared batch can be called with other sizes and Python numbers, as a compiled function can."""
    conventions: ClassVar[frozenset[str]] = frozenset()
    """Where it differs from PyTorch on purpose, by the names in the settings file."""
    refusals: ClassVar[tuple[str, ...]] = ()
    """Regular expressions for the error messages by which it declines a call."""

    def __init__(self, variant: str, options: Mapping[str, Any], device: str) -> None:
        """`variant` is the part of the name after the colon. Raises `UsageError` if the target cannot run here."""
        for name in options:
            if name not in self.defaults:
                raise unknown("target option", name, self.defaults)
        self.variant, self.device = variant, device
        self.timeout: float | None = None
        """The limit for one case, when the run has one."""
        self.options = {**self.defaults, **options}
        for name, default in self.defaults.items():
            if default is not None and type(self.options[name]) is not type(default):
                raise UsageError(f"The target option {name} must be a {type(default).__name__}, not {options[name]!r}.")

    @property
    def is_dynamic(self) -> bool:
        """Whether the user has asked for artefacts that take other sizes."""
        return self.options.get("dynamic") is True

    def prepare(self, batch: Batch) -> Runner:
        """Compile, export or wrap the batch.

        Here or in the runner, `Unsupported` declines the batch and any other exception is a finding.
        A batch that raises is split, so only the call that caused it is affected.
        """
        raise NotImplementedError

    def script(self, case: Case) -> Script:
        """What `prepare` does for this one call, as source for a repro."""
        raise NotImplementedError

    def group(self, case: Case) -> Hashable:
        """Calls share a batch only within a group."""
        return None

    def place(self, chooser: Chooser, case: Case) -> Case:
        """Add an axis of the target's own to a case, such as how its tensors are sharded."""
        return case

    def variants(self, case: Case) -> Sequence[Case]:
        """The same axis for inputs that the user gave: the versions of the case that are worth running."""
        return [case]

    def close(self) -> None:
        """Release whatever outlives a batch."""
