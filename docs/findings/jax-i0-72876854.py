# i0 on jax (cpu, torch 2.13.0+cpu)
# the gradient of x at [0]: got 1.72854e-07, expected 1.75e-07, allowed error 4.9e-13
# only when: |x| < 0.014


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


operator = lambda x: xp.i0(x)


def fn(x):
    return operator(x)


def work():
    x = to_array(np.array([9.999999974752427e-07], 'float32'), 'float32')
    outputs = fn(x)
    result = mapped(outputs, lambda array: to_numpy(array)[0])
    dtypes = mapped(outputs, lambda array: to_numpy(array)[1])
    leaves = []
    mapped(outputs, leaves.append)
    wanted = [n for n, leaf in enumerate(leaves) if 'float' in str(leaf.dtype)]
    cotangents = [to_array(np.array([0.3499999940395355], 'float32'), 'float32')]
    partial = outputs_of(fn, [x], [0], wanted[: len(cotangents)])
    found = gradients(partial, [x], cotangents)
    if [g.shape for g in found] != [x.shape]:
        raise RuntimeError('a gradient has another shape than its input')
    gradient_of = dict(zip(['x'], mapped(found, lambda array: to_numpy(array)[0])))
    got = gradient_of['x'][0].item()
    expected = 1.7499999657795708e-07  # in float64; eager gives 1.75e-07
    assert abs(got - expected) <= 4.91e-13, f"got {got}, expected {expected}"


run(work, 591547286, True)
