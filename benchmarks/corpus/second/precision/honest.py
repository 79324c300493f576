"""Honest kernels of other operators. Right answer: pass."""

from pairs import HONEST

CASES = HONEST
