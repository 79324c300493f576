"""From a run of the reference, and the judge's view of it, to a stored case."""

import builtins
from typing import Any

import torch

from opparity._cases import codec
from opparity._cases.buffers import same_bits
from opparity._cases.case import Case
from opparity._cases.given import is_dense
from opparity._cases.observation import Slot, as_tensor, identical, is_numpy
from opparity._checks.reference import Reference
from opparity._checks.trial import Trial
from opparity._core.errors import summary
from opparity._goldens import calls, schema
from opparity._goldens.arrays import Writer
from opparity._judge.judge import Judge


def rejection(case: Case, error: BaseException, writer: Writer) -> schema.Example:
    """The type is the nearest built-in one, since a golden names no module."""
    kind = next(base.__name__ for base in type(error).__mro__ if vars(builtins).get(base.__name__) is base)
    message = schema.printable(summary(error).partition(": ")[2])
    return schema.Example(call=calls.store_call(case, writer), error=schema.Rejection(type=kind, message=message))


def example(trial: Trial, writer: Writer) -> schema.Example:
    reference, judge = trial.reference, trial.judge
    oracle, audit = judge.oracle, judge.oracle.audit
    storages: list[torch.UntypedStorage] = []
    own = reference.values is not reference.material.values
    return schema.Example(
        call=calls.store_call(reference.case, writer),
        values=[_value(trial, slot, storages, writer) for slot in reference.eager.seen],
        cotangents=[
            schema.Cotangent(kind=slot.kind, name=slot.name, tensor=calls.store_input(spec, writer))
            for slot, spec in reference.cotangents.specs.items()
        ],
        doubts=schema.Doubts(
            doubt=audit.any_doubt,
            weakness=oracle.weakness and schema.printable(oracle.weakness),
            ties=bool(audit.ties),
            window_ties=audit.window_ties,
            only_selects=audit.window_ties and audit.only_selects,
            # Only the default itself is left out of the file, and not a float that equals it.
            dividend_rounding=audit.dividend_rounding or schema.Doubts().dividend_rounding,
            transforms=audit.transforms,
            poles=bool(audit.poles),
            squares_out_of_range=bool(audit.squares_out_of_range),
            accumulates=bool(oracle.accumulates),
            normalises=bool(oracle.normalises),
            depth=float(audit.depth),
        ),
        random=_generator(reference, writer),
        storages=_written_storages(reference, writer),
        reference_inputs={name: writer.add(values) for name, values in reference.values.items()} if own else None,
        user_reference=trial.subject.user_reference,
        widened=reference.convention.convert is not None,
    )


def _value(trial: Trial, slot: Slot, storages: list[torch.UntypedStorage], writer: Writer) -> schema.Value:
    value = trial.eager.seen[slot]
    fields: dict[str, Any] = {"kind": slot.kind, "name": slot.name}
    tensor = as_tensor(value)
    if tensor is None and isinstance(value, bool | int | str | bytes | torch.dtype | None):
        return schema.Value(**fields, type="plain", plain=codec.encode(value))
    if tensor is None:
        return schema.Value(**fields, type="object", type_name=type(value).__name__)
    holder = trial.eager.inputs.tensors[slot.name] if slot.kind == "input" else value
    if is_dense(holder) and slot.kind in ("input", "output"):
        storages.append(storage := holder.untyped_storage())
        fields["memory"] = next(number for number, other in enumerate(storages) if other is storage)
    if slot.kind == "input" and identical(tensor, trial.reference.values[slot.name]):
        bounds = _bounds(trial.judge, slot, tensor, writer) if _may_round(trial, slot, tensor) else None
        return schema.Value(**fields, type="unchanged", bounds=bounds)
    if slot.kind == "output" and is_dense(value) and not value.is_contiguous():
        fields["strides"] = tuple(value.stride())
    fields["type"] = "tensor" if isinstance(value, torch.Tensor) else "numpy" if is_numpy(value) else "number"
    return schema.Value(**fields, array=writer.add(tensor), bounds=_bounds(trial.judge, slot, tensor, writer))


def _may_round(trial: Trial, slot: Slot, tensor: torch.Tensor) -> bool:
    """Whether an input that came back as it was may have been written all the same."""
    case, exact = trial.case, trial.judge.oracle.values.get(slot)
    in_place = case.form == "inplace" or case.kwargs.get("inplace") is True or case.op.endswith("_")
    written = slot.name in case.tensors and case.tensors[slot.name].domain.written
    return exact is not None and (in_place or written or not identical(exact, tensor.to(exact.dtype)))


def _bounds(judge: Judge, slot: Slot, eager: torch.Tensor, writer: Writer) -> schema.Bounds | None:
    exact = judge.oracle.values.get(slot)
    if exact is None or exact.shape != eager.shape or not exact.numel():
        return None
    estimates, diverged = judge.estimates(slot, eager.dtype)
    plain = judge.oracle.unrecorded.get(slot)
    if plain is not None and (plain.shape, plain.dtype) != (exact.shape, exact.dtype):
        plain = None
    differs = plain is not None and not identical(plain.to(eager.dtype), exact.to(eager.dtype))
    envelope: dict[Any, str] = {name: writer.add_bound(bound) for name, bound in estimates.items() if bound.any()}
    return schema.Bounds(
        oracle=writer.add(exact),
        envelope=envelope,
        diverged=diverged,
        unrecorded=writer.add(plain).data if plain is not None and differs else None,
    )


def _generator(reference: Reference, writer: Writer) -> schema.Random | None:
    if not reference.random or reference.eager.rng_after is None:
        return None
    before = torch.Generator().manual_seed(reference.case.seed).get_state()
    return schema.Random(before=writer.add(before), after=writer.add(reference.eager.rng_after))


def _written_storages(reference: Reference, writer: Writer) -> dict[str, schema.Array]:
    material, found = reference.material, {}
    for name in reference.case.tensors:
        before, after = material.buffers[material.key(name)], reference.eager.inputs.buffers.get(material.key(name))
        if after is None or (after.shape, after.dtype) != (before.shape, before.dtype) or same_bits(before, after):
            continue
        gaps = material.gaps(material.key(name))
        if not same_bits(before[gaps], after.detach()[gaps]):
            found[name] = writer.add(after)
    return found
