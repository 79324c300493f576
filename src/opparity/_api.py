"""The Python front: checks that run in the calling process."""

import contextlib
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Unpack

import numpy as np
import torch

from opparity._cases.tree import tensors_in
from opparity._catalog import lookup
from opparity._checks import flags
from opparity._checks import subject as subjects
from opparity._checks.subject import Subject
from opparity._core import progress
from opparity._core.errors import UsageError
from opparity._core.result import Result
from opparity._core.settings import Keywords, Settings, settings_from
from opparity._locate.harvesting import Collector, Workload
from opparity._locate.locating import Model
from opparity._pipeline import limits
from opparity._pipeline.pipeline import Pipeline
from opparity._pipeline.sources import Source
from opparity._pipeline.suites import Live, Suite

Function = Callable[..., Any]


class Checker:
    """The checking functions. The pytest fixture is one too, with the session's settings and its own way to fail."""

    def check(
        self,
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
        chosen = self._settings(settings, device_of(subject, inputs, kwargs), checks=checks)
        limits.refuse_large("the subject", (inputs, kwargs, subjects.state_of(subject)))
        live = subjects.for_inputs(subject, inputs, {} if kwargs is None else kwargs, reference, chosen.seed)
        return self._run(live, chosen)

    def check_op(
        self,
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
        chosen = self._settings(settings, checks=checks, dtypes=dtypes, cases=cases, huge=huge)
        return self._run(subjects.for_op(lookup.find(op), impl, reference, only), chosen)

    def assert_parity(
        self,
        subject: Function,
        *inputs: Any,
        kwargs: Mapping[str, Any] | None = None,
        reference: Function | None = None,
        checks: Iterable[str] | None = None,
        **settings: Unpack[Keywords],
    ) -> Result:
        """`check`, raising AssertionError unless it passes."""
        __tracebackhide__ = True
        result = self.check(subject, *inputs, kwargs=kwargs, reference=reference, checks=checks, **settings)
        return self._conclude(result)

    def _settings(self, keywords: Mapping[str, Any], device: str = "cpu", **own: Any) -> Settings:
        """`device` is for when the keywords name none."""
        given = keywords.get("device")
        return settings_from({**keywords, "device": device if given is None else given}, **own)

    def _run(self, subject: Subject, settings: Settings) -> Result:
        return _run(Live(Source(live=subject), named=True), settings)

    def _conclude(self, result: Result) -> Result:
        __tracebackhide__ = True
        if not result.ok:
            raise AssertionError(f"\n{result}")
        return result


_checker = Checker()
check, check_op, assert_parity = _checker.check, _checker.check_op, _checker.assert_parity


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
    chosen = _checker._settings(settings, device_of(model, inputs, kwargs))
    limits.refuse_large("the model", (inputs, kwargs, subjects.state_of(model)))
    subject = subjects.for_inputs(model, inputs, {} if kwargs is None else kwargs, None, chosen.seed)
    return _run(Model(Source(live=subject), bool(backward)), chosen)


class Harvest:
    """The distinct calls that were made under `harvest()`."""

    def __init__(self, collector: Collector) -> None:
        self._collector = collector

    def __len__(self) -> int:
        return len(self._collector.calls)

    def check(self, **settings: Unpack[Keywords]) -> Result:
        """Check each call on the target, with its shapes, strides and dtypes."""
        if self._collector.active:
            raise UsageError("The calls are still being collected. Check them after the `with` block.")
        return _run(Workload(self._collector.calls), settings_from(settings))


@contextlib.contextmanager
def harvest() -> Iterator[Harvest]:
    """Collect the distinct calls that a block makes, to see afterwards whether a backend is safe for them."""
    collector = Collector()
    with collector.collecting():
        yield Harvest(collector)


def device_of(subject: Function, inputs: tuple[Any, ...], kwargs: Mapping[str, Any] | None) -> str:
    tensors = [*tensors_in((inputs, kwargs)), *subjects.state_of(subject).values()]
    return next((str(tensor.device) for tensor in tensors if not tensor.is_cpu), "cpu")


def _run(suite: Suite, settings: Settings) -> Result:
    with undisturbed(settings.device), progress.after_a_while() as bar:
        return Pipeline(settings, emit=bar).run([suite])


@contextlib.contextmanager
def undisturbed(device: str) -> Iterator[None]:
    """The caller's default device and dtype do not reach a run, which leaves flags and random state as they were."""
    kind = device.partition(":")[0]
    module: Any = getattr(torch, kind, None) if kind != "cpu" else None
    has_state = hasattr(module, "get_rng_state") and hasattr(module, "set_rng_state") and module.is_available()
    devices = range(module.device_count() if has_state else 0)
    on_the_cpu = contextlib.nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices, device_type=kind if has_state else "cuda"), flags.neutral(), on_the_cpu:
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
