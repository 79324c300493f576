"""The corpus's files, which import their neighbours by plain names."""

import importlib
import sys

from paths import ROOT

CORPUS = ROOT / "benchmarks" / "corpus"


def load(name):
    if str(CORPUS) not in sys.path:
        sys.path.insert(0, str(CORPUS))
    return importlib.import_module(name)
