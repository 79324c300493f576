"""All the cases that one example leads to, given what may vary and what the target is."""

import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from opparity._cases import given
from opparity._cases.case import Case
from opparity._cases.observation import Slot, as_tensor, identical
from opparity._cases.values import values_of
from opparity._checks.reference import Rejected
from opparity._checks.subject import Subject
from opparity._core.vocabulary import Vary
from opparity._targets.base import Target
from opparity._targets.eager import is_eager, is_plain_eager
from opparity._vary import scalars, sequences, values
from opparity._vary.contents import contents_of
from opparity._vary.example import Example
from opparity._vary.sizes import Sizes

_LONGEST_IN_EAGER, _LONGEST = 12, 64
_OTHER_LAYOUTS = 4


@dataclass(frozen=True)
class Wanted:
    vary: frozenset[Vary]
    gradients: bool
    layouts: bool


@dataclass(frozen=True)
class Variations:
    cases: tuple[Case, ...] = ()
    notes: tuple[str, ...] = ()


def variations(subject: Subject, case: Case, target: Target, wanted: Wanted) -> Variations:
    try:
        return _Variations(Example(subject, case, target.device), target, wanted).made()
    except Rejected:
        # The given call will say why.
        return Variations()


class _Variations:
    def __init__(self, example: Example, target: Target, wanted: Wanted) -> None:
        self._example, self._target, self._wanted, self._subject = example, target, wanted, example.subject
        self._contents, self._notes = contents_of(example), list[str]()
        self._sizes = Sizes(example, self._contents, target.takes_scalars) if Vary.SIZES in wanted.vary else None
        # On other targets, the example's own sizes have a graph already.
        reduces = self._sizes and (is_eager(target) or example.case.large)
        self._base = replace(self._sizes.small, untied=False) if self._sizes and reduces else example.case
        self._base = replace(self._base, ties=self._sizes.ties if self._sizes else ())
        self._against_itself = is_plain_eager(target) and self._subject.own_reference

    def made(self) -> Variations:
        makers = {
            Vary.VALUES: self._of_values,
            Vary.PARAMETERS: self._of_parameters,
            Vary.SIZES: self._of_sizes,
            Vary.SCALARS: self._of_scalars,
            Vary.CALLS: self._of_calls,
        }
        cases = [case for kind, make in makers.items() if kind in self._wanted.vary for case in make()]
        return Variations(tuple(cases), tuple(self._notes))

    def _of_values(self) -> Iterator[Case]:
        return map(self._trained, self._promised(values.other_values(self._base, self._contents)))

    def _of_parameters(self) -> Iterable[Case]:
        if not any(spec.inexact for spec in self._base.state.values()):
            return ()
        if reason := values.fixed_parameters(self._subject, self._base):
            self._notes.append(f"the parameters were not varied, because {reason}")
            return ()
        draws = 1 if self._base.heavy or not is_eager(self._target) else 3
        return map(self._trained, self._promised(values.other_parameters(self._base, draws)))

    def _of_sizes(self) -> Iterator[Case]:
        assert self._sizes is not None
        eager = is_eager(self._target) and not self._subject.binding
        cases = list(self._sizes.cases(few=not eager))
        if not cases and self._base.arguments:
            self._notes.append("the sizes were not varied, because the reference or `only` takes no others")
        first = replace(self._example.case, ties=self._sizes.ties)
        first = self._base if first.large and not self._target.is_dynamic else first
        one_artefact = self._calls_follow if eager else self._target.takes_scalars or self._target.is_dynamic
        one_artefact &= not self._subject.binding
        # A kernel may take another path when nothing needs a gradient, and a compiler builds another graph.
        passes = [(cases, self._trained), (cases[::3], None)] if self._wanted.gradients else [(cases, None)]
        for some, change in passes:
            calls = list(map(change, some)) if change else some
            yield from self._following(change(first) if change else first, calls) if one_artefact else calls
        dice = random.Random(first.seed)
        for case in dice.sample(cases, min(len(cases), _OTHER_LAYOUTS)) if eager and self._wanted.layouts else ():
            if variants := list(given.layout_variants(case)):
                yield self._trained(dice.choice(variants))

    def _of_scalars(self) -> Iterator[Case]:
        cases = list(self._promised(scalars.other_scalars(self._example, self._base)))
        if is_eager(self._target):
            trained = list(map(self._trained, cases))
            yield from self._following(self._trained(self._base), trained) if self._calls_follow else trained
        else:
            yield from self._following(self._base, cases) if self._target.takes_scalars else cases
        yield from map(self._trained, self._promised(scalars.other_defaults(self._example, self._base)))

    def _of_calls(self) -> Iterator[Case]:
        base, subject = self._base, self._subject
        if self._against_itself:
            return
        yield sequences.after_a_write(base)
        # Only the reference's own code defines what a write to one of two overlapping inputs does to the other.
        same_code = subject.reference is subject.function and self._target.takes_scalars
        if same_code or not (subject.contract.overwrites or self._writes_to_inputs()):
            for case in self._promised(sequences.overlapping(base)):
                yield from self._following(base, [case])

    @property
    def _calls_follow(self) -> bool:
        return Vary.CALLS in self._wanted.vary and not self._against_itself

    def _following(self, first: Case, calls: Sequence[Case]) -> Iterator[Case]:
        return sequences.in_sequence(first, calls, _LONGEST_IN_EAGER if is_eager(self._target) else _LONGEST)

    def _promised(self, cases: Iterable[Case]) -> Iterator[Case]:
        return filter(self._example.is_promised, cases)

    def _trained(self, case: Case) -> Case:
        """With a backward pass, in which those tensors take a gradient that the user's did."""
        if not self._wanted.gradients or case.example is None:
            return case
        asked = case.example.tensors
        case = case.map(lambda name, spec: replace(spec, requires_grad=asked[name].requires_grad))
        return self._subject.contract.applied(next(given.gradient_variants(case, ()), case))

    def _writes_to_inputs(self) -> bool:
        run = self._example.result(self._base)
        before = self._base.arguments
        after = {name: as_tensor(run.seen[Slot("input", name)]) for name in before} if run else {}
        return any(value is None or not identical(value, values_of(before[n])) for n, value in after.items())
