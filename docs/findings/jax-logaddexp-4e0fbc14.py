# logaddexp on jax (cpu, torch 2.13.0+cpu)
# the gradient of y at [0]: got 1.63097, expected 0, allowed error 1.5e-36
# only when: x has an infinity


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
    x = to_array(np.array([float("inf")], 'float32'), 'float32')
    y = to_array(np.array([1.0], 'float32'), 'float32')
    outputs = fn(x, y)
    result = mapped(outputs, lambda array: to_numpy(array)[0])
    dtypes = mapped(outputs, lambda array: to_numpy(array)[1])
    leaves = []
    mapped(outputs, leaves.append)
    wanted = [n for n, leaf in enumerate(leaves) if 'float' in str(leaf.dtype)]
    cotangents = [to_array(np.array([0.6000000238418579], 'float32'), 'float32')]
    partial = outputs_of(fn, [x, y], [1], wanted[: len(cotangents)])
    found = gradients(partial, [y], cotangents)
    if [g.shape for g in found] != [y.shape]:
        raise RuntimeError('a gradient has another shape than its input')
    gradient_of = dict(zip(['y'], mapped(found, lambda array: to_numpy(array)[0])))
    got = gradient_of['y'][0].item()
    expected = 0.0  # in float64; eager gives 0
    assert abs(got - expected) <= 1.52e-36, f"got {got}, expected {expected}"


run(work, 1026253965, True)
