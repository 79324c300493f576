from typing import Any

import numpy as np  # noqa: F401
import oneflow as xp


def to_array(values: Any, dtype: str) -> Any:
    if not hasattr(xp, dtype):
        raise NotImplementedError(f"OneFlow has no {dtype}")
    return xp.tensor(values).to(getattr(xp, dtype))


def to_numpy(array: Any) -> Any:
    return (array.float() if array.dtype == xp.bfloat16 else array).numpy().copy(), str(array.dtype).split(".")[-1]


def gradients(function: Any, arrays: Any, cotangents: Any) -> Any:
    leaves = [array.requires_grad_() for array in arrays]
    pairs = [(output, cotangents[n]) for n, output in enumerate(function(*leaves)) if output.requires_grad]
    if pairs:
        xp.autograd.backward([output for output, _ in pairs], [cotangent for _, cotangent in pairs])
    return [leaf.grad for leaf in leaves]


def run(work: Any, seed: int, wide: bool) -> Any:
    xp.manual_seed(seed)
    return work()
