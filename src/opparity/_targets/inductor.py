"""torch.compile's default backend."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch

from opparity._cases.case import Case
from opparity._core.errors import UsageError, unknown
from opparity._targets.base import Batch, Script
from opparity._targets.compile import Compile
from opparity._targets.joint_kernels import built_together
from opparity._torch_private import compilers

_MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
# Eager's random numbers, so that a graph with dropout can be compared element by element.
_OPTIONS = {"fallback_random": True}


class Inductor(Compile):
    summary = "torch.compile's default backend"
    defaults: ClassVar[Mapping[str, Any]] = {**Compile.defaults, "mode": "default"}
    batch_size, compile_seconds = 32, 180

    def verify(self) -> None:
        if self.options["mode"] not in _MODES:
            raise unknown("Inductor mode", self.options["mode"], _MODES)
        if torch.device(self.device).type == "cpu" and not compilers.has_cpp_compiler():
            raise UsageError(
                "The inductor target needs a C++ compiler, and none was found. Install one (Debian or Ubuntu: "
                "apt install g++; Fedora: dnf install gcc-c++; macOS: xcode-select --install), or name yours in CXX."
            )

    def backend(self) -> Callable[..., Any]:
        return compilers.inductor_backend(self.config(), self.options["dynamic"])

    def backend_for(self, batch: Batch) -> Callable[..., Any]:
        """A call that is alone, as each is before it is blamed, is built just as PyTorch builds it.

        A transform's is not, since only the joint build stops a kernel that would write to autograd's virtual zeros.
        """
        backend, joint = self.backend(), len(batch.cases) > 1 or any(case.transform for case in batch.cases)
        return built_together()(backend) if joint and self.options["mode"] == "default" else backend

    def config(self) -> dict[str, Any]:
        return compilers.inductor_mode(self.options["mode"]) | _OPTIONS

    def script(self, case: Case) -> Script:
        return Script(f"run = torch.compile(fn, {self.common_arguments(case)}, options={self.config()!r})")
