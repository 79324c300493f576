# erfinv on mlx (cpu, torch 2.13.0+cpu)
# result[0]: got -0.5951160789, expected -0.5951160814, allowed error 5.9e-15; only as precise as float32
# only when: float64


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


operator = lambda x: xp.erfinv(x)


def fn(x):
    return operator(x)


def work():
    x = to_array(np.array([-0.6000000000000001], 'float64'), 'float64')
    outputs = fn(x)
    result = mapped(outputs, lambda array: to_numpy(array)[0])
    dtypes = mapped(outputs, lambda array: to_numpy(array)[1])
    got = result[0].item()
    expected = -0.595116081449995  # in float64; eager gives -0.5951160814
    assert abs(got - expected) <= 5.95e-15, f"got {got}, expected {expected}"


run(work, 716400640, True)
