"""The vocabulary every stage shares. Nothing here imports torch."""
