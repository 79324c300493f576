# nn.functional.softmax on mlx (cpu, torch 2.13.0+cpu)
# result: over 33 elements, it is 1.7% too large on average, and rounding explains 1.3%
# only when: bfloat16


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


operator = lambda x, dim: xp.softmax(x, axis=dim)


def fn(x):
    return operator(x, dim=-1)


def work():
    x = to_array(np.array([[3.109375, -0.7578125, -0.07958984375, -0.56640625, 0.302734375, 1.46875, -0.59765625, 0.302734375, 0.0712890625, 1.9296875, 0.020751953125, -0.296875, -0.025390625, 0.490234375, -0.9453125, -0.8828125, -2.734375, 0.205078125, -0.890625, 0.458984375, 1.0078125, -0.96875, -0.1455078125, 0.95703125, -0.18359375, 1.53125, -0.298828125, 0.41796875, -2.125, 0.1943359375, 0.921875, 0.033447265625, -1.4453125]], 'float32'), 'bfloat16')
    outputs = fn(x)
    result = mapped(outputs, lambda array: to_numpy(array)[0])
    dtypes = mapped(outputs, lambda array: to_numpy(array)[1])
    expected = np.array([0.33043617010116577, 0.006911771837621927, 0.013618766330182552, 0.00836981926113367, 0.019960850477218628, 0.06405797600746155, 0.008112306706607342, 0.019960850477218628, 0.01583666168153286, 0.10156774520874023, 0.01505620963871479, 0.010959027335047722, 0.014377261511981487, 0.024077381938695908, 0.0057300603948533535, 0.00609961710870266, 0.0009575891308486462, 0.01810370571911335, 0.006052149925380945, 0.02333659864962101, 0.04040085896849632, 0.005597323644906282, 0.012749993242323399, 0.038400474935770035, 0.01227352861315012, 0.0681893602013588, 0.01093764416873455, 0.022398797795176506, 0.0017612759256735444, 0.017910273745656013, 0.03707391023635864, 0.015248571522533894, 0.0034754571970552206], 'float32').astype(float)
    unit = np.array([0.0010713324882090092, 5.368791244109161e-05, 7.211280171759427e-05, 4.6331759222084656e-05, 9.701955423224717e-05, 0.00020900872186757624, 3.4150740248151124e-05, 9.701955423224717e-05, 5.4679647291777655e-05, 0.0005909817991778255, 8.986211469164118e-05, 7.701805589022115e-05, 9.203358058584854e-05, 0.00010193977504968643, 3.597636168706231e-05, 4.683130464400165e-05, 5.976464308332652e-06, 7.918616756796837e-05, 3.473841570666991e-05, 0.00011049814929720014, 0.0001485233224229887, 3.9347156416624784e-05, 7.468881085515022e-05, 0.00018880460993386805, 7.023584475973621e-05, 0.00036161867319606245, 8.095028169918805e-05, 7.170807657530531e-05, 1.769083974068053e-05, 0.00011035054922103882, 0.0001431748823961243, 8.936491940403357e-05, 2.5334191377623938e-05], 'float32').astype(float)
    got = np.asarray(result).astype(float).flatten()
    # `unit` is each element's rounding error.
    errors = np.nan_to_num((got - expected) / unit).clip(-6, 6)
    relative_bias = (errors * expected / unit).sum() / (expected / unit).__pow__(2).sum()
    assert abs(relative_bias) <= 0.013, f"relative_bias is {relative_bias:.3g}, and rounding explains 0.013"


run(work, 619253089, True)
