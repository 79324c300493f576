"""Imported by the fork server alone."""

import gc
import importlib

# Imports leave little garbage, and looking for it takes a fifth of their time.
gc.disable()
try:
    importlib.import_module("opparity._pipeline.worker").preload()
finally:
    gc.enable()
