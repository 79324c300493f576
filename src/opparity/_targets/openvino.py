"""torch.export, converted and run by OpenVINO.

OpenVINO's torch.compile backend is not used, because it falls back to eager without a word.
"""

import importlib
import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch

from opparity._cases.case import Case, dtype_name
from opparity._core.errors import unknown
from opparity._targets.base import Script, Unsupported
from opparity._targets.exporting import Exported, Loaded, Runtime, attempt, declined

TYPES = {
    torch.float32: "f32",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.int64: "i64",
    torch.int32: "i32",
    torch.int16: "i16",
    torch.int8: "i8",
    torch.uint64: "u64",
    torch.uint32: "u32",
    torch.uint16: "u16",
    torch.uint8: "u8",
    torch.bool: "boolean",
}
_PRECISIONS = ("f32", "f16", "bf16")
_TELEMETRY = "openvino_telemetry"
_SCRIPT = """\
converted = openvino.convert_model(program)
names = program.graph_signature.user_inputs
used = [names.index(parameter.friendly_name) for parameter in converted.get_parameters()]
{reshape}compiled = openvino.Core().compile_model(converted, {device!r}, {config!r})


def execute(tensors):
    # NumPy has no bfloat16, so OpenVINO labels those arrays as float16.
    request = compiled.create_infer_request()
    for port, t in zip(compiled.inputs, [tensors[index] for index in used]):
        request.set_tensor(port, openvino.Tensor(port.element_type, list(t.shape)))
        request.get_tensor(port).data[...] = (t.view(torch.float16) if t.dtype == torch.bfloat16 else t).numpy()
    request.infer()
    for out in request.output_tensors:
        t = torch.tensor(out.data)
        yield t.view(torch.bfloat16) if out.element_type == openvino.Type.bf16 else t

"""


def _runtime() -> Any:
    """Importing openvino sends an event and writes to the home folder, unless its telemetry package is missing."""
    hidden = _TELEMETRY not in sys.modules
    sys.modules.setdefault(_TELEMETRY, None)  # type: ignore[arg-type]
    try:
        openvino = importlib.import_module("openvino")
    finally:
        if hidden:
            del sys.modules[_TELEMETRY]
    # If the user imported it first, the converter already holds the real package.
    stub = importlib.import_module("openvino.tools.ovc.telemetry_stub")
    for name, module in list(sys.modules.items()):
        if name.startswith("openvino.tools.ovc.") and hasattr(module, "tm"):
            vars(module)["tm"] = stub
    return openvino


class OpenVino(Runtime):
    summary = "torch.export, converted and run by OpenVINO"
    # Left to itself, OpenVINO computes float32 models in bfloat16 or float16 where the hardware has them.
    defaults: ClassVar[Mapping[str, Any]] = {**Runtime.defaults, "device": "CPU", "precision": "f32"}

    def __init__(self, variant: str, options: Mapping[str, Any], device: str) -> None:
        super().__init__(variant, options, device)
        self.openvino = _runtime()
        # The same as for model files: a process must have only one.
        self.core = vars(self.openvino).setdefault("_one_core", self.openvino.Core())
        if self.options["precision"] not in _PRECISIONS:
            raise unknown("OpenVINO precision", self.options["precision"], _PRECISIONS)
        # AUTO and HETERO are not listed, and may move the work to another device.
        if self.options["device"] != "CPU":
            devices = self.core.available_devices
            if self.options["device"] not in {*devices, *(name.partition(".")[0] for name in devices)}:
                raise unknown("OpenVINO device", self.options["device"], devices)

    @property
    def config(self) -> dict[str, Any]:
        return {"INFERENCE_PRECISION_HINT": self.options["precision"]}

    def load(self, calls: Sequence[Exported]) -> Sequence[Loaded | Unsupported]:
        return [attempt(self._load, call, stage="OpenVINO") for call in calls]

    def _load(self, call: Exported) -> Loaded:
        trace = call.flat.trace
        for value in (*trace.examples, *trace.leaves):
            if torch.is_tensor(value) and value.dtype == torch.float64:
                raise Unsupported("OpenVINO has no float64 inference, and would compute this in float32")
            if torch.is_tensor(value) and value.dtype not in TYPES:
                raise Unsupported(f"an OpenVINO model cannot take or return {dtype_name(value.dtype)}")
        threads = {"INFERENCE_NUM_THREADS": torch.get_num_threads(), "ENABLE_CPU_PINNING": False}
        config = self.config | (threads if self.options["device"] == "CPU" else {})
        try:
            model = self.openvino.convert_model(call.program)
            # The converter drops the inputs that are not used.
            names = call.program.graph_signature.user_inputs
            used = [names.index(parameter.friendly_name) for parameter in model.get_parameters()]
            if [port.element_type for port in model.inputs] != [self._type(trace.examples[i].dtype) for i in used]:
                raise Unsupported("the converted model takes other dtypes than the call")
            if used and not self.options["dynamic"]:
                model.reshape({port: list(trace.examples[index].shape) for port, index in enumerate(used)})
            request = self.core.compile_model(model, self.options["device"], config).create_infer_request()
        except Exception as error:
            raise _failure(error) from error

        def run(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
            for port, index in enumerate(used):
                request.set_input_tensor(port, self._to_openvino(tensors[index]))
            try:
                request.infer()
            except RuntimeError as error:
                if re.search(r"(not|n't) (support|implement)|unsupported", str(error), re.IGNORECASE):
                    raise _failure(error) from error
                raise RuntimeError(last_line(error)) from error
            return [self._to_torch(output) for output in request.output_tensors]

        return run

    def _type(self, dtype: torch.dtype) -> Any:
        return getattr(self.openvino.Type, TYPES[dtype])

    def _to_openvino(self, tensor: torch.Tensor) -> Any:
        """NumPy has no bfloat16, so OpenVINO labels those arrays as float16."""
        copy = self.openvino.Tensor(self._type(tensor.dtype), list(tensor.shape))
        copy.data[...] = (tensor.view(torch.float16) if tensor.dtype == torch.bfloat16 else tensor).numpy()
        return copy

    def _to_torch(self, output: Any) -> torch.Tensor:
        tensor = torch.tensor(output.data)
        return tensor.view(torch.bfloat16) if output.element_type == self.openvino.Type.bf16 else tensor

    def script(self, case: Case) -> Script:
        reshape = "converted.reshape({port: list(inputs[index].shape) for port, index in enumerate(used)})\n"
        lines = _SCRIPT.format(
            reshape=reshape * (not self.options["dynamic"]), device=self.options["device"], config=self.config
        )
        imports = ("import sys", f'sys.modules["{_TELEMETRY}"] = None  # keeps telemetry off', "import openvino")
        return self.source(case, lines, imports, feed=self.FEED)


def last_line(error: Exception) -> str:
    """The lines before it say which C++ files the exception passed through."""
    return next((line for line in reversed(str(error).splitlines()) if line.strip()), type(error).__name__)


def _failure(error: Exception) -> Unsupported:
    if isinstance(error, Unsupported):
        return error
    if found := re.search(r"(No conversion rule found|Conversion is failed) for(?: operations)?: (.*)", str(error)):
        return Unsupported(f"OpenVINO {'has no conversion of' if 'No' in found[1] else 'cannot convert'} {found[2]}")
    return declined("OpenVINO", RuntimeError(re.sub(r"with name '[^']*' ?", "", last_line(error))))
