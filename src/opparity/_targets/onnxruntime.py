"""torch.onnx.export, run by ONNX Runtime.

An export has a large fixed cost and a session has almost none. So a batch is exported as one model, which is then
cut into a model and a session for each call: the optimisers see what they would see in a repro.
"""

import os
import re
import traceback
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import torch

from opparity._cases.case import Case
from opparity._core.errors import UsageError, unknown
from opparity._targets.base import Refused, Script, Unsupported
from opparity._targets.exporting import Exported, Loaded, Runtime, attempt, declined, split
from opparity._targets.joining import JointRuntime, calls_of_nodes, outputs_by_call
from opparity._torch_private import compilers

_CPU = "CPUExecutionProvider"
_LEVELS = {
    "none": "ORT_DISABLE_ALL",
    "basic": "ORT_ENABLE_BASIC",
    "extended": "ORT_ENABLE_EXTENDED",
    "all": "ORT_ENABLE_ALL",
}
_FATAL_ONLY = 4
_NO_FALLBACK = "session.disable_cpu_ep_fallback"


def _runtime() -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    # The variable comes too late if the user has imported it already.
    onnxruntime.disable_telemetry_events()
    return onnxruntime


class OnnxRuntime(JointRuntime):
    summary = "torch.onnx.export, run by ONNX Runtime"
    defaults: ClassVar[Mapping[str, Any]] = {**Runtime.defaults, "opset": 20, "provider": _CPU, "optimization": "all"}
    # A signature costs only as much as twenty draws, so more of the budget goes on signatures than on a compiler.
    batch_size, signatures, draws = 64, 128, 7

    def __init__(self, variant: str, options: Mapping[str, Any], device: str) -> None:
        super().__init__(variant, options, device)
        self._ort = _runtime()
        import onnx

        if self.options["optimization"] not in _LEVELS:
            raise unknown("optimization level", self.options["optimization"], _LEVELS)
        if self.options["provider"] not in (providers := self._ort.get_available_providers()):
            raise unknown("execution provider", self.options["provider"], providers)
        if not 7 <= self.options["opset"] <= (newest := onnx.defs.onnx_opset_version()):
            raise UsageError(f"The target option opset must be from 7 to {newest}, not {self.options['opset']}.")

    def group(self, case: Case) -> bool:
        """Many operators have no translation for complex numbers, and a refusal costs a second export of the rest."""
        return any(tensor.dtype.is_complex for tensor in case.tensors.values())

    def convert(self, calls: Sequence[Exported]) -> list[Loaded | Unsupported]:
        model = self._to_onnx(calls)
        inputs = split(model.graph.inputs, [len(call.flat.trace.examples) for call in calls])
        parts = zip(calls, inputs, outputs_by_call(list(model.graph.outputs), calls), strict=True)
        return [attempt(self._open, call, model, *ends, stage="ONNX optimisation") for call, *ends in parts]

    def _to_onnx(self, calls: Sequence[Exported]) -> Any:
        opset = self.options["opset"]
        try:
            with compilers.onnx_registry_reused():
                converted = torch.onnx.export(self.join(calls), opset_version=opset, optimize=False, verbose=False)
        except Exception as error:
            raise Refused(str(_conversion_failure(error)), _culprits(error)) from error
        assert converted is not None
        if converted.model.opset_imports[""] != opset:
            raise Unsupported(f"the exporter could not convert the model to opset {opset}")
        return converted.model

    def _open(self, call: Exported, whole: Any, inputs: list[Any], outputs: list[Any]) -> Loaded:
        import onnx_ir

        graph = onnx_ir.convenience.extract(whole.graph, inputs, outputs)
        functions = [function.clone() for function in whole.functions.values()]
        graph.opset_imports.update(whole.opset_imports)
        program = torch.onnx.ONNXProgram(onnx_ir.Model(graph, ir_version=whole.ir_version, functions=functions), None)
        program.optimize()
        try:
            program.initialize_inference_session(self._session)
        except Exception as error:
            raise _load_failure(error) from error
        pairs = [torch.is_tensor(leaf) and leaf.is_complex() for leaf in call.flat.trace.leaves]

        def run(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
            try:
                results = program(*tensors)
            except Exception as error:
                if re.search(r"NOT_IMPLEMENTED|not (yet )?(implemented|support)|[Uu]nsupported", str(error)):
                    raise _load_failure(error) from error
                raise
            return [_complex(result) if paired else result for result, paired in zip(results, pairs, strict=True)]

        return run

    def _session(self, model: str | bytes) -> Any:
        options, provider = self._ort.SessionOptions(), self.options["provider"]
        options.graph_optimization_level = getattr(self._ort.GraphOptimizationLevel, self.level)
        options.log_severity_level = _FATAL_ONLY
        # An arena would keep a model's largest activations for as long as the session lives.
        options.enable_cpu_mem_arena = False
        options.intra_op_num_threads = torch.get_num_threads()
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        if provider != _CPU:
            options.add_session_config_entry(_NO_FALLBACK, "1")
        session = self._ort.InferenceSession(model, options, providers=[self.provider], enable_fallback=False)
        if provider not in session.get_providers():
            raise Unsupported(f"{provider} could not be started")
        return _Hushed(session, self._ort.RunOptions())

    @property
    def level(self) -> str:
        return _LEVELS[self.options["optimization"]]

    @property
    def provider(self) -> Any:
        """As a session takes it. CUDA's would use TF32 unless it is told not to."""
        name = self.options["provider"]
        return (name, {"use_tf32": "0"}) if name == "CUDAExecutionProvider" else name

    def script(self, case: Case) -> Script:
        provider = self.options["provider"]
        lines = [
            "options = onnxruntime.SessionOptions()",
            f"options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.{self.level}",
            *[f"options.add_session_config_entry({_NO_FALLBACK!r}, '1')"] * (provider != _CPU),
            f"converted = torch.onnx.export(program, opset_version={self.options['opset']}, verbose=False)",
            f"open_session = lambda proto: onnxruntime.InferenceSession(proto, options, [{self.provider!r}])",
            "converted.initialize_inference_session(open_session)",
            "execute = lambda tensors: converted(*tensors)",
        ]
        imports = ("import os", 'os.environ["ORT_DISABLE_TELEMETRY"] = "1"', "import onnxruntime")
        output = "(torch.view_as_complex if leaf.is_complex() else torch.clone)(next(outputs))"
        return self.source(case, "\n".join(lines), imports, feed=self.FEED, output=output)


class _Hushed:
    """A session that leaves run errors to the exception. ONNXProgram would have them logged as well."""

    def __init__(self, session: Any, options: Any) -> None:
        self._session, self._options = session, options
        options.log_severity_level = _FATAL_ONLY

    def run_with_ort_values(self, outputs: None, inputs: dict[str, Any], run_options: Any) -> Any:
        return self._session.run_with_ort_values(outputs, inputs, self._options)


def _complex(pairs: torch.Tensor) -> torch.Tensor:
    """ONNX holds a complex number as two reals. Anything else is left for the checks to report."""
    is_pairs = pairs.shape[-1:] == (2,) and pairs.dtype in (torch.float16, torch.float32, torch.float64)
    return torch.view_as_complex(pairs.clone(memory_format=torch.contiguous_format)) if is_pairs else pairs


def _chain(error: BaseException) -> Iterator[BaseException]:
    yield error
    if error.__cause__ is not None:
        yield from _chain(error.__cause__)


def _failed_node(error: Exception) -> torch.fx.Node | None:
    """The node that the message names. Only the frames that raised still hold the decomposed graph it is in."""
    for link in _chain(error):
        if named := re.search(r"(?:While executing|translating node) %(\w+)", str(link)):
            for frame, _ in traceback.walk_tb(link.__traceback__):
                for value in frame.f_locals.values():
                    if isinstance(value, torch.fx.Node) and value.name == named[1]:
                        return value
    return None


def _culprits(error: Exception) -> set[int]:
    """The calls that are known to fail in this way, by their place in the batch."""
    if (failed := _failed_node(error)) is None:
        return set()
    nodes = [failed]
    if "No ONNX function found" in str([*_chain(error)][-1]):
        nodes = [n for n in failed.graph.nodes if n.target == failed.target and _complexity(n) == _complexity(failed)]
    return calls_of_nodes(nodes)


def _complexity(node: torch.fx.Node) -> list[bool]:
    """A translation is looked up by the operator and by whether its arguments are complex."""
    values = [argument.meta.get("val") for argument in node.all_input_nodes]
    return sorted({value.is_complex() for value in values if isinstance(value, torch.Tensor)})


def _conversion_failure(error: Exception) -> Unsupported:
    *_, root = _chain(error)
    if (node := _failed_node(error)) is not None:
        lacking = "No ONNX function found" in str(root)
        on_complex = " on complex tensors" * (True in _complexity(node))
        return Unsupported(
            f"the ONNX exporter {'has no translation of' if lacking else 'fails on'} {node.target}{on_complex}"
        )
    return declined("ONNX export", root if isinstance(root, Exception) else error)


def _load_failure(error: Exception) -> Unsupported:
    text = str(error)
    if found := re.search(r"Could not find an implementation for (\w+)", text):
        return Unsupported(f"ONNX Runtime has no {found[1]} kernel for this dtype")
    if found := re.search(r"Type 'tensor\((\w+)\)' of input .*? of operator \((\w+)\)", text):
        return Unsupported(f"ONNX's {found[2]} does not take {found[1]}")
    if isinstance(error, Unsupported):
        return error
    detail = re.sub(
        r"^.*\] : \d+ : \w+ : |\S+\.(?:cc|h):\d+ .*?\) |Name:'\w*' |\(\w*_\w+\) ?|Status Message: ", "", text
    )
    return declined("ONNX Runtime", RuntimeError(detail))
