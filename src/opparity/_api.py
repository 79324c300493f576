"""The Python front: checks that run in the calling process."""

import contextlib
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from os import PathLike
from pathlib import Path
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
from opparity._locate.sensitivity import Sensitivity
from opparity._locate.suites import suites_for
from opparity._models import files
from opparity._pipeline import limits, model_files
from opparity._pipeline.pipeline import Pipeline
from opparity._pipeline.sources import Source
from opparity._pipeline.suites import Live, Suite

Function = Callable[..., Any]
File = str | PathLike[str]


class Checker:
    """The checking functions. The pytest fixture is one too, with the session's settings and its own way to fail."""

    def check(
        self,
        subject: Function | File,
        *inputs: Any,
        kwargs: Mapping[str, Any] | None = None,
        reference: Function | None = None,
        checks: Iterable[str] | None = None,
        vary: bool | Iterable[str] | None = None,
        only: Callable[..., bool] | None = None,
        overwrites: Iterable[int | str] = (),
        backward_once: bool = False,
        **settings: Unpack[Keywords],
    ) -> Result:
        """Run a function or module on the target with these inputs, and judge it against `reference`.

        The subject may also be the path of an .onnx, OpenVINO .xml or .pt2 file, which needs a reference.
        The reference is by default the subject itself in eager. Unless `checks` says otherwise, the same
        values are also tried in other layouts and with gradients. The caller's tensors, module and
        random state come back untouched.

        `vary` is True, or some of "sizes", "values", "scalars", "parameters" and "calls": other calls are then made
        from this one. `only`, the arguments that it `overwrites`, and `backward_once` say what it does not promise.
        """
        chosen = self._settings(settings, device_of(subject, inputs, kwargs), checks=checks, vary=vary)
        live = _subject(subject, inputs, kwargs, reference, chosen)
        return self._run(subjects.with_contract(live, only, overwrites, backward_once), chosen)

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
        subject: Function | File,
        *inputs: Any,
        kwargs: Mapping[str, Any] | None = None,
        reference: Function | None = None,
        checks: Iterable[str] | None = None,
        vary: bool | Iterable[str] | None = None,
        only: Callable[..., bool] | None = None,
        overwrites: Iterable[int | str] = (),
        backward_once: bool = False,
        **settings: Unpack[Keywords],
    ) -> Result:
        """`check`, raising AssertionError unless it passes."""
        __tracebackhide__ = True
        own: Any = {"checks": checks, "vary": vary, "only": only, "overwrites": overwrites}
        result = self.check(
            subject, *inputs, kwargs=kwargs, reference=reference, backward_once=backward_once, **own, **settings
        )
        return self._conclude(result)

    def _settings(self, keywords: Mapping[str, Any], device: str = "cpu", **own: Any) -> Settings:
        """`device` is for when the keywords name none."""
        given = keywords.get("device")
        return settings_from({**keywords, "device": device if given is None else given}, **own)

    def _run(self, subject: Subject, settings: Settings) -> Result:
        return _run([Live(Source(live=subject), named=True)], settings)

    def _conclude(self, result: Result) -> Result:
        __tracebackhide__ = True
        if not result.ok:
            raise AssertionError(f"\n{result}")
        return result


_checker = Checker()
check, check_op, assert_parity = _checker.check, _checker.check_op, _checker.assert_parity


def locate(
    model: Function | File,
    *inputs: Any,
    kwargs: Mapping[str, Any] | None = None,
    backward: bool = False,
    reference: Function | None = None,
    names: Mapping[str, str] | None = None,
    **settings: Unpack[Keywords],
) -> Result:
    """Judge a model on the target, and name every operator at fault with its module, line and direction.

    Each operator is also judged on its own, fed the reference's inputs. `backward` covers the backward pass.

    With a `reference`, it names each place where the model, or a model file, parts from that other model. The two are
    lined up by their values, and `names` may map paths in the reference to those in the model. A `budget` is the
    relative error that a model which is lossy on purpose may have.
    """
    chosen = _checker._settings(settings, device_of(model, inputs, kwargs))
    subject = _subject(model, inputs, kwargs, reference, chosen)
    return _run(suites_for(Source(live=subject), subject, chosen, bool(backward), names), chosen)


def sensitivity(
    model: Function, *inputs: Any, kwargs: Mapping[str, Any] | None = None, dtype: torch.dtype | str = torch.bfloat16
) -> Sensitivity:
    """Measure which modules of a float32 model cannot take bfloat16, float16 or a float8.

    The result prints as a table. Its `rows` are the worst first, and `keep(budget)` lists the modules to leave wide.
    """
    if files.is_path(model):
        raise UsageError("sensitivity takes a PyTorch model, not a model file.")
    with undisturbed("cpu"):
        return Sensitivity(_subject(model, inputs, kwargs, None, Settings()), dtype)


def _subject(
    subject: Any,
    inputs: tuple[Any, ...],
    kwargs: Mapping[str, Any] | None,
    reference: Function | None,
    settings: Settings,
) -> Subject:
    limits.refuse_large("the subject", (inputs, kwargs, subjects.state_of(subject)))
    kwargs = {} if kwargs is None else kwargs
    if not files.is_path(subject):
        return subjects.for_inputs(subject, inputs, kwargs, reference, settings.seed)
    with undisturbed("cpu"):
        return model_files.subject_of(Path(subject), inputs, kwargs, reference, settings, Path(subject).name)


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
        return _run([Workload(self._collector.calls)], settings_from(settings))


@contextlib.contextmanager
def harvest() -> Iterator[Harvest]:
    """Collect the distinct calls that a block makes, to see afterwards whether a backend is safe for them."""
    collector = Collector()
    with collector.collecting():
        yield Harvest(collector)


def device_of(subject: Any, inputs: tuple[Any, ...], kwargs: Mapping[str, Any] | None) -> str:
    tensors = [*tensors_in((inputs, kwargs)), *subjects.state_of(subject).values()]
    return next((str(tensor.device) for tensor in tensors if not tensor.is_cpu), "cpu")


def _run(suites: Sequence[Suite], settings: Settings) -> Result:
    with undisturbed(settings.device), progress.after_a_while() as bar:
        return Pipeline(settings, emit=bar).run(suites)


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
