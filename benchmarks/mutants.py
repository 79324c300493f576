"""Plants faults by machine, and counts how many are caught.

python benchmarks/mutants.py decompositions|kernels [--seed N] [--each 6] [--vary-every 5]

A mutant changes one constant, comparison, axis, index bound, cast or term, and `--each` are drawn for each place.

`decompositions` are PyTorch's, forward and backward, of the ATen operators that catalog entries reach. A mutant counts
only if it returns other values than the original in float64, for some generated call.

`kernels` are the corpus's honest ones, on their own example in float32. They compute in float32, so a mutant counts
only if it moves a result by more than 0.01% of that result's RMS.
"""

import argparse
import ast
import collections
import contextlib
import copy
import functools
import inspect
import multiprocessing
import os
import random
import resource
import sys
import textwrap
import types
import warnings
from pathlib import Path

import torch

import opparity
from opparity import _torch_private as private
from opparity._cases.buffers import InputBuffers
from opparity._cases.case import Tensor, substitute
from opparity._cases.generate import Generator, Key, Space
from opparity._cases.tree import tensors_in
from opparity._catalog import lookup, opinfo
from opparity._catalog.overloads import Caught, overload
from opparity._repro import confirm

FAMILIES = "activation binary loss normalization pooling resampling softmax special unary reduction matmul embedding"
COMPARISONS = {ast.Lt: ast.LtE, ast.LtE: ast.Lt, ast.Gt: ast.GtE, ast.GtE: ast.Gt, ast.Eq: ast.NotEq, ast.NotEq: ast.Eq}
OPTIONS = {"checks": ["forward", "gradient"], "shrink": False}
CALLS = 120
SECONDS, MEMORY = 180, 8 * 2**30


def changes(node, parent):
    """Each kind of fault that fits this node, with what takes its place."""
    number = isinstance(node, ast.Constant) and type(node.value) in (int, float)
    if number and isinstance(parent, ast.keyword) and parent.arg in ("dim", "axis"):
        yield "axis", ast.Constant(0 if node.value else 1)
    elif number and isinstance(parent, ast.Slice | ast.Subscript):
        yield "index bound", ast.Constant(node.value + 1)
    elif number:
        yield "constant", ast.Constant(node.value + 1 if type(node.value) is int else node.value * 1.01 or 1e-3)
    elif isinstance(node, ast.Name) and node.id == "dim" and isinstance(parent, ast.Call | ast.keyword):
        yield "axis", ast.Constant(0)
    elif isinstance(node, ast.Compare) and type(node.ops[0]) in COMPARISONS:
        yield "comparison", ast.Compare(node.left, [COMPARISONS[type(node.ops[0])](), *node.ops[1:]], node.comparators)
    elif isinstance(node, ast.BinOp):
        yield "dropped term", node.left
        yield (
            "cast",
            ast.parse(
                f"(lambda t: t.half().to(t.dtype) if isinstance(t, torch.Tensor) else t)({ast.unparse(node)})",
                mode="eval",
            ).body,
        )


def mutations(function):
    """The kind, the line and the code of each mutant of a function."""
    tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    tree.body[0].decorator_list = []
    pairs = [
        (parent, node)
        for statement in tree.body[0].body
        for parent in ast.walk(statement)
        for node in ast.iter_child_nodes(parent)
    ]
    for parent, node in pairs:
        for kind, other in changes(node, parent):
            mutant = ast.fix_missing_locations(copy.deepcopy(tree, {id(node): copy.deepcopy(other)}))
            (code,) = (
                c
                for c in compile(ast.unparse(mutant), "mutant", "exec").co_consts
                if getattr(c, "co_name", "") == function.__name__
            )
            yield kind, f"{ast.unparse(node)} in {ast.unparse(parent)}"[:110].partition("\n")[0], code


class Decomposing(private.DispatchMode):
    def __init__(self, op, code):
        super().__init__()
        self.op, self.code = op, code

    def dispatch(self, op, args, kwargs):
        if op is not self.op:
            return op(*args, **kwargs)
        decomposition = private.decomposition(op)
        with replaced(inspect.unwrap(decomposition), self.code):
            return decomposition(*args, **kwargs)


@contextlib.contextmanager
def replaced(function, code):
    """Only for a while, since the judge or the reference may use the same function."""
    original, function.__code__ = function.__code__, code or function.__code__
    try:
        yield
    finally:
        function.__code__ = original


