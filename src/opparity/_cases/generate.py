"""From an operator's generator to cases. A case follows from the seed, the operator and its key alone."""

import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from opparity._cases import case as cases_module
from opparity._cases import layouts, recipes
from opparity._cases.case import Backward, BackwardMode, Case, Drawn, Form, Tensor, TransformKind, changed, outline
from opparity._cases.choosers import Chooser, new_coverage
from opparity._cases.draw import Arguments, Draw
from opparity._cases.invalid import spoil
from opparity._cases.transforms import transformed

BALANCED = 400
"""Signatures that are chosen for coverage of pairs. Later ones are independent draws."""
MOST_ELEMENTS = 300_000
_MOST_RESIZED = 300

_USUAL = (2, 3, 4, 5, 6, 3, 2, 1)
_VECTOR = (7, 8, 9, 15, 16, 17, 24, 31, 32, 33, 35)


class _Profile(NamedTuple):
    weight: float
    usual: Sequence[int]
    stretched: Sequence[int] = ()
    """The lengths that one axis may take instead."""


_PROFILES = {
    "small": _Profile(5, _USUAL),
    "vector": _Profile(5, _USUAL, _VECTOR),
    "ones": _Profile(2, (1, 1, 2, 5)),
    "empty": _Profile(1, _USUAL, (0,)),
    "wide": _Profile(2, (*_VECTOR[:6], 1, 2, 3, 4), _VECTOR),
    "tile": _Profile(2.5, _USUAL, (63, 64, 65, 67, 100, 127, 128, 129, 255, 257, 513, 1025, 2051)),
    "long": _Profile(0.7, (1, 2, 3), (4097, 4103, 8193, 8219)),
    "longest": _Profile(0.25, (1, 1, 2), (65_537, 70_001)),
}
_DTYPE_WEIGHTS = {torch.float32: 14, torch.float16: 4, torch.bfloat16: 4, torch.float64: 4, torch.int64: 3}
_LAYOUT_WEIGHTS = {"contiguous": 2, "transposed": 2.5, "channels_last": 2, "splat": 0.5}


class Key(NamedTuple):
    signature: int
    draw: int


@dataclass(frozen=True)
class Space:
    """The axes that a run explores, given its checks and its target."""

    dtypes: tuple[torch.dtype, ...]
    forms: tuple[Form, ...] = ("function",)
    plain: bool = True
    """Whether contiguous calls without a gradient are wanted."""
    layouts: bool = True
    modes: tuple[BackwardMode, ...] = ("plain",)
    """Empty when gradients are not checked."""
    invalid: float = 0
    """The share of signatures that are made invalid."""
    producers: bool = False
    two_devices: bool = False
    guarded: bool = False
    transforms: tuple[TransformKind, ...] = ()
    """These take turns at the last draw of some signatures."""
    transform_period: int = 1
    """One signature in so many has such a draw. Zero stands for every draw of every signature."""
    last_draw: int = 0
    resizes: bool = False
    """The two draws before the last call the graph of the first with other sizes."""


