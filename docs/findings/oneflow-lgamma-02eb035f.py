# lgamma on oneflow (cpu, torch 2.13.0+cpu)
# the gradient of x at [0]: got 0, expected -0.793672, allowed error 2.6e-06
# no condition was found: the simplest call fails too, although 19 other cases passed


import numpy as np
import oneflow as xp


def to_array(values, dtype):
    if not hasattr(xp, dtype):
        raise NotImplementedError(f'OneFlow has no {dtype}')
    return xp.tensor(values).to(getattr(xp, dtype))


def to_numpy(array):
    return ((array.float() if array.dtype == xp.bfloat16 else array).numpy().copy(), str(array.dtype).split('.')[-1])


def gradients(function, arrays, cotangents):
    leaves = [array.requires_grad_() for array in arrays]
    pairs = [(output, cotangents[n]) for n, output in enumerate(function(*leaves)) if output.requires_grad]
    if pairs:
        xp.autograd.backward([output for output, _ in pairs], [cotangent for _, cotangent in pairs])
    return [leaf.grad for leaf in leaves]


def run(work, seed, wide):
    xp.manual_seed(seed)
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


def fn(x):
    return xp.lgamma(x)


def work():
    x = to_array(np.array([1.0], 'float32'), 'float32')
    outputs = fn(x)
    result = mapped(outputs, lambda array: to_numpy(array)[0])
    dtypes = mapped(outputs, lambda array: to_numpy(array)[1])
    leaves = []
    mapped(outputs, leaves.append)
    wanted = [n for n, leaf in enumerate(leaves) if 'float' in str(leaf.dtype)]
    cotangents = [to_array(np.array([1.375], 'float32'), 'float32')]
    partial = outputs_of(fn, [x], [0], wanted[: len(cotangents)])
    found = gradients(partial, [x], cotangents)
    gradient_of = dict(zip(['x'], mapped(found, lambda array: to_numpy(array)[0])))
    got = gradient_of['x'][0].item()
    expected = -0.7936715392396075  # in float64; eager gives -0.793672
    assert abs(got - expected) <= 2.65e-06, f"got {got}, expected {expected}"


run(work, 388474658, True)
