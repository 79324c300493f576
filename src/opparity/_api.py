"""The Python front: checks that run in the calling process."""

import contextlib
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Unpack

import numpy as np
import torch

from opparity._cases.case import leaves
from opparity._catalog import lookup
from opparity._checks import subject as subjects
from opparity._checks.subject import Subject
from opparity._core.errors import UsageError
from opparity._core.result import Result
from opparity._core.settings import Keywords, Settings, settings_from
from opparity._locate import harvesting, locating
from opparity._pipeline import plan, schedule
from opparity._pipeline.context import RunContext
from opparity._pipeline.executors import InProcessExecutor
from opparity._pipeline.findings import ReproFolder
from opparity._pipeline.sources import Source
from opparity._pipeline.subject_run import RunState
from opparity._store.totals import RunTotals

Function = Callable[..., Any]


def check(
    subject: Function,
    *inputs: Any,
    kwargs: Mapping[str, Any] | None = None,
    reference: Function | None = None,
    checks: Iterable[str] | None = None,
    **settings: Unpack[Keywords],
) -> Result:
    """Run a function or module on the target with these inputs, and judge it against `reference`.

    The reference is by default the subject itself in eager. Unless `checks` says otherwise, the same
    values are also tried in other layouts and with gradients. The caller's tensors, module and
    random state come back untouched.
    """
    if settings.get("device") is None:
        settings["device"] = device_of(subject, inputs, kwargs)
    chosen = settings_from(settings, checks=checks)
    return _run(subjects.for_inputs(subject, inputs, {} if kwargs is None else kwargs, reference, chosen.seed), chosen)


def check_op(
    op: str | Function,
    impl: Function | None = None,
    *,
    reference: Function | None = None,
    checks: Iterable[str] | None = None,
    dtypes: Iterable[torch.dtype | str] | None = None,
    cases: int | None = None,
    only: Callable[..., bool] | None = None,
    huge: bool = False,
    **settings: Unpack[Keywords],
) -> Result:
    """Check a catalog operator, or your own `impl` of it, on generated inputs.

    `impl` is called as `op` would be: required arguments by position, optional ones by keyword or
    left out. `only` gets the same arguments and returns whether `impl` promises to handle them.
    `huge` adds a case past 2^31 elements, which needs about 10 GB for each byte of the dtype.
    """
    chosen = settings_from(settings, checks=checks, dtypes=dtypes, cases=cases, huge=huge)
    plan.dtypes_named(chosen.dtypes or ())
    return _run(subjects.for_op(lookup.find(op), impl, reference, only), chosen)


def assert_parity(
    subject: Function,
    *inputs: Any,
    kwargs: Mapping[str, Any] | None = None,
    reference: Function | None = None,
    checks: Iterable[str] | None = None,
    **settings: Unpack[Keywords],
) -> Result:
    """`check`, raising AssertionError unless it passes."""
    __tracebackhide__ = True
    result = check(subject, *inputs, kwargs=kwargs, reference=reference, checks=checks, **settings)
    if not result.ok:
        raise AssertionError(f"\n{result}")
    return result


def locate(
    model: Function,
    *inputs: Any,
    kwargs: Mapping[str, Any] | None = None,
    backward: bool = False,
    **settings: Unpack[Keywords],
) -> Result:
    """Judge a model on the target, and name every operator at fault with its module, line and direction.

    Each operator is also judged on its own, fed the reference's inputs. `backward` covers the backward pass.
    """
    if settings.get("device") is None:
        settings["device"] = device_of(model, inputs, kwargs)
    chosen = settings_from(settings)
    subject = subjects.for_inputs(model, inputs, {} if kwargs is None else kwargs, None, chosen.seed)
    with _in_this_process(chosen) as (context, executor):
        return locating.locate(Source(live=subject), context, executor, ReproFolder(), bool(backward))


class Harvest:
    """The distinct calls that were made under `harvest()`."""

    def __init__(self, collector: harvesting.Collector) -> None:
        self._collector = collector

    def __len__(self) -> int:
        return len(self._collector.calls)

    def check(self, **settings: Unpack[Keywords]) -> Result:
        """Check each call on the target, with its shapes, strides and dtypes."""
        if self._collector.active:
            raise UsageError("The calls are still being collected. Check them after the `with` block.")
        with _in_this_process(settings_from(settings)) as (context, executor):
            return harvesting.check(self._collector.calls, context, executor, ReproFolder())


@contextlib.contextmanager
def harvest() -> Iterator[Harvest]:
    """Collect the distinct calls that a block makes, to see afterwards whether a backend is safe for them."""
    collector = harvesting.Collector()
    with collector.collecting():
        yield Harvest(collector)


def device_of(subject: Function, inputs: tuple[Any, ...], kwargs: Mapping[str, Any] | None) -> str:
    tensors = [*leaves((inputs, kwargs), torch.Tensor), *subjects.state_of(subject).values()]
    return next((str(tensor.device) for tensor in tensors if not tensor.is_cpu), "cpu")


@contextlib.contextmanager
def _in_this_process(settings: Settings) -> Iterator[tuple[RunContext, InProcessExecutor]]:
    with undisturbed(settings.device):
        context = RunContext(settings)
        with contextlib.closing(InProcessExecutor(context)) as executor:
            yield context, executor


def _run(subject: Subject, settings: Settings) -> Result:
    with undisturbed(settings.device):
        totals, notes = run_here(subject, settings, ReproFolder())
    return totals.result(settings, notes)


def run_here(
    subject: Subject, settings: Settings, folder: ReproFolder, imports: Sequence[str] = ()
) -> tuple[RunTotals, Sequence[str]]:
    """The run's records and its notes."""
    context = RunContext(settings, imports)
    with contextlib.closing(InProcessExecutor(context)) as executor:
        shared = RunState(context, folder, lambda event: None)
        return schedule.work([Source(live=subject)], shared, [executor], threaded=False), context.runner.notes


@contextlib.contextmanager
def undisturbed(device: str) -> Iterator[None]:
    """The caller's default device does not reach the run, and the run leaves the caller's random state alone."""
    with _random_state_kept(device), _on_the_cpu():
        yield


def _on_the_cpu() -> contextlib.AbstractContextManager[Any]:
    """References and the judge make their tensors on the CPU, whatever the caller's default device is."""
    return contextlib.nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")


@contextlib.contextmanager
def _random_state_kept(device: str) -> Iterator[None]:
    module = getattr(torch, device.partition(":")[0], None) if device != "cpu" else None
    has_state = hasattr(module, "get_rng_state") and hasattr(module, "set_rng_state") and module.is_available()  # type: ignore[union-attr]
    devices = range(module.device_count()) if has_state else ()  # type: ignore[union-attr]
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices, device_type=device.partition(":")[0] if has_state else "cuda"):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
