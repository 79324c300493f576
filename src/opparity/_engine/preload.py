"""Imported by the fork server alone."""

from opparity._engine import worker

worker.preload()
