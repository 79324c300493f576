"""Writes the catalog's `overloads.txt`: for each ATen overload, an entry from whose calls valid ones can be derived."""

import collections
import contextlib
import os
import random
import re
import sys
import warnings
from pathlib import Path

import torch

from opparity import _torch_private as private
from opparity._cases.choosers import Chooser
from opparity._cases.draw import Draw
from opparity._catalog import lookup, overloads

DRAWS, CANDIDATES = 10, 8
# A short sweep may miss an overload that fewer runs meet. In-place forms are rarer still, and are not counted.
OFTEN = 6
# These give memory that is not filled, numbers that depend on strides, or nothing to compare.
NO_VALUES = re.compile(
    r"empty|resize|as_strided|^set|_assert|storage|stride|^_?is_|^sym_|_local_scalar|record_stream|^_?(make_per|quantize_per)"
    r"|^_ctc_loss\."
)


def draws(entry, count=DRAWS):
    dtypes = [d for d in (torch.float32, torch.int64, torch.complex64, torch.bool) if d in entry.dtypes]
    for n in range(count) if dtypes else ():
        with contextlib.suppress(Exception):
            dtype = dtypes[0 if n % 3 else n // 3 % len(dtypes)]
            yield entry.generate(Draw(Chooser({}, random.Random(n)), dtype, dtypes[:1], (2, 3, 4)))


def reached(entry, function, backward):
    counts = collections.Counter()
    for made in draws(entry):
        with contextlib.suppress(Exception):
            overloads.run(function, made, mode := overloads.Caught(), backward)
            counts.update(mode.names)
    return counts


def valid_draws(name, parent, donor):
    """Those on which the overload runs, and gives the same result twice."""
    entry, valid = overloads.entry(name, parent, donor), 0
    for made in draws(entry):
        with contextlib.suppress(Exception):
            first, second = (overloads.run(entry.function, made, overloads.Caught(), False)[1] for _ in range(2))
            torch.testing.assert_close(first, second, rtol=0, atol=0, equal_nan=True)
            valid += bool(made.args or made.kwargs)
    return valid


def stem(name):
    short = name.split(".")[1].removeprefix("_foreach_").strip("_")
    short = re.sub(r"^(native|unsafe)_|_(legit|no_training|no_update|with_update|impl|helper|forward)", "", short)
    return re.sub(r"_(copy|functional)$|^(i(?=and|or|xor|lshift|rshift))", "", short)


def recipe(name, parents, direct, by_stem):
    ranked = sorted(direct[name], key=lambda entry: (entry.rpartition(".")[2] != stem(name), -direct[name][entry]))
    candidates = [(entry, name[5:]) for entry in ranked[:2]]
    spellings = [stem(name), stem(name).replace("_", ".", 1), f"nn.functional.{stem(name)}", f"Tensor.{stem(name)}"]
    spellings += [
        f"Tensor.{stem(name)}_",
        f"bitwise_{stem(name).replace('lshift', 'left_shift').replace('rshift', 'right_shift')}",
    ]
    candidates += [(entry, overloads.OWN_CALL) for entry in spellings if entry in parents]
    candidates += [(direct[other].most_common(1)[0][0], other[5:]) for other in by_stem[stem(name)] if other != name]
    best = 0, None
    for entry, donor in candidates[:CANDIDATES]:
        best = max(best, (valid_draws(name, parents[entry], donor), (entry, donor)), key=lambda pair: pair[0])
        if best[0] >= DRAWS // 2:
            break
    return best[1] if best[0] >= 2 else None


def main(table):
    entries = {name: entry for name, entry in lookup.everything().items() if entry.family != overloads.FAMILY}
    parents = {name: entry for name, entry in entries.items() if not (entry.fatal or entry.defined_part or entry.fn)}
    direct, by_stem, met = (
        collections.defaultdict(collections.Counter),
        collections.defaultdict(list),
        collections.Counter(),
    )
    for name, entry in entries.items():
        for backward in () if entry.fatal else (False, True):
            for overload, count in reached(entry, entry.function, backward).items():
                met[overload] += count
                if name in parents:
                    direct[overload][name] = count
    for name in sorted(direct):
        by_stem[stem(name)] += [name] if name.startswith("aten.") else []
    _, kernels, core = private.aten_overloads()
    swept = {name for name, count in met.items() if count >= OFTEN}
    # Even a short sweep is to reach every Core ATen operator.
    swept -= {name for name in core if max(direct[name].values(), default=0) < DRAWS // 4}
    table.write_text(table.read_text().partition("\n")[0] + "\n")
    names = [name for name in private.aten_overloads()[0] if not NO_VALUES.search(name[5:])]
    names = [name for name in names if name not in lookup.written_overloads()]
    while names:
        # A raw kernel may crash on a call that does not suit it. The child says how far it came.
        reading, writing = os.pipe()
        if os.fork() == 0:
            for name in names:
                os.write(writing, b".")
                if found := recipe(name, parents, direct, by_stem):
                    with table.open("a") as file:
                        print(name[5:], *found, *["+"] * (name in kernels and name not in swept), file=file)
            os._exit(0)
        os.close(writing)
        with os.fdopen(reading, "rb") as progress:
            names = names[len(progress.read()) :]
        os.wait()


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    main(Path(sys.argv[1]))
