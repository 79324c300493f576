"""What the targets that start from torch.export have in common."""

import contextlib
import copy
import dataclasses
import inspect
import io
import logging
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, TypeVar

import torch

from opparity import _torch_private as private
from opparity._cases.case import Case
from opparity._core.errors import UsageError, summary
from opparity._core.vocabulary import Check
from opparity._targets.base import Batch, Refused, Runner, Script, Target, Unsupported
from opparity._torch_private import compilers

Loaded = Callable[[Sequence[torch.Tensor]], Sequence[torch.Tensor]]
"""One call, ready to run: its tensors in, and the outputs of its `Flat` module out."""
Value = TypeVar("Value")


# Repros hold a copy of this function's source.
def walk(value: Any, change: Any) -> Any:
    """A nested result with `change(leaf)` for each leaf that the graph computes."""
    if isinstance(value, tuple | list):
        return [walk(item, change) for item in value]
    if isinstance(value, Mapping):
        return {key: walk(item, change) for key, item in value.items()}
    if dataclasses.is_dataclass(value):
        value = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(value, field.name, walk(getattr(value, field.name), change))
    return change(value) if isinstance(value, torch.Tensor | torch.SymInt | torch.SymFloat | torch.SymBool) else value


_MODEL = """\
class Model(torch.nn.Module):
    def forward(self, *tensors):
        global traced
        traced, leaves = fn(*tensors), []
        walk(traced, leaves.append)
        return [x if torch.is_tensor(x) else torch.scalar_tensor(x, dtype=numbers[type(x)]) for x in leaves]


def run(*tensors):
    outputs = iter(execute({tensors}))
    return walk(traced, lambda leaf: {output} if torch.is_tensor(leaf) else next(outputs).item())


numbers = {{torch.SymInt: torch.int64, torch.SymFloat: torch.float64, torch.SymBool: torch.bool}}
model = Model()"""
_PLAIN_MODEL = """\
class Model(torch.nn.Module):
    def forward(self, *tensors):
        return {listed}


def run(*tensors):
    return list(execute({tensors})){picked}


model = Model()"""
_NUMBERS = {torch.SymInt: torch.int64, torch.SymFloat: torch.float64, torch.SymBool: torch.bool}


