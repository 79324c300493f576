"""Writes and runs the script that shows a finding."""
