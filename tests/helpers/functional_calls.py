"""Valid calls of every classic `nn.functional` operator, with their backward passes, from the catalog."""

import torch
from paths import HELPERS

from opparity._cases.generate import Generator, Space
from opparity._catalog import lookup
from opparity._checks import subject
from opparity._checks.reference import Rejected, run_reference

NAMES = (HELPERS / "functional_names.txt").read_text().split()


def references(variants, names=NAMES):
    """(name, dtype, reference) wherever PyTorch runs the call. `reference.run(seed)` runs it again."""
    for name in names:
        op = lookup.find(f"nn.functional.{name}")
        dtypes = [dtype for dtype in (torch.float32, torch.float16) if dtype in op.dtypes] or [torch.int64]
        generator = Generator(op.name, op.generate, Space(tuple(dtypes), plain=False, layouts=False), 0)
        for index, dtype in enumerate(dtypes):
            for variant in range(variants):
                try:
                    yield name, dtype, run_reference(subject.for_op(op), generator.simplest(index, variant), "cpu")
                except Rejected:
                    continue