class Flat(torch.nn.Module):
    """A call that returns a flat list of tensors, which is all that a runtime can return."""

    def __init__(self, call: torch.nn.Module, examples: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.call = call
        self.trace = Trace(tuple(examples))

    def forward(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        trace = self.trace
        trace.result, trace.leaves = self.call(*tensors), []
        walk(trace.result, trace.leaves.append)
        return [x if torch.is_tensor(x) else torch.scalar_tensor(x, dtype=_NUMBERS[type(x)]) for x in trace.leaves]


@dataclasses.dataclass
class Trace:
    """What tracing saw. It is kept outside the module, whose attributes torch.export puts back."""

    examples: tuple[torch.Tensor, ...]
    result: Any = None
    leaves: list[Any] = dataclasses.field(default_factory=list)

    def rebuild(self, outputs: Sequence[torch.Tensor]) -> Any:
        if len(outputs) != len(self.leaves):
            raise Unsupported("the converted model has another number of outputs than the call")
        left = iter(outputs)
        return walk(self.result, lambda leaf: next(left) if torch.is_tensor(leaf) else next(left).item())


@dataclasses.dataclass(frozen=True)
class Exported:
    flat: Flat
    program: torch.export.ExportedProgram
    operators: Sequence[Any]
    among: int = 1
    """How many calls share the program."""


class Exporter(Target):
    """Traces the calls with torch.export, so that an error belongs to one call, and hands the batch to `load`."""

    defaults: ClassVar[Mapping[str, Any]] = {"dynamic": False}
    compile_seconds = 120

    def __init__(self, variant: str, options: Mapping[str, Any], device: str) -> None:
        super().__init__(variant, options, device)
        self._spare: dict[Any, tuple[Trace, Loaded | Unsupported]] = {}
        """The calls of a batch that raised. The engine asks for them again in parts, and they are loaded only once."""

    def load(self, calls: Sequence[Exported]) -> Sequence[Loaded | Unsupported]:
        raise NotImplementedError

    def trace(self, flats: Sequence[Flat]) -> Sequence[Exported | Unsupported]:
        return [attempt(self._trace, flat, stage="torch.export") for flat in flats]

    def admit(self, examples: Sequence[torch.Tensor], operators: Sequence[Any]) -> None:
        """Raise `Unsupported` if the target cannot be given this call as it is."""

    def feed(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor

    def dimension(self, size: int) -> Any:
        return torch.export.Dim.AUTO

    def prepare(self, batch: Batch) -> Runner:
        keys = [(case.signature, *(tensor.values for tensor in case.state.values())) for case in batch.cases]
        if not self._spare.keys() >= set(keys):
            self._spare = {}
        examples = split(batch.inputs, batch.counts)
        with quiet():
            calls = [self._spare[key] for key in keys] if self._spare else self._load_all(batch.calls, examples)
        for key in keys:
            self._spare.pop(key, None)

        @contextlib.contextmanager
        def kept_on_error() -> Iterator[None]:
            try:
                yield
            except Exception:
                if len(keys) > 1 and self._reusable(batch):
                    self._spare |= zip(keys, calls, strict=True)
                raise

        def run(*tensors: torch.Tensor) -> list[Any]:
            with kept_on_error(), quiet():
                fed = split([self.feed(tensor) for tensor in tensors], batch.counts)
                rows = enumerate(zip(calls, ready, fed, strict=True))
                return [trace.rebuild(_within_guards(go, own, trace, place)) for place, ((trace, _), go, own) in rows]

        with kept_on_error():
            if refusals := {n: loaded for n, (_, loaded) in enumerate(calls) if isinstance(loaded, Unsupported)}:
                raise Refused(str(next(iter(refusals.values()))), set(refusals))
        ready = [loaded for _, loaded in calls if not isinstance(loaded, Unsupported)]
        return run

    def _reusable(self, batch: Batch) -> bool:
        """Gradients and updates land on the tensors of the module that was traced, and each half has new modules."""
        return self.checks.isdisjoint({Check.GRADIENT, Check.MUTATION}) or not any(case.state for case in batch.cases)

    def _load_all(
        self, calls: torch.nn.ModuleList, examples: Sequence[Sequence[torch.Tensor]]
    ) -> list[tuple[Trace, Loaded | Unsupported]]:
        flats = [Flat(call, [self.feed(t) for t in own]) for call, own in zip(calls, examples, strict=True)]
        pairs = zip(self.trace(flats), examples, strict=True)
        traced = [attempt(self._admitted, *pair, stage="torch.export") for pair in pairs]
        with compilers.composites_listed_once():
            loaded = iter(self.load([call for call in traced if isinstance(call, Exported)]))
        return [
            (flat.trace, next(loaded) if isinstance(call, Exported) else call)
            for flat, call in zip(flats, traced, strict=True)
        ]

    def _trace(self, flat: Flat) -> Exported:
        program = self.export(flat, flat.trace.examples)
        return Exported(
            flat, program, [node.target for node in program.graph.nodes if private.is_operator(node.target)]
        )

    def _admitted(self, call: Exported | Unsupported, examples: Sequence[torch.Tensor]) -> Exported | Unsupported:
        if isinstance(call, Exported):
            if not call.flat.trace.leaves:
                raise Unsupported("the call returns nothing that the graph computes")
            self.admit(examples, call.operators)
        return call

    def export(self, module: torch.nn.Module, examples: tuple[torch.Tensor, ...]) -> torch.export.ExportedProgram:
        shapes = None
        if self.options["dynamic"] and examples:
            shapes = (tuple([self.dimension(size) for size in tensor.shape] for tensor in examples),)
        return torch.export.export(module, examples, dynamic_shapes=shapes)

    def source(
        self,
        case: Case,
        lines: str,
        imports: Sequence[str] = (),
        *,
        feed: str = "t",
        dimension: str = "torch.export.Dim.AUTO",
        output: str = "next(outputs)",
    ) -> Script:
        """`lines` define `execute(tensors)` from `program`. The rest are expressions, in `t`, `size` and `leaf`."""
        fed = "{}" if feed == "t" else f"tuple({feed} for t in {{}})"
        dynamic = self.options["dynamic"] and case.arguments
        shapes = f", dynamic_shapes=(tuple([{dimension} for size in t.shape] for t in inputs),)" if dynamic else ""
        tensors, export = fed.format("tensors"), f"program = torch.export.export(model, {fed.format('inputs')}{shapes})"

        def around(model: str, *standard: str) -> Script:
            body = "\n".join(["\n\n" + model, *["model.owner = module"] * bool(case.state), export, lines])
            defined = re.findall(r"^(?:def |class )?(\w+)(?: = |\()", body, re.MULTILINE)
            return Script(body, (*standard, *imports), names=("traced", *defined))

        walking = re.sub(r": Any| -> Any", "", inspect.getsource(walk))
        general = f"{walking}\n\n{_MODEL.format(tensors=tensors, output=output)}"
        return dataclasses.replace(
            around(general, "import copy", "import dataclasses", "from collections.abc import Mapping"),
            for_tensor=around(_PLAIN_MODEL.format(listed="[fn(*tensors)]", tensors=tensors, picked="[0]")),
            for_tuple=around(_PLAIN_MODEL.format(listed="list(fn(*tensors))", tensors=tensors, picked="")),
        )


class Runtime(Exporter):
    """An inference runtime: it has no gradients, does not share PyTorch's random state, and works on copies."""

    checks = frozenset({Check.FORWARD})
    FEED: ClassVar[str] = "t.detach().clone(memory_format=torch.contiguous_format)"

    def __init__(self, variant: str, options: Mapping[str, Any], device: str) -> None:
        super().__init__(variant, options, device)
        if torch.device(device).type != "cpu":
            raise UsageError(
                f"This target takes its tensors from the CPU, not from {device}. "
                "Where it can run on other hardware, a target option chooses that: see `opparity targets`."
            )

    def feed(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach().clone(memory_format=torch.contiguous_format)

    def admit(self, examples: Sequence[torch.Tensor], operators: Sequence[Any]) -> None:
        """The copies hold the same values, which is not enough for a call that depends on where they are."""
        storages = [tensor.untyped_storage().data_ptr() for tensor in examples if tensor.numel()]
        writes = any(parameter.written for op in operators for parameter in private.parameters(op))
        if writes and len(set(storages)) < len(storages):
            raise Unsupported("it writes in place and its inputs share memory, which a runtime's inputs do not")
        whole = all(t.is_contiguous() and t.untyped_storage().nbytes() == t.nbytes for t in examples)
        if not whole and any("as_strided" in private.op_name(op) for op in operators):
            raise Unsupported("it reads the storage behind a view, and a runtime is given only the view's values")


def _within_guards(go: Loaded, tensors: Sequence[torch.Tensor], trace: Trace, place: int) -> Sequence[torch.Tensor]:
    """An artefact may refuse sizes other than its example's."""
    try:
        return go(tensors)
    except Exception as error:
        if [tensor.shape for tensor in tensors] == [example.shape for example in trace.examples]:
            raise
        said = re.sub(r"^.*?\] : \d+ : \w+ : ", "", " ".join(str(error).split()))
        raise Refused(f"the artefact's guard refuses other sizes ({said[:160]})", {place}) from error


def attempt(work: Callable[..., Value], *arguments: Any, stage: str) -> Value | Unsupported:
    try:
        return work(*arguments)
    except Exception as error:
        return declined(stage, error)


def declined(stage: str, error: Exception) -> Unsupported:
    """Reasons are counted by their text, so what varies from call to call is taken out."""
    if isinstance(error, Unsupported):
        return error
    text = re.sub(r"0x[0-9a-f]{6,}|(?<![\w.])-?\d+\b|(?<=[a-z]_)\d+\b|(?<=\b[su])\d+\b", "N", summary(error, 120))
    return Unsupported(f"{stage} failed ({text})")


@contextlib.contextmanager
def quiet() -> Iterator[io.StringIO]:
    """Exporters print, log and warn as they go. Yields what was printed."""
    printed, root = io.StringIO(), logging.getLogger()
    disabled, handlers, level = root.manager.disable, list(root.handlers), root.level
    logging.disable()
    try:
        with (
            contextlib.redirect_stdout(printed),
            contextlib.redirect_stderr(printed),
            warnings.catch_warnings(action="ignore"),
        ):
            yield printed
    finally:
        logging.disable(disabled)
        # Some configure the root logger, which would leave the user's own logging writing to `printed`.
        root.handlers[:] = handlers
        if root.level != level:
            root.setLevel(level)


def split(items: Iterable[Value], counts: Sequence[int]) -> list[list[Value]]:
    left = iter(items)
    return [[next(left) for _ in range(count)] for count in counts]
