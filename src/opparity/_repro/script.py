"""Writes the script that shows a finding. It needs torch and the target's package, and never opparity."""

import ast
import base64
import builtins
import itertools
import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from opparity._cases.buffers import InputBuffers
from opparity._cases.case import Case, Opaque, Tensor, substitute
from opparity._catalog import lookup
from opparity._checks import flags
from opparity._checks.assertions import source, tensor_source
from opparity._checks.graph import takes_scalars
from opparity._checks.outcome import GIVES_NAN, Failure
from opparity._checks.reference import Rejected, run_reference
from opparity._checks.subject import Subject, module_of
from opparity._core.settings import Settings, is_file_name
from opparity._repro import arrays, preludes, rendering
from opparity._repro.capture import Capture, load_symbol_source
from opparity._repro.literals import Sidecar, display, literal, tensor_literal
from opparity._repro.names import renamed, unused
from opparity._repro.rendering import Leaf
from opparity._repro.sources import NotCapturable
from opparity._targets.base import Script, Target
from opparity._targets.frameworks.adapter import Framework

_OWN_NAMES = (
    *("fn", "run", "inputs", "result", "got", "expected", "before", "module_state", "subject", "module", "direct"),
    *("torch", "load", "Path", "sys", "importlib", "faulthandler", "checkpoint"),
    *("outputs", "first", "pairs", "cotangent", "cotangents", "guards", "seen", "outcome"),
)
_BUILTINS = tuple(name for name in dir(builtins) if name != "input")
_THREADED_ABOVE = 1024


class Origin(NamedTuple):
    """The user's file, and the subject's name in it."""

    file: Path
    symbol: str


class Context(NamedTuple):
    """What the script must set up before the subject can run."""

    target: Target
    settings: Settings
    imports: Sequence[str]
    timeout: float | None
    names: dict[str, str]
    """What the finding calls each argument."""


def write(
    path: Path, heading: str, failure: Failure, subject: Subject, origin: Origin | None, context: Context
) -> bool:
    """False if the script has a gap that the user must fill."""
    writer = _Writer(path, failure, subject, origin, context)
    body = writer.blocks()
    start = [] if isinstance(context.target, Framework) and "torch." not in "".join(body) else ["import torch"]
    comment = [line for text in (*heading.splitlines(), *writer.gaps) for line in _comment(text)]
    imports = dict.fromkeys([*preludes.environment(), *start, *writer.imports, *writer.capture.imports])
    blocks = ["\n".join([*comment, *imports]), *body]
    path.write_text("\n\n\n".join(block.strip("\n") for block in blocks if block) + "\n", encoding="utf-8")
    writer.sidecar.write()
    return not writer.gaps


def _comment(text: str) -> list[str]:
    """Users' text, without control characters and without anything that reads as an encoding declaration."""
    plain = "".join(character if character.isprintable() else "?" for character in text)
    return [f"# {line}" for line in textwrap.wrap(re.sub("coding(?=[:=])", "coding ", plain), 110)]


def _shortest(script: Script, subject: Subject, case: Case) -> Script:
    if not (script.for_tensor and script.for_tuple) or case.transform:
        return script
    try:
        outputs = run_reference(subject, case, "cpu").eager.of_kind("output")
    except Rejected:
        return script
    if not outputs or not all(torch.is_tensor(value) and not value.is_complex() for value in outputs.values()):
        return script
    paths = [slot.name for slot in outputs]
    flat = paths == [f"[{index}]" for index in range(len(paths))]
    return script.for_tensor if paths == [""] else script.for_tuple if flat else script


def _identifiers(text: str) -> set[str]:
    """The names that this source reads or binds."""
    fields = ("id", "asname", "name")
    nodes = list(ast.walk(ast.parse(text)))
    names = {getattr(node, field, None) for node in nodes for field in fields}
    return {name.partition(".")[0] for name in names if name} | {
        node.arg for node in nodes if isinstance(node, ast.arg)
    }


