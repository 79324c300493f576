"""Which ATen overloads a run reached."""

from collections.abc import Collection, Mapping
from typing import Any


def as_json(reached: Mapping[str, bool], kernels: Collection[str], core: Collection[str]) -> dict[str, Any]:
    """`reached` says whether a case that made the call was judged. `kernels` are neither composite nor `out=`."""
    return {
        "judged": sorted(name for name, judged in reached.items() if judged),
        "reached_only": sorted(name for name, judged in reached.items() if not judged),
        "never_met": sorted(set(kernels) - reached.keys()),
        "core_never_met": sorted(set(core) - reached.keys()),
    }


def summary(reached: Mapping[str, bool], kernels: Collection[str], core: Collection[str]) -> str:
    lines = []
    for title, names in (("overloads that are neither composite nor out=", kernels), ("Core ATen operators", core)):
        met = [name for name in names if name in reached]
        judged, share = sum(reached[name] for name in met), len(met) / len(names)
        counts = f"{len(met)} reached ({share:.0%}), {judged} judged, {len(names) - len(met)} never met"
        lines.append(f"Of {len(names)} {title}: {counts}.")
    return "\n".join([*lines, "--json lists them."])
