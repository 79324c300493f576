"""Situations in which honest implementations may disagree by any amount."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from opparity._aten.precision import accumulator, inexact, unit
from opparity._cases.case import leaves
from opparity._cases.observation import Slot
from opparity._reference.definitions import is_in_the_manual
from opparity._reference.invoking import Arguments, invoke
from opparity._reference.noise import is_flushable
from opparity._reference.open_cases import open_question, picks_among_ties
from opparity._reference.tape import Node, Ref

EMPTY_ROW = "for a row that is wholly masked, the manual's formula for attention gives NaN and PyTorch's kernel 0"
FLUSHED = "an intermediate of the reference is subnormal, and may be flushed to zero"


class Audit:
    """Looks at every operator's arguments during an exact replay."""

    def __init__(self, outputs: Mapping[Slot, Ref] | None = None) -> None:
        """`outputs` are what the case returns or writes."""
        self._outputs = outputs or {}
        self._storages = {ref.storage for ref in self._outputs.values()}
        self.doubt: str | None = None
        """Why no mismatch can be blamed on the subject."""
        self.ties = False
        """Whether an operator picked among tied elements, so that the gradient may go to any of them."""
        self.window_ties = False
        """Whether a pool or a running extreme met a tie. Any of the tied positions will do, but only one."""
        self.only_selects = True
        """Whether the forward pass does no arithmetic, so that the gradient's total is the same whichever is picked."""
        self.kinks = False
        """Whether a maximum or the like met a tie, where both one-sided slopes can differ from the gradient."""
        self.poles = False
        self.transforms = False
        """Whether it takes an FFT, whose error depends on which of several algorithms a library picks."""
        self.depth = 1.0
        self.dividend_rounding = 0.0
        """How far `a - floor(a / b) * b`, which the manual gives for a remainder, may be from the exact one."""
        self.dividend_roundings: dict[Slot, torch.Tensor] = {}
        """The same for each element, where an output is a remainder as it stands."""
        self.squares_out_of_range = False
        """Whether a fused operator would leave the range by squaring its arguments, or by adding in their own dtype."""
        self.empty_rows = False
        """Whether an attention masks every key of some query."""
        self.subnormals = False
        """Whether one operator hands another a subnormal number."""
        self._computed: set[int] = set()

    @property
    def any_doubt(self) -> str | None:
        """With those that excuse only some elements, for a reader who cannot tell which."""
        return self.doubt or (EMPTY_ROW if self.empty_rows else FLUSHED if self.subnormals else None)

    def __call__(self, node: Node, arguments: Arguments) -> Arguments:
        meaning = node.semantics
        self.depth = max(self.depth, meaning.depth)
        returned = any(ref and ref.storage in self._storages for ref in node.results)
        self.doubt = open_question(node, arguments, returned) or self.doubt
        self.window_ties |= picks_among_ties(node, arguments)
        self.only_selects &= meaning.exact or node.backward
        self._dividing(node, arguments)
        self.empty_rows |= _masks_a_whole_row(node, arguments)
        self.subnormals = self.subnormals or self._takes_a_subnormal(node, arguments)
        self.transforms |= meaning.name.startswith("_fft_")
        self.poles |= (meaning.dense and "fft" not in meaning.name) or "gamma" in meaning.name
        if meaning.unordered or meaning.selects:
            tied = _has_ties(leaves(arguments, (torch.Tensor, int, float)), meaning.pointwise)
            self.kinks |= tied
            self.ties |= tied and meaning.unordered
        if meaning.fused and node.drawn is None:
            self._accumulating(node, arguments)
        return arguments

    def _takes_a_subnormal(self, node: Node, arguments: Arguments) -> bool:
        operands = zip(leaves(node.arguments, Ref), leaves(arguments, torch.Tensor), strict=True)
        found = any(ref.storage in self._computed and is_flushable(values, ref.dtype) for ref, values in operands)
        if not node.semantics.exact:
            self._computed |= {ref.storage for ref in node.results if ref}
        return found

    def _dividing(self, node: Node, arguments: Arguments) -> None:
        result = node.results[0] if node.semantics.name in ("remainder", "fmod") and is_in_the_manual(node) else None
        if result is None or 0 in result.shape or not result.dtype.is_floating_point:
            return
        dividend = torch.as_tensor(arguments["self"]).double().abs().nan_to_num(0, 0, 0)
        rounding = 2 * unit(accumulator(result.dtype)) * dividend
        self.dividend_rounding = max(self.dividend_rounding, rounding.max().item())
        self.dividend_roundings |= {slot: rounding for slot, ref in self._outputs.items() if ref == result}

    def _accumulating(self, node: Node, arguments: Arguments) -> None:
        meaning = node.semantics
        data = {name: value for name, value in arguments.items() if "mask" not in name and name != "attn_bias"}
        sizes = [tensor.abs() for tensor in leaves(data, torch.Tensor) if inexact(tensor.dtype) and tensor.numel()]
        multiplies_by_zero = meaning.kind == "convolution" or meaning.dense or meaning.resampling
        multiplies_by_zero |= arguments.get("alpha") == 0
        spreads = (multiplies_by_zero or "attention" in meaning.name) and not all(s.isfinite().all() for s in sizes)
        # Unfused attention shows only by its softmax.
        if spreads or (meaning.name == "_safe_softmax" and arguments["self"].isnan().any()):
            self.doubt = "where a non-finite input spreads to depends on the algorithm"
        scale = arguments.get("scale")
        if "attention" in meaning.name and arguments.get("is_causal") and scale is not None and scale <= 0:
            self.doubt = "PyTorch's fused attention scales its causal mask, so a scale of 0 or less gives NaN"
        dtype = next(ref.dtype for ref in node.results if ref and inexact(ref.dtype))
        info = torch.finfo(dtype if meaning.scattering else accumulator(dtype))
        sizes = [size.nan_to_num(0, 0, 0) for size in sizes]
        adds = meaning.summing or meaning.dense or meaning.resampling
        if meaning.name in ("prod", "cumprod") and sizes:
            logs = sizes[0].where(sizes[0] > 0, 1).log()
            along = logs.flatten() if "dim" not in arguments or not logs.ndim else logs.movedim(arguments["dim"], -1)
            up, down = along.clamp(min=0).sum(-1).max().exp(), along.clamp(max=0).sum(-1).min().exp()
            if up > torch.finfo(dtype).max or down < torch.finfo(dtype).tiny:
                self.doubt = "whether the product leaves the range depends on the order of its factors"
        elif adds:
            largest = _largest_partial_sum(node, arguments, sizes, torch.finfo(dtype).max)
            self.squares_out_of_range |= meaning.summing and largest > torch.finfo(dtype).max and bool(meaning.kind)
            if largest > info.max:
                self.doubt = "whether the sum overflows depends on the order of its terms"
        if not meaning.summing:
            order = arguments.get("p", arguments.get("ord"))
            power = abs(order) if isinstance(order, int | float) and 2 < abs(order) < math.inf else 2
            out_of_range = ((s**power * meaning.depth > info.max) | ((s > 0) & (s**power < info.tiny)) for s in sizes)
            self.squares_out_of_range |= any(mask.any() for mask in out_of_range)


