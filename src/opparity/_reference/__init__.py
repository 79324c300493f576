"""The evidence about one case, from a live reference: its tape, the float64 replay and the envelope."""
