"""What changed from one run, A, to another, B."""
