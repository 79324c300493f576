"""Subscribers that turn events into text."""