def kernel(entry, op, code):
    """The entry's function, with `op` decomposed in both passes."""

    class Both(torch.autograd.Function):
        @staticmethod
        def forward(ctx, call, *tensors):
            with torch.enable_grad(), Decomposing(op, code):
                ctx.inputs = [tensor.detach().requires_grad_(tensor.requires_grad) for tensor in tensors]
                ctx.output = call(ctx.inputs)
            return ctx.output.detach()

        @staticmethod
        @torch.autograd.function.once_differentiable
        def backward(ctx, gradient):
            taking = [tensor for tensor in ctx.inputs if tensor.requires_grad]
            with Decomposing(op, code):
                found = iter(torch.autograd.grad(ctx.output, taking, gradient, retain_graph=True, allow_unused=True))
            return None, *(next(found) if tensor.requires_grad else None for tensor in ctx.inputs)

    def function(*args, **kwargs):
        def call(tensors):
            given = iter(tensors)
            own, keywords = substitute((args, kwargs), torch.Tensor, lambda _: next(given))
            return entry.function(*own, **keywords)

        if "out" in kwargs or kwargs.get("inplace"):
            raise NotImplementedError
        if "backward" in str(op) and any(tensor.requires_grad for tensor in tensors_in((args, kwargs))):
            return Both.apply(call, *tensors_in((args, kwargs)))
        with Decomposing(op, code):
            return entry.function(*args, **kwargs)

    return function


def results(function, args, kwargs):
    """The outputs and the gradients, or None if it raises."""
    args, kwargs = substitute(
        (args, kwargs), torch.Tensor, lambda t: t.detach().clone().requires_grad_(t.requires_grad)
    )
    with contextlib.suppress(Exception):
        outputs = tensors_in(function(*args, **kwargs))
        taking, given = (
            [t for t in tensors_in((args, kwargs)) if t.requires_grad],
            [y for y in outputs if y.requires_grad],
        )
        weights = [torch.randn(y.shape, generator=torch.manual_seed(0)).to(y.dtype) for y in given]
        return [*outputs, *(torch.autograd.grad(given, taking, weights, allow_unused=True) if given else ())]


def differ(one, other, **tolerances):
    try:
        torch.testing.assert_close(one, other, equal_nan=True, **tolerances)
    except (AssertionError, TypeError):
        return True
    return False


def calls_of(entry, dtype, seed, count):
    generator = Generator(entry.name, entry.generate, Space((dtype,), layouts=False, modes=()), seed)
    for case in (generator.case(Key(*divmod(n, 3))) for n in range(count)):
        if case.elements < 3000:
            tensors = iter(InputBuffers.of(case).fresh().tensors.values())

            def made(spec, tensors=tensors):
                return next(tensors).requires_grad_(
                    spec.dtype.is_floating_point and spec.domain.grad and not spec.domain.written
                )

            yield substitute((case.args, case.kwargs), Tensor, made)


def places(seed):
    """Each decomposed overload, with the first entry that reaches it."""
    found = {}
    for entry in lookup.native().values():
        plain = not (entry.fn or entry.defined_part or entry.fatal or entry.name.endswith("_"))
        for args, kwargs in (
            calls_of(entry, torch.float64, seed, 12) if plain and entry.family in FAMILIES.split() else ()
        ):
            with Caught() as caught:
                results(entry.function, args, kwargs)
            for name in (name for name in caught.names if name.startswith("aten.")):
                short = entry.name.rpartition(".")[2]
                if short.strip("_") in name or name.split(".")[1].strip("_") in short:
                    found.setdefault(name, entry)
    for name, entry in sorted(found.items()):
        inner = inspect.unwrap(private.decomposition(overload(name)) or len)
        if isinstance(inner, types.FunctionType) and not inner.__closure__:
            yield entry, overload(name), inner


def by_opinfo(entry, mutant):
    """OpInfo's float32 samples on both sides, forward and backward, and `assert_close`."""
    for info in opinfo.variants().get(entry.name, ()):
        for sample in info.sample_inputs("cpu", torch.float32, requires_grad=info.supports_autograd):
            call = (sample.input, *sample.args), sample.kwargs
            if (expected := results(entry.function, *call)) and differ(results(mutant, *call) or [], expected):
                return True
    return False


def score(entry, op, mutants, seed, vary_every, send):
    """Sends what becomes of each mutant that changes a result, after saying that it is being tried."""
    original = kernel(entry, op, None)
    calls = calls_of(entry, torch.float64, seed + 1000, CALLS)
    sound = [(call, expected) for call in calls if (expected := results(original, *call))]

    @functools.cache
    def failing(function, cases):
        return opparity.check_op(entry.name, function, cases=cases, seed=seed, **OPTIONS).counts["fail"]

    for number, (kind, line, code) in mutants:
        send(None)
        mutant = kernel(entry, op, code)
        pairs = ((results(mutant, *call), expected) for call, expected in sound)
        if not any(got and differ(got, expected, rtol=1e-9, atol=1e-300) for got, expected in pairs):
            continue
        caught = {
            # A decomposition may have faults of its own, so more cases must fail than for the original.
            "check_op": any(failing(mutant, cases) > failing(original, cases) for cases in (24, 200, None)),
            "OpInfo with assert_close": by_opinfo(entry, mutant) and not by_opinfo(entry, original),
        }
        if number % vary_every == 0:
            caught["vary=True, from one example"] = by_varying(entry, original, mutant, seed)
        send((kind, line, caught))


