# true_divide on mlx (cpu, torch 2.13.0+cpu)
# the gradient of y at [1]: got nan, expected -0.67567, allowed error 0.0056 (2 of 2 elements)
# only when: float16, at values such as x = -65504 and y = -400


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


operator = lambda x, y: xp.divide(x, y)


def fn(x, y):
    return operator(x, y)


def work():
    x = to_array(np.array([-65504.0, -65504.0], 'float16'), 'float16')
    y = to_array(np.array([-400.0, -400.0], 'float16'), 'float16')
    outputs = fn(x, y)
    result = mapped(outputs, lambda array: to_numpy(array)[0])
    dtypes = mapped(outputs, lambda array: to_numpy(array)[1])
    leaves = []
    mapped(outputs, leaves.append)
    wanted = [n for n, leaf in enumerate(leaves) if 'float' in str(leaf.dtype)]
    cotangents = [to_array(np.array([-0.39990234375, -1.650390625], 'float16'), 'float16')]
    partial = outputs_of(fn, [x, y], [1], wanted[: len(cotangents)])
    found = gradients(partial, [y], cotangents)
    if [g.shape for g in found] != [y.shape]:
        raise RuntimeError('a gradient has another shape than its input')
    gradient_of = dict(zip(['y'], mapped(found, lambda array: to_numpy(array)[0])))
    got = gradient_of['y'][1].item()
    expected = -0.675669921875  # in float64; eager gives -0.675781
    assert abs(got - expected) <= 0.00567, f"got {got}, expected {expected}"


run(work, 1655111883, True)
