"""What must hold for a case, and the runner that finds out."""
