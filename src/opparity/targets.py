"""What a target of your own needs. Register it under the `opparity.targets` entry point."""

from opparity._cases.case import Case
from opparity._targets.base import Batch, Died, Runner, Script, Target, Unsupported

__all__ = ["Batch", "Case", "Died", "Runner", "Script", "Target", "Unsupported"]
