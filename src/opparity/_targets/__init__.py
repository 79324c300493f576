"""Where a case runs. Each target is one file, imported on use."""
