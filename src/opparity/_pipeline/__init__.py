"""The one pipeline: sources give cases, executors run them, and triage turns failures into findings."""
