"""The rows as text, CSV, JSON and HTML."""
