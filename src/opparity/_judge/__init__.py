"""Bug or rounding: a pure function of the subject's values and the evidence. Nothing here runs a reference."""
