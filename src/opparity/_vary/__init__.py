"""From one example of a call to others: sizes, values, scalars, parameters and sequences."""
