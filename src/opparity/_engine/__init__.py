"""Plans the cases, runs them here or in workers, and emits events."""
