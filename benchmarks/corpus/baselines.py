#!/usr/bin/env python3
"""Score `assert_close` and Dynamo's rule on the corpus, as score.py scores opparity. It uses none of opparity.

    python baselines.py [SUITE]... [--corpus DIR] [--seed N]

Tolerances are the defaults, and NaN equals NaN. Each suite ends with its score.
"""

import argparse
import collections
import functools
import logging
import os
import sys
import warnings
from pathlib import Path

import torch
from score import HERE, load, subject_files
from torch.utils._pytree import tree_leaves, tree_map_only

FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
DTYPES = (*FLOATS, torch.int64, torch.bool)


def close(got, expected):
    try:
        torch.testing.assert_close(got, expected, equal_nan=True)
    except AssertionError:
        return False
    return True


def copy(tensor):
    """With its strides and offset, which `clone` would drop."""
    if tensor.layout != torch.strided:
        return tensor.detach().clone()
    twin = tensor.new_empty(0).set_(
        tensor.untyped_storage().clone(), tensor.storage_offset(), tensor.shape, tensor.stride()
    )
    return twin.requires_grad_(tensor.requires_grad)


def observe(function, args, kwargs, seed):
    """The result on copies of the arguments, and their gradients under a random cotangent."""
    args, kwargs = tree_map_only(torch.Tensor, copy, (args, kwargs))
    torch.manual_seed(seed)
    result = function(*args, **kwargs)
    outputs, inputs = (
        [leaf for leaf in tree_leaves(tree) if getattr(leaf, "requires_grad", False)]
        for tree in (result, (args, kwargs))
    )
    if not (outputs and inputs):
        return result, ()
    torch.manual_seed(seed)
    cotangents = [torch.randn(output.shape, dtype=output.dtype) for output in outputs]
    gradients = torch.autograd.grad(outputs, inputs, cotangents, allow_unused=True)
    return result, [gradient if gradient is None else gradient.to_dense() for gradient in gradients]


@functools.cache
def op_infos():
    """By function. OpInfo files some operators under an alias, and some in several variants."""
    from torch.testing._internal.common_methods_invocations import op_db

    found = collections.defaultdict(list)
    for info in op_db:
        for name in (info.name, *(alias.name for alias in info.aliases)):
            function = functools.reduce(lambda owner, part: getattr(owner, part, None), name.split("."), torch)
            if callable(function) and info not in found[function]:
                found[function].append(info)
    return found


def arguments(info, sample):
    args = (sample.input, *sample.args)
    if info.name == "nn.functional.embedding":  # OpInfo puts the weight first, because it takes the gradient.
        args = (args[1], args[0], *args[2:])
    return args, sample.kwargs


def samples(info, dtype):
    yield from info.reference_inputs("cpu", dtype)
    if dtype.is_floating_point and dtype in info.supported_backward_dtypes("cpu"):
        yield from info.reference_inputs("cpu", dtype, requires_grad=True)
        # OpInfo withholds some samples from gradient tests, because they would fail gradcheck. Here they are fair.
        for sample in info.reference_inputs("cpu", dtype):
            if isinstance(sample.input, torch.Tensor) and sample.input.is_floating_point():
                sample.input = sample.input.detach().requires_grad_()
                yield sample


def opinfo_calls(op):
    """Each call's kind, arguments and keywords."""
    for info in op_infos()[op]:
        for dtype in (dtype for dtype in DTYPES if info.supports_dtype(dtype, "cpu")):
            for sample in samples(info, dtype):
                yield "reference", *arguments(info, sample)
                yield "non-contiguous", *arguments(info, sample.noncontiguous())
        for error in info.error_inputs("cpu") if info.error_inputs_func else ():
            yield "error", *arguments(info, error.sample_input)


def attempt(function, args, kwargs, seed):
    try:
        return observe(function, args, kwargs, seed)
    except Exception:
        return None


def blamed_on_opinfo_inputs(op, impls, seed):
    """How many calls were tried, and for each implementation that differs, the kind of the first call that shows it."""
    blamed, count = {}, 0
    for kind, args, kwargs in opinfo_calls(op):
        expected = attempt(op, args, kwargs, seed)
        if expected is None and kind != "error":
            continue
        count += 1
        for name in impls.keys() - blamed.keys():
            got = attempt(impls[name], args, kwargs, seed)
            if (got is None) != (expected is None) or not close(got, expected):
                blamed[name] = kind
    if not count:
        raise SystemExit(f"OpInfo has no inputs for {op.__name__}.")
    return count, blamed


