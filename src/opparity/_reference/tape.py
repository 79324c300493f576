"""Records the reference as a list of ATen calls on storages.

The reference runs once, in working precision, so that its casts, its control flow and its dtype-dependent
defaults are the real ones. Views leave no entry: an argument is a window on a storage.
"""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch
from torch.overrides import TorchFunctionMode

from opparity import _torch_private as private
from opparity._aten import semantics
from opparity._aten.precision import inexact, is_float8, unit
from opparity._aten.table import Semantics
from opparity._cases.case import leaves, substitute
from opparity._torch_private import compilers

Result = TypeVar("Result")
_ESCAPES = ("numpy", "__array__", "tolist", "data_ptr", "__dlpack__", "__cuda_array_interface__")


class Unrecordable(Exception):
    """Some of the reference's work happens where the tape cannot see it."""


class Ref(NamedTuple):
    storage: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    conj: bool
    neg: bool
    constant: bool
    """Autograd treats this argument as a constant."""


@dataclass
class Node:
    op: Any
    arguments: dict[str, Any]
    positional: int
    written: tuple[str, ...]
    """The arguments that are written to. They come first in `results`."""
    results: list[Ref | None]
    semantics: Semantics
    backward: bool
    operand_dtype: torch.dtype | None
    """What a pointwise operator converts its operands to."""
    input_unit: float
    """The rounding unit of the coarsest input, weight or cotangent whose values reach it."""
    drawn: list[torch.Tensor] | None = None
    """The results of a random operator, which every replay reuses."""
    finite: bool = False
    """Set once a replay has seen that the operator gives only finite results without jitter."""
    expansions: Any = None
    """Filled in by the first replay that looks inside a fused operator."""
    device: str | None = None
    """Where replays may run it, other than the CPU."""
    agrees_with_cpu: bool = False


@dataclass
class Tape:
    nodes: list[Node] = field(default_factory=list)
    sources: dict[int, torch.Tensor] = field(default_factory=dict)
    """The contents of the storages that existed before: inputs, weights and constants."""
    shared: dict[int, torch.Tensor] = field(default_factory=dict)
    """Some sources that nothing writes to, in float64. Every replay reads these in place of a copy of its own."""
    storages: list[tuple[torch.dtype, int]] = field(default_factory=list)
    """The dtype and length of every storage."""
    items: dict[float, Ref] = field(default_factory=dict)
    """The tensors that were read into Python floats."""
    hides_derivative: bool = False
    """Whether the gradient is, by definition or through a Python number, not the derivative of the tape."""


