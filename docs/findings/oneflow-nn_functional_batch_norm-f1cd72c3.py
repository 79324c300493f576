# nn.functional.batch_norm on oneflow (cpu, torch 2.13.0+cpu)
# result[0, 0]: got -0.999995, expected 4.99996e-06, allowed error 2e-06
# only when: bias is given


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


def fn(x, running_mean, running_var, bias):
    return xp.nn.functional.batch_norm(x, running_mean, running_var, bias=bias)


def work():
    x = to_array(np.array([[1.0]], 'float32'), 'float32')
    running_mean = to_array(np.array([2.0], 'float32'), 'float32')
    running_var = to_array(np.array([1.0], 'float32'), 'float32')
    bias = to_array(np.array([1.0], 'float32'), 'float32')
    outputs = fn(x, running_mean, running_var, bias)
    result = mapped(outputs, lambda array: to_numpy(array)[0])
    dtypes = mapped(outputs, lambda array: to_numpy(array)[1])
    got = result[0, 0].item()
    expected = 4.999962500251698e-06  # in float64; eager gives 5.00679e-06
    assert abs(got - expected) <= 1.99e-06, f"got {got}, expected {expected}"


run(work, 2133260089, True)
