# addmm on oneflow (cpu, torch 2.13.0+cpu)
# result[0, 0]: got nan, expected inf
# only when: x has an infinity, beta=0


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


def fn(x, mat1, mat2):
    return xp.addmm(x, mat1, mat2, beta=0)


def work():
    x = to_array(np.array([[float("inf")]], 'float32'), 'float32')
    mat1 = to_array(np.array([[float("inf")]], 'float32'), 'float32')
    mat2 = to_array(np.array([[1.0]], 'float32'), 'float32')
    outputs = fn(x, mat1, mat2)
    result = mapped(outputs, lambda array: to_numpy(array)[0])
    dtypes = mapped(outputs, lambda array: to_numpy(array)[1])
    got = result[0, 0].item()
    expected = float("inf")  # eager gives inf
    assert got == expected, f"got {got}, expected {expected}"


run(work, 1055126821, True)
