"""The subject for a model file and its reference."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from opparity._cases.case import Tensor, leaves
from opparity._cases.values import values_of
from opparity._checks import subject as subjects
from opparity._checks.reference import Rejected, run_reference
from opparity._checks.subject import Function, Subject
from opparity._core.errors import UsageError, summary
from opparity._core.settings import Settings
from opparity._models import files
from opparity._models.segment import Standalone


def subject_of(
    path: Path,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    reference: Function | None,
    settings: Settings,
    name: str,
) -> Subject:
    """It is called as the reference is, and both return a list of the outputs that they have in common."""
    if not callable(reference):
        raise UsageError(f"{path.name} needs a `reference`: the PyTorch model that it should compute.")
    if settings.device != "cpu":
        raise UsageError(f"A model file takes its tensors from the CPU, not from {settings.device}.")
    file = files.open_file(path.expanduser(), settings.target.lower(), settings.target_options)
    alone = subjects.for_inputs(reference, args, kwargs, None, settings.seed, name)
    assert alone.case is not None
    try:
        with torch.no_grad():
            seen = run_reference(alone, alone.case, "cpu").eager.of_kind("output")
    except Rejected as error:
        raise UsageError(f"The reference of {name} raises {summary(error.__cause__ or error)}") from error
    returned = {slot.name: value for slot, value in seen.items() if isinstance(value, torch.Tensor)}
    binding = files.bind(file, _named(alone), returned)
    dtypes = [port.dtype for port in file.inputs]
    function = Standalone(files.called_like_reference, (file.function(), binding.arguments, dtypes, [*binding.results]))
    return replace(
        alone,
        function=function,
        case=replace(alone.case, state={}),
        reference_state=alone.case.state,
        binding=binding,
        notes=binding.notes,
    )


def _named(subject: Subject) -> files.Named:
    assert subject.case is not None
    case, parameters = subject.case, list[str]()
    with contextlib.suppress(TypeError, ValueError):
        found = subjects.signature_of(subject.reference).parameters.values()
        parameters = [each.name for each in found if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    positional = [parameters[n] if n < len(parameters) else f"argument {n + 1}" for n in range(len(case.args))]
    named = []
    for name, value in (*zip(positional, case.args, strict=True), *case.kwargs.items()):
        fields = getattr(value, "fields", value)
        for key, item in fields.items() if isinstance(fields, dict) else [(name, value)]:
            named += [(name, str(key), values_of(spec)) for spec in leaves(item, Tensor)]
    rank = {name: n for n, name in enumerate(dict.fromkeys([*positional, *parameters, *case.kwargs]))}
    order = sorted(range(len(named)), key=lambda position: rank[named[position][0]])
    return [(named[position][1], position, named[position][2]) for position in order]
