# nn.functional.max_unpool1d on oneflow (cpu, torch 2.13.0+cpu)
# the framework's process died of SIGABRT: Check failed: index < tp()->NumAxes() (2 vs. 2)  Shape: (1,1) visit
# index: 2 > num_axes: 2
# no condition was found: the simplest call fails too, although 16 other cases passed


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


def fn(x, indices):
    return xp.nn.functional.max_unpool1d(x, indices, 1)


def work():
    x = to_array(np.array([[1.0]], 'float32'), 'float32')
    indices = to_array(np.array([[0]], 'int64'), 'int64')
    outputs = fn(x, indices)
    result = mapped(outputs, lambda array: to_numpy(array)[0])
    dtypes = mapped(outputs, lambda array: to_numpy(array)[1])


run(work, 1836514890, True)