def _masks_a_whole_row(node: Node, arguments: Arguments) -> bool:
    if node.semantics.name == "_safe_softmax":
        return bool(arguments["self"].isneginf().all(arguments["dim"]).any())
    mask = arguments.get("attn_mask", arguments.get("attn_bias")) if "attention" in node.semantics.name else None
    if not isinstance(mask, torch.Tensor):
        return False
    return bool((~mask if mask.dtype == torch.bool else mask.isneginf()).all(-1).any())


def _has_ties(operands: list[Any], elementwise: bool) -> bool:
    first = next(operand for operand in operands if isinstance(operand, torch.Tensor))
    if elementwise:
        # Two that meet are an ordinary kink, whose slopes disagree. Where three do, both slopes can be 0.
        return len(operands) > 2 and bool(((first == operands[1]) & (first == operands[2])).any())
    return not first.is_complex() and first.unique().numel() < first.numel()


def _largest_partial_sum(node: Node, arguments: Arguments, sizes: list[torch.Tensor], limit: float) -> float:
    """A product of matrices that cannot come near `limit` is not worked out."""
    meaning = node.semantics
    largest = sorted((size.max().item() for size in sizes), reverse=True) or [0]
    if meaning.kind and len(largest) > 1 and largest[0] * largest[1] * meaning.depth > min(limit, 1e30):
        absolute = {
            name: value.abs().nan_to_num(0, 0, 0).to(value.dtype) if isinstance(value, torch.Tensor) else value
            for name, value in arguments.items()
        }
        try:
            results = invoke(node, absolute)
        except RuntimeError:
            # There is no float64 kernel.
            return largest[0] * largest[1] * meaning.depth
        return max(
            (result.abs().max().item() for result in results if result is not None and result.numel()), default=0
        )
    return 0 if meaning.kind else largest[0] * meaning.depth
