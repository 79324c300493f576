"""How one call of an ATen operator rounds: what the table says of its name, refined by its arguments and shapes."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from opparity import _torch_private as private
from opparity._aten import table, undefined
from opparity._aten.precision import inexact
from opparity._aten.table import Semantics
from opparity._cases.case import leaves


def describe(op: Any, arguments: dict[str, Any], results: Sequence[torch.Tensor]) -> Semantics:
    known, inputs = _of_operator(op), leaves(arguments, torch.Tensor)
    combines = bool(arguments.get("accumulate") or arguments.get("reduce") or arguments.get("decimals"))
    modulus = known.name in ("abs", "sgn") and any(tensor.is_complex() for tensor in inputs)
    # Floor division works from the exact remainder, as Python's does.
    floors = known.name == "floor_divide" or arguments.get("rounding_mode") == "floor"
    exact = (known.exact and not (combines or modulus)) or floors or not any(inexact(r.dtype) for r in results)
    found = replace(
        known,
        exact=exact,
        scattering=known.scattering and not exact,
        selects=known.selects and (len(inputs) == 1 or known.pointwise),
        # A ramp or a window is computed from its position, so its zeros are no more exact than its neighbours.
        dense=known.dense or not (inputs or exact),
    )
    if (running := private.running_node()) and (facts := table.BACKWARD_STEPS.get((running[0], known.name))):
        found = replace(found, **facts)
    if not found.fused:
        return found
    depth = max(1, *_depths(found, arguments, inputs, results, known.dense or known.along_axes))
    return replace(found, depth=depth, undefined=(*found.undefined, ("range", undefined.inner_range)))


@functools.cache
def _of_operator(op: Any) -> Semantics:
    namespace, _, full = private.op_name(op).partition("::")
    known = table.lookup(name := full.removesuffix("_").removeprefix("_foreach_"))
    # In-place and out= overloads often lack the tag that their functional form has.
    packet = getattr(torch.ops.aten, name, None)
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    known = replace(known, pointwise=known.pointwise or any(torch.Tag.pointwise in each.tags for each in overloads))
    if namespace != "aten" or full.startswith("_foreach_"):
        # These reuse the manual's names with other arguments.
        kept = known.undefined if namespace == "aten" and known.pointwise and not known.formula else ()
        finders = tuple((rule, undefined.for_each(find)) for rule, find in kept)
        known = replace(known, formula=None, only_formula=False, accurate=None, terms=None, undefined=finders)
        known = replace(known, widen=Semantics().widen)
    if namespace not in ("aten", "prims"):
        return replace(known, exact=False, pointwise=False, allocates=False, along_axes=True)
    return known


def _depths(
    meaning: Semantics,
    arguments: dict[str, Any],
    inputs: Sequence[torch.Tensor],
    results: Sequence[torch.Tensor],
    by_axis: bool,
) -> list[float]:
    """Several estimates of the depth. Each is right for some operators and too low for the rest."""
    sizes = sorted((tensor.numel() for tensor in inputs if inexact(tensor.dtype) and tensor.numel()), reverse=True)
    outputs = [result.numel() for result in results if inexact(result.dtype) and result.numel()]
    if not (sizes and outputs):
        return [1]
    if meaning.terms:
        return [meaning.terms(arguments)]
    if meaning.name.endswith("batch_norm") and arguments.get("training") is False:
        return [1]
    first = inputs[0]
    found = [sizes[0] / min(outputs), math.prod(arguments.get("kernel_size") or [1])]
    if isinstance(arguments.get("dim"), int) and first.ndim and not meaning.scattering:
        found.append(first.size(arguments["dim"] % first.ndim))
    if "norm" in meaning.name:
        found.append(sizes[0] / sizes[-1])
    if meaning.kind and len(sizes) > 1:
        found.append(math.sqrt(sizes[0] * sizes[1] / min(outputs)))
        found += [arguments[key].size(-1) for key in ("mat1", "mat", "batch1") if key in arguments]
    if by_axis:
        found += [max(tensor.shape, default=1) for tensor in (*inputs, *results)]
    if meaning.scattering:
        indices = [tensor for tensor in inputs if tensor.dtype in (torch.int64, torch.int32) and tensor.numel()]
        found += [int(index.cpu().unique(return_counts=True)[1].max()) + 1 for index in indices]
    return found
