"""Watching a running program."""
