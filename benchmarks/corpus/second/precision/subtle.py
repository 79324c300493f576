"""Subtle faults in other operators. Right answer: fail."""

from pairs import SUBTLE

CASES = SUBTLE
