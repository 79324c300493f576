"""What a run records, how records add up to a result, and the folder that keeps them. Nothing here imports torch."""
