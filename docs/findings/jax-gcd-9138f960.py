# gcd on jax (cpu, torch 2.13.0+cpu)
# the process did not finish within 20 s
# only when: int16, |y| > 32000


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


operator = lambda x, y: xp.gcd(x, y)


def fn(x, y):
    return operator(x, y)


def work():
    x = to_array(np.array([1], 'int16'), 'int16')
    y = to_array(np.array([-32768], 'int16'), 'int16')
    __import__('faulthandler').dump_traceback_later(20, exit=True)
    outputs = fn(x, y)
    result = mapped(outputs, lambda array: to_numpy(array)[0])
    dtypes = mapped(outputs, lambda array: to_numpy(array)[1])


run(work, 143124365, True)
