# logaddexp on mlx (cpu, torch 2.13.0+cpu)
# the gradient of y at [0]: got 1.54227e-05, expected 1.54243e-05, allowed error 1e-10
# only when: |x| > 9.5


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


def outputs_of(function, arrays, taking, wanted):
    """The function of just the arrays at the positions `taking`, with a list of the `wanted` outputs as its result."""

    def partial(*own):
        given, outputs = ({position: own[n] for n, position in enumerate(taking)}, [])
        mapped(function(*[given.get(n, array) for n, array in enumerate(arrays)]), outputs.append)
        return [outputs[n] for n in wanted]
    return partial


operator = lambda x, y: xp.logaddexp(x, y)


def fn(x, y):
    return operator(x, y)


def work():
    x = to_array(np.array([10.0], 'float32'), 'float32')
    y = to_array(np.array([1.0], 'float32'), 'float32')
    outputs = fn(x, y)
    result = mapped(outputs, lambda array: to_numpy(array)[0])
    dtypes = mapped(outputs, lambda array: to_numpy(array)[1])
    leaves = []
    mapped(outputs, leaves.append)
    wanted = [n for n, leaf in enumerate(leaves) if 'float' in str(leaf.dtype)]
    cotangents = [to_array(np.array([0.125], 'float32'), 'float32')]
    partial = outputs_of(fn, [x, y], [1], wanted[: len(cotangents)])
    found = gradients(partial, [y], cotangents)
    gradient_of = dict(zip(['y'], mapped(found, lambda array: to_numpy(array)[0])))
    got = gradient_of['y'][0].item()
    expected = 1.5424321998278965e-05  # in float64; eager gives 1.54243e-05
    assert abs(got - expected) <= 1.02e-10, f"got {got}, expected {expected}"


run(work, 1909550982, True)
