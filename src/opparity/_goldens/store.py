"""From a run of the reference, and the evidence about it, to a stored case."""

import builtins
from typing import Any

import torch

from opparity._cases import codec
from opparity._cases.buffers import same_bits
from opparity._cases.case import Case
from opparity._cases.given import is_dense
from opparity._cases.observation import Slot, as_tensor, identical, is_numpy
from opparity._checks.reference import LiveReference
from opparity._core.errors import summary
from opparity._goldens import calls, schema
from opparity._goldens.arrays import Writer
from opparity._judge.distribution import Errors
from opparity._judge.evidence import Evidence, Excuse, Tier

TIERS: dict[Tier, schema.Estimate] = {"quick": "first", "with_internals": "rough", "thorough": "full"}
"""Each tier of the envelope, with the name that it is stored under."""


def rejection(case: Case, error: BaseException, writer: Writer) -> schema.Example:
    """The type is the nearest built-in one, since a golden names no module."""
    kind = next(base.__name__ for base in type(error).__mro__ if vars(builtins).get(base.__name__) is base)
    message = schema.printable(summary(error).partition(": ")[2])
    return schema.Example(call=calls.store_call(case, writer), error=schema.Rejection(type=kind, message=message))


def example(reference: LiveReference, evidence: Evidence, user_reference: bool, writer: Writer) -> schema.Example:
    storages: list[torch.UntypedStorage] = []
    own = reference.values is not reference.material.values
    return schema.Example(
        call=calls.store_call(reference.case, writer),
        values=[_value(reference, evidence, slot, storages, writer) for slot in reference.eager.seen],
        cotangents=[
            schema.Cotangent(kind=slot.kind, name=slot.name, tensor=calls.store_input(spec, writer))
            for slot, spec in reference.cotangents.specs.items()
        ],
        doubts=schema.Doubts(weakness=evidence.weakness and schema.printable(evidence.weakness)),
        random=_generator(reference, writer),
        storages=_written_storages(reference, writer),
        reference_inputs={name: writer.add(values) for name, values in reference.values.items()} if own else None,
        user_reference=user_reference,
        widened=reference.convention.convert is not None,
    )


def _value(
    reference: LiveReference, evidence: Evidence, slot: Slot, storages: list[torch.UntypedStorage], writer: Writer
) -> schema.Value:
    value = reference.eager.seen[slot]
    fields: dict[str, Any] = {"kind": slot.kind, "name": slot.name}
    tensor = as_tensor(value)
    if tensor is None and isinstance(value, bool | int | str | bytes | torch.dtype | None):
        return schema.Value(**fields, type="plain", plain=codec.encode(value))
    if tensor is None:
        return schema.Value(**fields, type="object", type_name=type(value).__name__)
    holder = reference.eager.inputs.tensors[slot.name] if slot.kind == "input" else value
    if is_dense(holder) and slot.kind in ("input", "output"):
        storages.append(storage := holder.untyped_storage())
        fields["memory"] = next(number for number, other in enumerate(storages) if other is storage)
    if slot.kind == "input" and identical(tensor, reference.values[slot.name]):
        bounds = (
            _bounds(evidence, slot, tensor, writer)
            if _may_round(reference.case, evidence.values.get(slot), slot, tensor)
            else None
        )
        return schema.Value(**fields, type="unchanged", bounds=bounds)
    if slot.kind == "output" and is_dense(value) and not value.is_contiguous():
        fields["strides"] = tuple(value.stride())
    fields["type"] = "tensor" if isinstance(value, torch.Tensor) else "numpy" if is_numpy(value) else "number"
    return schema.Value(**fields, array=writer.add(tensor), bounds=_bounds(evidence, slot, tensor, writer))


def _may_round(case: Case, exact: torch.Tensor | None, slot: Slot, tensor: torch.Tensor) -> bool:
    """Whether an input that came back as it was may have been written all the same."""
    in_place = case.form == "inplace" or case.kwargs.get("inplace") is True or case.op.endswith("_")
    written = slot.name in case.tensors and case.tensors[slot.name].domain.written
    return exact is not None and (in_place or written or not identical(exact, tensor.to(exact.dtype)))


def _bounds(evidence: Evidence, slot: Slot, eager: torch.Tensor, writer: Writer) -> schema.Bounds | None:
    """Everything that the judge could ask of the evidence about one value."""
    exact = evidence.values.get(slot)
    if exact is None or exact.shape != eager.shape or not exact.numel():
        return None
    envelope = {name: writer.add_bound(evidence.spread(slot, tier)) for tier, name in TIERS.items()}
    found = evidence.slope(slot) if slot.kind in ("gradient", "second") else None
    scatter = evidence.scatter(slot, "thorough") if Errors.apply_to(eager.dtype, eager.numel()) else None
    return schema.Bounds(
        scatter=(writer.add(scatter.jittered), writer.add(scatter.legal)) if scatter else None,
        oracle=writer.add(exact),
        envelope={name: key for name, key in envelope.items() if key},
        facts=tuple(name for name, holds in evidence.facts(slot)._asdict().items() if holds),  # type: ignore[misc]
        excuses=tuple(_excuse(excuse, writer) for excuse in evidence.excuses(slot) if excuse.touched.any()),
        slope=schema.Slope(found.position, repr(found.gradient), repr(found.slope), found.uncertainty)
        if found
        else None,
    )


def _excuse(excuse: Excuse, writer: Writer) -> schema.Excuse:
    bits = writer.add(excuse.non_finite).data if excuse.non_finite.any() else ""
    bounds = writer.add_bound(excuse.below), writer.add_bound(excuse.above)
    return schema.Excuse(excuse.rule, *bounds, bits, excuse.keeps_total, excuse.nans)


def _generator(reference: LiveReference, writer: Writer) -> schema.Random | None:
    if not reference.random or reference.eager.rng_after is None:
        return None
    before = torch.Generator().manual_seed(reference.case.seed).get_state()
    return schema.Random(before=writer.add(before), after=writer.add(reference.eager.rng_after))


def _written_storages(reference: LiveReference, writer: Writer) -> dict[str, schema.Array]:
    material, found = reference.material, {}
    for name in reference.case.tensors:
        before, after = material.buffers[material.key(name)], reference.eager.inputs.buffers.get(material.key(name))
        if after is None or (after.shape, after.dtype) != (before.shape, before.dtype) or same_bits(before, after):
            continue
        gaps = material.gaps(material.key(name))
        if not same_bits(before[gaps], after.detach()[gaps]):
            found[name] = writer.add(after)
    return found