class Recorder(private.DispatchMode):
    def __init__(self, pure_torch: bool = False) -> None:
        """With `pure_torch`, memory that is filled unseen holds a constant, as `at::tensor` makes one in C++."""
        super().__init__()
        self.tape, self._pure_torch = Tape(), pure_torch
        self._numbers: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._unwritten: set[int] = set()
        self._resolved: set[int] = set()
        """Copies of lazily conjugated tensors. They are made below autograd, so they do not say that it tracks them."""
        self._input_units: dict[int, float] = {}
        self._blind_spot: str | None = None

    def record(self, run: Callable[[], Result]) -> Result:
        with compilers.uncompiled(), self:
            return run()

    def finish(self, results: Sequence[torch.Tensor]) -> list[Ref]:
        """Where the results lie, if the tape accounts for them."""
        refs = [self.ref(tensor) for tensor in results]
        if self._blind_spot is None and any(ref.storage in self._unwritten and 0 not in ref.shape for ref in refs):
            self._blind_spot = "fills a tensor outside PyTorch's dispatcher"
        if self._blind_spot:
            raise Unrecordable(self._blind_spot)
        return refs

    def ref(self, tensor: torch.Tensor, fresh: bool = False) -> Ref:
        if private.is_zero_tensor(tensor):
            tensor = torch.zeros((), dtype=tensor.dtype).expand(tensor.shape)
            fresh = False
        if not _has_storage(tensor):
            raise Unrecordable("uses tensors that are not dense")
        storage = tensor.untyped_storage()
        length = storage.nbytes()
        if storage not in self._numbers:
            self._numbers[storage] = len(self.tape.storages)
            self.tape.storages.append((tensor.dtype, 0))
            if not fresh:
                self._keep_as_source(tensor)
        number = self._numbers[storage]
        dtype, known = self.tape.storages[number]
        self.tape.storages[number] = dtype, max(known, length // dtype.itemsize)
        differentiable = tensor.requires_grad or number in self._resolved
        tracked = private.in_custom_function() or (differentiable and torch.is_grad_enabled())
        geometry = tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())
        return Ref(number, tensor.dtype, *geometry, tensor.is_conj(), tensor.is_neg(), not tracked)

    def _keep_as_source(self, tensor: torch.Tensor) -> None:
        storage = tensor.untyped_storage()
        whole = torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(storage)
        self.tape.sources[self._numbers[storage]] = whole.to("cpu", copy=True)
        self._unwritten.discard(self._numbers[storage])
        self._input_units[self._numbers[storage]] = unit(tensor.dtype) if inexact(tensor.dtype) else 0

    def dispatch(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._blind_spot or torch.Tag.inplace_view in op.tags:
            return op(*args, **kwargs)
        arguments = private.by_name(op, args, kwargs)
        if _only_shapes(arguments):
            return op(*args, **kwargs)
        try:
            if leaves(arguments, (torch.UntypedStorage, torch.TypedStorage)):
                raise Unrecordable("reads the bytes of a storage")
            refs = substitute(arguments, torch.Tensor, self.ref)
        except Unrecordable as reason:
            self._note_blind_spot(str(reason))
            return op(*args, **kwargs)
        before = torch.get_rng_state() if torch.Tag.nondeterministic_seeded in op.tags else None
        hidden = _hidden_from_autograd(op, arguments)
        returned = op(*args, **kwargs)
        for name, old in hidden.items():
            refs[name] = refs[name]._replace(constant=False)
            self.tape.hides_derivative |= not torch.equal(old, arguments[name])
        try:
            self._append(op, arguments, refs, len(args), returned, _drew(before, arguments))
        except Unrecordable as reason:
            self._note_blind_spot(str(reason))
        return returned

    def _append(
        self, op: Any, arguments: dict[str, Any], refs: dict[str, Any], positional: int, returned: Any, drew: bool
    ) -> None:
        if isinstance(returned, torch.Tensor) and private.is_zero_tensor(returned):
            return
        if isinstance(returned, float):
            self.tape.items[returned] = next(iter(leaves(refs, Ref)))
            self.tape.hides_derivative |= private.in_custom_function()
        written = written_arguments(op, arguments)
        tensors = result_tensors([arguments[name] for name in written], returned)
        results = [None if tensor is None else self.ref(tensor, fresh=True) for tensor in tensors]
        inputs = {ref.storage for ref in leaves(refs, Ref)}
        made = {ref.storage for ref in results if ref}
        if not written and made <= inputs:
            return
        present = [tensor for tensor in tensors if tensor is not None]
        meaning = semantics.describe(op, arguments, present)
        if meaning.allocates:
            self._unwritten |= made
            return
        read = leaves([value for name, value in refs.items() if name not in written], Ref)
        reads_values = meaning.reads_values
        if reads_values and self._pure_torch:
            for tensor in leaves([value for name, value in arguments.items() if name not in written], torch.Tensor):
                if (
                    not private.is_zero_tensor(tensor)
                    and self._numbers.get(tensor.untyped_storage()) in self._unwritten
                ):
                    self._keep_as_source(tensor)
        if reads_values and any(r.storage in self._unwritten and 0 not in r.shape and inexact(r.dtype) for r in read):
            raise Unrecordable("fills a tensor outside PyTorch's dispatcher")
        self._unwritten -= made
        if meaning.name == "clone" and (read[0].conj or read[0].neg) and not read[0].constant:
            self._resolved |= made
        refs |= substitute({name: arguments[name] for name in _outs(op, arguments)}, torch.Tensor, self.ref)
        operand_dtype = _operand_dtype(op, arguments, present) if meaning.pointwise else None
        reaching = inputs if reads_values else made
        input_unit = max((self._input_units.get(storage, 0) for storage in reaching), default=0)
        self._input_units |= dict.fromkeys(made, input_unit)
        node = Node(op, refs, positional, written, results, meaning, private.in_backward(), operand_dtype, input_unit)
        if drew:
            node.drawn = [tensor.detach().to("cpu", copy=True) for tensor in present]
        self.tape.hides_derivative |= _redefines_gradient(node)
        self.tape.nodes.append(node)

    def _note_blind_spot(self, reason: str) -> None:
        self._blind_spot = self._blind_spot or reason


def refuse_escapes(run: Callable[[], Any]) -> None:
    """Raises if floating-point values leave PyTorch. A function mode can change results, so it gets its own run."""
    with compilers.uncompiled(), _Escapes() as escapes:
        run()
    if escapes.seen:
        raise Unrecordable("computes outside PyTorch")


class _Escapes(TorchFunctionMode):
    seen = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in _ESCAPES and inexact(args[0].dtype):
            self.seen = True
        return func(*args, **(kwargs or {}))


def written_arguments(op: Any, arguments: dict[str, Any]) -> tuple[str, ...]:
    # The schema of batch norm does not admit that it updates its statistics.
    updates_statistics = "backward" not in private.op_name(op) and arguments.get("training", "momentum" in arguments)
    return tuple(
        parameter.name
        for parameter in private.parameters(op)
        if arguments.get(parameter.name) is not None
        and (parameter.written or (updates_statistics and parameter.name in ("running_mean", "running_var")))
    )


def result_tensors(written: Sequence[Any], returned: Any) -> list[torch.Tensor | None]:
    """The written arguments, then the other results. A result that was not asked for keeps its place."""
    changed = leaves(list(written), torch.Tensor)
    results = leaves([tuple(returned) if isinstance(returned, tuple) else returned], (torch.Tensor, type(None)))
    return changed + [result for result in results if not any(result is tensor for tensor in changed)]


def _hidden_from_autograd(op: Any, arguments: dict[str, Any]) -> dict[str, torch.Tensor]:
    """The old values of tensors that are written under no_grad. Autograd takes such a write for the identity."""
    if torch.is_grad_enabled() or private.in_custom_function() or private.in_backward():
        return {}
    written = {name: arguments[name] for name in written_arguments(op, arguments)}
    return {name: t.detach().clone() for name, t in written.items() if getattr(t, "requires_grad", False)}


def _outs(op: Any, arguments: dict[str, Any]) -> list[str]:
    return [parameter.name for parameter in private.parameters(op) if parameter.is_out and parameter.name in arguments]


def _only_shapes(arguments: dict[str, Any]) -> bool:
    """Arithmetic on autograd's tensor of zeros works out its result's shape on the meta device."""
    places = leaves(arguments, (torch.Tensor, torch.device))
    return any((place.device if isinstance(place, torch.Tensor) else place).type == "meta" for place in places)


def _has_storage(tensor: torch.Tensor) -> bool:
    special = tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized or tensor.is_meta
    return not special and not private.is_wrapper(tensor)


def _drew(before: torch.Tensor | None, arguments: dict[str, Any]) -> bool:
    if before is None:
        return False
    elsewhere = arguments.get("generator") is not None or any(not t.is_cpu for t in leaves(arguments, torch.Tensor))
    return (elsewhere and bool(arguments.get("dropout_p", "query" not in arguments))) or not torch.equal(
        before, torch.get_rng_state()
    )


def _operand_dtype(op: Any, arguments: dict[str, Any], results: list[torch.Tensor]) -> torch.dtype | None:
    if results and inexact(results[0].dtype):
        return results[0].dtype
    # A parameter that is declared a float is a setting. An operand is a tensor or a scalar of any type.
    others = {parameter.name for parameter in private.parameters(op) if parameter.is_out or "float" in parameter.type}
    operands = leaves([value for name, value in arguments.items() if name not in others], (torch.Tensor, float))
    if len(operands) < 2 or any(is_float8(getattr(operand, "dtype", torch.float32)) for operand in operands):
        return None
    return torch.result_type(*operands[:2])


def _redefines_gradient(node: Node) -> bool:
    draws = node.drawn is not None and any(not ref.constant for ref in leaves(node.arguments, Ref))
    return draws or node.semantics.redefines_gradient(node.arguments)
