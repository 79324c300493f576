from typing import Any

import jax
import jax.numpy as xp
import jax.scipy.special
import numpy as np


def to_array(values: Any, dtype: str) -> Any:
    return xp.asarray(values, dtype=jax.dtypes.canonicalize_dtype(getattr(xp, dtype)))


def to_numpy(array: Any) -> Any:
    return np.array(array, np.float32 if array.dtype == xp.bfloat16 else None), str(array.dtype)


def gradients(function: Any, arrays: Any, cotangents: Any) -> Any:
    return jax.vjp(function, *arrays)[1](cotangents)


def run(work: Any, seed: int, wide: bool) -> Any:
    with jax.enable_x64(wide):
        return work()
