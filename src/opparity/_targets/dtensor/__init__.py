"""Sharded against local: DTensor placements, or a plan of the user's, on real ranks."""