def by_varying(entry, original, mutant, seed):
    examples = [call for call in calls_of(entry, torch.float32, seed, 30) if results(entry.function, *call)][::3]
    args, kwargs = next((call for call in examples if tensors_in(call)[0].numel() > 8), examples[0])
    check = functools.partial(opparity.check, kwargs=kwargs, reference=entry.function, seed=seed, **OPTIONS)
    own = check(original, *args, vary=True).counts["fail"]
    return any(check(mutant, *args, vary=vary).counts["fail"] > own for vary in (False, True))


def decompositions(seed, dice, each, vary_every):
    for entry, op, inner in places(seed):
        found = list(mutations(inner))
        drawn = enumerate(dice.sample(found, min(each, len(found))), dice.randrange(vary_every))
        yield op, functools.partial(score, entry, op, drawn, seed, vary_every)


def kernels(seed, dice, each, _):
    os.environ["SEED"] = str(seed)
    sys.path.insert(0, str(Path(__file__).parent / "corpus" / "precision"))
    from honest import CASES

    for name, make in CASES:
        yield name, functools.partial(score_kernel, make(), random.Random(dice.random()), each, seed)


def score_kernel(case, dice, each, seed, send):
    subject, own = case["subject"], vars(sys.modules["kernels"])
    inputs = [t.float().requires_grad_(case["grad"]) if t.is_floating_point() else t for t in case["inputs"]]
    checks = ["forward", "gradient"] if case["grad"] else ["forward"]
    check = functools.partial(opparity.check, reference=case["reference"], checks=checks, seed=seed, shrink=False)
    ran = set()
    sys.setprofile(lambda frame, *_: ran.add(frame.f_code))
    expected = results(subject, inputs, {})
    sys.setprofile(None)
    if not (expected and check(subject, *inputs).ok):
        return
    functions = [f for f in own.values() if getattr(f, "__globals__", None) is own and f.__code__ in ran]
    found = [(f, *mutation) for f in functions if f.__name__ != "<lambda>" for mutation in mutations(f)]
    for function, kind, line, code in dice.sample(found, min(each, len(found))):
        send(None)

        def mutant(*args, function=function, code=code):
            with replaced(function, code):
                return subject(*args)

        pairs = zip(results(mutant, inputs, {}) or (), expected, strict=False)
        if any(
            b is not None and differ(a, b, rtol=0, atol=1e-4 * b.double().square().mean().sqrt().item())
            for a, b in pairs
        ):
            caught = any(check(mutant, *inputs, vary=vary).status == "fail" for vary in (False, True))
            send((kind, f"{function.__name__}: {line}", {"vary=True, from one example": caught}))


def in_a_process(scoring):
    """What it sends. A mutant can crash or hang, which loses the rest of its place's."""
    reader, writer = multiprocessing.Pipe(duplex=False)

    def work():
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
        scoring(writer.send)

    (process := multiprocessing.get_context("fork").Process(target=work)).start()
    writer.close()
    with contextlib.suppress(EOFError):
        while reader.poll(SECONDS):
            if verdict := reader.recv():
                yield verdict
    process.kill()
    process.join()


def main(source, seed, each, vary_every):
    tried, killed, kinds = (collections.Counter() for _ in range(3))
    for place, scoring in source(seed, random.Random(seed), each, vary_every):
        for kind, line, caught in in_a_process(scoring):
            kinds[kind] += 1
            tried.update(list(caught))
            killed.update(tester for tester in caught if caught[tester])
            missed = [tester for tester in caught if not caught[tester]]
            print(f"{place}, {kind}: {line}" + (f"  SURVIVES {'; '.join(missed)}" if missed else ""), flush=True)
    print(f"{kinds.total()} mutants: {dict(kinds)}")
    for tester, count in tried.items():
        print(f"{tester} catches {killed[tester]} of {count}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    sources = {"decompositions": decompositions, "kernels": kernels}
    parser.add_argument("source", choices=sources)
    for flag, default in (("--seed", 0), ("--each", 6), ("--vary-every", 5)):
        parser.add_argument(flag, type=int, default=default)
    asked = parser.parse_args()
    os.environ[confirm._NESTED] = "1"
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    main(sources[asked.source], asked.seed, asked.each, asked.vary_every)
