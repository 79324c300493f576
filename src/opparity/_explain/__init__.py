"""From failing cases to a cause: shrinking, ablation and grouping."""
