"""The `mutation` check: the subject writes what the reference writes, and nothing else."""

import torch

from opparity._cases.buffers import same_bits
from opparity._cases.given import is_dense
from opparity._cases.observation import Observation, Slot, as_tensor, identical
from opparity._checks.assertions import source, tensor_source
from opparity._checks.forward import describe_difference
from opparity._checks.outcome import Mismatch
from opparity._checks.runs import Run
from opparity._checks.trial import Trial
from opparity._core.vocabulary import Check


def mutations(trial: Trial) -> Mismatch | None:
    written: Observation = {}
    for slot, got in trial.got.of_kind("input").items():
        expected = None if slot.name in trial.subject.contract.overwrites else trial.eager.seen.get(slot)
        # A reference module of another make may have no such tensor. In an old golden it may be a mere namesake.
        if expected is None or trial.reference.values[slot.name].shape != trial.case.tensors[slot.name].shape:
            continue
        if not identical(as_tensor(expected), trial.reference.values[slot.name]):  # type: ignore[arg-type]
            written[slot] = got
            mismatch = describe_difference(trial, Check.MUTATION, slot, got, expected)
        else:
            mismatch = _changed(trial, slot, got)
        if mismatch:
            return mismatch
    return trial.compare(Check.MUTATION, written) or _outside(trial) or _aliasing(trial)


def beyond_a_guard(where: str) -> Mismatch:
    proof = ('assert not guards.damaged(), f"memory {guards.damaged()} was written"',)
    return Mismatch(Check.MUTATION, "outside", f"memory {where} is written", proof, needs_guards=True)


def _changed(trial: Trial, slot: Slot, got: torch.Tensor) -> Mismatch | None:
    """For a tensor that eager left as it was."""
    before, after = trial.reference.material.values[slot.name], as_tensor(got)
    assert after is not None
    if identical(after, before):
        return None
    spec = trial.case.tensors[slot.name]
    # An in-place call that happens to change nothing in eager may still round differently.
    if (
        after.shape == before.shape
        and after.dtype == before.dtype
        and not trial.case.heavy
        and (spec.domain.written or _written_in_place(trial, slot))
    ):
        return trial.compare(Check.MUTATION, {slot: got})
    name = tensor_source(slot.name)
    proof = (
        f'torch.testing.assert_close({name}, before, rtol=0, atol=0, equal_nan=True, msg="{slot.name} was changed")',
    )
    message = f"{slot.name} is changed by the call, but the reference leaves it alone"
    return Mismatch(Check.MUTATION, "changed", message, proof, setup=(f"before = {name}.detach().clone()",))


def _written_in_place(trial: Trial, slot: Slot) -> bool:
    return trial.random or slot.name.startswith("self.") or any(name == slot.name for _, name in _aliases(trial.eager))


def _outside(trial: Trial) -> Mismatch | None:
    """Gaps and guard zones keep their poison."""
    material = trial.reference.material
    for name, spec in trial.case.tensors.items():
        key = material.key(name)
        dense = spec.geometry.extent <= spec.numel and 0 not in spec.geometry.strides
        if dense or key not in trial.got.inputs.buffers:
            continue
        before, after = material.buffers[key], trial.got.inputs.buffers[key].cpu()
        if same_bits(before, after):
            continue
        gaps = material.gaps(key)
        allowed = trial.eager.inputs.buffers.get(key)
        if not trial.plain_eager and allowed is not None and allowed.shape == before.shape:
            gaps &= _bytes(allowed.cpu()).eq(_bytes(before)).all(1)
        touched = (gaps & _bytes(after).ne(_bytes(before)).any(1)).nonzero()
        if len(touched):
            position = int(touched[0])
            outside = f"{tensor_source(name)}.detach().as_strided((1,), (1,), {position})"
            proof = (f'assert {outside}.cpu().view(torch.uint8).equal(before), "memory outside {name} was written"',)
            message = f"memory outside {name} is written, at element {position} of its storage"
            return Mismatch(
                Check.MUTATION, "outside", message, proof, (f"before = {outside}.cpu().view(torch.uint8).clone()",)
            )
    return None


def _bytes(flat: torch.Tensor) -> torch.Tensor:
    return flat.view(torch.uint8).view(len(flat), -1)


def _aliasing(trial: Trial) -> Mismatch | None:
    """An output that shares memory by surprise corrupts its twin at the next in-place update."""
    if trial.subject.user_reference or trial.plain_eager:
        return None
    # A wrapper's storage says nothing of the memory behind it.
    got = _aliases(trial.got)
    expected = {pair for pair in _aliases(trial.eager) if is_dense(trial.got.seen.get(pair[0]))}
    writes = trial.case.form in ("inplace", "out") or trial.case.kwargs.get("inplace") is True
    for slot, other in sorted((got - expected) | (expected - got if writes else set())):
        shared = (slot, other) in got
        twin = other if other.startswith("result") else tensor_source(other)
        same = f"{source(slot)}.untyped_storage() is {'not ' if shared else ''}{twin}.untyped_storage()"
        message = f"{slot} {'shares' if shared else 'does not share'} memory with {other}, unlike in the reference"
        return Mismatch(Check.MUTATION, "aliasing", message, (f"assert {same}, {message!r}",))
    if expected - got:
        trial.notes.append("some outputs are copies where the reference returns a view")
    return None


def _aliases(run: Run) -> set[tuple[Slot, str]]:
    """Each output with the inputs and earlier outputs whose storage it uses."""
    owners = [(name, tensor.untyped_storage()) for name, tensor in run.inputs.tensors.items() if tensor.numel()]
    pairs = set()
    for slot, value in run.of_kind("output").items():
        if is_dense(value) and value.numel():
            storage = value.untyped_storage()
            pairs |= {(slot, name) for name, owned in owners if owned is storage}
            owners.append((str(slot), storage))
    return pairs