def faults(corpus, seed):
    """The faulty kernel differs on one of OpInfo's inputs, and a healthy wrapper on none."""
    caught = false_alarms = 0
    planted = load(corpus / "planted.py").corpus.faults
    for fault in planted:
        impls = {"faulty": fault.impl, "healthy": functools.partial(fault.op)}
        count, blamed = blamed_on_opinfo_inputs(fault.op, impls, seed)
        caught += "faulty" in blamed
        false_alarms += "healthy" in blamed
        words = (f"{name} fails on {blamed[name]} inputs" if name in blamed else f"{name} passes" for name in impls)
        yield fault.name, blamed.keys() == {"faulty"}, f"{', '.join(words)}, in {count} calls"
    print(f"{caught} of {len(planted)} faulty kernels and {false_alarms} healthy wrappers are blamed")


def verdict(name, passes, should_pass):
    return name, passes == should_pass, "pass" if passes else "fail"


def pairs(corpus, seed):
    """On fixed inputs, rounding passes and wrong values fail."""
    for pair in load(corpus / "planted.py").corpus.pairs:
        yield verdict(pair.name, close(pair.impl(*pair.inputs()), pair.reference(*pair.inputs())), pair.right)


def on_onnxruntime(function, inputs):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)

    class Model(torch.nn.Module):
        def forward(self, *args):
            return function(*args)

    program = torch.onnx.export(Model().eval(), inputs, dynamo=True, verbose=False)
    return lambda *args: program(*args)[0]


def agrees(case, seed):
    """The target against the file's reference, or else against eager."""
    inputs, function = case.make_inputs(), case.fn
    if case.TARGET == "inductor":
        torch.compiler.reset()
        function = torch.compile(function, fullgraph=True)
    elif case.TARGET == "onnxruntime":
        function = on_onnxruntime(function, case.make_inputs())
    elif case.TARGET != "eager":
        raise SystemExit(f"There is no baseline for the target {case.TARGET}.")
    return close(*(observe(side, inputs, {}, seed) for side in (function, getattr(case, "reference", case.fn))))


def rounding(corpus, seed):
    """A real difference that is only rounding passes."""
    for name, case in subject_files(corpus / "rounding"):
        yield verdict(name, agrees(case, seed), True)


def reported(corpus, seed):
    """A real bug fails when its inputs are given."""
    for name, case in subject_files(corpus / "reported"):
        yield verdict(name, agrees(case, seed), False)


def by_assert_close(got, expected, exact):
    return close(got, expected)


def by_dynamo(got, expected, exact):
    """The rule of PyTorch's compiler benchmarks: an RMS error against float64 of at most a few times eager's."""
    from torch._dynamo.utils import same

    return same(expected, got, exact, equal_nan=True, log_error=lambda *_: None)


def precision(name, rule, corpus, seed):
    """Outputs and, where the case has them, gradients under one cotangent."""
    os.environ["SEED"] = str(seed)
    sys.path[:0] = [str(HERE / "precision"), str(corpus / "precision")]

    def run(function, case, wide=False):
        inputs = [each.double() if wide and each.dtype in FLOATS else each.clone() for each in case["inputs"]]
        taking = [each.requires_grad_() for each in inputs if case["grad"] and each.is_floating_point()]
        results = tree_leaves(function(*inputs))
        if not taking:
            return results
        cotangent = torch.randn(results[0].shape, generator=torch.Generator().manual_seed(seed)).bfloat16()
        return [results[0].detach(), *torch.autograd.grad(results[0], taking, cotangent.to(results[0].dtype))]

    for case_name, build in load(corpus / "precision" / f"{name}.py").CASES:
        case = build()
        exact = [each.double() for each in run(case["reference"], case, wide=True)]
        yield verdict(
            case_name, rule(run(case["subject"], case), run(case["reference"], case), exact), name == "honest"
        )


def main():
    suites = {suite.__name__: suite for suite in (faults, pairs, rounding, reported)}
    for name in ("honest", "subtle"):
        suites[name] = functools.partial(precision, name, by_assert_close)
        suites[f"{name}:dynamo"] = functools.partial(precision, name, by_dynamo)
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help="by default, all")
    parser.add_argument("--corpus", type=Path, default=HERE)
    parser.add_argument("--seed", type=int, default=0, help="for cotangents and dropout; OpInfo seeds its own inputs")
    options = parser.parse_args()
    if strangers := set(options.suites) - suites.keys():
        parser.error(f"there is no suite {min(strangers)!r}; choose from {', '.join(suites)}")
    warnings.simplefilter("ignore")
    for suite in options.suites or suites:
        hits = []
        for name, hit, words in suites[suite](options.corpus, options.seed):
            hits.append(hit)
            print(f"{'ok  ' if hit else 'MISS'} {name}: {words}", flush=True)
        print(f"{suite}: {sum(hits)} of {len(hits)}")


if __name__ == "__main__":
    main()
