"""What becomes of a reference's arithmetic in Python when a graph does it in the precision of the tensors."""

from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from opparity._cases.observation import Experiment, Observation


def in_single_precision(experiment: Experiment) -> Observation:
    """A run in which `.item()` gives a float32, whose arithmetic stays in float32. Empty if the reference objects."""
    staged = experiment()
    try:
        with _SingleItems(), np.errstate(all="ignore"):
            return staged.run()
    except Exception:
        return {}


class _SingleItems(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        narrow = func is torch.Tensor.item and isinstance(result, float) and args[0].dtype != torch.float64
        return np.float32(result) if narrow else result