class Generator:
    def __init__(
        self,
        name: str,
        arguments: Callable[[Draw], Arguments],
        space: Space,
        seed: int,
        place: Callable[[Chooser, Case], Case] | None = None,
    ) -> None:
        """`place` adds a target's own axis."""
        self._name, self._arguments, self._space, self._seed, self._place = name, arguments, space, seed, place
        self._coverage = new_coverage()
        self._balanced: list[Case] = []
        self._script = self._scripted()
        self._latest: tuple[int, Case] | None = None

    def case(self, key: Key) -> Case:
        structure = self._signature(key.signature)
        if (other := self._derived(structure, key)) is not None:
            return other
        case = self._revalue(structure, key)
        return case.as_draw_of(structure) if case.invalid is None else case

    def replay(self, choices: Mapping[str, int]) -> Case:
        """The call that these decisions give, with normal values."""
        case = self._decide(Chooser(choices))
        if number := choices.get("transform"):
            return self._transformed(case, number) or case
        if number := choices.get("resize"):
            other = self._resized(case, number)
            return replace(other, history=(case,)) if other else case
        return case

    def _derived(self, structure: Case, key: Key) -> Case | None:
        """The draw, if it is one that is made under a transform or with other sizes, from ordinary values."""
        space, period = self._space, self._space.transform_period
        if space.transforms and not period:
            return self._transformed(self._revalue(structure, key, ordinary=True), 1 + key.signature)
        if space.transforms and key.draw == space.last_draw and key.signature % period == 1:
            return self._transformed(self._revalue(structure, key, ordinary=True), 1 + key.signature // period)
        number = space.last_draw - key.draw
        if space.resizes and key.draw and number in (1, 2) and (other := self._resized(structure, number)):
            return replace(self._revalue(other, key, ordinary=True), history=(self.case(Key(key.signature, 0)),))
        return None

    def _transformed(self, case: Case, number: int) -> Case | None:
        variant, turn = divmod(number - 1, len(self._space.transforms))
        found = transformed(case, self._space.transforms[turn], variant)
        return found and replace(found, choices=(*case.choices, ("transform", number)), measure=False)

    def _resized(self, case: Case, number: int) -> Case | None:
        """The same call with longer axes: all that can be, or every other one. An axis of 0 or 1 is no symbol."""
        choices = dict(case.choices)
        keys = [key for key in choices if key.startswith("size") and 1 < choices[key] < _MOST_RESIZED][::number]
        found = None
        for key in keys if case.invalid is None and case.form != "out" else ():
            other = self._decide(Chooser(choices | {key: choices[key] + 2 * number - 1}))
            if outline(other, True) == outline(case, True) and other.signature != case.signature:
                choices, found = dict(other.choices), other
        return found and replace(found, choices=(*case.choices, ("resize", number)))

    def simplest(self, dtype: int, variant: int) -> Case:
        """A small call with ordinary values. Variant 0 has no optional argument."""
        choices = {"dtype": dtype, "profile": 0}
        if variant:
            return self._decide(Chooser(choices, random.Random(variant)))
        sizes = [key for key, _ in self.replay(choices).choices if key.startswith("size")]
        return self.replay(choices | dict.fromkeys(sizes, 3))

    def huge(self) -> list[Case]:
        """A plain call with one axis past 2^31, in the narrowest dtype, if the operator allows one."""
        dtypes = self._space.dtypes
        narrowest = min(dtypes, key=lambda dtype: (dtype == torch.bool, dtype.itemsize))
        choices = dict(self.replay({"dtype": dtypes.index(narrowest)}).choices)
        choices |= {key: 1 for key in choices if key.startswith("size")}
        cases = (self.replay(choices | {key: cases_module.HUGE + 65}) for key in choices if key.startswith("size"))
        plain = (case for case in cases if not any(t.domain.structure for t in case.tensors.values()))
        return [case for case in plain if case.huge and case.program is None and not case.state][:1]

    def _signature(self, index: int) -> Case:
        while len(self._balanced) <= index < BALANCED:
            self._balanced.append(self._invent(len(self._balanced)))
        if index < BALANCED:
            return self._balanced[index]
        if self._latest is None or self._latest[0] != index:
            self._latest = index, self._invent(index)
        return self._latest[1]

    def _scripted(self) -> list[dict[str, int]]:
        """Calls in which only the dtype, the size and the values are unusual.

        A fault that needs a rare dtype and a rare size is hidden by any third oddity, so these are not left to chance.
        """
        profile = list(_PROFILES).index
        plain = dict.fromkeys(
            ("keywords", "form", "strided", "grad", "producer", "invalid", "broadcast*", "chance*"), 0
        )
        dtypes = range(len(self._space.dtypes))
        script = [{"dtype": dtype, "profile": profile("vector"), "values": 0} for dtype in dtypes]
        script += [{"dtype": dtype, "profile": profile("longest"), "rank1": 0, "values": 1} for dtype in dtypes]
        script += [
            {"dtype": dtype, "profile": profile("vector"), "values": n} for dtype in dtypes[:5] for n in range(1, 6)
        ]
        script += [{"dtype": dtype, "profile": profile("empty")} for dtype in dtypes]
        return [plain | entry for entry in script]

    def _invent(self, index: int) -> Case:
        rng = random.Random(f"{self._seed}/{self._name}/{index}")
        turn, remainder = divmod(index, 5)
        fixed = self._script[turn] if remainder == 0 and turn < len(self._script) else {}
        chooser = Chooser(fixed, rng, self._coverage if index < BALANCED else None)
        case = self._decide(chooser)
        chooser.commit()
        profile = list(_PROFILES.values())[chooser.made["profile"]]
        return self._fit(self._stretch(case, profile.stretched, rng) if profile.stretched else case, rng)

    def _stretch(self, case: Case, lengths: Sequence[int], rng: random.Random) -> Case:
        """Give one axis an unusual length. The decisions that depend on it are made afresh."""
        choices = {key: value for key, value in case.choices if not key.startswith("integer")}
        sizes = [key for key in choices if key.startswith("size")]
        length = rng.choice(lengths)
        for key in rng.sample(sizes, len(sizes)):
            case = self._decide(Chooser(choices | {key: length}, rng))
            if dict(case.choices).get(key) == length:
                break
        return case

    def _fit(self, case: Case, rng: random.Random) -> Case:
        """Halve axes, the longest last, until the tensors are of a reasonable size."""
        choices = dict(case.choices)
        while sum(tensor.numel for tensor in case.tensors.values()) > MOST_ELEMENTS:
            sizes = sorted(
                (key for key in choices if key.startswith("size") and choices[key] > 1), key=choices.__getitem__
            )
            if not sizes:
                break
            choices[rng.choice(sizes[:-1] or sizes)] //= 2
            case = self.replay(choices)
        return case

    def _decide(self, chooser: Chooser) -> Case:
        space = self._space
        dtype = space.dtypes[chooser.pick("dtype", [_DTYPE_WEIGHTS.get(dtype, 1) for dtype in space.dtypes])]
        profiles = list(_PROFILES.values())
        profile = profiles[chooser.pick("profile", [profile.weight for profile in profiles])]
        chooser.pick("values", [1] * (len(recipes.HOSTILE) // 3))
        made = self._arguments(Draw(chooser, dtype, space.dtypes, profile.usual))
        case = Case(self._name, made.args, made.kwargs, made.state, made.construction, made.program)
        case = changed(case, guarded=True) if space.guarded else case
        if space.invalid == 1 or (space.invalid and chooser.pick("invalid", (1 - space.invalid, space.invalid))):
            return changed(case, invalid="", choices=tuple(chooser.made.items()))
        case = self._with_layouts(self._with_form(self._with_gradient(case, chooser), chooser), chooser)
        if space.producers and _can_be_produced(case) and chooser.pick("producer", (4, 1)):
            case = changed(case, producer="neg")
        if self._place:
            case = self._place(chooser, case)
        return changed(case, choices=tuple(chooser.made.items()))

    def _with_gradient(self, case: Case, chooser: Chooser) -> Case:
        space = self._space
        names = [name for name, t in case.tensors.items() if _may_take_gradient(name, t)] if space.modes else []
        optional = space.plain or space.layouts
        if not names or (optional and not chooser.pick("grad", (3, 2))):
            return case
        if len(names) > 1 and chooser.pick("subset", (1, 1)):
            names = [name for name in names if not chooser.pick(f"frozen:{name}", (1, 1))] or names[-1:]
        for name in names:
            case = case.with_tensor(name, changed(case.tensors[name], requires_grad=True))
        cotangents = ("contiguous", "transposed", "splat", "stepped", "channels_last", "expanded", "offset")
        cotangent = cotangents[chooser.pick("cotangent", (5, 3, 1, 1, 1, 1, 1))]
        mode = space.modes[chooser.pick("mode", [{"plain": 10, "second": 2}.get(mode, 0.7) for mode in space.modes])]
        return changed(case, backward=Backward(cotangent, mode))

    def _with_form(self, case: Case, chooser: Chooser) -> Case:
        forms = [form for form in self._space.forms if form != "out" or case.backward is None]
        weights = [{"function": 7, "out": 2.5}.get(form, 1) for form in forms]
        form = forms[chooser.pick("form", weights)]
        return case if form == case.form else changed(case, form=form)

    def _with_layouts(self, case: Case, chooser: Chooser) -> Case:
        space = self._space
        optional = space.plain or case.backward is not None
        if not space.layouts or (optional and not chooser.pick("strided", (1, 1))):
            return case
        for name, tensor in case.tensors.items():
            if not tensor.domain.contiguous:
                written = tensor.domain.written or (case.form == "inplace" and name == "x")
                overlap = not (written or tensor.domain.structure)
                case = case.with_tensor(name, case.tensors[name].laid_out(_layout(chooser, name, tensor, overlap)))
        # Tracers decline a strided `out`, and a declined call costs its batch a split.
        if case.form == "out" and not space.producers:
            options = [name for name in layouts.NAMES if name not in layouts.OVERLAPPING]
            case = changed(case, out_layout=options[chooser.pick("layout:out", [1] * len(options))])
        return case

    def _revalue(self, case: Case, key: Key, ordinary: bool = False) -> Case:
        """The first draw of a signature has ordinary values. The others walk through the hostile recipes."""
        rng = random.Random(f"{self._seed}/{self._name}/{key.signature}/{key.draw}")
        if key.draw == 0 or ordinary or case.invalid is not None:
            recipe = rng.choice(recipes.ORDINARY)
        else:
            recipe = recipes.HOSTILE[(dict(case.choices)["values"] * 3 + key.draw - 1) % len(recipes.HOSTILE)]
        free = [name for name, tensor in case.arguments.items() if isinstance(tensor.values, Drawn)]
        hostile = free if len(free) < 2 or rng.random() < 0.4 else [rng.choice(free)]
        others = rng.choice(
            (
                "normal",
                "normal",
                "normal",
                "positive",
                rng.choice(recipes.HOSTILE) if key.draw and not ordinary else "wide",
            )
        )
        valued = {name: Drawn(recipe if name in hostile else others, rng.getrandbits(31)) for name in free}
        # Exporters bake a module's state into the graph, so all draws of a signature share it.
        for number, name in enumerate(name for name, t in case.state.items() if isinstance(t.values, Drawn)):
            valued[f"self.{name}"] = Drawn("normal", self._seed + 1000 * key.signature + number)
        measure = key.draw == 0 and key.signature in range(0, 20, 5)
        case = with_recipes(case, valued, seed=rng.getrandbits(31), measure=measure)
        return (
            case if case.invalid is None else spoil(case, rng, "inplace" in self._space.forms, self._space.two_devices)
        )


def with_recipes(case: Case, drawn: Mapping[str, Drawn], **others: Any) -> Case:
    """The case with new recipes. A tensor that is passed twice keeps one set of values."""
    shared = {case.tensors[name].storage: value for name, value in drawn.items()}

    def revalue(name: str, tensor: Tensor) -> Tensor:
        if name not in drawn:
            return tensor
        return tensor.drawn(drawn[name] if tensor.storage is None else shared[tensor.storage])

    return case.map(revalue, **others)


def _layout(chooser: Chooser, name: str, tensor: Tensor, overlap: bool) -> str:
    # Options that do not apply keep their place, so that a recorded choice means the same at any rank.
    usable = [layouts.applies(n, tensor.shape) and (overlap or n not in layouts.OVERLAPPING) for n in layouts.NAMES]
    weights = [_LAYOUT_WEIGHTS.get(layout, 1) * ok for layout, ok in zip(layouts.NAMES, usable, strict=True)]
    index = chooser.pick(f"layout:{name}", weights)
    return layouts.NAMES[index] if usable[index] else "contiguous"


def _may_take_gradient(name: str, tensor: Tensor) -> bool:
    """Of the tensors that are written to, only the receiver of an in-place operator does."""
    differentiable = tensor.inexact and tensor.dtype.itemsize > 1 and tensor.domain.grad
    return differentiable and (name == "x" or not tensor.domain.written)


def _can_be_negated(dtype: torch.dtype) -> bool:
    return dtype != torch.bool and not (dtype.is_floating_point and dtype.itemsize == 1)


def _can_be_produced(case: Case) -> bool:
    first = next(iter(case.arguments.values()), None)
    return first is not None and _can_be_negated(first.dtype) and first.storage is None and not first.domain.written
