"""For each framework, the source that its calls run under, in any interpreter and in repros. It needs only NumPy.

Each defines `to_array`, `to_numpy`, `gradients` and `run`. NumPy has no bfloat16, so those values travel as float32
beside the name of their dtype.
"""
