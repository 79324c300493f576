# special.log_ndtr on jax (cpu, torch 2.13.0+cpu)
# result[0]: got -2.98023e-07, expected -2.86652e-07, allowed error 5.1e-12
# only when: at values such as x = 5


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


operator = lambda x: jax.scipy.special.log_ndtr(x)


def fn(x):
    return operator(x)


def work():
    x = to_array(np.array([5.0], 'float32'), 'float32')
    outputs = fn(x)
    result = mapped(outputs, lambda array: to_numpy(array)[0])
    dtypes = mapped(outputs, lambda array: to_numpy(array)[1])
    got = result[0].item()
    expected = -2.866516129637633e-07  # in float64; eager gives -2.86652e-07
    assert abs(got - expected) <= 5.16e-12, f"got {got}, expected {expected}"


run(work, 436837454, True)
