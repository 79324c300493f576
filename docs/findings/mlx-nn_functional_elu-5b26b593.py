# nn.functional.elu on mlx (cpu, torch 2.13.0+cpu)
# the gradient of x at [0]: got nan, expected 1.375, allowed error 0.0059
# only when: float16, |x| > 11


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


operator = lambda x, alpha=1.0: mlx.nn.elu(x, alpha)


def fn(x):
    return operator(x)


def work():
    x = to_array(np.array([20.0], 'float16'), 'float16')
    outputs = fn(x)
    result = mapped(outputs, lambda array: to_numpy(array)[0])
    dtypes = mapped(outputs, lambda array: to_numpy(array)[1])
    leaves = []
    mapped(outputs, leaves.append)
    wanted = [n for n, leaf in enumerate(leaves) if 'float' in str(leaf.dtype)]
    cotangents = [to_array(np.array([1.375], 'float16'), 'float16')]
    partial = outputs_of(fn, [x], [0], wanted[: len(cotangents)])
    found = gradients(partial, [x], cotangents)
    gradient_of = dict(zip(['x'], mapped(found, lambda array: to_numpy(array)[0])))
    got = gradient_of['x'][0].item()
    expected = 1.375  # in float64; eager gives 1.375
    assert abs(got - expected) <= 0.00596, f"got {got}, expected {expected}"


run(work, 217919202, True)
