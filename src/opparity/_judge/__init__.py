"""Bug or rounding: the oracle, the envelope and the verdict."""
