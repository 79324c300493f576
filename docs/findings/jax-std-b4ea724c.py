# std on jax (cpu, torch 2.13.0+cpu)
# result: got inf, expected 2.12132e+38, allowed error 4e+32; an intermediate leaves the range
# only when: float32 or bfloat16, |x| > 2.6e19


import jax
import jax.numpy as xp
import jax.scipy.special
import numpy as np


def to_array(values, dtype):
    return xp.asarray(values, dtype=jax.dtypes.canonicalize_dtype(getattr(xp, dtype)))


def to_numpy(array):
    return (np.array(array, np.float32 if array.dtype == xp.bfloat16 else None), str(array.dtype))


def gradients(function, arrays, cotangents):
    return jax.vjp(function, *arrays)[1](cotangents)


def run(work, seed, wide):
    with jax.enable_x64(wide):
        return work()


def mapped(value, change):
    if isinstance(value, dict):
        return {key: mapped(item, change) for key, item in value.items()}
    if type(value).__module__.endswith('return_types'):
        value = (value.values, value.indices)
    if isinstance(value, (tuple, list)):
        return [mapped(item, change) for item in value]
    return change(value) if hasattr(value, 'dtype') and hasattr(value, 'shape') else value


operator = lambda x, dim=None, *, correction=1, keepdim=False: xp.std(x, axis=dim, ddof=correction, keepdims=keepdim)


def fn(x):
    return operator(x)


def work():
    x = to_array(np.array([1.0, 3.0000000054977558e+38], 'float32'), 'float32')
    outputs = fn(x)
    result = mapped(outputs, lambda array: to_numpy(array)[0])
    dtypes = mapped(outputs, lambda array: to_numpy(array)[1])
    got = np.asarray(result).item()
    expected = 2.1213203474471428e+38  # in float64; eager gives 2.12132e+38
    assert abs(got - expected) <= 4.06e+32, f"got {got}, expected {expected}"


run(work, 1386343313, True)
