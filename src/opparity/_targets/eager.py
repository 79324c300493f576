"""PyTorch as it is, one operator at a time."""

from opparity._cases.case import Case
from opparity._core.vocabulary import FURTHER, Check
from opparity._targets.base import Batch, Runner, Script, Target


class Eager(Target):
    summary = "PyTorch's own kernels, or yours, called directly"
    checks, checks_by_name = frozenset(Check) - FURTHER, FURTHER
    backward_modes = ("plain", "twice", "second", "checkpoint", "reentrant")
    batch_size = 1
    signatures = 400
    draws = 4
    fuses = False
    compile_seconds = 0
    shares_random_draws = takes_scalars = True

    def prepare(self, batch: Batch) -> Runner:
        return batch.forward

    def script(self, case: Case) -> Script:
        return Script("run = fn")


def is_eager(target: Target) -> bool:
    """Whether the target makes each call directly, with no graph in between."""
    return type(target).prepare is Eager.prepare


def is_plain_eager(target: Target) -> bool:
    """Whether the target is the very thing that references run on: eager, on the CPU."""
    return is_eager(target) and target.device == "cpu"
