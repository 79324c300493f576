"""The repro of a finding on an array framework. It needs only NumPy and that framework."""

import ast
import base64
import re
from collections.abc import Iterator

import numpy as np
import torch

from opparity._cases.case import Tensor, dtype_name
from opparity._cases.values import values_of
from opparity._checks.outcome import Failure
from opparity._checks.reruns import SETUP, function_source, without_annotations
from opparity._repro.literals import INLINE_ELEMENTS, literal
from opparity._repro.names import renamed, unused
from opparity._targets.frameworks import serving
from opparity._targets.frameworks.adapter import Framework, is_wide

_OWN_NAMES = ("fn", "xp", "np", "jax", "mlx", "run", "work", "result", "got", "expected", "operator", "subject", "unit")
_IN_NUMPY = {
    r"\[torch\.as_tensor\(value\)\.detach\(\) for": "[value for",
    r"torch\.stack\(\[(.*)\.clone\(\)": r"np.stack([\1",
    r"= run\(\{inputs\}\)": "= mapped(fn({inputs}), lambda array: to_numpy(array)[0])",
    r"torch\.as_tensor\(": "np.asarray(",
    r"\.detach\(\)\.cpu\(\)": "",
    r"\.double\(\)": ".astype(float)",
    r"\.index_select\((\d+), torch\.tensor\((.*?)\)\)": r".take(\2, \1)",
    r"(\(\(got - expected\) / unit\))\.nan_to_num\(0\)\.clamp": r"np.nan_to_num\1.clip",
    r"\.square\(\)": ".__pow__(2)",
    r"\.div\((.*)\)\.sqrt\(\)": r".__truediv__(\1) ** 0.5",
    r"unit\.isfinite\(\)": "np.isfinite(unit)",
    r"\bresult(\S*)\.dtype, torch\.(\w+)": r"dtypes\1, '\2'",
    r"\b(\w+)\.grad\b": r"gradient_of['\1']",
}
"""The proofs are written for tensors."""
_SCALED_COPY = """\
def scaled_copy(array, factor=1):
    values, dtype = to_numpy(array)
    return to_array(values if factor == 1 else values.astype(np.result_type(values, np.float32)) * factor, dtype)"""


def blocks(
    target: Framework, failure: Failure, subject: str | None, shown: dict[str, str], timeout: float
) -> list[str]:
    """`subject` is the source that defines the user's own function under that name."""
    case, mismatch, variables = failure.ran, failure.mismatch, dict[str, str]()
    for key in case.arguments:
        variables[key] = unused(shown[key], {*_OWN_NAMES, *variables.values()})
    names = list(variables.values())
    backward = case.backward is not None and not (mismatch.proof and mismatch.check == "forward")
    helpers = ["\n".join(function_source(serving.mapped))]
    helpers += ["\n".join(function_source(serving.outputs_of))] if backward else []
    lines = [f"{variables[key]} = {_array(spec)}" for key, spec in case.arguments.items()]
    if mismatch.setup == SETUP:
        helpers.append(_SCALED_COPY)
        lines.append(f"before = [scaled_copy(array) for array in [{', '.join(names)}]]")
    if mismatch.symptom == "timeout":
        lines.append(f"__import__('faulthandler').dump_traceback_later({timeout:g}, exit=True)")
    lines.append(f"outputs = fn({', '.join(names)})")
    lines += [
        f"{name} = mapped(outputs, lambda array: to_numpy(array)[{n}])" for n, name in enumerate(("result", "dtypes"))
    ]
    lines += _backward(failure, names) if backward else []
    for name, data in mismatch.numbers:
        lines.append(f"{name} = {_numbers(np.frombuffer(base64.b64decode(data), np.float32))}.astype(float)")
    for line in mismatch.proof:
        line = renamed(line, variables)
        for pattern, replacement in _IN_NUMPY.items():
            line = re.sub(pattern, replacement, line)
        lines.append(line.replace("{inputs}", ", ".join(names)))
    prelude = without_annotations(ast.parse(target.prelude)).replace("from typing import Any\n", "")
    work, start = "\n    ".join(["def work():", *lines]), f"run(work, {case.seed % 2**31}, {is_wide(case, subject)})"
    return [
        prelude.replace("\n\ndef ", "\n\n\ndef "),
        *helpers,
        subject or "",
        target.source(case, bool(subject), names),
        work,
        start,
    ]


def _backward(failure: Failure, names: list[str]) -> Iterator[str]:
    specs = list(failure.ran.arguments.values())
    taking = [position for position, spec in enumerate(specs) if spec.requires_grad]
    yield "leaves = []"
    yield "mapped(outputs, leaves.append)"
    yield "wanted = [n for n, leaf in enumerate(leaves) if 'float' in str(leaf.dtype)]"
    if failure.cotangents:
        yield f"cotangents = [{', '.join(map(_array, failure.cotangents.values()))}]"
    else:
        yield "cotangents = [xp.ones_like(leaves[n]) for n in wanted]"
    yield f"partial = outputs_of(fn, [{', '.join(names)}], {taking}, wanted[: len(cotangents)])"
    yield f"found = gradients(partial, [{', '.join(names[n] for n in taking)}], cotangents)"
    shapes = ", ".join(f"{names[n]}.shape" for n in taking)
    yield f"if any(g is not None and g.shape != shape for g, shape in zip(found, [{shapes}])):"
    yield "    raise RuntimeError('a gradient has another shape than its input')"
    yield f"gradient_of = dict(zip({[names[n] for n in taking]}, mapped(found, lambda array: to_numpy(array)[0])))"


def _array(spec: Tensor) -> str:
    values = values_of(spec)
    numbers = _numbers((values.float() if spec.dtype == torch.bfloat16 else values).numpy())
    return f"to_array({numbers}, {dtype_name(spec.dtype)!r})"


def _numbers(values: np.ndarray) -> str:
    if 0 < values.size <= INLINE_ELEMENTS:
        return f"np.array({literal(values.tolist())}, {values.dtype.name!r})"
    data = f"__import__('base64').b64decode({base64.b64encode(values.tobytes()).decode()!r})"
    return f"np.frombuffer({data}, {values.dtype.name!r}).reshape({values.shape}).copy()"
