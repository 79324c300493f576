from typing import Any

import mlx.core as xp
import mlx.nn  # noqa: F401
import numpy as np


def to_array(values: Any, dtype: str) -> Any:
    if dtype == "complex128":
        raise NotImplementedError("MLX has no complex128")
    # Without a dtype, MLX would narrow float64.
    return xp.array(values, dtype=getattr(xp, "bool_" if dtype == "bool" else dtype))


def to_numpy(array: Any) -> Any:
    xp.eval(array)
    return np.array(array.astype(xp.float32) if array.dtype == xp.bfloat16 else array), str(array.dtype).split(".")[-1]


def gradients(function: Any, arrays: Any, cotangents: Any) -> Any:
    return xp.vjp(function, arrays, cotangents)[1]


def run(work: Any, seed: int, wide: bool) -> Any:
    xp.random.seed(seed)
    return work()
