# nn.functional.sigmoid on jax (cpu, torch 2.13.0+cpu)
# result[0]: got 0, expected 1.11256e-05, allowed error 3.3e-07; an intermediate leaves the range
# only when: float16, x < -11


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


operator = lambda x: jax.nn.sigmoid(x)


def fn(x):
    return operator(x)


def work():
    x = to_array(np.array([-11.40625], 'float16'), 'float16')
    outputs = fn(x)
    result = mapped(outputs, lambda array: to_numpy(array)[0])
    dtypes = mapped(outputs, lambda array: to_numpy(array)[1])
    got = result[0].item()
    expected = 1.112560748878441e-05  # in float64; eager gives 1.11461e-05
    assert abs(got - expected) <= 3.3e-07, f"got {got}, expected {expected}"


run(work, 1566157306, True)