class _Writer:
    def __init__(self, path: Path, failure: Failure, subject: Subject, origin: Origin | None, context: Context) -> None:
        self._failure, self._case = failure, failure.ran
        self._subject, self._origin, self._context = subject, origin, context
        self._callee = "subject"
        self.sidecar = Sidecar(path.with_suffix(".bin"), names_dtypes=bool(subject.flags))
        direct = subject.binding or isinstance(context.target, Framework)
        script = Script("run = fn") if direct else context.target.script(self._case)
        self._script = _shortest(script, subject, self._case)
        self._wrapped = "subject" in self._script.names
        self._variables = self._choose_variables()
        own = (*_OWN_NAMES, *preludes.NAMES)
        self.capture = Capture(self.sidecar, (*own, *self._script.names, *self._variables.values()))
        self.imports: list[str] = []
        self.gaps: list[str] = []
        fed = self._case.scalars if self._case.history and takes_scalars(subject, context.target) else ()
        self._scalars = [rendering.Name(unused(f"number{n}", self._variables.values())) for n in range(len(fed))]
        """The variables of the Python numbers, which are arguments in a sequence of calls."""
        self._inputs = ", ".join([*self._variables.values(), *self._scalars])

    def _choose_variables(self) -> dict[str, str]:
        """For each argument its name in the finding, with an underscore if the script has another use for that."""
        script, mismatch, keys = self._script, self._failure.mismatch, self._case.arguments
        proof = "\n".join([*mismatch.setup, *mismatch.proof]).replace("{inputs}", "")
        taken = {*_OWN_NAMES, *preludes.NAMES, *_BUILTINS, *script.names, *(_identifiers(proof) - keys.keys())}
        taken |= _identifiers("\n".join([*script.imports, script.body]))
        taken |= set(re.findall(r"^(?:def |class |import )?(\w+)", script.helpers, re.MULTILINE))
        variables: dict[str, str] = {}
        for key in keys:
            variables[key] = unused(self._context.names[key], {*taken, *variables.values()})
        return variables

    def _renamed(self, lines: Iterable[str]) -> Iterator[str]:
        """Lines that a check wrote, in the case's own keys."""
        return (
            renamed(line.replace("{inputs}", ", ".join([*self._variables, *self._scalars])), self._variables)
            for line in lines
        )

    def _read(self, name: str) -> str:
        return self._variables.get(name) or tensor_source(name)

    def _of_arrays(self, target: Framework) -> list[str]:
        function, own = self._subject.function, None
        if not self._subject.is_catalog_op and target.python:
            own = target.definition(function)
        elif not self._subject.is_catalog_op:
            own = load_symbol_source(*self._origin) if self._origin else f"subject = {self._expression(function)}"
        body = arrays.blocks(target, self._failure, own, self._context.names, self._context.timeout or 0)
        return [body[0], self.sidecar.prelude, *self.capture.definitions, *body[1:]]

    def blocks(self) -> list[str]:
        if isinstance(self._context.target, Framework):
            return self._of_arrays(self._context.target)
        loading = [*self._extensions(), *self._subject_lines()]
        body = ["\n".join(loading), self._function(), "\n".join(self._main())]
        # Writing the body is what collects the tensors and definitions that go above it.
        helpers = [self._script.helpers, *preludes.definitions(self._case, self._guarded)]
        return [self.sidecar.prelude, *helpers, *self.capture.definitions, *body]

    @property
    def _guarded(self) -> bool:
        """Guard zones lengthen a script, so it has them only if it looks at them, or a value may come from one."""
        mismatch = self._failure.mismatch
        return self._case.guarded and (mismatch.needs_guards or mismatch.manner == GIVES_NAN)

    def _expression(self, value: Any) -> str:
        try:
            return self.capture.expression(value)
        except NotCapturable as error:
            self.gaps.append(f"Replace the ... below before running this: {error}")
            return "..."

    def _extensions(self) -> Iterator[str]:
        for name in self._context.imports:
            if is_file_name(name):
                yield load_symbol_source(Path(name).resolve(), "__name__")
            else:
                yield f"import sys\nsys.path.append({str(Path.cwd())!r})\nimport {name}"

    @property
    def _needs_subject(self) -> bool:
        if self._wrapped and not self._case.construction:
            return True
        return not self._subject.is_catalog_op or self._subject.op.fn is not None  # type: ignore[union-attr]

    def _subject_lines(self) -> Iterator[str]:
        case, device = self._case, self._context.settings.device
        if self._origin:
            yield f"torch.manual_seed({self._context.settings.seed})"
            yield load_symbol_source(*self._origin)
            if self._subject.made_with is not None:
                yield f"subject = subject({', '.join(map(self._expression, self._subject.made_with))})"
            if case.backward:
                yield "torch.set_grad_enabled(True)"
        elif self._needs_subject:
            expression = self._expression(self._subject.function)
            if re.fullmatch(r"\w[\w.]*", expression) and not (case.state or case.construction or self._wrapped):
                self._callee = expression
            else:
                yield f"subject = {expression}"
        if not self._origin:
            yield from flags.statements(self._subject.flags)
        if made := case.construction:
            kind = "subject" if self._needs_subject else f"torch.{case.op}"
            built = rendering.call(kind, made.args, made.kwargs, self._leaf(iter(())))
            yield f"subject = {built}.train({made.training})"
        if case.state:
            function, module = self._subject.function, "subject"
            if not case.construction and module_of(function) is not function:
                module = "subject.__self__" if hasattr(function, "__self__") else "subject.__wrapped__.__self__"
            yield f"module = {module}" if device == "cpu" else f"module = {module}.to({device!r})"
            yield "module_state = dict(module.named_parameters()) | dict(module.named_buffers())"
            yield from self._state_lines()

    def _state_lines(self) -> Iterator[str]:
        """A captured module already holds its weights. One from a file or a constructor may have drawn others."""
        names = [name for name in self._case.tensors if name not in self._case.arguments]
        if self._origin or self._case.construction or self._case.varied:
            yield from self._state_values(names)
        taking = [name.removeprefix("self.") for name in names if self._case.tensors[name].requires_grad]
        yield "for state_name, state_tensor in module_state.items():"
        yield f"    state_tensor.requires_grad_(state_name in {taking!r})"

    def _state_values(self, names: Sequence[str]) -> Iterator[str]:
        material = InputBuffers({name: self._case.tensors[name] for name in names})
        targets = {name: f"{tensor_source(name)}.data" for name in names}
        for line in rendering.tensor_lines(material, targets, self.sidecar, self._context.settings.device):
            yield line.removesuffix(".requires_grad_()")

    def _leaf(self, names: Iterator[str]) -> Leaf:
        def leaf(value: Tensor | Opaque) -> str:
            return self._expression(self._subject.objects[value.index]) if isinstance(value, Opaque) else next(names)

        return leaf

    def _producers(self) -> Iterator[str]:
        case = self._case
        for position, (name, tensor) in enumerate(zip(self._variables.values(), case.arguments.values(), strict=True)):
            if position == 0 if case.producer == "neg" else case.producer and tensor.requires_grad:
                yield f"{name} = {name}.{case.producer}()"

    def _function(self) -> str:
        case, op, scalars = self._case, self._subject.op, iter(self._scalars)
        if self._scalars:
            args, kwargs = substitute((case.args, case.kwargs), (int, float), lambda _: next(scalars))
            case = replace(case, args=args, kwargs=kwargs)

        def through(function: str, wrapper: Any, args: tuple[Any, ...], kwargs: dict[str, Any], leaf: Leaf) -> str:
            if wrapper is None:
                return rendering.call(function, args, kwargs, leaf)
            written = rendering.call("", args, kwargs, leaf)[1:-1]
            function = f"torch.Tensor{function}" if function.startswith(".") else function
            return f"({self._expression(wrapper)})({function}, {written})"

        def own(*rest: Any) -> str:
            named = self._needs_subject or case.construction
            return through(self._callee if named else rendering.spelling(case.op), op and op.defined_part, *rest)

        def other(name: str, *rest: Any) -> str:
            entry = lookup.native().get(name)
            function = f"({self._expression(entry.fn)})" if entry and entry.fn else rendering.spelling(name)
            return through(function, entry and entry.defined_part, *rest)

        lines = [
            *self._producers(),
            *rendering.statements(case, own, other, self._leaf(iter(self._variables.values()))),
        ]
        mode = case.backward.mode if case.backward else "plain"
        if mode in ("checkpoint", "reentrant"):
            self.imports.append("from torch.utils.checkpoint import checkpoint")
            options = [f"use_reentrant={mode == 'reentrant'}", "early_stop=False"]
            lines = [f"def direct({self._inputs}):", *(f"    {line}" for line in lines), ""]
            lines.append(f"return checkpoint({', '.join(['direct', *self._variables.values(), *options])})")
        return "\n".join([f"def fn({self._inputs}):", *(f"    {line}".rstrip() for line in lines)])

    def _main(self) -> Iterator[str]:
        case, mismatch, (target, settings, _, timeout, _) = self._case, self._failure.mismatch, self._context
        if timeout is not None and any(tensor.numel > _THREADED_ABOVE for tensor in case.tensors.values()):
            yield "torch.set_num_threads(1)"
        if not case.arguments and settings.device != "cpu":
            yield f"torch.set_default_device({settings.device!r})"
        if not settings.engines:
            yield "torch.backends.mkldnn.enabled = torch.backends.cudnn.enabled = False"
        yield from self._assignments(case.origin)
        yield from preludes.wrapping("fn", case.transform, outside=False)
        script = self._script
        self.imports += script.imports
        yield from (f"{name} = {self._expression(value)}" for name, value in script.objects.items())
        if "inputs" in script.body:
            yield f"inputs = {display(tuple, list(self._variables.values()))}"
        yield script.body
        yield from preludes.wrapping("run", case.transform, outside=True)
        yield from self._earlier_calls()
        if self._guarded:
            yield from preludes.guarding(list(self._variables.values()))
        if mismatch.symptom == "timeout":
            self.imports.append("import faulthandler")
            yield f"faulthandler.dump_traceback_later({(timeout or 0) + target.compile_seconds:g}, exit=True)"
        yield from self._renamed(mismatch.setup)
        if self._failure.random:
            yield f"torch.manual_seed({case.seed})"
        if not mismatch.makes_own_calls:
            yield f"result = run({self._inputs})"
            yield from self._backward()
        for name, data in mismatch.numbers:
            values = torch.frombuffer(bytearray(base64.b64decode(data)), dtype=torch.float32)
            yield f"{name} = {tensor_literal(values, self.sidecar)}.double()"
        yield from self._renamed(mismatch.proof)

    def _assignments(self, call: Case) -> Iterator[str]:
        device = self._context.settings.device
        yield from rendering.tensor_lines(InputBuffers.of(call), self._variables, self.sidecar, device)
        yield from (f"{name} = {literal(value)}" for name, value in zip(self._scalars, call.scalars, strict=False))

    def _earlier_calls(self) -> Iterator[str]:
        case = self._case
        for earlier, following in itertools.pairwise((*case.history, case)):
            yield f"result = run({self._inputs})  # an earlier call"
            if earlier.backward is not None:
                yield "outputs = [output for output in tensors_of(result) if output.requires_grad]"
                yield "torch.autograd.backward(outputs, [torch.ones_like(output) for output in outputs])"
            if case.state:
                yield "module.zero_grad()"
                yield from self._state_values(
                    [f"self.{name}" for name, spec in case.state.items() if not spec.requires_grad]
                )
            if following.after_a_write:
                yield "for output in tensors_of(result):\n    output.data.fill_(7)"
            yield ""
            yield from self._assignments(following)

    def _backward(self) -> Iterator[str]:
        case, mismatch = self._case, self._failure.mismatch
        if case.backward is None or (mismatch.proof and mismatch.check in ("forward", "layout")):
            return
        if not self._failure.cotangents:
            # The process died before the shapes of the outputs were known.
            yield "outputs = result if isinstance(result, (tuple, list)) else [result]"
            yield "outputs = [output for output in outputs if getattr(output, 'requires_grad', False)]"
            if case.backward.mode == "second":
                leaves = ", ".join(self._read(name) for name, spec in case.tensors.items() if spec.requires_grad)
                rest = "[*map(torch.randn_like, outputs)], create_graph=True, allow_unused=True"
                yield f"first = torch.autograd.grad(outputs, [{leaves}], {rest})"
                yield "outputs = [gradient for gradient in first if getattr(gradient, 'requires_grad', False)]"
            yield "torch.autograd.backward(outputs, [torch.randn_like(output) for output in outputs])"
            return
        names = {slot: f"cotangent{n or ''}" for n, slot in enumerate(self._failure.cotangents)}
        second = case.backward.mode == "second" and not mismatch.symptom.startswith("gradient")
        for slot, name in names.items():
            if second or slot.kind == "output":
                material = InputBuffers({"": self._failure.cotangents[slot]})
                yield from rendering.tensor_lines(material, {"": name}, self.sidecar, self._context.settings.device)
        outputs = {name: source(slot) for slot, name in names.items() if slot.kind == "output"}
        both = f"[{', '.join(outputs.values())}], [{', '.join(outputs)}]"
        if mismatch.symptom == "no gradient" or len(outputs) > 1:
            pairs = ", ".join(f"({output}, {name})" for name, output in outputs.items())
            yield f"pairs = [(output, weights) for output, weights in [{pairs}] if output.requires_grad]"
            both = "[output for output, _ in pairs], [weights for _, weights in pairs]"
        if second:
            yield from self._second_derivative(both, names)
            return
        flag = {"twice": ", retain_graph=True", "second": ", create_graph=True"}.get(case.backward.mode, "")
        yield from [f"torch.autograd.backward({both}{flag})"] * (2 if case.backward.mode == "twice" else 1)

    def _second_derivative(self, both: str, names: dict[Any, str]) -> Iterator[str]:
        weighted = {slot.name: name for slot, name in names.items() if slot.kind == "gradient"}
        leaves = ", ".join(map(self._read, weighted))
        yield f"outputs, cotangents = {both}"
        yield f"first = torch.autograd.grad(outputs, [{leaves}], cotangents, create_graph=True)"
        yield f"pairs = [pair for pair in zip(first, [{', '.join(weighted.values())}]) if pair[0].requires_grad]"
        yield "torch.autograd.backward([gradient for gradient, _ in pairs], [weights for _, weights in pairs])"
