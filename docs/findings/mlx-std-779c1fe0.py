# std on mlx (cpu, torch 2.13.0+cpu)
# result: got 0, expected 7.07107e-25, allowed error 2e-30; an intermediate leaves the range
# only when: float32 or bfloat16, |x| < 2.1e-24


import mlx.core as xp
import mlx.nn
import numpy as np


def to_array(values, dtype):
    if dtype == 'complex128':
        raise NotImplementedError('MLX has no complex128')
    return xp.array(values, dtype=getattr(xp, 'bool_' if dtype == 'bool' else dtype))


def to_numpy(array):
    xp.eval(array)
    return (np.array(array.astype(xp.float32) if array.dtype == xp.bfloat16 else array), str(array.dtype).split('.')[-1])


def gradients(function, arrays, cotangents):
    return xp.vjp(function, arrays, cotangents)[1]


def run(work, seed, wide):
    xp.random.seed(seed)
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
    x = to_array(np.array([-1.0000000195414814e-24, -2.0000000390829628e-24], 'float32'), 'float32')
    outputs = fn(x)
    result = mapped(outputs, lambda array: to_numpy(array)[0])
    dtypes = mapped(outputs, lambda array: to_numpy(array)[1])
    got = np.asarray(result).item()
    expected = 7.071067950044615e-25  # in float64; eager gives 7.07107e-25
    assert abs(got - expected) <= 2.04e-30, f"got {got}, expected {expected}"


run(work, 142366364, True)
